"""Equipment that tests the CUDA back end with no GPU. docs/gpu-testing.md explains it."""

import collections
import contextlib
import importlib.util
import math
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from .machine import counters, settings, traces
from .wheels import WHEELS, wheel_tool

__all__ = [
    "Record",
    "check_compiles",
    "configured",
    "counters",
    "counting",
    "install",
    "install_driver",
    "installed",
    "recording",
    "reversed_threads",
    "run_python",
    "settings",
    "tracing",
    "unavailable",
]

_installed = False
_recordings = []


class Record(NamedTuple):
    """A kernel as the back end launched it."""

    kernel: Any
    signature: tuple
    threads: int  # in a block
    shared: int = 0  # bytes of dynamic shared memory

    def __repr__(self):
        return f"{self.kernel.__name__}({', '.join(map(str, self.signature))})"


def unavailable(tools=WHEELS):
    """Why the rig cannot work here, as a reason to skip, or None if it can. Only the compile gate needs `tools`."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return "the GPU test rig needs x86-64 or aarch64 Linux"
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
        return "the GPU test rig cannot work while NUMBA_ENABLE_CUDASIM is set"
    if not shutil.which("cc"):
        return "the GPU test rig needs a C compiler named cc"
    if not (importlib.util.find_spec("numba_cuda") and all(map(wheel_tool, tools))):
        return 'the GPU test rig needs numba-cuda, ptxas and nvdisasm: pip install ".[test]"'
    return None


def installed():
    return _installed


def install_driver():
    """The stand-in driver alone, which needs only cuda-bindings. It shows two GPUs, but cannot run a kernel."""
    from . import driver, entry_points  # noqa: F401 (`driver` registers its calls)

    entry_points.install()


def install():
    """Give this process two pretend GPUs. Call it before anything touches CUDA."""
    global _installed
    if _installed:
        return
    if reason := unavailable(tools=()):
        raise RuntimeError(reason)
    install_driver()  # numba-cuda looks for the driver as it is imported

    from nnjit.backends.cuda import arguments, compile  # first, as they make `numba.cuda` numba-cuda's
    from nnjit.backends.cuda.driver import DriverContext

    from . import emulator, instrument

    instrument.install()
    prepare = DriverContext.prepare

    def record_and_prepare(context, launch):
        signature = tuple(map(arguments.numba_type, launch.args))
        record = Record(launch.kernel, signature, math.prod(launch.block), launch.shared)
        for records in _recordings:
            if record not in records:
                records.append(record)
        return prepare(context, launch)

    DriverContext.prepare = record_and_prepare
    compile.real_image, compile.image = compile.image, emulator.image
    _installed = True


@contextlib.contextmanager
def configured(**changes):
    """Change fields of `machine.Settings` for a while."""
    before = {name: getattr(settings, name) for name in changes}
    vars(settings).update(changes)
    try:
        yield
    finally:
        vars(settings).update(before)


def reversed_threads(reverse=True):
    """Run blocks, warps and lanes from last to first. A missing barrier often shows in only one order."""
    return configured(reverse_threads=reverse)


@contextlib.contextmanager
def counting():
    """Gives a `Counter`, which after the block holds what the driver did within it."""
    before, during = counters.copy(), collections.Counter()
    try:
        yield during
    finally:
        during.update(counters - before)


@contextlib.contextmanager
def recording():
    """Gives a list that gains a `Record` for each distinct launch that is added to a program."""
    records = []
    _recordings.append(records)
    try:
        yield records
    finally:
        _recordings[:] = [other for other in _recordings if other is not records]


@contextlib.contextmanager
def tracing(name):
    """Gives a dict that gains `traffic.by_line` for each run of the kernel of this name, in a program made within."""
    from nnjit.backends.cuda import open_device

    with (
        mock.patch.dict(traces, {name: collections.defaultdict(collections.Counter)}),
        mock.patch.object(open_device().context, "_functions", {}),  # so that it is loaded anew
    ):
        yield traces[name]


def check_compiles(record, capability, *, tensor_cores=False, allow_float64=False):
    """The compile gate: raises `AssertionError`, or returns a `compile_gate.Report`."""
    from . import compile_gate

    return compile_gate.check(record, capability, tensor_cores=tensor_cores, allow_float64=allow_float64)


def run_python(code, *, rig=True, **environment):
    """Run code in a new interpreter, which has the rig unless `rig` is false, and return what it prints."""
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})\n"
    if rig:
        prelude += f"import {__name__} as gpu_rig; gpu_rig.install()\n"
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run([sys.executable, "-c", prelude + code], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise AssertionError(f"The process ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout
