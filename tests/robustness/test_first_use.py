"""Importing Numba, and compiling or loading a kernel, under Ctrl-C and from several threads."""

import gc
import importlib.abc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends import cache
from nnjit.support.first_use import collection_paused, undisturbed
from nnjit.support.interruptions import ctrl_c_delayed
from tests.gpu_rig import run_python
from tests.nets import blobs, floats, mlp

PATIENCE = 200  # seconds after which a thread counts as hung


class Presses:
    """Presses Ctrl-C twice at each call, and notes whether that was raised on the spot."""

    def __init__(self):
        self.count, self.raised_inside = 0, False

    def __call__(self):
        for _ in range(2):
            self.count += 1
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                self.raised_inside = True  # and lost, as in a callback or a finalizer


@contextmanager
def interrupted_in_llvm():
    """Ctrl-C comes at every call into LLVM in the block, which must end in `KeyboardInterrupt` outside them all."""
    from llvmlite.binding import ffi

    gc.collect()  # what other tests have compiled
    hooks = (presses := Presses()), lambda: None
    ffi.register_lock_callback(*hooks)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
        gc.collect()  # any finalizer that was left for later
    finally:
        ffi.unregister_lock_callback(*hooks)
    assert presses.count
    assert not presses.raised_inside


@pytest.fixture
def new_kernels(monkeypatch, tmp_path):
    """Makes kernels that neither this process nor the disk has, each of which fills an array with its number."""
    from nnjit.kernels import njit

    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path))

    def new_kernel(number):
        @njit
        def fill(array):
            array[0] = number

        return fill

    return new_kernel


def result_of(kernel):
    from nnjit.backends.cpu.runner import native

    native(kernel, array := np.zeros(1))()
    return array[0]


def test_ctrl_c_waits_for_one_kernel_to_compile_or_load(new_kernels):
    for work in "compiled", "loaded":
        first, second, before = new_kernels(1), new_kernels(2), cache.statistics.copy()
        with interrupted_in_llvm():
            result_of(first), result_of(second)
        assert cache.statistics - before == {work: 1}
        assert result_of(first) == 1


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_ctrl_c_waits_for_a_lifted_function_to_compile(device):
    import numba

    x = np.float32(3)
    nj.vjp(lambda x: x + 1, x, device="cpu")
    lifted = nj.lift(numba.njit(lambda x: x + x))
    with interrupted_in_llvm():
        nj.vjp(lifted, x, device=device)
    assert nj.vjp(lifted, x, device=device)[0] == 6


def test_ctrl_c_waits_for_a_gpu_kernel_to_compile(cuda, monkeypatch):
    from nnjit.backends.cuda import compile, open_device, toolkit
    from nnjit.backends.device import Settings

    @toolkit.cuda.jit
    def fill_after_ctrl_c(array):
        array[0] = 7

    device, presses, image = open_device(), Presses(), compile.image
    array, program = device.empty((1,), np.float32), device.program(Settings())
    monkeypatch.setattr(compile, "image", lambda *args: (presses(), image(*args))[1])
    with pytest.raises(KeyboardInterrupt):
        program.launch(fill_after_ctrl_c, 1, 1, array)
    assert not presses.raised_inside
    program.launch(fill_after_ctrl_c, 1, 1, array)
    program.finish()
    program.run()
    assert device.read(array) == 7


def test_the_finalizers_of_a_compiles_garbage_run_while_ctrl_c_waits():
    presses = Presses()

    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            presses()

    with pytest.raises(KeyboardInterrupt), undisturbed():
        Cycle()
    assert gc.isenabled()
    assert not presses.raised_inside


def test_a_second_ctrl_c_in_a_compile_still_cuts_short_the_block_around_it():
    with ctrl_c_delayed(), pytest.raises(KeyboardInterrupt), undisturbed():
        (presses := Presses())()
    assert not presses.raised_inside


def test_the_variants_that_ctrl_c_left_out_do_not_count_as_compiled(monkeypatch):
    from nnjit.backends.cpu import precompile, program

    def interrupt(*launch):
        raise KeyboardInterrupt

    precompiled = set()
    for module in precompile, program:
        monkeypatch.setattr(module, "compiled_variants", precompiled)
    monkeypatch.setattr(program, "bind_loaded", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mlp().predict(floats(2, 4))
    assert not precompiled


def together(*functions):
    """The results of functions that start at one moment, each in its own thread."""
    start, interval = threading.Barrier(len(functions)), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(functions)) as pool:
            return list(pool.map(lambda function: (start.wait(PATIENCE), function())[1], functions))
    finally:
        sys.setswitchinterval(interval)


def test_threads_that_need_one_kernel_compile_it_once(new_kernels):
    kernel, before = new_kernels(3), cache.statistics.copy()
    assert together(*[lambda: result_of(kernel)] * 4) == [3] * 4
    assert cache.statistics - before == {"compiled": 1}


def natively(method):
    method(out := np.empty(3, np.float32))
    return out


FIRST_USES = {
    "a model on 'auto'": lambda: mlp(device="auto").predict(floats(2, 4)),
    "a model on the CPU": lambda: mlp().predict(floats(2, 4)),
    "fit": lambda: mlp().fit(*blobs(32)).steps,
    "a function": lambda: nj.function(lambda x: x + 1)(floats(2)),
    "an op": lambda: nj.ops.relu(floats(2)),
    "a predictor": lambda: natively(lambda out: mlp(device="reference").predictor().predict(floats(4), out)),
    "an accumulator": lambda: natively(mlp(device="reference").accumulator().evaluate),
    "a native function": lambda: natively(lambda out: nj.function(lambda x: x).native(out).call(floats(3), out)),
    "a kernel's decorator": lambda: nj.kernels.njit.__name__,
}


def interrupt_each_import():
    """Try each first use until it has nothing left to import, with Ctrl-C in every import of Numba or by it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    presses = Presses()

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, name, *details):
            if name.startswith(("numba", "llvmlite", "tqdm", "nnjit.backends.cpu.kernels", "nnjit.native")):
                presses()

    sys.meta_path.insert(0, Finder())
    for name, use in FIRST_USES.items():
        while True:
            before = presses.count
            try:
                use()
            except KeyboardInterrupt:
                continue
            assert presses.count == before, f"{name} lost a Ctrl-C"
            break
    assert presses.count
    assert not presses.raised_inside


def use_from_threads():
    uses = [*FIRST_USES.values()] * 2
    for found, use in zip(together(*uses), uses, strict=True):
        np.testing.assert_array_equal(found, use())


@pytest.mark.parametrize("scenario", [interrupt_each_import, use_from_threads])
def test_in_a_new_process(scenario):
    run_python(f"from {__name__} import *\n{scenario.__name__}()", rig=False)


def test_a_pause_that_finds_the_collector_paused_leaves_it_alone(monkeypatch):
    """Another thread may resume it between the look and the pause."""
    monkeypatch.setattr(gc, "isenabled", lambda: False)
    with collection_paused():
        pass
    monkeypatch.undo()
    assert gc.isenabled()
