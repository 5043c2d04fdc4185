"""Compiled kernels on disk: found again when nothing changed, and never a cause of failure."""

import sys

import numpy as np
import pytest

from nnjit.backends import cache
from nnjit.backends.cpu import assistant
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.runner import native
from tests.gpu_rig import run_python

SOURCE = """
@njit
def helper():
    return {} + OFFSET

@njit
def kernel(out):
    out[0] = helper()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def origin(number=1, offset=0):
    """Define a kernel anew, as another process would, run it, and say where its code came from."""
    namespace, out, before = {"njit": njit, "OFFSET": offset}, np.zeros(1), cache.statistics.copy()
    exec(SOURCE.format(number), namespace)
    native(namespace["kernel"], out)()
    assert out[0] == number + offset
    [event] = (cache.statistics - before).elements()
    return event


def test_only_a_change_compiles(folder):
    assert [origin(), origin()] == ["compiled", "loaded"]
    assert [origin(number=2), origin(offset=5), origin()] == ["compiled", "compiled", "loaded"]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:]],
    ids=["empty", "cut short", "one bit"],
)
def test_damage_is_a_miss_and_is_repaired(folder, damage):
    origin()
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [origin(), origin()] == ["compiled", "loaded"]


def test_a_folder_that_cannot_be_made_is_a_miss(folder):
    folder.write_text("a file, which stops even root")
    assert [origin(), origin()] == ["compiled", "compiled"]


def test_an_entry_that_cannot_be_replaced_is_a_miss_and_leaves_no_draft(folder):
    origin()
    [entry] = folder.iterdir()
    entry.unlink()
    entry.mkdir()
    assert origin() == "compiled"
    assert list(folder.iterdir()) == [entry]


PROGRAM = """
import numpy as np, nnjit as nj
from nnjit.backends.cache import statistics
assert not statistics
def step(rows, width):
    x, w = np.ones((rows, 3), np.float32), np.ones((width, 3), np.float32)
    y, _ = nj.vjp(lambda x, w: nj.ops.linear(x, w) % (width + 2.5), x, w, device="cpu")
    assert (y == 3).all()
"""


def test_another_process_with_other_shapes_and_constants_compiles_nothing():
    run_python(PROGRAM + "step(2, 4)", rig=False, PYTHONHASHSEED=1)
    report = "step(1, 1); step(900, 70); print(statistics['compiled'], statistics['loaded'] > 0)"
    assert run_python(PROGRAM + report, rig=False, PYTHONHASHSEED=2).split() == ["0", "True"]


def test_a_net_that_is_large_enough_to_prepare_compiles_nothing_more():
    code = """
import numpy as np, nnjit as nj
from nnjit.backends.cache import statistics
for width in 8, 1100:
    nj.Model(nj.Linear(width), (64,), device="cpu").predict(np.ones((5, 64)))
    print(statistics.total())
"""
    small, large = run_python(code, rig=False).split()
    assert small == large


FIRST_FIT = """
import os, numpy as np, nnjit as nj
from nnjit.backends.cache import statistics
model = nj.Model(nj.Linear(3), (4,), loss="cross_entropy", device="cpu", threads={threads})
loss = model.fit(np.eye(4), [0, 1, 2, 0], verbose=False)["loss"][0]
print(statistics["compiled"], statistics["loaded"], 0 < loss < 3)
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("alone")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it asks for the children of a process")
@pytest.mark.parametrize("threads", [2, pytest.param(1, marks=pytest.mark.full)])
def test_an_assistant_shares_the_first_compile_and_is_gone_afterwards(threads, tmp_path):
    """Made to start first, so that the test does not depend on which of the two is quicker."""
    wait = "import subprocess; subprocess.Popen.__enter__ = lambda process: (process.wait(), process)[1]"
    wait = f"import nnjit.backends.cpu; {wait}"
    output = run_python(wait + FIRST_FIT.format(threads=threads), rig=False, NNJIT_CACHE_DIR=tmp_path).split()
    compiled, loaded = map(int, output[:2])
    assert compiled > 0
    assert loaded >= assistant.FEWEST_KERNELS if threads > 1 else loaded == 0
    assert output[2:] == ["True", "alone"]
