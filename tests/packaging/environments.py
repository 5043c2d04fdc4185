"""Virtual environments, far from the checkout."""

import os
import re
import subprocess

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, folder):
    done = subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def new_environment(base, folder):
    """The interpreter of an empty environment, which is made from the interpreter `base`."""
    run(base, "-m", "venv", folder, folder=folder)
    return folder / "bin" / "python"


def pip(python, *arguments):
    return run(python, "-m", "pip", *arguments, folder=python.parent)


def demo_accuracy(python, *command, folder):
    [accuracy] = re.findall(r"held-out digits: ([\d.]+)%", run(python, "-m", *command, folder=folder))
    return float(accuracy)
