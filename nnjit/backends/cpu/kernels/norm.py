"""Batch normalisation over arrays seen as (rows, channels).

A kernel takes a block of rows at a time and, within it, a vector of channels, whose statistics stay in registers.
"""

from collections.abc import Callable, Iterator

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import select
from nnjit.backends.cpu.kernels.elementwise import epilogue
from nnjit.backends.cpu.kernels.reduce import ROW_BLOCK, ROWS_A_PARTIAL, sum_axis
from nnjit.backends.cpu.program import CACHED_BYTES, CpuProgram, Launch, chunks, streaming
from nnjit.backends.cpu.simd import filled, lanes_of, load, load_ahead, store, store_ahead
from nnjit.backends.layouts import channels_last
from nnjit.backends.registry import Call, any_formula, kernel
from nnjit.backends.strides import as_rows
from nnjit.ops.norm import BatchNorm, BatchNormInputGradient, BatchNormWeightGradients, Moments, Spread

Mean = tuple[np.ndarray, np.ndarray]  # center and offset


@njit
def sum_moments(factors: np.ndarray, x: np.ndarray, mean: Mean, squares: bool, sums: np.ndarray) -> None:
    """sums = (the sum of f, the sum of f * (x - mean)), where f is `factors`, or with `squares` x - mean."""
    rows, channels = x.shape
    for start in range(0, max(rows, 1), ROW_BLOCK):
        for channel in range(0, channels, lanes_of(x)):
            count = channels - channel
            center, offset = load(mean[0], channel, count), load(mean[1], channel, count)
            first = second = filled(x, 0)
            for row in range(start, min(start + ROW_BLOCK, rows)):
                distance = load_ahead(x, row * channels + channel, count) - center - offset
                factor = distance if squares else load_ahead(factors, row * channels + channel, count)
                first, second = first + factor, second + factor * distance
            if start:
                first, second = first + load(sums, channel, count), second + load(sums, channels + channel, count)
            store(sums, channel, count, first)
            store(sums, channels + channel, count, second)


@njit
def totals(partials: np.ndarray, channel: int) -> tuple[float, float]:
    first = second = 0.0
    for part in range(len(partials)):
        first, second = first + partials[part, 0, channel], second + partials[part, 1, channel]
    return first, second


@njit
def finish_spread(partials: np.ndarray, rows: int, offset: np.ndarray, variance: np.ndarray) -> None:
    for channel in range(len(offset)):
        first, second = totals(partials, channel)
        spread = second / rows - (first / rows) * (first / rows)
        offset[channel], variance[channel] = first / rows, select(spread < 0, 0.0, spread)


@njit
def finish_gradients(
    partials: np.ndarray, variance: np.ndarray, eps: float, dweight: np.ndarray, dbias: np.ndarray
) -> None:
    for channel in range(len(dbias)):
        first, second = totals(partials, channel)
        dweight[channel], dbias[channel] = second / np.sqrt(variance[channel] + eps), first


def _pieces(program: CpuProgram, x: np.ndarray, nanoseconds: float) -> list[list[slice]]:
    """Each thread's rows, a cacheful at a time. The last come first, since the kernel before has left them in cache."""
    at_once = min(ROWS_A_PARTIAL, max(ROW_BLOCK, CACHED_BYTES // (x.shape[1] * x.itemsize)))
    return [chunks(part, at_once)[::-1] for part in program.split(len(x), nanoseconds)]


def _partial_sums(program: CpuProgram, factors: np.ndarray, x: np.ndarray, mean: Mean, squares: bool) -> np.ndarray:
    shards = _pieces(program, x, streaming(factors, x))
    partials = program.scratch((sum(map(len, shards)), 2, x.shape[1]), x.dtype)
    sums = iter(partials)
    program.launch_shards(
        [(sum_moments, factors[rows], x[rows], mean, squares, next(sums)) for rows in shard] for shard in shards
    )
    return partials


@njit
def finish_moments(partials: np.ndarray, centers: np.ndarray, counts: np.ndarray, results: tuple) -> None:
    """Move each part's sums from its own center to that of all."""
    (center, offset, variance), rows = results, 0
    for count in counts:
        rows += count
    for channel in range(len(center)):
        mean = first = second = 0.0
        for part in range(len(counts)):
            mean += counts[part] / rows * centers[part, channel]
        center[channel] = mean
        for part in range(len(counts)):
            shift, own = np.float64(centers[part, channel]) - center[channel], partials[part, 0, channel]
            first += own + counts[part] * shift
            second += partials[part, 1, channel] + shift * (2 * own + counts[part] * shift)
        spread = second / rows - (first / rows) * (first / rows)
        offset[channel], variance[channel] = first / rows, select(spread < 0, 0.0, spread)


@kernel(Moments, "cpu", layouts=channels_last)
def vector_moments(program: CpuProgram, call: Call) -> None:
    """A part of the rows is read twice while it is in cache: for its own mean, and for its spread about that."""
    x, *results = as_rows(call)
    shards, channels = _pieces(program, x, streaming(x, x)), x.shape[1]
    counts = np.array([rows.stop - rows.start for shard in shards for rows in shard])
    partials, centers = (program.scratch((len(counts), n, channels), x.dtype) for n in (2, 1))
    places, zeros = zip(partials, centers, strict=True), program.constant(np.zeros(channels, x.dtype))

    def shard(pieces: list[slice]) -> Iterator[Launch]:
        for rows in pieces:
            sums, center = next(places)
            yield sum_axis, x[np.newaxis, rows], center, (0, channels), len(x[rows])
            yield sum_moments, x[rows], x[rows], (center[0], zeros), True, sums

    program.launch_shards(map(shard, shards))
    program.launch(finish_moments, partials, centers[:, 0], counts, tuple(results))


@kernel(Spread, "cpu", layouts=channels_last)
def vector_spread(program: CpuProgram, call: Call) -> None:
    x, center, offset, variance = as_rows(call)
    partials = _partial_sums(program, x, x, (center, program.constant(np.zeros_like(center))), squares=True)
    program.launch(finish_spread, partials, len(x), offset, variance)


@kernel(BatchNormWeightGradients, "cpu", layouts=channels_last)
def vector_batch_norm_weight_gradients(program: CpuProgram, call: Call) -> None:
    cotangent, x, center, offset, variance, dweight, dbias = as_rows(call)
    partials = _partial_sums(program, cotangent, x, (center, offset), squares=False)
    program.launch(finish_gradients, partials, variance, call.op.eps, dweight, dbias)


@njit
def divide_by_std(vector: np.ndarray, variance: np.ndarray, eps: float, count: int, quotient: np.ndarray) -> None:
    for channel in range(len(vector)):
        quotient[channel] = vector[channel] / (np.sqrt(variance[channel] + eps) * count)


def _over_std(program: CpuProgram, vector: np.ndarray, variance: np.ndarray, eps: float, count: int = 1) -> np.ndarray:
    quotient = program.scratch(vector.shape, vector.dtype)
    program.launch(divide_by_std, vector, variance, eps, count, quotient)
    return quotient


def launch_by_rows(program: CpuProgram, call: Call, launch: Callable[[slice], Launch], cost: float) -> None:
    """Each thread takes its rows a cacheful at a time, and applies the epilogue while they are there."""
    width = call.stored[-1].shape[-1]

    def shard(part: slice) -> Iterator[Launch]:
        for rows in chunks(part, max(1, CACHED_BYTES // (width * call.output.itemsize))):
            yield launch(rows)
            yield from epilogue(call, slice(rows.start * width, rows.stop * width))

    program.launch_shards(map(shard, program.split(call.output.size // width, cost)))


@njit
def normalize_rows(x: np.ndarray, mean: Mean, scales: np.ndarray, biases: np.ndarray, y: np.ndarray) -> None:
    rows, channels = x.shape
    for start in range(0, rows, ROW_BLOCK):
        for channel in range(0, channels, lanes_of(x)):
            count = channels - channel
            center, offset = load(mean[0], channel, count), load(mean[1], channel, count)
            scale, bias = load(scales, channel, count), load(biases, channel, count)
            for row in range(start, min(start + ROW_BLOCK, rows)):
                at = row * channels + channel
                store_ahead(y, at, count, (load_ahead(x, at, count) - center - offset) * scale + bias)


@kernel(BatchNorm, "cpu", layouts=channels_last, fuses=any_formula)
def vector_batch_norm(program: CpuProgram, call: Call) -> None:
    x, center, offset, variance, weight, bias, y = as_rows(call)
    vectors = (center, offset), _over_std(program, weight, variance, call.op.eps), bias
    launch_by_rows(program, call, lambda rows: (normalize_rows, x[rows], *vectors, y[rows]), streaming(x, y))


@njit
def input_gradient_rows(cotangent: np.ndarray, x: np.ndarray, mean: Mean, terms: tuple, dx: np.ndarray) -> None:
    """Take from `cotangent` its mean and its slope along x, which normalising would cancel, and scale the rest."""
    rows, channels = x.shape
    scales, slopes, dbias, share = terms
    for start in range(0, rows, ROW_BLOCK):
        for channel in range(0, channels, lanes_of(x)):
            count = channels - channel
            center, offset = load(mean[0], channel, count), load(mean[1], channel, count)
            scale, slope = load(scales, channel, count), load(slopes, channel, count)
            level = load(dbias, channel, count) * filled(x, share)
            for row in range(start, min(start + ROW_BLOCK, rows)):
                at = row * channels + channel
                explained = (load_ahead(x, at, count) - center - offset) * slope + level
                store(dx, at, count, (load_ahead(cotangent, at, count) - explained) * scale)


@kernel(BatchNormInputGradient, "cpu", layouts=channels_last, fuses=any_formula, reuses=lambda op: [0, 1])
def vector_batch_norm_input_gradient(program: CpuProgram, call: Call) -> None:
    cotangent, x, center, offset, variance, weight, dweight, dbias, dx = as_rows(call)
    scales = _over_std(program, weight, variance, call.op.eps)
    slopes = _over_std(program, dweight, variance, call.op.eps, len(x))
    vectors, cost = ((center, offset), (scales, slopes, dbias, 1 / len(x))), streaming(cotangent, x, dx)
    launch_by_rows(
        program, call, lambda rows: (input_gradient_rows, cotangent[rows], x[rows], *vectors, dx[rows]), cost
    )
