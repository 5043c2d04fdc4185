"""Portable reductions. A kernel sees its input as (outer, reduced, inner)."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nnjit.backends import layouts
from nnjit.backends.cuda.kernels.grid import ceil_divide, launch_over, split, unravel3
from nnjit.backends.cuda.kernels.scalar import larger, smaller
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import device_function, my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat, reduction_view
from nnjit.ops.reduce import Reduce, SquaredNorm

FAN_IN = 64  # the most terms that a thread adds up, which bounds both its time and its rounding error
BUSY_THREADS = 1 << 19  # enough to fill any card


@cuda.jit
def sum_parts(x: Array, sums: Array, divisor: float) -> None:
    """`sums` is (outer, parts, inner), and the terms are dealt out to the parts in turn."""
    for index in my_share(sums.size):
        outer, part, inner = unravel3(index, sums.shape)
        total = x.dtype.type(0)
        for term in range(part, x.shape[1], sums.shape[1]):
            total += x[outer, term, inner]
        sums[outer, part, inner] = total / divisor


def add_up(program: CudaProgram, x: Array, output: Array, divisor: int = 1) -> None:
    """output = x.sum(1) / divisor, as a tree with a launch for each level."""
    outer, terms, inner = x.shape
    if terms <= FAN_IN:
        launch_over(program, sum_parts, output.size, x, output.reshape(outer, 1, inner), x.dtype.type(divisor))
        return
    sums = program.scratch((outer, ceil_divide(terms, FAN_IN), inner), x.dtype)
    launch_over(program, sum_parts, sums.size, x, sums, x.dtype.type(1))
    add_up(program, sums, output, divisor)


@contextlib.contextmanager
def summed_in_parts(program: CudaProgram, output: Array, terms: int) -> Iterator[Array]:
    """An array (parts, *output.shape) for a launch to fill, which is then added up into `output`.

    It has several parts where the sums are long, and a thread for each would leave the card idle.
    """
    parts = min(math.isqrt(terms), terms // FAN_IN, BUSY_THREADS // output.size)
    if parts <= 1:
        yield output[None]
        return
    sums = program.scratch((parts, *output.shape), output.dtype)
    yield sums
    add_up(program, sums.reshape(1, parts, output.size), output)


@device_function
def beats(value: float, best: float) -> bool:
    """Whether a later value replaces the maximum so far. The first NaN beats everything."""
    return best == best and not value <= best


@cuda.jit
def first_maxima(x: Array, output: Array) -> None:
    for index in my_share(output.size):
        outer, inner = split(index, output.shape[1])
        winner, best = 0, x[outer, 0, inner]
        for term in range(1, x.shape[1]):
            value = x[outer, term, inner]
            if beats(value, best):
                winner, best = term, value
        output[outer, inner] = winner


def _combining(combine: Callable[[Any, Any], Any]) -> Any:
    combine = device_function(combine)

    @cuda.jit
    def combine_parts(x: Array, results: Array, identity: Any) -> None:
        """As `sum_parts`, for reductions that round nothing."""
        for index in my_share(results.size):
            outer, part, inner = unravel3(index, results.shape)
            result = identity
            for term in range(part, x.shape[1], results.shape[1]):
                result = combine(result, x[outer, term, inner])
            results[outer, part, inner] = result

    return combine_parts


COMBINE_PARTS = {
    "sum": _combining(lambda a, b: a + b),
    "max": _combining(larger),
    "min": _combining(smaller),
}


def _combine(program: CudaProgram, op: Reduce, x: Array, output: Array) -> None:
    outer, terms, inner = x.shape
    parts = ceil_divide(terms, FAN_IN)
    results = program.scratch((outer, parts, inner), x.dtype) if parts > 1 else output.reshape(outer, 1, inner)
    launch_over(program, COMBINE_PARTS[op.kind], results.size, x, results, op.identity(x.dtype))
    if parts > 1:
        _combine(program, op, results, output)


@kernel(Reduce, "cuda", layouts=layouts.reducing)
def portable_reduce(program: CudaProgram, call: Call) -> None:
    x, output = reduction_view(call)
    if call.op.kind == "argmax":
        launch_over(program, first_maxima, output.size, x, output)
    elif call.op.kind in ("max", "min") or x.dtype.kind != "f":
        _combine(program, call.op, x, output)
    else:
        add_up(program, x, output, x.shape[1] if call.op.kind == "mean" else 1)


@cuda.jit
def sum_squares(x: Array, scale: float, sums: Array) -> None:
    for part in my_share(sums.size):
        total = x.dtype.type(0)
        for index in range(part, x.size, sums.size):
            term = scale * x[np.uint64(index)]
            total += term * term
        sums[part] = total


@kernel(SquaredNorm, "cuda", layouts=layouts.any_input)
def portable_squared_norm(program: CudaProgram, call: Call) -> None:
    bounds = np.cumsum([0, *(ceil_divide(x.size, FAN_IN) for x in call.inputs)]).tolist()
    sums = program.scratch((bounds[-1],), call.output.dtype)
    scales = map(sums.dtype.type, call.op.scales(len(call.inputs)))
    for x, scale, (start, stop) in zip(call.inputs, scales, itertools.pairwise(bounds), strict=True):
        launch_over(program, sum_squares, stop - start, flat(x), scale, sums[start:stop])
    add_up(program, sums.reshape(1, sums.size, 1), call.output)
