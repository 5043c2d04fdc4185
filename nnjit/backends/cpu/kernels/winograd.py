"""3x3 convolutions of stride 1 by Winograd's method: 16 multiplications for a square of 2x2 outputs, in place of 36.

Inputs and weights are each transformed to 16 planes. Planes multiply as matrices, (squares, channels) by (channels,
filters), and the 16 products transform back to outputs. Rounding errors are like those of the direct sum, but an
infinite input may give NaN where that would give infinity.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from nnjit.backends.cpu.kernels.elementwise import CACHE_LINE, epilogue
from nnjit.backends.cpu.kernels.gemm import Product
from nnjit.backends.cpu.kernels.gemm_shards import NANOSECONDS_A_VECTOR_STEP, cost, new_block
from nnjit.backends.cpu.kernels.narrow_gemm import product_of_columns, product_of_rows
from nnjit.backends.cpu.kernels.panels import panel_width
from nnjit.backends.cpu.kernels.reduce import launch_sum
from nnjit.backends.cpu.kernels.winograd_transforms import (
    Planes,
    Squares,
    gather_flipped_weights,
    gather_inputs,
    gather_outputs,
    gather_weights,
    scatter_outputs,
    scatter_weights,
)
from nnjit.backends.cpu.precompile import precompile_variants
from nnjit.backends.cpu.program import CpuProgram, Form, Launch, chunks, streaming
from nnjit.backends.device import Settings
from nnjit.backends.layouts import CHANNELS_LAST, fixed, images_by_filters, images_by_images
from nnjit.backends.registry import Call, Unprofitable, any_formula, kernel
from nnjit.backends.strides import offsets
from nnjit.graph import Spec
from nnjit.ops.conv import Conv2d, Conv2dInputGradient, Conv2dWeightGradient, Convolution

PLANES = 16
FEWEST_CHANNELS, FEWEST_SQUARES = 12, 40  # below these the transforms cost more than they save
CACHED_PLANE_BYTES = 256 * 1024
FILTERS_THEN_CHANNELS = (2, 3, 0, 1)


def _declines(op: Convolution, specs: Sequence[Spec], device: Any, settings: Settings) -> str | None:
    window = op.window
    if (window.size, window.stride, window.dilation, op.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return "it is for 3x3 windows without stride, dilation or groups"
    weight = op.weight_spec(*specs)
    per_image = math.prod(_halved(window.output))
    if min(weight.shape[:2]) < FEWEST_CHANNELS:
        return Unprofitable(f"it needs {FEWEST_CHANNELS} channels and filters to pay")
    is_ragged = PLANES * per_image > 0.7 * 9 * math.prod(window.output)
    # To transform the weights takes as long as to multiply many squares by them.
    is_prepared = settings.prepared and isinstance(op, Conv2d)
    fewest = max(FEWEST_SQUARES, 0 if is_prepared else min(weight.shape[:2]) // 2)
    if is_ragged or specs[0].shape[0] * per_image < fewest:
        return Unprofitable("the images are too few or too small for it to pay")
    return None


def _halved(size: Sequence[int]) -> tuple[int, int]:
    return -(-size[0] // 2), -(-size[1] // 2)


def _squares(images: np.ndarray, padding: Sequence[int], grid: tuple[int, int]) -> Squares:
    """`grid` squares down and across each image, two cells apart."""
    count, height, width, channels = images.shape
    down, across, i, j = np.indices((*grid, 4, 4), sparse=True)
    y, x = 2 * down + i - padding[0], 2 * across + j - padding[1]
    cells = np.where((y >= 0) & (y < height) & (x >= 0) & (x < width), (y * width + x) * channels, -1)
    return Squares(images.reshape(count, -1), cells.reshape(-1, PLANES), channels, 0, count * grid[0] * grid[1])


def _weight_shards(program: CpuProgram, weight: np.ndarray, planes: Planes, width: int) -> list[tuple[Squares, Planes]]:
    """Each thread's part of a weight (3, 3, channels, filters). A plane has strips of `width` filters, end to end."""
    channels, filters = weight.shape[2:]
    rows = offsets((filters // width, channels), (width, filters))
    taps = _squares(weight.reshape(1, 3, 3, -1), (0, 0), (1, 1)).cells
    whole = Squares(weight.reshape(1, -1), np.where(taps < 0, -1, rows[:, np.newaxis] + taps), width, 0, len(rows))
    return [
        (whole._replace(first=part.start, end=part.stop), _from(planes, part.start * width))
        for part in program.split(len(rows), streaming(weight, planes.values))
    ]


def _strip_width(weight: np.ndarray) -> int:
    """That of a panel, if the filters make whole ones. Products then need not pack the planes."""
    filters, width = weight.shape[3], panel_width(weight.dtype)
    return filters if filters % width else width


def _transform(gather: Any, program: CpuProgram, weight: np.ndarray, planes: np.ndarray) -> None:
    shards = _weight_shards(program, weight, _as_planes(planes), _strip_width(weight))
    program.launch_shards([(gather, *shard)] for shard in shards)


_transform_weights, _transform_flipped_weights = (
    partial(_transform, gather_weights),
    partial(_transform, gather_flipped_weights),
)


def _plane_length(elements: int) -> int:
    """An odd number of cache lines, or the planes' rows would all compete for one set of the cache."""
    return (-(-elements // CACHE_LINE) | 1) * CACHE_LINE


def _as_planes(values: np.ndarray) -> Planes:
    return Planes(values, len(values) // PLANES)


def _from(planes: Planes, start: int) -> Planes:
    return planes._replace(values=planes.values[start:])


def _new_planes(program: CpuProgram, elements: int, dtype: np.dtype) -> Planes:
    return _as_planes(program.scratch((PLANES * _plane_length(elements),), dtype))


def _plane_products(a: Planes, a_offsets: Sequence[np.ndarray], b: Planes, c: Planes, width: int) -> Product:
    rows, depths = a_offsets
    strides = a.step, b.step, c.step
    first = Product(
        a.values, rows, depths, b.values, width, 1, c.values, np.arange(len(rows)) * width, width, c.values[:0]
    )
    return first._replace(repeats=PLANES, strides=strides)


def _shards(program: CpuProgram, squares: Squares, across: int, filters: int) -> tuple[list[list[slice]], int]:
    """Each thread's squares, in whole rows and a cacheful at a time; and the most in such a piece."""
    fitting = CACHED_PLANE_BYTES // (PLANES * (squares.channels + filters) * squares.images.itemsize)
    parts = program.split(squares.end, NANOSECONDS_A_VECTOR_STEP * squares.end * squares.channels * filters, across)
    longest = max(part.stop - part.start for part in parts)
    most = across * -(-longest // across // max(1, longest // max(fitting, FEWEST_SQUARES)))
    return [chunks(part, most) for part in parts], most


def _convolve(program: CpuProgram, call: Call, padding: Sequence[int], transform: Form) -> None:
    precompile_variants(program, call)
    x, weight, *biases, y = call.stored
    channels, filters, grid = x.shape[-1], y.shape[-1], _halved(y.shape[1:3])
    inputs, outputs = _squares(x, padding, grid), _squares(y, (0, 0), grid)
    weights = _as_planes(program.in_form(transform, weight, (PLANES * _plane_length(channels * filters),)))
    bias = biases[0] if biases else weights.values[:0]

    def products(squares: int) -> tuple[Planes, Product, Planes]:
        left, sums = (_new_planes(program, squares * width, y.dtype) for width in (channels, filters))
        product = _plane_products(left, (np.arange(squares) * channels, np.arange(channels)), weights, sums, filters)
        if (width := _strip_width(weight)) < filters:
            product = product._replace(b_depth_step=width, b_panel_step=channels * width)
        return left, product, sums

    def gather(piece: slice, left: Planes) -> Launch:
        return gather_inputs, inputs._replace(first=piece.start, end=piece.stop), left

    def scatter(piece: slice, sums: Planes) -> Iterator[Launch]:
        yield scatter_outputs, sums, bias, outputs._replace(first=piece.start, end=piece.stop)
        places = (divmod(square // grid[1], grid[0]) for square in (piece.start, piece.stop))
        yield from epilogue(call, slice(*(image * y[0].size + 2 * row * y[0, 0].size for image, row in places)))

    shards, most = _shards(program, inputs, grid[1], filters)
    if 2 * inputs.end < min(channels, filters) * len(shards):  # each thread had better read a part of the weights
        (left, product, sums), parts = products(inputs.end), [slice(own[0].start, own[-1].stop) for own in shards]
        program.launch_shards([gather(part, _from(left, part.start * channels))] for part in parts)
        program.launch_shards(
            [product_of_rows(program, product.some(planes), new_block(program, y.dtype))]
            for planes in program.split(PLANES, PLANES * cost(product))
        )
        program.launch_shards(scatter(part, _from(sums, part.start * filters)) for part in parts)
        return

    def shard(pieces: list[slice]) -> Iterator[Launch]:
        (left, product, sums), block = products(most), new_block(program, y.dtype)
        for piece in pieces:
            yield gather(piece, left)
            yield product_of_rows(program, product.rows(slice(0, piece.stop - piece.start)), block)
            yield from scatter(piece, sums)

    program.launch_shards(map(shard, shards))


@kernel(Conv2d, "cpu", layouts=images_by_filters, declines=_declines, fuses=any_formula, tuned=True)
def winograd_conv(program: CpuProgram, call: Call) -> None:
    _convolve(program, call, call.op.window.before, _transform_weights)


@kernel(
    Conv2dInputGradient,
    "cpu",
    layouts=fixed(CHANNELS_LAST, FILTERS_THEN_CHANNELS, output=CHANNELS_LAST),
    declines=_declines,
    fuses=any_formula,
    tuned=True,
)
def winograd_conv_input_gradient(program: CpuProgram, call: Call) -> None:
    """The input's gradient is a convolution too: of the cotangent, with the filters turned half round."""
    _convolve(program, call, [2 - border for border in call.op.window.before], _transform_flipped_weights)


@kernel(Conv2dWeightGradient, "cpu", layouts=images_by_images, declines=_declines, tuned=True)
def winograd_conv_weight_gradient(program: CpuProgram, call: Call) -> None:
    """Each thread sums (channels, squares) by (squares, filters) over its own squares."""
    precompile_variants(program, call)
    cotangent, x, gradient = call.stored
    channels, filters, grid = x.shape[-1], cotangent.shape[-1], _halved(call.op.window.output)
    inputs, outputs = _squares(x, call.op.window.before, grid), _squares(cotangent, (0, 0), grid)
    shards, most = _shards(program, inputs, grid[1], filters)
    partials = program.scratch((len(shards), PLANES * _plane_length(channels * filters)), x.dtype)

    def shard(pieces: list[slice], sums: np.ndarray) -> Iterator[Launch]:
        left, right = (_new_planes(program, most * width, x.dtype) for width in (channels, filters))
        tables, block = (np.arange(channels), np.arange(most) * channels), new_block(program, x.dtype)
        product = _plane_products(left, tables, right, _as_planes(sums), filters)
        for piece in pieces:
            yield gather_inputs, inputs._replace(first=piece.start, end=piece.stop), left
            yield gather_outputs, outputs._replace(first=piece.start, end=piece.stop), right
            terms = product.depths(slice(0, piece.stop - piece.start))
            yield product_of_columns(program, terms._replace(accumulates=piece is not pieces[0]), block)

    program.launch_shards(map(shard, shards, partials))
    sums = partials[0] if len(shards) == 1 else program.scratch(partials.shape[1:], x.dtype)
    if len(shards) > 1:
        launch_sum(program, partials[np.newaxis], sums[np.newaxis])
    parts = _weight_shards(program, gradient, _as_planes(sums), filters)
    program.launch_shards([(scatter_weights, planes, sums[:0], square)] for square, planes in parts)
