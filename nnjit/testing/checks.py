"""Kernels against their op's reference, and gradients against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnjit.backends.reference import widened
from nnjit.compiler import vjp
from nnjit.compiler.settings import checked_settings
from nnjit.errors import DataError
from nnjit.graph import Op
from nnjit.ops.dispatch import as_array
from nnjit.options import whole_number
from nnjit.testing.comparison import ROUNDED_TOLERANCE, assert_close, blaming, devices_to_check, run
from nnjit.testing.maker import Case, Recipe, samples

STEP = 1e-6  # of finite differences: in float64, both rounding and curvature then err by about 1e-10
DIRECTIONS = 2


def check_op(
    case: Case | Recipe,
    devices: str | Sequence[str] | None = None,
    *,
    gradient: bool = True,
    tolerance: float | None = None,
    threads: int = 2,
    precision: str = "full",
    dtypes: Sequence[DTypeLike] = ("float32", "float64"),
    examples: int = 20,
) -> None:
    """Raise `AssertionError` unless an op's kernels and gradient agree with its reference.

    A kernel must also write all of its outputs and none of its inputs.

    Args:
        case: a `Case`, or a recipe: a function that draws one with a `Maker`.
        devices: by default the CPU and, if there is one, the GPU. One that is named must be there.
        gradient: whether to check the op's gradient, if it has one: against finite differences, and on each device.
        tolerance: as in `assert_close`.
        dtypes, examples: for a recipe, the dtypes to draw, and how many cases of each.
    """
    checked_settings(threads, precision)
    if tolerance is None:
        tolerance = ROUNDED_TOLERANCE.get(precision)
    count, names = whole_number("examples", examples), devices_to_check(devices)
    for each in [case] if isinstance(case, Case) else (x for dtype in dtypes for x in samples(case, dtype, count)):
        expected = run(each, "reference")
        for device in names:
            with blaming(f"{each} on {device}"):
                actual = run(each, device, threads=threads, precision=precision)
                for ours, theirs in zip(actual, expected, strict=True):
                    assert_close(ours, theirs, tolerance)
        if gradient and type(each.op).gradient is not Op.gradient:
            _check_gradient(each, names, tolerance, threads=threads, precision=precision)


def _check_gradient(case: Case, devices: list[str], tolerance: float | None, **settings: Any) -> None:
    output, pullback = vjp(case.op, *case.arrays, device="reference")
    if not any(array.dtype.kind == "f" for array in _as_tuple(output)):
        return
    with blaming(str(case)):
        gradcheck(case.op, *case.arrays)
    cotangent = _cotangent_for(output)
    expected = pullback(cotangent)
    for device in devices:
        actual = vjp(case.op, *case.arrays, device=device, **settings)[1](cotangent)
        for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            if ours is not None and theirs is not None:
                with blaming(f"{case} on {device}, the gradient of input {position}"):
                    assert_close(ours, theirs, tolerance)


def gradcheck(fn: Callable[..., Any], *args: ArrayLike, device: str = "reference", tolerance: float = 1e-6) -> None:
    """Raise `AssertionError` unless the gradient of `fn`, a function of `nnjit.ops`, matches finite differences.

    It works in float64, along random directions, so large arrays cost little. Keep `args` away from kinks.
    """
    arrays = [widened(as_array(arg, f"argument {position}")) for position, arg in enumerate(args)]
    output, pullback = vjp(fn, *arrays, device=device)
    for name, group in (("argument", arrays), ("result", _as_tuple(output))):
        if not any(array.dtype.kind == "f" for array in group):
            raise DataError(f"There is no gradient to check, since no {name} holds floats.")
    cotangent = _cotangent_for(output)

    def objective(position: int, moved: np.ndarray) -> float:
        results, _ = vjp(fn, *arrays[:position], moved, *arrays[position + 1 :], device=device)
        return sum(map(weighted_sum, _as_tuple(cotangent), _as_tuple(results)))

    for position, gradient in enumerate(pullback(cotangent)):
        if gradient is not None:
            with blaming(f"The gradient of argument {position}"):
                assert_slope(lambda moved, at=position: objective(at, moved), arrays[position], gradient, tolerance)


def assert_slope(objective: Callable[..., float], point: np.ndarray, gradient: np.ndarray, tolerance: float) -> None:
    """Assert that `gradient` is that of `objective` at `point`."""
    if gradient.shape != point.shape:
        raise AssertionError(f"its shape is {gradient.shape}, but should be {point.shape}.")
    random = np.random.default_rng(1)
    for _ in range(DIRECTIONS):
        direction = random.standard_normal(point.shape)
        above, below = (objective(np.asarray(point + step * direction)) for step in (STEP, -STEP))
        claimed, measured = float(np.sum(gradient * direction)), (above - below) / (2 * STEP)
        if not abs(claimed - measured) <= tolerance * max(1.0, abs(measured)):
            raise AssertionError(f"it gives a slope of {claimed:.9g}, where finite differences give {measured:.9g}.")


def weighted_sum(weights: np.ndarray, array: np.ndarray) -> float:
    """Of the elements that have a slope, which infinite ones such as masked logits do not."""
    return float(np.sum(weights * array, where=~np.isinf(array))) if array.dtype.kind == "f" else 0.0


def _as_tuple(result: Any) -> tuple[np.ndarray, ...]:
    return result if isinstance(result, tuple) else (result,)


def _cotangent_for(output: Any) -> Any:
    random = np.random.default_rng(0)
    arrays = tuple(random.standard_normal(array.shape, np.float32) for array in _as_tuple(output))
    return arrays if isinstance(output, tuple) else arrays[0]
