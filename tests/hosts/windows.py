"""conda-forge's Python for Windows under Wine. `wine` and `micromamba` must be installed."""

import os
import subprocess

from tests.hosts import wheels

PYTHON_VERSION = "3.12"  # the last with a wheel of the safetensors below
SAFETENSORS = "safetensors==0.4.3"  # later wheels need bcryptprimitives.dll, which Wine 8 lacks
EXTRAS = ("pandas", "colorama", "tzdata")  # pip reads markers as for Linux, so it would miss the last two
TESTS = (
    "tests/hosts/test_demo.py",
    "tests/cpu",
    "tests/robustness/test_concurrency.py",
    "tests/ops/test_table.py::test_kernel_matches_reference",
    "tests/saving/test_formats.py",
    # Others in this file need symbolic links, or save a model with no weights, which that safetensors gets wrong.
    "tests/saving/test_saving.py::test_training_resumes_in_a_new_process_to_identical_bits",
    "tests/saving/test_saving.py::test_a_failed_save_leaves_the_old_file",
    "tests/inference/test_predictor.py",
)


def set_up(folder):
    create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
    subprocess.run([*create, "--platform=win-64", "--prefix", folder / "root", f"python={PYTHON_VERSION}"], check=True)
    wanted = [SAFETENSORS if line.startswith("safetensors") else line for line in wheels.requirements()]
    wheels.install([*wanted, *EXTRAS], folder / "root/Lib/site-packages", PYTHON_VERSION, ["win_amd64"])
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
