"""Portable batch normalisation, over arrays seen as (rows, channels)."""

from nnjit.backends.cuda.kernels.grid import ceil_divide, launch_over, my_share, split
from nnjit.backends.cuda.kernels.reduce import FAN_IN, add_up
from nnjit.backends.cuda.kernels.scalar import NAMES
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.layouts import channels_last
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import as_rows
from nnjit.ops.norm import BatchNorm, BatchNormInputGradient, BatchNormWeightGradients, Spread

sqrt = NAMES["sqrt"]


@cuda.jit
def sum_moments(factors: Array, x: Array, center: Array, offset: Array, squares: bool, sums: Array) -> None:
    """sums[part] = (the sum of f, the sum of f * (x - mean)), where f is `factors`, or with `squares` x - mean.

    The rows are dealt out to the parts in turn. With `squares` there is no offset yet.
    """
    for index in my_share(sums.shape[0] * x.shape[1]):
        part, channel = split(index, x.shape[1])
        first = second = x.dtype.type(0)
        near, rest = center[channel], first if squares else offset[channel]
        for row in range(part, x.shape[0], sums.shape[0]):
            distance = x[row, channel] - near - rest
            factor = distance if squares else factors[row, channel]
            first += factor
            second += factor * distance
        sums[part, 0, channel], sums[part, 1, channel] = first, second


def _moments(program: CudaProgram, factors: Array, x: Array, center: Array, offset: Array, squares: bool) -> Array:
    parts, channels = max(1, ceil_divide(len(x), FAN_IN)), x.shape[1]
    sums = program.scratch((parts, 2, channels), x.dtype)
    launch_over(program, sum_moments, parts * channels, factors, x, center, offset, squares, sums)
    if parts == 1:
        return sums[0]
    totals = program.scratch((2, channels), x.dtype)
    add_up(program, sums.reshape(1, parts, 2 * channels), totals)
    return totals


@cuda.jit
def finish_spread(totals: Array, rows: float, offset: Array, variance: Array) -> None:
    for channel in my_share(offset.size):
        mean = totals[0, channel] / rows
        spread = totals[1, channel] / rows - mean * mean
        offset[channel], variance[channel] = mean, totals.dtype.type(0) if spread < totals.dtype.type(0) else spread


@kernel(Spread, "cuda", layouts=channels_last)
def portable_spread(program: CudaProgram, call: Call) -> None:
    x, center, offset, variance = as_rows(call)
    totals = _moments(program, x, x, center, offset, squares=True)
    launch_over(program, finish_spread, offset.size, totals, x.dtype.type(len(x)), offset, variance)


@cuda.jit
def finish_gradients(totals: Array, variance: Array, eps: float, dweight: Array, dbias: Array) -> None:
    for channel in my_share(dbias.size):
        dweight[channel], dbias[channel] = totals[1, channel] / sqrt(variance[channel] + eps), totals[0, channel]


@kernel(BatchNormWeightGradients, "cuda", layouts=channels_last)
def portable_batch_norm_weight_gradients(program: CudaProgram, call: Call) -> None:
    cotangent, x, center, offset, variance, dweight, dbias = as_rows(call)
    totals = _moments(program, cotangent, x, center, offset, squares=False)
    launch_over(program, finish_gradients, dbias.size, totals, variance, x.dtype.type(call.op.eps), dweight, dbias)


@cuda.jit
def normalize(x: Array, vectors: tuple, eps: float, y: Array) -> None:
    center, offset, variance, weight, bias = vectors
    for index in my_share(y.size):
        row, channel = split(index, y.shape[1])
        scale = weight[channel] / sqrt(variance[channel] + eps)
        y[row, channel] = (x[row, channel] - center[channel] - offset[channel]) * scale + bias[channel]


@kernel(BatchNorm, "cuda", layouts=channels_last)
def portable_batch_norm(program: CudaProgram, call: Call) -> None:
    x, *vectors, y = as_rows(call)
    launch_over(program, normalize, y.size, x, tuple(vectors), x.dtype.type(call.op.eps), y)


@cuda.jit
def input_gradient(cotangent: Array, x: Array, vectors: tuple, eps: float, rows: float, dx: Array) -> None:
    center, offset, variance, weight, dweight, dbias = vectors
    for index in my_share(dx.size):
        row, channel = split(index, dx.shape[1])
        std = sqrt(variance[channel] + eps)
        slope = dweight[channel] / (std * rows)
        explained = (x[row, channel] - center[channel] - offset[channel]) * slope + dbias[channel] / rows
        dx[row, channel] = (cotangent[row, channel] - explained) * (weight[channel] / std)


@kernel(BatchNormInputGradient, "cuda", layouts=channels_last)
def portable_batch_norm_input_gradient(program: CudaProgram, call: Call) -> None:
    cotangent, x, *vectors, dx = as_rows(call)
    number = x.dtype.type
    launch_over(program, input_gradient, dx.size, cotangent, x, tuple(vectors), number(call.op.eps), number(len(x)), dx)
