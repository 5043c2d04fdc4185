"""Convolution's passes as matrix products over channels-last images, with no im2col copy.

In a padded image, the cell that tap k of window m covers lies at `corners[m] + taps[k]`. With windows as rows
and taps as depths that is the forward pass, and with the two exchanged it is the weight gradient. The input
gradient multiplies by the transposed filters and adds each window's result back where the window lay.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nnjit.backends.cpu.kernels.copy import clear
from nnjit.backends.cpu.kernels.elementwise import epilogue_of_lines, epilogue_of_samples
from nnjit.backends.cpu.kernels.gemm import Product, multiply
from nnjit.backends.cpu.kernels.gemm_shards import (
    ROW_BLOCK,
    cost,
    launch_products,
    new_block,
    product_cost,
    with_prepared_weight,
)
from nnjit.backends.cpu.kernels.images import (
    LARGEST_BAND_BYTES,
    Band,
    cached_images,
    copy_interior,
    corner_offsets,
    each_threads_bands,
    padded_images,
    start_sums,
    tap_offsets,
)
from nnjit.backends.cpu.kernels.reduce import launch_sum
from nnjit.backends.cpu.precompile import precompile_variants
from nnjit.backends.cpu.program import CpuProgram, Launch, chunks, streaming
from nnjit.backends.layouts import LayoutRule, Layouts, images_by_filters, images_by_images, natural
from nnjit.backends.registry import Call, any_formula, kernel
from nnjit.backends.strides import offsets
from nnjit.graph import Layout, Spec
from nnjit.ops.conv import Conv2d, Conv2dInputGradient, Conv2dWeightGradient, Convolution
from nnjit.ops.window import Window

MOST_PLANES = 4  # of images that are read as they come, with no copy that puts the channels last
PARTIAL_BYTES = 512 * 1024  # the largest gradient of which each thread may sum its own


def _reading_planes(rule: LayoutRule, position: int) -> LayoutRule:
    """`rule`, but the input at `position` stays row-major if it is so, and has few channels."""

    def layouts(op: Convolution, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
        inputs, outputs = rule(op, specs, given)
        if given[position] == natural(4) and specs[position].shape[1] <= MOST_PLANES:
            inputs = [*inputs[:position], natural(4), *inputs[position + 1 :]]
        return inputs, outputs

    return layouts


class Windows:
    """Where a convolution's windows lie in images, which are channels-last or row-major."""

    def __init__(self, program: CpuProgram, call: Call, position: int) -> None:
        self._program, self._window, self._layout = program, call.op.window, call.layouts[position]
        self.x, self._groups, channels = call.inputs[position], call.op.groups, call.inputs[position].shape[1]
        height, width = self._window.padded
        self._pixel = (channels, 1)[self._layout == natural(4)]
        self._image_step, self._line_step = channels * height * width, width * self._pixel
        self._channel_step = (1, height * width)[self._layout == natural(4)]
        down, across = self._window.dilation
        steps = down * self._line_step, across * self._pixel, self._channel_step
        self.taps = offsets((*self._window.size, channels // self._groups), steps)

    def corners(self, images: int) -> np.ndarray:
        down, across = self._window.stride
        return offsets((images, *self._window.output), (self._image_step, down * self._line_step, across * self._pixel))

    def all_padded(self) -> np.ndarray:
        return padded_images(self._program, self._window, self._pixels(slice(None))).reshape(-1)

    def padded_in_turn(self, pieces: list[slice]) -> Iterator[tuple[slice, np.ndarray, list[Launch]]]:
        """Each piece of the batch, the array that holds it padded, and the launches that put it there."""
        if self._window.padded == self._window.image:
            yield from ((piece, self._pixels(piece).reshape(-1), []) for piece in pieces)
            return
        padded = self._program.scratch((len(self._pixels(pieces[0])), *self._window.padded, self._pixel), self.x.dtype)
        for piece in pieces:
            clearing: list[Launch] = [(clear, padded.reshape(-1))] if piece is pieces[0] else []
            yield piece, padded.reshape(-1), [*clearing, copy_interior(self._window, self._pixels(piece), padded)]

    def by_group(self, whole: Product) -> list[Product]:
        """One product a group: its channels of the padded images in `a`, by its columns of `b`."""
        if self._groups == 1:
            return [whole]
        step = self.x.shape[1] // self._groups * self._channel_step
        parts = chunks(slice(0, whole.width), whole.width // self._groups)
        return [whole.columns(columns)._replace(a=whole.a[group * step :]) for group, columns in enumerate(parts)]

    def _pixels(self, images: slice) -> np.ndarray:
        """As channels-last images. Row-major, each plane is one."""
        return self.x[images].transpose(self._layout).reshape(-1, *self._window.image, self._pixel)


def _each_threads_pieces(program: CpuProgram, x: np.ndarray, y: np.ndarray, taps: int) -> list[list[slice]]:
    """Whole images, a cacheful at a time. There are none if the images are too few or too large for that."""
    pixels, largest = y.shape[1] * y.shape[2], max(x, y, key=np.size)
    nanoseconds = len(y) * product_cost(pixels, taps, y.shape[3], y.dtype)
    shards = program.shard_count(nanoseconds)
    goes_round = len(y) >= 8 * shards or len(y) % shards == 0
    if not (goes_round and len(y) * pixels >= shards * ROW_BLOCK and largest[0].nbytes <= LARGEST_BAND_BYTES):
        return []
    at_once = max(cached_images(largest), ROW_BLOCK // pixels)
    return [chunks(part, at_once) for part in program.split(len(y), nanoseconds)]


def _product(a: np.ndarray, rows: np.ndarray, depths: np.ndarray, b: np.ndarray, c: np.ndarray) -> Product:
    """Of windows by a channels-last array."""
    filters, c = b.shape[-1], c.reshape(-1)
    return Product(a, rows, depths, b.reshape(-1), filters, 1, c, np.arange(len(rows)) * filters, filters, c[:0])


@kernel(Conv2d, "cpu", layouts=_reading_planes(images_by_filters, 0), fuses=any_formula)
def tiled_conv(program: CpuProgram, call: Call) -> None:
    precompile_variants(program, call)
    (_, weight, *bias, y), windows = call.stored, Windows(program, call, 0)
    shards = _each_threads_pieces(program, windows.x, y, len(windows.taps))
    at_once = max((pieces[0].stop - pieces[0].start for pieces in shards), default=len(y))
    whole = _product(y.reshape(-1)[:0], windows.corners(at_once), windows.taps, weight, y)
    whole = whole._replace(bias=bias[0]) if bias else whole
    if call.op.groups == 1:
        whole = with_prepared_weight(program, whole, weight.reshape(-1, whole.width))
    if not shards:
        launch_products(program, call, windows.by_group(whole._replace(a=windows.all_padded())))
        return

    def shard(pieces: list[slice]) -> Iterator[Launch]:
        block = new_block(program, y.dtype)
        for images, a, padding in windows.padded_in_turn(pieces):
            own = whole.rows(slice(0, y[images].size // whole.width))._replace(a=a, c=y[images].reshape(-1))
            yield from padding
            yield from ((multiply, product, block) for product in windows.by_group(own))
            yield from epilogue_of_samples(call, images)

    program.launch_shards(map(shard, shards))


@kernel(Conv2dWeightGradient, "cpu", layouts=_reading_planes(images_by_images, 1))
def tiled_conv_weight_gradient(program: CpuProgram, call: Call) -> None:
    precompile_variants(program, call)
    (cotangent, _, gradient), windows = call.stored, Windows(program, call, 1)
    is_small = len(cotangent) and gradient.nbytes <= PARTIAL_BYTES
    if not (shards := is_small and _each_threads_pieces(program, windows.x, cotangent, len(windows.taps))):
        whole = _product(windows.all_padded(), windows.taps, windows.corners(len(cotangent)), cotangent, gradient)
        launch_products(program, call, windows.by_group(whole))
        return
    corners = windows.corners(max(pieces[0].stop - pieces[0].start for pieces in shards))

    def shard(pieces: list[slice], sums: np.ndarray) -> Iterator[Launch]:
        block = new_block(program, sums.dtype)
        for images, a, padding in windows.padded_in_turn(pieces):
            b = cotangent[images]
            own = _product(a, windows.taps, corners[: b[..., 0].size], b, sums)
            yield from padding
            for product in windows.by_group(own._replace(accumulates=images is not pieces[0])):
                yield multiply, product, block

    partials = program.scratch((len(shards), gradient.size), gradient.dtype)
    program.launch_shards(map(shard, shards, partials))
    launch_sum(program, partials[np.newaxis], gradient.reshape(1, -1))


@kernel(Conv2dInputGradient, "cpu", layouts=images_by_filters, fuses=any_formula)
def tiled_conv_input_gradient(program: CpuProgram, call: Call) -> None:
    precompile_variants(program, call)
    cotangent, weight, *bias, gradient = call.stored
    window, groups, channels, filters = call.op.window, call.op.groups, gradient.shape[-1], weight.shape[-1]
    at_once, line = min(len(gradient), cached_images(gradient)), window.padded[1] * channels
    corners, taps = corner_offsets(window, at_once, channels), tap_offsets(window, channels, groups)
    depths = filters // groups
    pixels, depth_offsets = np.arange(len(corners)) * filters, np.arange(depths)
    # Taps that are neighbours in the image make one wide product.
    run = channels * window.size[1] if groups == window.dilation[1] == 1 else channels // groups

    def products(images: slice, top: int, sums: np.ndarray) -> Iterator[Product]:
        """Those that add to `sums`, which holds the lines of the padded images from `top` on."""
        b, c, step = weight.reshape(-1), sums.reshape(-1), window.stride[0]
        whole = Product(c[:0], pixels, depth_offsets, b, 1, filters, c, corners, run, c[:0], accumulates=True)
        for group, index in np.ndindex(groups, len(taps) // run):
            tap = int(taps[index * run]) - top * line
            first, end = (max(0, -((tap // line - edge) // step)) for edge in (0, sums.shape[1]))
            a = cotangent[images, first:end].reshape(-1)
            yield whole.rows(slice(0, len(a) // filters))._replace(
                a=a[group * depths :],
                b=b[index * run * filters + group * depths :],
                c=c[tap + first * step * line + group * channels // groups :],
            )

    def shard(bands: list[Band]) -> Iterator[Launch]:
        block, is_padded = new_block(program, gradient.dtype), window.padded != window.image
        windows = [_within(window, band.lines) for band in bands]
        tallest = max(own.padded[0] for own in windows)
        padded = program.scratch((at_once * is_padded, tallest, window.padded[1], channels), gradient.dtype)
        for band, own in zip(bands, windows, strict=True):
            sums = padded[: len(gradient[band]), : own.padded[0]] if own.padded != own.image else gradient[band]
            top = band.lines.start + window.before[0] - own.before[0]
            yield start_sums(sums, *bias)
            yield from ((multiply, product, block) for product in products(band.images, top, sums))
            if own.padded != own.image:
                yield copy_interior(own, sums, gradient[band])
            yield from epilogue_of_lines(call, *band)

    one_image = sum(map(cost, products(slice(0, 1), window.before[0], gradient)))
    program.launch_shards(
        map(shard, each_threads_bands(program, gradient, len(gradient) * one_image + streaming(gradient)))
    )


def _within(window: Window, lines: slice) -> Window:
    """The window's image and padding for a band of lines. Part of an image needs no padding above or below."""
    if (height := lines.stop - lines.start) == window.image[0]:
        return window
    return replace(window, image=(height, window.image[1]), before=(0, window.before[1]), after=(0, window.after[1]))
