"""Depthwise convolution, in which each channel has one filter of its own.

Images are (batch, height, width, channels). A thread takes a *vector* of adjacent channels: four, in one 128-bit
access, where the arrays allow it, and otherwise one.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.device import CudaDevice
from nnjit.backends.cuda.kernels.epilogue import Finish, finishing
from nnjit.backends.cuda.kernels.grid import ceil_divide, launch_over, split, unravel3, unravel4
from nnjit.backends.cuda.kernels.parts import Parts, complete, launch_sums, my_terms
from nnjit.backends.cuda.kernels.team import Team, needs_real_gpu
from nnjit.backends.cuda.kernels.window import Slide, cell_under, slides
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import inline, my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array, Settings
from nnjit.backends.layouts import images_by_filters, images_by_images
from nnjit.backends.registry import Call, any_formula, kernel
from nnjit.backends.strides import flat
from nnjit.graph import Spec
from nnjit.ops.conv import Conv2d, Conv2dInputGradient, Conv2dWeightGradient, Convolution

RUN = 4  # adjacent pixels of a row, which share each load of a weight
TAPS_AT_ONCE = 3  # adjacent taps of a row, which share each load of a cotangent
NOWHERE = -1
MOST_IMAGE_ELEMENTS = 2**31 - 1


@inline
def _load1(array: Array, index: int) -> tuple[Any]:
    return (array[index],)


@inline
def _store1(array: Array, index: int, values: Array) -> None:
    array[index] = values[0]


@inline
def _store4(array: Array, index: int, values: Array) -> None:
    ptx.store4(array, index, (values[0], values[1], values[2], values[3]))


ACCESSES = {1: (_load1, _store1), 4: (ptx.load4, _store4)}


@functools.cache
def _filter_kernel(lanes: int, finish: Finish) -> Kernel:
    load, store = ACCESSES[lanes]

    @cuda.jit
    def filter_channels(
        source: Array, weight: Array, bias: Array, target: Array, rows: Array, columns: Array, pads: bool, extras: tuple
    ) -> None:
        """`rows` and `columns` say where in a source image each tap reads, as (taps, the target's rows or columns).

        With `pads`, a tap that reads nowhere multiplies a zero, so an infinite weight gives NaN as in the reference.
        """
        images, height, width, channels = target.shape
        zero, sums = target.dtype.type(0), cuda.local.array((RUN, lanes), target.dtype)
        tasks = images, height, columns.shape[1] // RUN, channels // lanes
        for task in my_share(tasks[0] * tasks[1] * tasks[2] * tasks[3]):
            image, row, run, vector = unravel4(task, tasks)
            channel = vector * lanes
            cells = ptx.onward(source[image], channel)
            for lane in range(lanes):
                for i in range(RUN):
                    sums[i, lane] = zero
            for tap_row in range(len(rows)):
                down = rows[tap_row, row]
                for tap_column in range(len(columns)):
                    factors = load(weight, (tap_row * len(columns) + tap_column) * channels + channel)
                    across = ptx.load4(columns[tap_column], run * RUN)
                    for i in range(RUN):
                        is_inside = (down | across[i]) >= 0
                        values = load(cells, np.uint32(down + across[i] if is_inside else 0))
                        if is_inside or pads:
                            for lane in range(lanes):
                                sums[i, lane] += (values[lane] if is_inside else zero) * factors[lane]
            for i in range(RUN):
                place = ((image * height + row) * width + run * RUN + i) * channels + channel
                if run * RUN + i < width:
                    for lane in range(lanes):
                        total = sums[i, lane] + bias[channel + lane] if bias.size else sums[i, lane]
                        sums[i, lane] = finish(total, place + lane, extras)
                    store(ptx.onward(target, 0), place, sums[i])

    return filter_channels


def _reads(slide: Slide, targets: int, sources: int, spacing: int, backward: bool) -> np.ndarray:
    """Along one axis, for each tap and each place of the target, the offset that it reads in the source."""
    places, shifts = np.arange(targets), np.arange(slide.taps)[:, None] * slide.dilation - slide.before
    read, missed_by = np.divmod(places - shifts, slide.stride) if backward else (places * slide.stride + shifts, 0)
    offsets = np.where((read >= 0) & (read < sources) & (missed_by == 0), read * spacing, NOWHERE)
    return np.pad(offsets, [(0, 0), (0, -targets % RUN)], constant_values=NOWHERE).astype(np.int32)


@functools.cache
def _correlate_kernel(lanes: int) -> Kernel:
    load, kinds = ACCESSES[lanes][0], TAPS_AT_ONCE * lanes

    @cuda.jit
    def correlate_channels(
        team: Team, parts: Parts, cotangent: Array, x: Array, dweight: Array, down: Slide, across: Slide
    ) -> None:
        """The outer index of the sums names a few taps of one row, and their terms are the output's pixels."""
        taps, pixels, vector = my_terms(team, parts)
        tap_row, few = split(taps, (across.taps + TAPS_AT_ONCE - 1) // TAPS_AT_ONCE)
        first_tap, channel = few * TAPS_AT_ONCE, vector * lanes
        _, height, width, channels = x.shape
        zero, sums = x.dtype.type(0), cuda.local.array(kinds, x.dtype)
        for kind in range(kinds):
            sums[kind] = zero
        for pixel in pixels:
            image, y_row, y_column = unravel3(pixel, cotangent.shape)
            factors, row = load(ptx.onward(cotangent, 0), pixel * channels + channel), cell_under(down, y_row, tap_row)
            for i in range(TAPS_AT_ONCE):
                column = cell_under(across, y_column, first_tap + i)
                is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
                cell = (image * height + row) * width + column if is_inside else 0
                values = load(ptx.onward(x, 0), cell * channels + channel)
                for lane in range(lanes):
                    sums[i * lanes + lane] += factors[lane] * (values[lane] if is_inside else zero)
        if complete(team, parts, sums):
            for kind in range(kinds):
                if first_tap + kind // lanes < across.taps:
                    dweight[tap_row, first_tap + kind // lanes, 0, channel + kind % lanes] = sums[kind]

    return correlate_channels


def _lanes(*arrays: Array) -> int:
    is_aligned = all(array.address % ptx.VECTOR_BYTES == array.shape[-1] % 4 == 0 for array in arrays)
    return 4 if is_aligned and arrays[0].dtype == np.float32 else 1


def objection(op: Convolution, specs: Sequence[Spec], device: CudaDevice, settings: Settings) -> str | None:
    if op.groups == 1 or op.weight_spec(*specs).shape[:2] != (op.groups, 1):
        return "it takes only one filter for each of several channels"
    pixels = [height * width for height, width in (op.window.image, op.window.output)]
    if not 0 < min(pixels) <= max(pixels) <= MOST_IMAGE_ELEMENTS // op.groups:
        return "an image is empty, or past its 32-bit indices"
    return needs_real_gpu(op, specs, device, settings)


@kernel(Conv2d, "cuda", layouts=images_by_filters, declines=objection, fuses=any_formula, tuned=True)
@kernel(Conv2dInputGradient, "cuda", layouts=images_by_filters, declines=objection, fuses=any_formula, tuned=True)
def depthwise_conv2d(program: CudaProgram, call: Call) -> None:
    source, weight, *given, target = call.stored
    (down, across), is_forward = slides(call.op.window), isinstance(call.op, Conv2d)
    _, height, width, channels = source.shape
    rows = program.constant(_reads(down, target.shape[1], height, width * channels, not is_forward))
    columns = program.constant(_reads(across, target.shape[2], width, channels, not is_forward))
    lanes, (finish, extras) = _lanes(source, weight, target), finishing(call.epilogue, target.dtype)
    tasks = len(target) * target.shape[1] * (columns.shape[1] // RUN) * (channels // lanes)
    arrays = source, flat(weight), given[0] if given else flat(target)[:0], target
    launch_over(program, _filter_kernel(lanes, finish), tasks, *arrays, rows, columns, is_forward, extras)


@kernel(Conv2dWeightGradient, "cuda", layouts=images_by_images, declines=objection, tuned=True)
def depthwise_conv2d_weight_gradient(program: CudaProgram, call: Call) -> None:
    (cotangent, x, _), (down, across) = call.stored, slides(call.op.window)
    lanes, channels = _lanes(cotangent, x), x.shape[3]
    shape = down.taps * ceil_divide(across.taps, TAPS_AT_ONCE), cotangent.size // channels, channels // lanes
    launch_sums(program, _correlate_kernel(lanes), shape, TAPS_AT_ONCE * lanes, x.dtype, *call.stored, down, across)
