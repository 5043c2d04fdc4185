"""`python -m nnjit check`: what is installed, and whether every kernel gives the right answer on this machine."""

import itertools
import platform
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import nnjit
from nnjit import ops
from nnjit.backends.cuda import stack
from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device
from nnjit.backends.registry import CHAINS
from nnjit.compiler import new_engine
from nnjit.compiler.passes.place import Location
from nnjit.compiler.settings import usable_cores
from nnjit.compiler.store import STORE
from nnjit.errors import DeviceError
from nnjit.graph import Commit, Graph, Ref, Spec, constant
from nnjit.ops.elementwise import update
from nnjit.testing import assert_close, check_op
from nnjit.testing.entries import Entry
from nnjit.testing.maker import samples
from nnjit.testing.table import ROWS
from nnjit.transforms.autodiff import gradients

__all__ = ["main"]

DTYPES = ("float32", "float64")
CASES, DRAWS = 6, 60  # for each kernel and dtype, how many cases to run, and how many to look through for them
REPLAYS = 20
DECLINED = "skipped: it declines every case on this device"


def main() -> int:
    """Print the report. The exit status is 1 if any check fails. Having no GPU is not a failure."""
    print(f"nnjit {nnjit.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(versions())
    outcomes = []
    for device in _devices():
        for name, check in checks(device):
            outcomes.append(_passes(name, check))
    failed = outcomes.count(False)
    print(f"\n{failed} of {len(outcomes)} checks FAILED." if failed else f"\nNo check failed, of {len(outcomes)}.")
    return 1 if failed else 0


def versions(*others: str) -> str:
    """The versions of the packages that nnjit compiles with, and of `others`."""
    return stack.listed(*stack.PACKAGES, *others)


def _devices() -> Iterator[str]:
    """Each device that opens, after a heading that describes it."""
    from nnjit.backends.cpu import host

    print(f"\ncpu: {host.CPU_NAME}, {host.VECTOR_UNIT.name}, {usable_cores()} usable cores")
    yield "cpu"
    for index in itertools.count():
        try:
            gpu = open_device(f"cuda:{index}")
        except DeviceError as error:
            if index == 0:
                print(f"\ncuda: not checked. {error}")
            return
        print(f"\n{gpu.name}: {describe_gpu(gpu)}")
        yield gpu.name


def describe_gpu(gpu: Any) -> str:
    major, minor = gpu.compute_capability
    size = f"{gpu.multiprocessors} multiprocessors, {gpu.free_bytes() / 2**30:.1f} GiB free"
    return f"{gpu.product_name}, compute capability {major}.{minor}, {size}"


def checks(device: str, cases: int = CASES) -> Iterator[tuple[str, Callable[[], str]]]:
    """The name of each check of a device, and a function that raises if it fails, or else says what it covered."""
    kind = open_device(device).kind
    for op_type in ROWS:
        for kernel in CHAINS[op_type, kind]:
            yield f"{op_type.__name__}: {kernel.name}", partial(_check_kernel, Entry(op_type, kernel, device), cases)
    yield "graph replay" if kind == "cuda" else "repeated plan", partial(_check_replay, device)


def _passes(name: str, check: Callable[[], str]) -> bool:
    print(f"  {name:64} ", end="", flush=True)  # first, so that a crash shows its culprit
    try:
        print(check())
    except Exception as error:  # the rest of the report is still wanted
        print("FAILED", *f"{type(error).__name__}: {error}".splitlines(), sep="\n      ")
        return False
    return True


def _check_kernel(entry: Entry, cases: int) -> str:
    few = getattr(open_device(entry.device), "simulated", False)
    done = {}
    for dtype in DTYPES:
        drawn = samples(ROWS[entry.op_type], dtype, DRAWS, few)
        for case in itertools.islice(filter(entry.precisions_for, drawn), cases):
            for precision in entry.precisions_for(case):
                with entry.alone():
                    check_op(case, entry.device, gradient=False, precision=precision)
                done[dtype if precision == "full" else precision] = True
    return f"ok in {', '.join(done)}" if done else DECLINED


def _check_replay(device: str) -> str:
    actual, expected = _descended(device), _descended("reference")
    assert_close(actual, expected)
    return f"ok over {REPLAYS} training steps"


def _descended(device: str) -> np.ndarray:
    """A layer's weights after steps of gradient descent that are recorded once and then replayed."""
    random, engine = np.random.default_rng(0), new_engine(device, Settings(threads=2))
    x, weight = (Ref(name, Spec(shape, "float32")) for name, shape in (("x", (5, 4)), ("weight", (3, 4))))
    for variable in x, weight:
        STORE.create(variable, Location(device, (0, 1)), random.standard_normal(variable.spec.shape, np.float32))
    weights = weight()
    y = ops.tanh(ops.linear(x(), weights))
    [gradient] = gradients([y], [constant(random.standard_normal(y.shape), y.dtype)], [weights])
    step = update(lambda gradient, weight: weight - 0.02 * gradient, [], [gradient, weights], name="descent")
    engine.plan(Graph([], [], [Commit(weight)(step.output).node])).repeat(REPLAYS)
    return STORE.read(weight)
