"""Batch normalisation, over arrays seen as (rows, channels)."""

import functools
from collections.abc import Callable
from typing import Any

from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.kernels.epilogue import Finish, finishing
from nnjit.backends.cuda.kernels.grid import ceil_divide, launch_over, split
from nnjit.backends.cuda.kernels.parts import Parts, complete, hand_in, launch_sums, my_terms
from nnjit.backends.cuda.kernels.scalar import sqrt
from nnjit.backends.cuda.kernels.team import Team, my_place, team_sum
from nnjit.backends.cuda.kernels.vectors import ACCESSES, lanes_for
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS, device_function, my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.layouts import channels_last
from nnjit.backends.registry import Call, any_formula, kernel
from nnjit.backends.strides import as_rows
from nnjit.ops.norm import BatchNorm, BatchNormInputGradient, BatchNormWeightGradients, Moments, Spread

ROWS_EACH = 8  # for a thread, which works out its channels' factors once for all of them


@device_function
def _spread_from(distances: Any, squares: Any, count: Any, zero: Any) -> tuple[Any, Any]:
    """The offset and the variance, from the sums of the distances to the center and of their squares."""
    offset = distances / count
    variance = squares / count - offset * offset
    return offset, zero if variance < zero else variance


@cuda.jit
def spread(team: Team, parts: Parts, x: Array, center: Array, offset: Array, variance: Array) -> None:
    _, rows, channel = my_terms(team, parts)
    zero, count, sums = x.dtype.type(0), x.dtype.type(len(x)), cuda.local.array(2, x.dtype)
    sums[0] = sums[1] = zero
    for row in rows:
        distance = x[row, channel] - center[channel]
        sums[0] += distance
        sums[1] += distance * distance
    if complete(team, parts, sums):
        offset[channel], variance[channel] = _spread_from(sums[0], sums[1], count, zero)


@kernel(Spread, "cuda", layouts=channels_last)
def team_spread(program: CudaProgram, call: Call) -> None:
    x, *vectors = as_rows(call)
    launch_sums(program, spread, (1, *x.shape), 2, x.dtype, x, *vectors)


@device_function
def _rows_in(parts: Parts, part: int, like: Array) -> Any:
    return like.dtype.type(min(max(parts.terms - part * parts.run, 0), parts.run))


@cuda.jit
def moments(team: Team, parts: Parts, x: Array, center: Array, offset: Array, variance: Array) -> None:
    """Each block reads its rows twice, the second time from cache, for their mean and the distances from it.

    The last block then moves those sums to a common center.
    """
    exchange, count = cuda.shared.array(THREADS, x.dtype), parts.sums.shape[1]
    (task, rank, _), (outer, rows, channel) = my_place(team, x.shape[1]), my_terms(team, parts)
    zero, all_rows, is_inside = x.dtype.type(0), x.dtype.type(len(x)), outer == 0 and channel < x.shape[1]
    near = first = second = zero
    for row in rows:
        near += x[row, channel]
    near = team_sum(team, near, exchange) / max(_rows_in(parts, task, x), x.dtype.type(1))
    for row in rows:
        distance = x[row, channel] - near
        first, second = first + distance, second + distance * distance
    first, second = team_sum(team, first, exchange), team_sum(team, second, exchange)
    if count > 1:
        if not hand_in(team, parts, (near, first, second)):
            return
        near = first = second = zero
        own, handed = range(rank, count if is_inside else 0, team.depth), parts.sums[0]
        for part in own:
            near += handed[part, 0, channel] * _rows_in(parts, part, x)
        near = team_sum(team, near, exchange) / all_rows
        for part in own:
            shift, before = handed[part, 0, channel] - near, handed[part, 1, channel]
            after = before + shift * _rows_in(parts, part, x)
            first, second = first + after, second + (handed[part, 2, channel] + shift * (before + after))
        first, second = team_sum(team, first, exchange), team_sum(team, second, exchange)
    if is_inside and rank == 0:
        center[channel] = near
        offset[channel], variance[channel] = _spread_from(first, second, all_rows, zero)


@kernel(Moments, "cuda", layouts=channels_last)
def team_moments(program: CudaProgram, call: Call) -> None:
    x, *vectors = as_rows(call)
    launch_sums(program, moments, (1, *x.shape), 3, x.dtype, x, *vectors)


@cuda.jit
def weight_gradients(team: Team, parts: Parts, cotangent: Array, x: Array, vectors: tuple, eps: float) -> None:
    center, offset, variance, dweight, dbias = vectors
    _, rows, channel = my_terms(team, parts)
    sums = cuda.local.array(2, x.dtype)
    sums[0] = sums[1] = 0
    for row in rows:
        sums[0] += cotangent[row, channel]
        sums[1] += cotangent[row, channel] * (x[row, channel] - center[channel] - offset[channel])
    if complete(team, parts, sums):
        dweight[channel], dbias[channel] = sums[1] / sqrt(variance[channel] + eps), sums[0]


@kernel(BatchNormWeightGradients, "cuda", layouts=channels_last)
def team_batch_norm_weight_gradients(program: CudaProgram, call: Call) -> None:
    cotangent, x, *vectors = as_rows(call)
    eps = x.dtype.type(call.op.eps)
    launch_sums(program, weight_gradients, (1, *x.shape), 2, x.dtype, cotangent, x, tuple(vectors), eps)


def _launch(program: CudaProgram, call: Call, kernel_for: Callable[[int, Finish], Kernel], *args: Any) -> None:
    """Launch `kernel(*args, output, spacing, extras)`, where threads share out the first `spacing` elements."""
    *_, output = arrays = as_rows(call)
    lanes, (finish, extras) = lanes_for(program, *arrays), finishing(call.epilogue, output.dtype)
    spacing = ceil_divide(len(output), ROWS_EACH) * output.shape[1]
    launch_over(program, kernel_for(lanes, finish), spacing // lanes, *args, output.reshape(-1), spacing, extras)


@functools.cache
def _normalize_kernel(lanes: int, finish: Finish) -> Kernel:
    load, store = ACCESSES[lanes]

    @cuda.jit
    def normalize(x: Array, vectors: tuple, eps: float, y: Array, spacing: int, extras: tuple) -> None:
        scale, results = cuda.local.array(lanes, y.dtype), cuda.local.array(lanes, y.dtype)
        for vector in my_share(spacing // lanes):
            channel = split(vector * lanes, len(vectors[0]))[1]
            center, offset, variance = load(vectors[0], channel), load(vectors[1], channel), load(vectors[2], channel)
            weight, bias = load(vectors[3], channel), load(vectors[4], channel)
            for i in range(lanes):
                scale[i] = weight[i] / sqrt(variance[i] + eps)
            for place in range(vector * lanes, y.size, spacing):
                values = load(x, place)
                for i in range(lanes):
                    results[i] = finish((values[i] - center[i] - offset[i]) * scale[i] + bias[i], place + i, extras)
                store(y, place, results)

    return normalize


@kernel(BatchNorm, "cuda", layouts=channels_last, fuses=any_formula)
def vector_batch_norm(program: CudaProgram, call: Call) -> None:
    x, *vectors, _ = as_rows(call)
    _launch(program, call, _normalize_kernel, x.reshape(-1), tuple(vectors), x.dtype.type(call.op.eps))


@functools.cache
def _input_gradient_kernel(lanes: int, finish: Finish) -> Kernel:
    load, store = ACCESSES[lanes]

    @cuda.jit
    def input_gradient(
        cotangent: Array, x: Array, vectors: tuple, eps: float, rows: float, dx: Array, spacing: int, extras: tuple
    ) -> None:
        own = cuda.local.array((4, lanes), dx.dtype)
        slope, level, scale, results = own[0], own[1], own[2], own[3]
        for vector in my_share(spacing // lanes):
            channel = split(vector * lanes, len(vectors[0]))[1]
            center, offset, variance = load(vectors[0], channel), load(vectors[1], channel), load(vectors[2], channel)
            weight, dweight, dbias = load(vectors[3], channel), load(vectors[4], channel), load(vectors[5], channel)
            for i in range(lanes):
                std = sqrt(variance[i] + eps)
                slope[i], level[i], scale[i] = dweight[i] / (std * rows), dbias[i] / rows, weight[i] / std
            for place in range(vector * lanes, dx.size, spacing):
                values, cotangents = load(x, place), load(cotangent, place)
                for i in range(lanes):
                    explained = (values[i] - center[i] - offset[i]) * slope[i] + level[i]
                    results[i] = finish((cotangents[i] - explained) * scale[i], place + i, extras)
                store(dx, place, results)

    return input_gradient


@kernel(BatchNormInputGradient, "cuda", layouts=channels_last, fuses=any_formula)
def vector_batch_norm_input_gradient(program: CudaProgram, call: Call) -> None:
    cotangent, x, *vectors, _ = as_rows(call)
    eps, rows = x.dtype.type(call.op.eps), x.dtype.type(len(x))
    _launch(program, call, _input_gradient_kernel, cotangent.reshape(-1), x.reshape(-1), tuple(vectors), eps, rows)
