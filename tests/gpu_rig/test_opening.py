"""Opening a GPU, and what "cuda" and "auto" do when that fails. tests/packaging has real clashes."""

import importlib
import sys
import warnings

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends import cache
from nnjit.backends.cuda import FORKED, compile, open_device, stack
from tests import gpu_rig
from tests.nets import blobs, mlp

OPEN = """
from nnjit.backends.cuda import open_device
try:
    open_device(0)
except RuntimeError as error:
    print(type(error).__name__, error, "numba_cuda" in sys.modules)
"""


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def test_a_missing_driver_is_reported_before_numba_cuda_is_imported():
    hide_driver = "import nnjit.backends.cuda; nnjit.backends.cuda.DRIVER_LIBRARY = 'libabsent.so'"
    output = gpu_rig.run_python(hide_driver + OPEN, rig=False)
    assert output.startswith("DeviceError CUDA needs NVIDIA's driver")
    assert output.endswith("False\n")


WITHOUT_THE_PTH_FILE = """
sys.meta_path.remove(sys.modules.pop("_numba_cuda_redirector").finder)
from tests import gpu_rig
"""


def test_numba_cuda_works_from_a_folder_whose_pth_files_are_not_read(rig):
    """As after `pip install --target`."""
    code = "gpu_rig.install(); import nnjit as nj; print(nj.function(nj.ops.relu, 'cuda')([-1.0, 2.0]).tolist())"
    assert rig.run_python(WITHOUT_THE_PTH_FILE + code, rig=False) == "[0.0, 2.0]\n"


def test_an_earlier_import_of_the_built_in_numba_cuda_is_reported(rig):
    output = rig.run_python(f"{WITHOUT_THE_PTH_FILE}gpu_rig.install_driver(); import numba.cuda{OPEN}", rig=False)
    assert output.startswith("DeviceError Numba's built-in `numba.cuda` was imported")


def test_a_missing_extra_is_reported(unopened, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.raises(nj.DeviceError, match=r'not installed. Run `pip install --upgrade "numba-cuda\[cu1[23]\]'):
        open_device()


@pytest.mark.parametrize(
    ("index", "changes", "message"),
    [
        (2, {}, "no cuda:2: the driver sees 2 GPUs"),
        (0, {"compute_capability": (6, 1)}, "capability 6.1, and nnjit needs 7.5"),
        (0, {"driver_version": 11080}, "supports CUDA 11, and nnjit needs 12"),
    ],
)
def test_an_unusable_card_is_reported(rig, unopened, index, changes, message):
    with rig.configured(**changes), pytest.raises(nj.DeviceError, match=message):
        open_device(index)


def test_libraries_that_are_newer_than_the_driver_are_reported(rig, unopened, monkeypatch):
    newer = compile.tool_versions()._replace(linker=(13, 0))
    monkeypatch.setattr(compile, "tool_versions", lambda: newer)
    with rig.configured(driver_version=12080), pytest.raises(nj.DeviceError, match=r"of CUDA 13.*numba-cuda\[cu12\]"):
        open_device()


@pytest.mark.parametrize(
    ("driver", "bindings", "libraries", "uninstalled"),
    [
        (
            12,
            "12.9.7",
            ("nvidia-nvjitlink", "nvidia-cufile", "nvidia-nvjitlink-cu12"),
            "nvidia-nvjitlink nvidia-cufile",
        ),
        (12, "13.0.3", ("nvidia-nvvm",), "nvidia-nvvm"),
        (13, "12.9.7", ("nvidia-nvvm", "nvidia-cuda-nvcc-cu12"), "nvidia-nvvm"),
        (12, "12.9.7", ("nvidia-nvjitlink-cu12",), None),
        (13, "13.0.3", ("nvidia-nvjitlink", "nvidia-nvjitlink-cu12"), None),
    ],
)
def test_the_advice_for_cuda_12_removes_the_libraries_of_13(monkeypatch, driver, bindings, libraries, uninstalled):
    versions = dict.fromkeys(libraries, "1") | {"cuda-bindings": bindings}
    monkeypatch.setattr(
        stack, "installed", lambda names=stack.PACKAGES: {n: versions[n] for n in names if n in versions}
    )
    advice = stack.how_to_install(driver)
    assert advice.startswith(
        f"Run `pip uninstall {uninstalled}`, then `pip install" if uninstalled else "Run `pip install"
    )
    assert ("PyTorch" in advice) == bool(uninstalled)


def break_import(monkeypatch):
    real, fail = importlib.import_module, raising(AttributeError("no NPDatetime"))
    monkeypatch.setattr(importlib, "import_module", lambda *args: (fail if "cuda.kernels" in args[0] else real)(*args))
    return "Importing numba-cuda", ("numba-cuda", "numba"), "AttributeError: no NPDatetime"


def break_loading(monkeypatch):
    monkeypatch.setattr(compile, "tool_versions", raising(OSError("no libnvvm")))
    return "Loading NVVM", ("cuda-bindings", *stack.NVVM), "OSError: no libnvvm"


def break_lowering(monkeypatch):
    monkeypatch.setattr(compile, "lower", raising(KeyError("target")))
    return "Compiling a kernel to LLVM IR", ("numba-cuda", "numba", "llvmlite"), "KeyError: 'target'"


def break_linking(monkeypatch):
    monkeypatch.setattr(compile, "link", raising(RuntimeError("Unsupported\n  .version")))
    return "Linking", (*stack.NVVM, *stack.NVJITLINK), "RuntimeError: Unsupported .version"


@pytest.mark.parametrize("spoil", [break_import, break_loading, break_lowering, break_linking])
def test_a_broken_stack_is_named_once_and_leaves_the_cpu_working(unopened, monkeypatch, spoil):
    load = cache.load
    monkeypatch.setattr(cache, "load", lambda key: None if key.startswith("proof-") else load(key))
    step, packages, cause = spoil(monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = [mlp(device="auto") for _ in range(2)]
        assert nj.ops.relu(np.float32([-1, 2])).tolist() == [0, 2]
    assert models[0].train_step(*blobs()) == mlp().train_step(*blobs())
    assert set(models[1].placement.values()) == {"cpu"}
    with pytest.raises(nj.DeviceError) as refusal:
        mlp(device="cuda")
    [warning] = caught
    versions = [f"{name} {version}" for name, version in stack.installed(packages).items()]
    for text in map(str, (warning.message, refusal.value, models[1].explain())):
        assert [part for part in (step, *versions, cause, "pip install") if part not in text] == []


def test_the_proof_is_made_once_for_a_set_of_tools(rig, tmp_path):
    code = """
from nnjit.backends import cache
from nnjit.backends.cuda import open_device, stack
stack.installed = lambda: VERSIONS
open_device(0), open_device(1)
print(cache.statistics["compiled"], gpu_rig.counters["contexts"])
"""
    for versions, compiled in ({"a": "1"}, "1"), ({"a": "1"}, "0"), ({"a": "2"}, "1"):
        output = rig.run_python(f"VERSIONS = {versions}\n{code}", NNJIT_CACHE_DIR=tmp_path)
        assert output.split() == [compiled, "0"]


def test_a_driver_without_a_card_is_no_cause_for_a_warning(rig, unopened, recwarn):
    with rig.configured(visible_devices=0):
        assert "the driver sees 0 GPUs" in mlp(device="auto").explain()
    assert not recwarn.list


def test_use_after_a_fork_is_reported(rig):
    output = rig.run_python("""
import os
from nnjit.backends.cuda import open_device
gpu = open_device(0)
array = gpu.allocate(8)
if os.fork() == 0:
    for attempt in lambda: open_device(0), lambda: open_device(1), lambda: gpu.read(array):
        try:
            attempt()
        except RuntimeError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
""")
    assert output.splitlines() == [FORKED] * 3


def test_what_auto_put_on_the_cpu_works_after_a_fork_and_the_rest_says_why_not(rig):
    output = rig.run_python("""
import os, traceback
import numpy as np
import nnjit as nj

x = np.ones((8, 4), np.float32)
small, wide = (nj.Model(nj.Linear(n), (n,), loss="mse", threads=1) for n in (4, 2048))
double = nj.function(lambda x: x + x)
double(x)
print(small.placement[""], wide.placement[""], flush=True)
if os.fork() == 0:
    try:
        small.fit(x, x, verbose=False)
        print(small.predict(x).shape, double(x[:3]).sum(), "Kernels" in small.explain())
        rows = np.ones((1, 2048), np.float32)
        for attempt in lambda: wide.predict(rows), lambda: wide.train_step(rows, rows):
            try:
                attempt()
            except nj.DeviceError as error:
                print(error)
    except Exception:
        traceback.print_exc(file=sys.stdout)
    sys.stdout.flush()
    os._exit(0)
os.wait()
""")
    assert output.splitlines() == ["cpu cuda", "(8, 4) 24.0 True", FORKED, FORKED]


def test_ci_fails_where_the_rig_would_be_skipped(rig):
    code = f"import pytest; sys.exit(pytest.main(['--collect-only', '-p', 'no:cacheprovider', {__file__!r}]))"
    with pytest.raises(AssertionError, match=r"status 4:\n.*needs a C compiler"):
        rig.run_python(code, rig=False, PATH="", NNJIT_TEST_NEEDS_RIG=1)


AS_A_CARD = """
import contextlib, pytest
gpu_rig._installed, gpu_rig.recording = False, lambda: contextlib.nullcontext([])
gpu_rig.settings.compute_capability = 7, 5
sys.exit(pytest.main(["--gpu", "-q", "-p", "no:cacheprovider", "-k", "not simulator", FOLDER]))
"""


@pytest.mark.full
def test_what_applies_to_a_card_runs_there(rig):
    """The rig passes for a T4, and hides its counters and records."""
    output = rig.run_python(f"FOLDER = {gpu_rig.__path__[0]!r}\n{AS_A_CARD}", PYTEST_ADDOPTS="")
    assert int(output.splitlines()[-1].split()[0]) >= 35
    assert "needs the stand-in driver" in output
    assert "neither tf32 nor bf16" in output
