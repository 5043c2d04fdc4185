"""nnjit on the CUDA stacks that people have, whole and broken. The packages are real, and the GPU is the rig."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests import gpu_rig
from tests.packaging.environments import demo_accuracy, new_environment, pip, run

OLDEST = Path(__file__).with_name("oldest.txt")
PYTHON = os.environ.get("OLDEST_PYTHON") or sys.executable
FIRST_CONTACT = """
import json, sys, warnings
import gpu_rig
gpu_rig.settings.driver_version = int(sys.argv[1])
gpu_rig.install_driver()
import nnjit as nj

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    models = [nj.Model(nj.Linear(2048), (2048,), loss="mse") for _ in range(2)]
try:
    refusal = None
    nj.Model(nj.Linear(1), (1,), device="cuda")
except nj.DeviceError as error:
    refusal = str(error)
    assert models[0].predict([[0] * 2048]).shape == (1, 2048)
told = [str(warning.message) for warning in caught if "GPU" in str(warning.message)]
print(json.dumps([models[1].placement[""], told, refusal]))
"""

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def python(tmp_path):
    """An empty environment, and beside it the rig, which must not bring the checkout's nnjit along."""
    shutil.copytree(gpu_rig.__path__[0], tmp_path / "gpu_rig")
    yield new_environment(PYTHON, tmp_path)
    shutil.rmtree(tmp_path)  # about 1 GB


def install(python, *requirements):
    pip(python, "install", "--no-compile", *requirements)


def first_contact(python, driver_version=13000):
    """Where "auto" puts a large layer, the warnings that it gives, and why "cuda" is refused."""
    return json.loads(run(python, "-c", FIRST_CONTACT, str(driver_version), folder=python.parents[1]).splitlines()[-1])


def assert_the_demo_trains_on_both_devices(python):
    assert first_contact(python) == ["cuda", [], None]
    assert demo_accuracy(python, "nnjit", "demo", folder=python.parents[1]) > 97
    assert demo_accuracy(python, "gpu_rig", "nnjit", "demo", "--device", "cuda", folder=python.parents[1]) > 97


def test_the_oldest_stack_is_left_as_it_is_and_trains(python, sources):
    install(python, "--requirement", OLDEST)
    before = set(pip(python, "freeze").splitlines())
    for extra in "", "[cuda12]":
        install(python, f"{sources['wheel']}{extra}")
        assert before < set(pip(python, "freeze").splitlines())
    assert_the_demo_trains_on_both_devices(python)


def test_the_newest_stack_trains(python, sources):
    install(python, f"{sources['wheel']}[cuda]")
    assert_the_demo_trains_on_both_devices(python)


def assert_clash_is_named(python, *culprits):
    """Returns the advised arguments for pip."""
    install(python, "--no-deps", *culprits)
    device, [warning], refusal = first_contact(python)
    assert device == "cpu"
    for culprit in culprits:
        assert culprit.replace("==", " ") in warning
        assert culprit.replace("==", " ") in refusal
    return advised("install", refusal)


def advised(command, refusal):
    return shlex.split(re.search(f"`pip {command} (.*?)`", refusal)[1])


CLASHES = {
    "cuda12": [("cuda-core==1.3.1", "cuda-bindings==12.9.7")],
    "cuda13": [("cuda-core==1.3.1", "cuda-bindings==13.0.3"), ("nvidia-nvvm==13.5.79", "nvidia-nvjitlink==13.0.88")],
}


@pytest.mark.parametrize("extra", CLASHES)
def test_a_clash_is_named_and_the_extra_or_the_advice_repairs_it(python, sources, extra):
    install(python, wheel := f"{sources['wheel']}[{extra}]")
    for culprits in CLASHES[extra]:
        assert_clash_is_named(python, *culprits)
        install(python, wheel)
        assert first_contact(python) == ["cuda", [], None]
    install(python, "--no-deps", "cuda-core==0.3.2")  # no extra can say that these two clash
    install(python, *assert_clash_is_named(python, "numba-cuda==0.22.2", "numba==0.68.1"))
    assert first_contact(python) == ["cuda", [], None]


def test_the_advice_repairs_a_mix_of_cuda_12_and_13_under_a_driver_for_12(python, sources):
    """As a PyTorch for CUDA 13 leaves it."""
    install(python, f"{sources['wheel']}[cuda12]")
    install(python, "cuda-toolkit[nvjitlink,nvrtc,cudart]==13.*")
    device, _, refusal = first_contact(python, driver_version=12080)
    assert device == "cpu"
    pip(python, "uninstall", "--yes", *advised("uninstall", refusal))
    install(python, *advised("install", refusal))
    assert first_contact(python, driver_version=12080) == ["cuda", [], None]
