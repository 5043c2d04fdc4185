"""Pooling over images (batch, height, width, channels), with a thread for each result."""

import functools

from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.kernels.epilogue import Finish, finishing
from nnjit.backends.cuda.kernels.grid import launch_over, split, unravel4
from nnjit.backends.cuda.kernels.window import Slide, cell_under, slides
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import device_function, my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.layouts import CHANNELS_LAST, fixed
from nnjit.backends.registry import Call, any_formula, kernel
from nnjit.ops.pool import AvgPool2d, AvgPool2dGradient, MaxPool2d, MaxPool2dGradient


@device_function
def taps_inside(slide: Slide, first: int, count: int) -> tuple:
    """The start and end of the cells, out of `count`, under the taps of a window whose first tap is at `first`."""
    skipped = split(max(-first, 0) + slide.dilation - 1, slide.dilation)[0]
    return first + skipped * slide.dilation, min(first + slide.taps * slide.dilation, count)


@device_function
def winner(x: Array, image: int, channel: int, top: int, left: int, down: Slide, across: Slide) -> tuple:
    """The value, row and column of the first NaN or maximum in the window whose corner is at (top, left)."""
    first_row, end_row = taps_inside(down, top, x.shape[1])
    first_column, end_column = taps_inside(across, left, x.shape[2])
    best, best_row, best_column = x[image, first_row, first_column, channel], first_row, first_column
    for row in range(first_row, end_row, down.dilation):
        for column in range(first_column, end_column, across.dilation):
            value = x[image, row, column, channel]
            if value != value:  # leaving early also keeps these short loops from being unrolled
                return value, row, column
            if value > best:
                best, best_row, best_column = value, row, column
    return best, best_row, best_column


@functools.cache
def _pool_kernel(finish: Finish) -> Kernel:
    @cuda.jit
    def pool(x: Array, y: Array, down: Slide, across: Slide, extras: tuple) -> None:
        for index in my_share(y.size):
            image, y_row, y_column, channel = unravel4(index, y.shape)
            top, left = cell_under(down, y_row, 0), cell_under(across, y_column, 0)
            y[image, y_row, y_column, channel] = finish(
                winner(x, image, channel, top, left, down, across)[0], index, extras
            )

    return pool


@device_function
def windows_over(slide: Slide, cell: int, count: int) -> range:
    """The positions, out of `count`, at which the window spans `cell`."""
    padded, span = cell + slide.before, (slide.taps - 1) * slide.dilation + 1
    first = split(max(padded - span + slide.stride, 0), slide.stride)[0]
    return range(first, min(split(padded, slide.stride)[0] + 1, count))


@functools.cache
def _unpool_kernel(finish: Finish) -> Kernel:
    @cuda.jit
    def unpool(cotangent: Array, x: Array, dx: Array, down: Slide, across: Slide, extras: tuple) -> None:
        """Each cell collects from the windows that it wins, so overlapping windows need no atomics."""
        for index in my_share(dx.size):
            image, row, column, channel = unravel4(index, dx.shape)
            total = dx.dtype.type(0)
            for y_row in windows_over(down, row, cotangent.shape[1]):
                for y_column in windows_over(across, column, cotangent.shape[2]):
                    top, left = cell_under(down, y_row, 0), cell_under(across, y_column, 0)
                    _, best_row, best_column = winner(x, image, channel, top, left, down, across)
                    if best_row == row and best_column == column:
                        total += cotangent[image, y_row, y_column, channel]
            dx[image, row, column, channel] = finish(total, index, extras)

    return unpool


@kernel(MaxPool2d, "cuda", layouts=fixed(CHANNELS_LAST, output=CHANNELS_LAST), fuses=any_formula)
def portable_max_pool2d(program: CudaProgram, call: Call) -> None:
    finish, extras = finishing(call.epilogue, call.output.dtype)
    launch_over(program, _pool_kernel(finish), call.output.size, *call.stored, *slides(call.op.window), extras)


@kernel(MaxPool2dGradient, "cuda", layouts=fixed(CHANNELS_LAST, CHANNELS_LAST, output=CHANNELS_LAST), fuses=any_formula)
def portable_max_pool2d_gradient(program: CudaProgram, call: Call) -> None:
    finish, extras = finishing(call.epilogue, call.output.dtype)
    launch_over(program, _unpool_kernel(finish), call.output.size, *call.stored, *slides(call.op.window), extras)


@device_function
def sum_rectangle(x: Array, image: int, channel: int, rows: range, columns: range) -> float:
    total = x.dtype.type(0)
    for row in rows:
        for column in columns:
            total += x[image, row, column, channel]
            if total != total:  # leaving early keeps these short loops from being unrolled
                return total
    return total


@device_function
def cells_under(slide: Slide, position: int, count: int) -> range:
    """The cells, out of `count`, that the window at `position` covers."""
    first = cell_under(slide, position, 0)
    return range(max(first, 0), min(first + slide.taps, count))


@cuda.jit
def average(x: Array, y: Array, down: Slide, across: Slide) -> None:
    for index in my_share(y.size):
        image, row, column, channel = unravel4(index, y.shape)
        rows, columns = cells_under(down, row, x.shape[1]), cells_under(across, column, x.shape[2])
        total = sum_rectangle(x, image, channel, rows, columns)
        y[image, row, column, channel] = total / y.dtype.type(down.taps * across.taps)


@cuda.jit
def spread_average(cotangent: Array, dx: Array, down: Slide, across: Slide) -> None:
    for index in my_share(dx.size):
        image, row, column, channel = unravel4(index, dx.shape)
        rows, columns = windows_over(down, row, cotangent.shape[1]), windows_over(across, column, cotangent.shape[2])
        total = sum_rectangle(cotangent, image, channel, rows, columns)
        dx[image, row, column, channel] = total / dx.dtype.type(down.taps * across.taps)


@kernel(AvgPool2d, "cuda", layouts=fixed(CHANNELS_LAST, output=CHANNELS_LAST))
def portable_avg_pool2d(program: CudaProgram, call: Call) -> None:
    launch_over(program, average, call.output.size, *call.stored, *slides(call.op.window))


@kernel(AvgPool2dGradient, "cuda", layouts=fixed(CHANNELS_LAST, output=CHANNELS_LAST))
def portable_avg_pool2d_gradient(program: CudaProgram, call: Call) -> None:
    launch_over(program, spread_average, call.output.size, *call.stored, *slides(call.op.window))
