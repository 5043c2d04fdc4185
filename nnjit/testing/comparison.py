"""Running one case on one device, and comparing results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device
from nnjit.backends.layouts import natural
from nnjit.compiler import new_engine
from nnjit.compiler.passes.place import Location
from nnjit.compiler.plan import Plan
from nnjit.compiler.store import STORE
from nnjit.errors import DeviceError
from nnjit.graph import Graph, Node, Ref, Spec, Value, placeholder
from nnjit.graph.trace import tracing
from nnjit.testing.cancellation import term_sizes
from nnjit.testing.maker import Case

# The error allowed, as a share of the largest expected value: 32 roundings for sums of up to thousands of terms.
TOLERANCE = {np.dtype(dtype): 32 * float(np.finfo(dtype).eps) for dtype in (np.float32, np.float64)}
ROUNDED_TOLERANCE = {"tf32": 4 * 2.0**-11, "bf16": 4 * 2.0**-8}  # each factor is rounded to 11 bits, or to 8


def assert_close(
    actual: np.ndarray, expected: ArrayLike, tolerance: float | None = None, *, floor: float = 1.0
) -> None:
    """Floats may differ by `tolerance` times the largest expected value, or times `floor` if that is more.

    The default is 32 roundings of `actual`'s dtype. NaN, infinities and what is not a float must match exactly.
    With `floor=0` small values are held to as many digits as large ones. For a sum that cancels, pass its terms' size.
    """
    expected = np.asarray(expected)
    if actual.shape != expected.shape:
        raise AssertionError(f"Expected the shape {expected.shape}, but got {actual.shape}.")
    if actual.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, strict=True)
        return
    share = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * max(largest(expected), floor))


def largest(array: ArrayLike) -> float:
    """The largest magnitude among the finite elements, or 0 if there is none."""
    array = np.asarray(array)
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Say what a failed comparison was about."""
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{culprit}: {str(error).strip()}") from None


def devices_to_check(devices: str | Sequence[str] | None) -> list[str]:
    """The devices named, or else the CPU and, if there is one, the GPU."""
    if devices is not None:
        return [devices] if isinstance(devices, str) else list(devices)
    try:
        return ["cpu", open_device("cuda").name]
    except DeviceError:
        return ["cpu"]


def run(case: Case, device: str, **settings: Any) -> list[np.ndarray]:
    """The outputs of `case.op`. What it overwrites is passed in variables, and the rest as inputs.

    The outputs start out poisoned, and the inputs must come through unchanged.
    """
    engine = new_engine(device, Settings(**settings))
    overwritten = set(case.op.overwrites(len(case.arrays)).values())
    values: list[Value] = []
    inputs: dict[Value, np.ndarray] = {}
    for position, array in enumerate(case.arrays):
        spec = Spec(array.shape, array.dtype)
        if position in overwritten:
            variable = Ref(str(position), spec)
            STORE.create(variable, Location(device, natural(array.ndim)), array)
            values.append(variable())
        else:
            values.append(placeholder(spec))
            inputs[values[-1]] = array
    outputs = Node(case.op, values).outputs
    plan = engine.plan(Graph(inputs, [*outputs, *inputs]))
    if isinstance(plan, Plan):
        plan.poison()
    results = plan(*inputs.values())
    for position, (after, before) in enumerate(zip(results[len(outputs) :], inputs.values(), strict=True)):
        if not np.array_equal(after, before, equal_nan=True):
            raise AssertionError(f"Input {position} was written to.")
    return results[: len(outputs)]


def assert_matches_reference(
    actual: Sequence[np.ndarray], case: Case, tolerance: float | None = None, *, floor: float = 1.0
) -> None:
    """Assert that `actual` are the outputs of the case. One that cancels is held to the size of its terms."""
    for position, (ours, theirs) in enumerate(zip(actual, run(case, "reference"), strict=True)):
        try:
            assert_close(ours, theirs, tolerance, floor=floor)
        except AssertionError:
            if floor >= 1 or ours.dtype.kind != "f":
                raise
            terms = term_sizes(traced(case.op, case.arrays), case.arrays)[position]
            assert_close(ours, theirs, tolerance, floor=max(floor, min(terms, 1)))  # never looser than the default


def traced(function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> Graph:
    """The graph of a function that gives one value or a sequence of them, for arguments like `arrays`."""
    with tracing() as trace:
        inputs = [placeholder(Spec(array.shape, array.dtype)) for array in arrays]
        outputs = function(*inputs)
    return Graph(inputs, [outputs] if isinstance(outputs, Value) else outputs, trace.effects)
