"""Installing another platform's wheels with this interpreter's pip."""

import configparser
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
TEST_TOOLS = ("hypothesis", "pytest", "pytest-timeout")


def requirements():
    """nnjit's own, and those of the tests that run on another host."""
    setup = configparser.ConfigParser()
    setup.read(REPOSITORY / "setup.cfg")
    return [*setup["options"]["install_requires"].strip().splitlines(), *TEST_TOOLS]


def install(packages, folder, python_version, platforms):
    wanted = ["--python-version", python_version, *(f"--platform={platform}" for platform in platforms)]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    subprocess.run([*pip, "--target", folder, *wanted, *packages], check=True)
