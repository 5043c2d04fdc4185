"""conda-forge's Python for Windows under Wine. `wine` and `micromamba` must be installed."""

import os
import subprocess

from tests.hosts import wheels

PYTHON_VERSION = "3.12"  # the last with a wheel of the safetensors below
PACKAGES = (
    "safetensors==0.4.3",  # newer wheels need bcryptprimitives.dll, which Wine 8 lacks
    "pandas",
    "colorama",
    "tzdata",
)
TESTS = (
    "tests/hosts/test_demo.py",
    "tests/cpu",
    "tests/robustness/test_concurrency.py",
    "tests/ops/test_table.py::test_kernel_matches_reference",
    "tests/saving",
    "tests/inference/test_predictor.py",
)


def set_up(folder):
    create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
    subprocess.run([*create, "--platform=win-64", "--prefix", folder / "root", f"python={PYTHON_VERSION}"], check=True)
    wheels.install(folder / "root/Lib/site-packages", PYTHON_VERSION, ["win_amd64"], *PACKAGES)
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=os.environ | environment(folder), check=True)


def python(folder):
    return ["wine", folder / "root/python.exe"]


def environment(folder):
    overrides = [
        "ucrtbase=n,b",  # Microsoft's C library, which comes with this Python; Wine's lacks functions that NumPy calls
        "wbemprox=d",  # no WMI, which `platform` can do without; Wine 8 aborts in it
        "mscoree,mshtml,winedbg.exe=d",  # no installers of Mono and Gecko, and no debugger that waits after a crash
    ]
    return {"WINEPREFIX": str(folder / "wine"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": ";".join(overrides)}
