"""Depthwise convolution, in which each channel has one filter of its own.

Images are (batch, height, width, channels). A thread takes a vector of adjacent channels; see `vectors`.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.device import CudaDevice
from nnjit.backends.cuda.kernels.epilogue import Finish, finishing
from nnjit.backends.cuda.kernels.grid import ceil_divide, launch_over, split, unravel3, unravel4
from nnjit.backends.cuda.kernels.parts import Parts, complete, launch_sums, my_terms
from nnjit.backends.cuda.kernels.team import Team, needs_real_gpu
from nnjit.backends.cuda.kernels.vectors import ACCESSES, lanes_for
from nnjit.backends.cuda.kernels.window import slides
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array, Settings
from nnjit.backends.layouts import images_by_filters, images_by_images
from nnjit.backends.registry import Call, any_formula, kernel
from nnjit.backends.strides import flat, steps
from nnjit.graph import Spec
from nnjit.ops.conv import Conv2d, Conv2dInputGradient, Conv2dWeightGradient, Convolution

RUN = 4  # adjacent pixels of a row, which share each load of a weight
TAPS_AT_ONCE = 3  # adjacent taps of a row, which share each load of a cotangent
NOWHERE = -1
MOST_IMAGE_ELEMENTS = 2**31 - 1


@functools.cache
def _filter_kernel(lanes: int, finish: Finish) -> Kernel:
    load, store = ACCESSES[lanes]

    @cuda.jit
    def filter_channels(
        source: Array, weight: Array, bias: Array, target: Array, rows: Array, columns: Array, pads: bool, extras: tuple
    ) -> None:
        """`rows` and `columns` are from `_reads`.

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
            shifts = load(bias if bias.size else weight, channel)
            for i in range(RUN):
                place = ((image * height + row) * width + run * RUN + i) * channels + channel
                if run * RUN + i < width:
                    for lane in range(lanes):
                        total = sums[i, lane] + shifts[lane] if bias.size else sums[i, lane]
                        sums[i, lane] = finish(total, place + lane, extras)
                    store(ptx.onward(target, 0), place, sums[i])

    return filter_channels


@functools.cache
def _correlate_kernel(lanes: int) -> Kernel:
    load, kinds = ACCESSES[lanes].load, TAPS_AT_ONCE * lanes

    @cuda.jit
    def correlate_channels(
        team: Team, parts: Parts, cotangent: Array, x: Array, dweight: Array, rows: Array, columns: Array
    ) -> None:
        """The outer index of the sums names a few taps of one row, and their terms are runs of the output's pixels."""
        taps, runs, vector = my_terms(team, parts)
        tap_row, few = split(taps, (len(columns) + TAPS_AT_ONCE - 1) // TAPS_AT_ONCE)
        first_tap, channel, (images, height, width, channels) = few * TAPS_AT_ONCE, vector * lanes, cotangent.shape
        zero, sums, factors = x.dtype.type(0), cuda.local.array(kinds, x.dtype), cuda.local.array((RUN, lanes), x.dtype)
        for kind in range(kinds):
            sums[kind] = zero
        for term in runs:
            image, row, run = unravel3(term, (images, height, columns.shape[1] // RUN))
            line, cells = ptx.onward(cotangent[image, row], channel), ptx.onward(x[image], channel)
            for i in range(RUN):
                values = load(line, np.uint32(min(run * RUN + i, width - 1) * channels))
                for lane in range(lanes):
                    factors[i, lane] = values[lane] if run * RUN + i < width else zero
            down = rows[tap_row, row]
            for tap in range(TAPS_AT_ONCE):
                across = ptx.load4(columns[min(first_tap + tap, len(columns) - 1)], run * RUN)
                for i in range(RUN):
                    is_inside = (down | across[i]) >= 0
                    values = load(cells, np.uint32(down + across[i] if is_inside else 0))
                    for lane in range(lanes):
                        sums[tap * lanes + lane] += (values[lane] if is_inside else zero) * factors[i, lane]
        if complete(team, parts, sums):
            for kind in range(kinds):
                if first_tap + kind // lanes < len(columns):
                    dweight[tap_row, first_tap + kind // lanes, 0, channel + kind % lanes] = sums[kind]

    return correlate_channels


def _reads(program: CudaProgram, call: Call, source: Array, target: Array) -> Iterator[Array]:
    """For each tap and each row of the target, and then for each column, the offset that it reads in a source image."""
    for axis, slide in enumerate(slides(call.op.window), 1):
        places, shifts = np.arange(target.shape[axis]), np.arange(slide.taps)[:, None] * slide.dilation - slide.before
        if isinstance(call.op, Conv2dInputGradient):
            read, missed_by = np.divmod(places - shifts, slide.stride)
        else:
            read, missed_by = places * slide.stride + shifts, np.zeros_like(shifts)
        is_inside = (read >= 0) & (read < source.shape[axis]) & (missed_by == 0)
        offsets = np.where(is_inside, read * steps(source)[axis], NOWHERE).astype(np.int32)
        yield program.constant(np.pad(offsets, [(0, 0), (0, -len(places) % RUN)], constant_values=NOWHERE))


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
    (rows, columns), pads = _reads(program, call, source, target), isinstance(call.op, Conv2d)
    lanes, (finish, extras) = lanes_for(program, *call.stored), finishing(call.epilogue, target.dtype)
    tasks = len(target) * target.shape[1] * (columns.shape[1] // RUN) * (target.shape[3] // lanes)
    arrays = source, flat(weight), given[0] if given else flat(target)[:0], target
    launch_over(program, _filter_kernel(lanes, finish), tasks, *arrays, rows, columns, pads, extras)


@kernel(Conv2dWeightGradient, "cuda", layouts=images_by_images, declines=objection, tuned=True)
def depthwise_conv2d_weight_gradient(program: CudaProgram, call: Call) -> None:
    cotangent, x, _ = call.stored
    lanes, (rows, columns) = lanes_for(program, cotangent, x), _reads(program, call, x, cotangent)
    runs = len(cotangent) * cotangent.shape[1] * (columns.shape[1] // RUN)
    shape = len(rows) * ceil_divide(len(columns), TAPS_AT_ONCE), runs, x.shape[3] // lanes
    launch_sums(program, _correlate_kernel(lanes), shape, TAPS_AT_ONCE * lanes, x.dtype, *call.stored, rows, columns)
