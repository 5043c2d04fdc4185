"""Convolutions with few channels and few filters, where vectors along either would be mostly empty.

Here the batch is the innermost axis, so each lane has an image of its own and every weight is a scalar.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import lanes
from nnjit.backends.cpu.intrinsics import not_unrolled
from nnjit.backends.cpu.kernels.elementwise import epilogue_of_lines
from nnjit.backends.cpu.kernels.gemm_shards import product_cost
from nnjit.backends.cpu.kernels.images import padded_images
from nnjit.backends.cpu.kernels.panels import PANEL_VECTORS, TILE_ROWS
from nnjit.backends.cpu.kernels.reduce import launch_sum
from nnjit.backends.cpu.precompile import precompile_variants
from nnjit.backends.cpu.program import CpuProgram, Launch
from nnjit.backends.cpu.simd import lanes_of, load, sum_of_lanes
from nnjit.backends.cpu.tile import (
    column_tile,
    multiply_add_lanes,
    multiply_add_some,
    row_starts,
    write_tile,
    zero_tile,
)
from nnjit.backends.device import Settings
from nnjit.backends.layouts import BATCH_LAST, FILTERS_LAST, fixed
from nnjit.backends.registry import Call, Unprofitable, any_formula, kernel
from nnjit.backends.strides import offsets
from nnjit.graph import Spec
from nnjit.ops.conv import Conv2d, Conv2dInputGradient, Conv2dWeightGradient, Convolution
from nnjit.ops.window import Window

FEW, MOST_FILTERS, MOST_COLOURS = 12, 32, 4
FEWEST_IMAGES, FEWEST_TERMS = 16, 9
STRETCH = 32  # vectors of each plane that stay in the first-level cache while the weights' tiles pass


def _declines(op: Convolution, specs: Sequence[Spec], device: Any, settings: Settings) -> str | None:
    """With more filters it pays only by sparing a copy, where the channels come from another such layer."""
    filters, channels, height, width = op.weight_spec(*specs).shape
    if op.groups > 1 or op.window.stride != (1, 1):
        return "it is for windows without stride or groups"
    if channels >= FEW or filters > (MOST_FILTERS if channels > MOST_COLOURS else FEW - 1):
        return Unprofitable("it is for few channels and few filters")
    if specs[0].shape[0] < FEWEST_IMAGES or height * width * min(channels, filters) < FEWEST_TERMS:
        return Unprofitable("the images or the window's cells are too few for it to pay")
    return None


class Axis(NamedTuple):
    """Along one axis, tap t of target cell i reads source cell `i + first + t * gap`, if there is one."""

    sources: int
    taps: int
    first: int
    gap: int  # negative in the input's gradient

    def runs(self, targets: int, merges: bool) -> np.ndarray:
        """For each cell, or each run of cells that use the same taps: (cell, cells, first tap, taps, its source)."""
        read = np.add.outer(np.arange(targets), self.first + self.gap * np.arange(self.taps))
        exists = (read >= 0) & (read < self.sources)
        is_new = np.r_[True, (exists[1:] != exists[:-1]).any(axis=1) | (not merges)]
        cells = np.flatnonzero(is_new)
        tap = exists[cells].argmax(axis=1)
        return np.column_stack(
            [cells, np.diff(cells, append=targets), tap, exists[cells].sum(axis=1), read[cells, tap]]
        )


class Nest(NamedTuple):
    """The three loops over the terms of a sum: planes, lines and columns."""

    planes: int
    weight_steps: tuple[int, int, int]
    source_steps: tuple[int, int, int]


class Operands(NamedTuple):
    source: np.ndarray
    weight: np.ndarray
    bias: np.ndarray  # empty for none
    target: np.ndarray
    weight_rows: np.ndarray  # where the weights start for each plane of the target
    target_rows: np.ndarray


def _tile_summer(vectors: int) -> Callable[..., None]:
    @njit
    def sum_tile(
        o: Operands, nest: Nest, taps: tuple[int, int], starts: tuple[int, int, int], row: int, n: int
    ) -> None:
        """`n` elements of a few planes. `starts` has the first term's weight and source, and the target."""
        tile = zero_tile(o.target, TILE_ROWS, vectors)
        weights, (a, b) = row_starts(tile, o.weight_rows, row), (nest.weight_steps, nest.source_steps)
        if len(o.bias):
            tile = column_tile(tile, o.bias, row)
        for plane in range(nest.planes):
            for i in range(taps[0]):
                weight, source = starts[0] + plane * a[0] + i * a[1], starts[1] + plane * b[0] + i * b[1]
                for j in range(taps[1]):
                    tile = multiply_add_some(
                        tile, o.weight, weights, not_unrolled(weight + j * a[2]), o.source, source + j * b[2], n
                    )
        write_tile(tile, o.target, o.target_rows, row, starts[2], n, False)

    return sum_tile


_wide_tile, _narrow_tile = _tile_summer(PANEL_VECTORS), _tile_summer(1)


@njit
def convolve_lines(
    o: Operands, nest: Nest, lines: np.ndarray, columns: np.ndarray, steps: tuple[int, int, int]
) -> None:
    """`lines` and `columns` are `Axis.runs`. `steps` lead to the next column, source line and target line."""
    (batch, source_line, target_line), wide = steps, PANEL_VECTORS * lanes_of(o.target)
    for y in range(len(lines)):
        for x in range(len(columns)):
            weight = lines[y, 2] * nest.weight_steps[1] + columns[x, 2] * nest.weight_steps[2]
            source = lines[y, 4] * source_line + columns[x, 4] * batch
            target = lines[y, 0] * target_line + columns[x, 0] * batch
            taps, length, done = (lines[y, 3], columns[x, 3]), columns[x, 1] * batch, 0
            while done < length:
                starts, is_wide = (weight, source + done, target + done), length - done > wide - lanes_of(o.target)
                n = min(length - done, wide if is_wide else lanes_of(o.target))
                for row in range(0, len(o.target_rows), TILE_ROWS):
                    if is_wide:
                        _wide_tile(o, nest, taps, starts, row, n)
                    else:
                        _narrow_tile(o, nest, taps, starts, row, n)
                done += n


def _convolve(
    program: CpuProgram, call: Call, source: np.ndarray, axes: Sequence[Axis], plane_step: int, row_step: int
) -> None:
    """The steps are the weight's, between the planes of the source and between those of the target."""
    precompile_variants(program, call)
    _, weight, *bias, target = call.stored
    (planes, height, width, batch), rows = target.shape, np.arange(len(target))
    arrays = source.reshape(-1), weight.reshape(-1), bias[0] if bias else weight.reshape(-1)[:0], target.reshape(-1)
    operands, line = Operands(*arrays, rows * row_step, rows * target[0].size), source.shape[2] * batch
    source_steps = source[0].size, axes[0].gap * line, axes[1].gap * batch
    nest = Nest(len(source), (plane_step, weight[0].size, weight[0, 0].size), source_steps)
    lines, columns = axes[0].runs(height, merges=False), axes[1].runs(width, merges=True)

    def shard(part: slice) -> Iterator[Launch]:
        yield convolve_lines, operands, nest, lines[part], columns, (batch, line, width * batch)
        yield from epilogue_of_lines(call, slice(0, planes), part)

    program.launch_shards(map(shard, program.split(height, _cost(call.op.window, weight, batch))))


def _cost(window: Window, weight: np.ndarray, batch: int) -> float:
    return product_cost(weight.size, window.output[0] * window.output[1], batch, weight.dtype)


_planes_by_filters = fixed(BATCH_LAST, FILTERS_LAST, output=BATCH_LAST)


@kernel(Conv2d, "cpu", layouts=_planes_by_filters, declines=_declines, fuses=any_formula, tuned=True)
def batch_conv(program: CpuProgram, call: Call) -> None:
    w, filters = call.op.window, len(call.inputs[1])
    x = padded_images(program, w, call.stored[0])  # to skip the padding would hide that a weight is not finite
    _convolve(program, call, x, list(map(Axis, w.padded, w.size, (0, 0), w.dilation)), filters, 1)


@kernel(Conv2dInputGradient, "cpu", layouts=_planes_by_filters, declines=_declines, fuses=any_formula, tuned=True)
def batch_conv_input_gradient(program: CpuProgram, call: Call) -> None:
    w, filters = call.op.window, len(call.inputs[1])
    axes = map(Axis, w.output, w.size, w.before, [-gap for gap in w.dilation])
    _convolve(program, call, call.stored[0], list(axes), 1, filters)


@njit
def correlate_lines(
    cotangent: np.ndarray, x: np.ndarray, tables: tuple, lines: tuple, sums: np.ndarray, gradient: np.ndarray
) -> None:
    """gradient[t, f] = the sum, over some lines of the cotangent's plane f, of its products with `x` at tap t.

    `tables` say where each plane starts, each tap, and each row of `sums`, which has a vector for each weight.
    `lines` has their number and length, and the step between those of `x`.
    """
    (planes, taps, rows), (count, length, x_step), lanes = tables, lines, lanes_of(x)
    for line in range(count):
        for first in range(0, length, STRETCH * lanes):
            end, adds = min(first + STRETCH * lanes, length), line > 0 or first > 0
            for plane in range(0, len(planes), TILE_ROWS):
                for tap in range(0, len(taps), PANEL_VECTORS):
                    tile = zero_tile(sums, TILE_ROWS, PANEL_VECTORS)
                    starts = row_starts(tile, planes, plane)
                    x_starts = row_starts(zero_tile(sums, PANEL_VECTORS, 1), taps, tap)
                    dy, under = cotangent[line * length :], x[line * x_step :]
                    for at in range(first, end, lanes):
                        tile = multiply_add_lanes(tile, dy, starts, under, x_starts, not_unrolled(at), end - at)
                    write_tile(tile, sums, rows, plane, tap * lanes, PANEL_VECTORS * lanes, adds)
    for tap in range(len(taps)):
        for plane in range(len(planes)):
            gradient[tap * len(planes) + plane] = sum_of_lanes(load(sums, rows[plane] + tap * lanes, lanes))


@kernel(
    Conv2dWeightGradient,
    "cpu",
    layouts=fixed(BATCH_LAST, BATCH_LAST, output=FILTERS_LAST),
    declines=_declines,
    tuned=True,
)
def batch_conv_weight_gradient(program: CpuProgram, call: Call) -> None:
    precompile_variants(program, call)
    (cotangent, x, gradient), window = call.stored, call.op.window
    x, (filters, height, width, batch) = padded_images(program, window, x), cotangent.shape
    line, planes = x.shape[2] * batch, np.arange(filters)
    taps = offsets(gradient.shape[:3], (window.dilation[0] * line, window.dilation[1] * batch, x[0].size))
    row = -(-len(taps) // PANEL_VECTORS) * PANEL_VECTORS * lanes(x.dtype)
    tables, parts = (
        (planes * cotangent[0].size, taps, planes * row),
        program.split(height, _cost(window, gradient, batch)),
    )
    partials = program.scratch((len(parts), gradient.size), x.dtype)

    def launch(part: slice, partial: np.ndarray) -> Launch:
        arrays = cotangent.reshape(-1)[part.start * width * batch :], x.reshape(-1)[part.start * line :]
        lines = part.stop - part.start, width * batch, line
        return correlate_lines, *arrays, tables, lines, program.scratch((filters * row,), x.dtype), partial

    program.launch_shards([each] for each in map(launch, parts, partials))
    launch_sum(program, partials[np.newaxis], gradient.reshape(1, -1))
