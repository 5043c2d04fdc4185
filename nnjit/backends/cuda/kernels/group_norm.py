"""Group normalisation, over arrays seen as (samples, pixels, channels), with a block for each group of each sample."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.device import CudaDevice
from nnjit.backends.cuda.kernels.epilogue import Finish, finishing
from nnjit.backends.cuda.kernels.grid import split
from nnjit.backends.cuda.kernels.scalar import sqrt
from nnjit.backends.cuda.kernels.team import Team, needs_whole_gpu, team_sum
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS, device_function
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array, Settings
from nnjit.backends.layouts import channels_last, natural
from nnjit.backends.registry import Call, any_formula, kernel, lower_part
from nnjit.graph import Spec
from nnjit.ops.group_norm import Grouping, GroupNorm, GroupNormGradients
from nnjit.ops.reduce import Reduce

LARGEST_GROUP = 2**18  # elements. One block would be slow over more, and its threads' running sums would lose digits


class Cells(NamedTuple):
    """This thread's part of its block's group: each of `pixels`, in each of `channels`."""

    sample: int
    pixels: range
    channels: range
    group_size: Any  # as a float


@device_function
def _my_cells(team: Team, x: Array, groups: int) -> Cells:
    (sample, group), (rank, across) = split(cuda.blockIdx.x, groups), split(cuda.threadIdx.x, team.width)
    width = split(x.shape[2], groups)[0]
    channels = range(group * width + across, (group + 1) * width, team.width)
    return Cells(sample, range(rank, x.shape[1], team.depth), channels, x.dtype.type(x.shape[1] * width))


@device_function
def _group_mean(cells: Cells, total: Any, exchange: Array) -> Any:
    return team_sum(Team(THREADS, 1), total, exchange) / cells.group_size


@device_function
def _statistics(cells: Cells, x: Array, eps: float, exchange: Array) -> tuple[Any, Any, Any]:
    """The group's center, what rounding left out of that, and 1 / std."""
    zero = total = first = second = x.dtype.type(0)
    for channel in cells.channels:
        for pixel in cells.pixels:
            total += x[cells.sample, pixel, channel]
    center = _group_mean(cells, total, exchange)
    for channel in cells.channels:
        for pixel in cells.pixels:
            distance = x[cells.sample, pixel, channel] - center
            first += distance
            second += distance * distance
    offset = _group_mean(cells, first, exchange)
    variance = _group_mean(cells, second, exchange) - offset * offset
    return center, offset, x.dtype.type(1) / sqrt((zero if variance < zero else variance) + eps)


@functools.cache
def _forward_kernel(finish: Finish) -> Kernel:
    @cuda.jit
    def group_norm_forward(
        team: Team, groups: int, eps: float, x: Array, weight: Array, bias: Array, y: Array, extras: tuple
    ) -> None:
        cells = _my_cells(team, x, groups)
        center, offset, scale = _statistics(cells, x, eps, cuda.shared.array(THREADS, x.dtype))
        for channel in cells.channels:
            factor, shift = weight[channel], bias[channel]
            for pixel in cells.pixels:
                place = (cells.sample * x.shape[1] + pixel) * x.shape[2] + channel
                y.flat[place] = finish((x.flat[place] - center - offset) * scale * factor + shift, place, extras)

    return group_norm_forward


@cuda.jit
def group_norm_backward(
    team: Team, groups: int, eps: float, cotangent: Array, x: Array, weight: Array, dx: Array, terms: Array
) -> None:
    """`terms` (2, samples, channels) gets each sample's part of the gradients of the weight and the bias."""
    exchange, cells = cuda.shared.array(THREADS, x.dtype), _my_cells(team, x, groups)
    center, offset, scale = _statistics(cells, x, eps, exchange)
    sample, channels, (rank, across) = cells.sample, cells.channels, split(cuda.threadIdx.x, team.width)
    level = slope = x.dtype.type(0)
    for channel in range(channels.start, channels.stop + across, team.width):  # as often in every thread
        dweight = dbias = x.dtype.type(0)
        if channel < channels.stop:
            for pixel in cells.pixels:
                dbias += cotangent[sample, pixel, channel]
                dweight += cotangent[sample, pixel, channel] * ((x[sample, pixel, channel] - center - offset) * scale)
        dweight, dbias = team_sum(team, dweight, exchange), team_sum(team, dbias, exchange)
        if channel < channels.stop and rank == 0:
            terms[0, sample, channel], terms[1, sample, channel] = dweight, dbias
            level, slope = level + dbias * weight[channel], slope + dweight * weight[channel]
    level, slope = _group_mean(cells, level, exchange), _group_mean(cells, slope, exchange)
    for channel in channels:
        for pixel in cells.pixels:
            normal = (x[sample, pixel, channel] - center - offset) * scale
            scaled = cotangent[sample, pixel, channel] * weight[channel]
            dx[sample, pixel, channel] = (scaled - level - normal * slope) * scale


def _declines(op: Grouping, specs: Sequence[Spec], device: CudaDevice, settings: Settings) -> str | None:
    if specs[0].size > LARGEST_GROUP * op.groups * specs[0].shape[0]:
        return f"it takes groups of up to {LARGEST_GROUP:,} elements"
    return needs_whole_gpu(op, specs, device, settings)


def _launch(program: CudaProgram, call: Call, by_block: Kernel, *args: Any) -> None:
    op, (samples, channels, *_) = call.op, call.inputs[0].shape
    team = Team.fitting(LARGEST_GROUP, channels // op.groups)
    program.launch(by_block, samples * op.groups, THREADS, team, op.groups, call.inputs[0].dtype.type(op.eps), *args)


def _as_pixels(images: Array) -> Array:
    return images.reshape(len(images), math.prod(images.shape[1:-1]), images.shape[-1])


@kernel(GroupNorm, "cuda", layouts=channels_last, declines=_declines, fuses=any_formula, tuned=True)
def block_group_norm(program: CudaProgram, call: Call) -> None:
    x, weight, bias, y = call.stored
    finish, extras = finishing(call.epilogue, y.dtype)
    _launch(program, call, _forward_kernel(finish), _as_pixels(x), weight, bias, _as_pixels(y), extras)


@kernel(GroupNormGradients, "cuda", layouts=channels_last, declines=_declines, tuned=True)
def block_group_norm_gradients(program: CudaProgram, call: Call) -> None:
    cotangent, x, weight, dx, *totals = call.stored
    terms = program.scratch((2, len(x), len(weight)), x.dtype)
    _launch(program, call, group_norm_backward, _as_pixels(cotangent), _as_pixels(x), weight, _as_pixels(dx), terms)
    for kind, total in enumerate(totals):
        lower_part(program, Call(Reduce("sum", (0,)), [terms[kind]], [total], [natural(2), natural(1)]))
