"""Portable convolution: a thread for each result, summing directly.

Images are (batch, height, width, channels) and weights (height, width, a group's channels, filters). Padding
counts as zeros that are multiplied like any cell, so an infinite factor gives NaN, as in the reference.
"""

from nnjit.backends.cuda.kernels.grid import launch_over, split, unravel3, unravel4
from nnjit.backends.cuda.kernels.reduce import summed_in_parts
from nnjit.backends.cuda.kernels.window import Slide, cell_under, position_over, slides
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.layouts import images_by_filters, images_by_images
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat
from nnjit.ops.conv import Conv2d, Conv2dInputGradient, Conv2dWeightGradient


@cuda.jit
def convolve(x: Array, weight: Array, bias: Array, y: Array, down: Slide, across: Slide, group_filters: int) -> None:
    zero, group_channels = y.dtype.type(0), weight.shape[2]
    for index in my_share(y.size):
        image, y_row, y_column, filter_ = unravel4(index, y.shape)
        first_channel = split(filter_, group_filters)[0] * group_channels
        total = zero
        for tap_row in range(down.taps):
            for tap_column in range(across.taps):
                row, column = cell_under(down, y_row, tap_row), cell_under(across, y_column, tap_column)
                inside = 0 <= row < x.shape[1] and 0 <= column < x.shape[2]
                for channel in range(group_channels):
                    cell = x[image, row, column, first_channel + channel] if inside else zero
                    total += cell * weight[tap_row, tap_column, channel, filter_]
        y[image, y_row, y_column, filter_] = total + bias[filter_] if bias.size else total


@cuda.jit
def convolve_back(
    cotangent: Array, weight: Array, bias: Array, dx: Array, down: Slide, across: Slide, group_filters: int
) -> None:
    for index in my_share(dx.size):
        image, row, column, channel = unravel4(index, dx.shape)
        group, group_channel = split(channel, weight.shape[2])
        total = dx.dtype.type(0)
        for tap_row in range(down.taps):
            y_row = position_over(down, row, tap_row)
            for tap_column in range(across.taps):
                y_column = position_over(across, column, tap_column)
                if 0 <= y_row < cotangent.shape[1] and 0 <= y_column < cotangent.shape[2]:
                    for filter_ in range(group * group_filters, (group + 1) * group_filters):
                        factor = weight[tap_row, tap_column, group_channel, filter_]
                        total += cotangent[image, y_row, y_column, filter_] * factor
        dx[image, row, column, channel] = total + bias[channel] if bias.size else total


@cuda.jit
def correlate(cotangent: Array, x: Array, sums: Array, down: Slide, across: Slide, group_filters: int) -> None:
    """`sums.sum(0)` is the weight's gradient. The output's pixels are dealt out to the parts in turn."""
    zero, group_channels = x.dtype.type(0), sums.shape[3]
    pixels = cotangent.shape[0] * cotangent.shape[1] * cotangent.shape[2]
    for index in my_share(sums.size):
        rest, filter_ = split(index, sums.shape[4])
        part, tap_row, tap_column, group_channel = unravel4(rest, sums.shape)
        channel = split(filter_, group_filters)[0] * group_channels + group_channel
        total = zero
        for pixel in range(part, pixels, sums.shape[0]):
            image, y_row, y_column = unravel3(pixel, cotangent.shape)
            row, column = cell_under(down, y_row, tap_row), cell_under(across, y_column, tap_column)
            inside = 0 <= row < x.shape[1] and 0 <= column < x.shape[2]
            total += cotangent[image, y_row, y_column, filter_] * (x[image, row, column, channel] if inside else zero)
        sums[part, tap_row, tap_column, group_channel, filter_] = total


def _geometry(call: Call, filters: int) -> tuple[Slide | int, ...]:
    return *slides(call.op.window), filters // call.op.groups


@kernel(Conv2d, "cuda", layouts=images_by_filters)
def portable_conv2d(program: CudaProgram, call: Call) -> None:
    x, weight, *given, y = call.stored
    bias = given[0] if given else flat(y)[:0]
    launch_over(program, convolve, y.size, x, weight, bias, y, *_geometry(call, y.shape[3]))


@kernel(Conv2dInputGradient, "cuda", layouts=images_by_filters)
def portable_conv2d_input_gradient(program: CudaProgram, call: Call) -> None:
    cotangent, weight, *given, dx = call.stored
    bias = given[0] if given else flat(dx)[:0]
    launch_over(program, convolve_back, dx.size, cotangent, weight, bias, dx, *_geometry(call, cotangent.shape[3]))


@kernel(Conv2dWeightGradient, "cuda", layouts=images_by_images)
def portable_conv2d_weight_gradient(program: CudaProgram, call: Call) -> None:
    cotangent, x, dweight = call.stored
    filters = cotangent.shape[3]
    with summed_in_parts(program, dweight, cotangent.size // filters) as sums:
        launch_over(program, correlate, sums.size, cotangent, x, sums, *_geometry(call, filters))
