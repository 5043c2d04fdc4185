"""Convolutions with one filter for each channel. They hold no matrix product, so vectors run across the channels."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import not_unrolled, prefetch
from nnjit.backends.cpu.kernels.copy import clear
from nnjit.backends.cpu.kernels.elementwise import epilogue_of_lines, epilogue_of_samples
from nnjit.backends.cpu.kernels.images import (
    Band,
    copy_interior,
    corner_offsets,
    each_threads_bands,
    each_threads_images,
    padded_images,
    start_sums,
    tap_offsets,
)
from nnjit.backends.cpu.kernels.reduce import launch_sum
from nnjit.backends.cpu.precompile import precompile_variants
from nnjit.backends.cpu.program import CpuProgram, Launch, streaming
from nnjit.backends.cpu.simd import filled, lanes_of, load, store
from nnjit.backends.device import Settings
from nnjit.backends.layouts import images_by_filters, images_by_images
from nnjit.backends.registry import Call, any_formula, kernel
from nnjit.graph import Spec
from nnjit.ops.conv import Conv2d, Conv2dInputGradient, Conv2dWeightGradient, Convolution

Offsets = tuple[np.ndarray, np.ndarray]  # of each window's corner in a padded image, and of each tap from there
WINDOW_BLOCK = 64  # of windows that are summed in registers


class Sliding(NamedTuple):
    """How a window moves along one axis of an image that is not padded."""

    length: int
    taps: int
    stride: int
    dilation: int
    before: int


@njit
def _taps_within(axis: Sliding, place: int) -> tuple[int, int, int]:
    """The cell under the window's first tap, and the range of its taps that are not on padding."""
    start = place * axis.stride - axis.before
    if start >= 0 and start + (axis.taps - 1) * axis.dilation < axis.length:
        return start, 0, axis.taps
    return start, max(0, -(start // axis.dilation)), min(axis.taps, -((start - axis.length) // axis.dilation))


class Operands(NamedTuple):
    """One image and its output, flat; the weight as (taps, channels); and a bias, which is empty for none."""

    x: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    y: np.ndarray


@njit
def _any_windows(o: Operands, down: Sliding, across: Sliding, at: tuple, are_four: bool) -> None:
    """One window, or four that keep clear of the sides. `at` has the first's line, column and place in the output."""
    (line, column, place), channels, x = at, o.weight.shape[1], o.x
    (top, first_row, end_row), (left, first_tap, end_tap) = _taps_within(down, line), _taps_within(across, column)
    step = across.stride * channels
    for channel in range(0, channels, lanes_of(x)):
        n = channels - channel
        a = b = c = d = load(o.bias, channel, n) if len(o.bias) else filled(x, 0)
        for row in range(first_row, end_row):
            corner = (top + row * down.dilation) * across.length + left
            for tap in range(first_tap, end_tap):
                cell = (corner + not_unrolled(tap) * across.dilation) * channels + channel
                factor = load(o.weight, (row * across.taps + tap) * channels + channel, n)
                a = a + load(x, cell, n) * factor
                if are_four:
                    b = b + load(x, cell + step, n) * factor
                    c = c + load(x, cell + 2 * step, n) * factor
                    d = d + load(x, cell + 3 * step, n) * factor
        store(o.y, place + channel, n, a)
        if are_four:
            store(o.y, place + channels + channel, n, b)
            store(o.y, place + 2 * channels + channel, n, c)
            store(o.y, place + 3 * channels + channel, n, d)


@njit
def _column(x: np.ndarray, start: int, step: int, counts: tuple[int, int, int], is_inside: bool) -> tuple:
    """A cell from each of three lines. Padding has a count of 0."""
    if not is_inside:
        return filled(x, 0), filled(x, 0), filled(x, 0)
    return load(x, start, counts[0]), load(x, start + step, counts[1]), load(x, start + 2 * step, counts[2])


@njit
def _line_of_nines(o: Operands, down: Sliding, across: Sliding, line: int, width: int) -> None:
    """A line of 3x3 windows that overlap, so that each takes columns over from the last, in registers."""
    (top, first_row, end_row), channels, x = _taps_within(down, line), o.weight.shape[1], o.x
    step, length = down.dilation * across.length * channels, np.uint64(across.length)
    for channel in range(0, channels, lanes_of(x)):
        n, corner, j = channels - channel, top * across.length * channels + channel, -across.before
        counts = n * (first_row <= 0 < end_row), n * (first_row <= 1 < end_row), n * (first_row <= 2 < end_row)
        start = load(o.bias, channel, n) if len(o.bias) else filled(x, 0)
        on_left = _three(o.weight, channel, 3 * channels, n)
        on_middle = _three(o.weight, channel + channels, 3 * channels, n)
        on_right = _three(o.weight, channel + 2 * channels, 3 * channels, n)
        left = _column(x, corner + j * channels, step, counts, np.uint64(j) < length)
        middle = _column(x, corner + (j + 1) * channels, step, counts, np.uint64(j + 1) < length)
        for window in range(line * width, (line + 1) * width):
            prefetch(x, corner + j * channels + (2 + down.stride) * step)
            right = _column(x, corner + (j + 2) * channels, step, counts, np.uint64(j + 2) < length)
            store(
                o.y,
                window * channels + channel,
                n,
                _dot(_dot(_dot(start, left, on_left), middle, on_middle), right, on_right),
            )
            j += across.stride
            if across.stride == 1:
                left, middle = middle, right
            else:
                prefetch(x, corner + (j - 1) * channels + (2 + down.stride) * step)
                left, middle = right, _column(x, corner + (j + 1) * channels, step, counts, np.uint64(j + 1) < length)


@njit
def _three(array: np.ndarray, start: int, step: int, count: int) -> tuple:
    return load(array, start, count), load(array, start + step, count), load(array, start + 2 * step, count)


@njit
def _dot(total: Any, a: tuple, b: tuple) -> Any:
    return total + a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@njit
def slide(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, y: np.ndarray, down: Sliding, across: Sliding, band: tuple
) -> None:
    """`band` has the first line to compute, the end of the lines, and their width."""
    (first_line, end_line, width), channels = band, weight.shape[1]
    are_nines = down.taps == across.taps == 3 and across.dilation == 1 and across.stride <= 2
    last_start = across.length - 1 - (across.taps - 1) * across.dilation
    end_inside = min(width, (last_start + across.before) // across.stride + 1)  # of the windows that end in the image
    for image in range(len(x)):
        operands = Operands(x[image], weight, bias, y[image])
        for line in range(first_line, end_line):
            if are_nines:
                _line_of_nines(operands, down, across, line, width)
                continue
            column = 0
            while column < width:
                are_four = column * across.stride >= across.before and column + 4 <= end_inside
                _any_windows(operands, down, across, (line, column, (line * width + column) * channels), are_four)
                column += 4 if are_four else 1


@njit
def slide_back(cotangent: np.ndarray, weight: np.ndarray, sums: np.ndarray, offsets: Offsets) -> None:
    (corners, taps), channels = offsets, weight.shape[1]
    for image in range(len(sums)):
        source, target = cotangent[image], sums[image]
        for tap in range(len(taps)):
            for channel in range(0, channels, lanes_of(sums)):
                count, offset = channels - channel, taps[tap] + channel
                factor = load(weight, tap * channels + channel, count)
                for window in range(len(corners)):
                    at, dy = corners[window] + offset, load(source, window * channels + channel, count)
                    store(target, at, count, load(target, at, count) + dy * factor)


@njit
def correlate(cotangent: np.ndarray, x: np.ndarray, sums: np.ndarray, offsets: Offsets) -> None:
    (corners, taps), channels = offsets, sums.shape[1]
    for image in range(len(x)):
        incoming, source = cotangent[image], x[image]
        for start in range(0, len(corners), WINDOW_BLOCK):
            for tap in range(len(taps)):
                for channel in range(0, channels, lanes_of(x)):
                    count, offset, total = channels - channel, taps[tap] + channel, filled(x, 0)
                    for window in range(start, min(start + WINDOW_BLOCK, len(corners))):
                        dy = load(incoming, window * channels + channel, count)
                        total = total + dy * load(source, corners[window] + offset, count)
                    store(sums, tap * channels + channel, count, total + load(sums, tap * channels + channel, count))


def _declines(op: Convolution, specs: Sequence[Spec], device: Any, settings: Settings) -> str | None:
    weight = op.weight_spec(*specs)
    is_depthwise = op.groups > 1 and weight.shape[:2] == (op.groups, 1) and specs[0].size
    return None if is_depthwise else "it is for groups of one channel and one filter"


def _flat(images: np.ndarray) -> np.ndarray:
    return images.reshape(len(images), -1)


def _prepared(program: CpuProgram, call: Call, images: np.ndarray) -> tuple[Offsets, list[list[slice]]]:
    """The offsets, and each thread's images."""
    precompile_variants(program, call)
    window, channels = call.op.window, call.op.groups
    offsets = corner_offsets(window, 1, channels), tap_offsets(window, channels, channels)
    return offsets, each_threads_images(program, images, streaming(images) * len(offsets[1]) / 4)


@kernel(Conv2d, "cpu", layouts=images_by_filters, declines=_declines, fuses=any_formula, tuned=True)
def depthwise_conv(program: CpuProgram, call: Call) -> None:
    precompile_variants(program, call)
    (x, weight, *biases, y), window = call.stored, call.op.window
    weight = weight.reshape(-1, call.op.groups)
    bias = biases[0] if biases else weight[0, :0]
    axes = list(map(Sliding, window.image, window.size, window.stride, window.dilation, window.before))

    def shard(bands: list[Band]) -> Iterator[Launch]:
        for band in bands:
            lines = band.lines.start, band.lines.stop, y.shape[2]
            yield slide, _flat(x)[band.images], weight, bias, _flat(y)[band.images], *axes, lines
            yield from epilogue_of_lines(call, *band)

    program.launch_shards(map(shard, each_threads_bands(program, y, streaming(y) * len(weight) / 4)))


@kernel(Conv2dInputGradient, "cpu", layouts=images_by_filters, declines=_declines, fuses=any_formula, tuned=True)
def depthwise_conv_input_gradient(program: CpuProgram, call: Call) -> None:
    (cotangent, weight, *bias, gradient), window = call.stored, call.op.window
    offsets, shards = _prepared(program, call, gradient)

    def shard(pieces: list[slice]) -> Iterator[Launch]:
        padded = program.scratch((pieces[0].stop - pieces[0].start, *window.padded, call.op.groups), gradient.dtype)
        for images in pieces:
            sums = padded[: images.stop - images.start]
            yield start_sums(sums, *bias)
            yield slide_back, _flat(cotangent)[images], weight.reshape(-1, call.op.groups), _flat(sums), offsets
            yield copy_interior(window, sums, gradient[images])
            yield from epilogue_of_samples(call, images)

    program.launch_shards(map(shard, shards))


@kernel(Conv2dWeightGradient, "cpu", layouts=images_by_images, declines=_declines, tuned=True)
def depthwise_conv_weight_gradient(program: CpuProgram, call: Call) -> None:
    cotangent, x, gradient = call.stored
    offsets, shards = _prepared(program, call, cotangent)
    padded = _flat(padded_images(program, call.op.window, x))
    partials = program.scratch((sum(map(len, shards)), len(offsets[1]), call.op.groups), x.dtype)
    unused = iter(partials)

    def shard(pieces: list[slice]) -> Iterator[Launch]:
        for images, sums in zip(pieces, unused, strict=False):
            yield clear, sums.reshape(-1)
            yield correlate, _flat(cotangent)[images], padded[images], sums, offsets

    program.launch_shards(map(shard, shards))
    launch_sum(program, partials.reshape(1, len(partials), -1), gradient.reshape(1, -1))
