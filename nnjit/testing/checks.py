"""Kernels against their op's reference, and gradients against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnjit.backends.device import Settings
from nnjit.backends.reference import widened
from nnjit.compiler import new_engine, vjp
from nnjit.compiler.settings import checked_settings
from nnjit.errors import DataError
from nnjit.graph import Node, Op, Value, constant
from nnjit.ops.dispatch import as_array
from nnjit.support.options import whole_number
from nnjit.testing.cancellation import term_sizes
from nnjit.testing.comparison import (
    ROUNDED_TOLERANCE,
    assert_close,
    assert_matches_reference,
    blaming,
    devices_to_check,
    run,
    traced,
)
from nnjit.testing.maker import Case, Recipe, samples
from nnjit.transforms.autodiff import gradients
from nnjit.transforms.decompose import decomposition, has_decomposition

STEP = 1e-6  # of finite differences: in float64, both rounding and curvature then err by about 1e-10
DIRECTIONS = 2
OTHER_STEPS, NOISE_MARGIN = (0.37, 0.61, 1.7), 4  # multiples of STEP; and of the noise that they show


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
    floor: float = 1.0,
) -> None:
    """Raise `AssertionError` unless an op's kernels, decomposition and gradient agree with its reference.

    A kernel must also write all of its outputs and none of its inputs.

    Args:
        case: a `Case`, or a recipe: a function that draws one with a `Maker`.
        devices: by default the CPU and, if there is one, the GPU. One that is named must be there.
        gradient: whether to check the op's gradient, if it has one: against finite differences, and on each device.
        tolerance, floor: as in `assert_close`. Where a result cancels, the size of its terms is found for it.
        dtypes, examples: for a recipe, the dtypes to draw, and how many cases of each.
    """
    checked_settings(threads, precision)
    if tolerance is None:
        tolerance = ROUNDED_TOLERANCE.get(precision)
    count, names = whole_number("examples", examples), devices_to_check(devices)
    for each in [case] if isinstance(case, Case) else (x for dtype in dtypes for x in samples(case, dtype, count)):
        for device in names:
            with blaming(f"{each} on {device}"):
                actual = run(each, device, threads=threads, precision=precision)
                assert_matches_reference(actual, each, tolerance, floor=floor)
        if has_decomposition(each.op):
            with blaming(f"The decomposition of {each}"):
                assert_matches_reference(run_decomposed(each, "reference"), each, tolerance, floor=floor)
        if gradient and is_differentiable(type(each.op)):
            _check_gradient(each, names, tolerance, floor, threads=threads, precision=precision)


def is_differentiable(op_type: type[Op]) -> bool:
    changes_state = op_type.overwrites is not Op.overwrites
    return not changes_state and (op_type.gradient is not Op.gradient or has_decomposition(op_type))


def run_decomposed(case: Case, device: str) -> list[np.ndarray]:
    """The outputs of the op's decomposition, whatever kernels the op has."""
    graph = decomposition(traced(case.op, case.arrays).outputs[0].node)
    results = new_engine(device, Settings()).plan(graph)(*case.arrays)
    return [array.astype(value.dtype) for array, value in zip(results, graph.outputs, strict=True)]


def _check_gradient(case: Case, devices: list[str], tolerance: float | None, floor: float, **settings: Any) -> None:
    output, pullback = vjp(case.op, *case.arrays, device="reference")
    if not any(array.dtype.kind == "f" for array in _as_tuple(output)):
        return
    with blaming(str(case)):
        gradcheck(case.op, *case.arrays, floor=floor)
    cotangent = _cotangent_for(output)
    expected = pullback(cotangent)
    for device in devices:
        actual = vjp(case.op, *case.arrays, device=device, **settings)[1](cotangent)
        for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            if ours is not None and theirs is not None:
                terms = _gradient_term_size(case, _as_tuple(cotangent), position) if floor < 1 else floor
                with blaming(f"{case} on {device}, the gradient of input {position}"):
                    assert_close(ours, theirs, tolerance, floor=max(floor, min(terms, 1)))


def _gradient_term_size(case: Case, cotangents: Sequence[np.ndarray], position: int) -> float:
    def gradient(*inputs: Value) -> list[Value]:
        outputs = Node(case.op, inputs).outputs
        seeds = [constant(array, value.dtype) for array, value in zip(cotangents, outputs, strict=True)]
        return gradients(outputs, seeds, [inputs[position]])

    return term_sizes(traced(gradient, case.arrays), case.arrays)[0]


def gradcheck(
    fn: Callable[..., Any], *args: ArrayLike, device: str = "reference", tolerance: float = 1e-6, floor: float = 1.0
) -> None:
    """Raise `AssertionError` unless the gradient of `fn`, a function of `nnjit.ops`, matches finite differences.

    It works in float64, along random directions, so large arrays cost little. Keep `args` away from kinks.
    A slope may be off by `tolerance` times its size, or times `floor` if that is more: pass 0 for small gradients.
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
                assert_slope(
                    lambda moved, at=position: objective(at, moved), arrays[position], gradient, tolerance, floor
                )


def assert_slope(
    objective: Callable[..., float], point: np.ndarray, gradient: np.ndarray, tolerance: float, floor: float = 1.0
) -> None:
    """Assert that `gradient` is the gradient of `objective` at `point`.

    The error may be `tolerance` times the slope, or times `floor` if that is more. A floor below 1 is raised to the
    size of the slope's terms, and to what the finite differences can resolve, but never past 1.
    """
    if gradient.shape != point.shape:
        raise AssertionError(f"its shape is {gradient.shape}, but should be {point.shape}.")
    random = np.random.default_rng(1)
    for _ in range(DIRECTIONS):
        direction = random.standard_normal(point.shape)
        claimed, (measured, rounding) = float(np.sum(gradient * direction)), _slope(objective, point, direction, STEP)
        error = abs(claimed - measured)
        if error <= tolerance * max(floor, abs(measured), min(1.0, float(np.linalg.norm(gradient * direction)))):
            continue
        # Rounding inside the function shows as a slope that changes with the step.
        scatter = max(abs(_slope(objective, point, direction, STEP * factor)[0] - measured) for factor in OTHER_STEPS)
        if not error <= min(tolerance, NOISE_MARGIN * max(rounding, scatter)):
            raise AssertionError(f"it gives a slope of {claimed:.9g}, where finite differences give {measured:.9g}.")


def _slope(
    objective: Callable[..., float], point: np.ndarray, direction: np.ndarray, step: float
) -> tuple[float, float]:
    """The central difference along `direction`, and what one rounding of the objective would add to it."""
    above, below = (objective(np.asarray(point + each * direction)) for each in (step, -step))
    return (above - below) / (2 * step), float(np.spacing(abs(above))) / step


def weighted_sum(weights: np.ndarray, array: np.ndarray) -> float:
    """sum(weights * array), leaving out infinite elements such as masked logits, which have no slope."""
    return float(np.sum(weights * array, where=~np.isinf(array))) if array.dtype.kind == "f" else 0.0


def _as_tuple(result: Any) -> tuple[np.ndarray, ...]:
    return result if isinstance(result, tuple) else (result,)


def _cotangent_for(output: Any) -> Any:
    random = np.random.default_rng(0)
    arrays = tuple(random.standard_normal(array.shape, np.float32) for array in _as_tuple(output))
    return arrays if isinstance(output, tuple) else arrays[0]
