"""Convolution's passes as matrix products over channels-last images, with no im2col copy.

In a padded image, the cell that tap k of window m covers lies at `corners[m] + taps[k]`. With windows as rows
and taps as depths that is the forward pass, and with the two exchanged it is the weight gradient. The input
gradient multiplies by the transposed filters and adds each window's result back where the window lay.
"""

from collections.abc import Iterator

import numpy as np

from nnjit.backends.cpu.kernels.elementwise import any_formula, epilogue_of_samples
from nnjit.backends.cpu.kernels.gemm import Product, multiply
from nnjit.backends.cpu.kernels.gemm_shards import cost, launch_products, new_panel
from nnjit.backends.cpu.kernels.images import (
    cached_images,
    copy_interior,
    corner_offsets,
    each_threads_images,
    padded_images,
    start_sums,
    tap_offsets,
)
from nnjit.backends.cpu.precompile import precompile_variants
from nnjit.backends.cpu.program import CpuProgram, Launch, chunks
from nnjit.backends.layouts import images_by_filters, images_by_images
from nnjit.backends.registry import Call, kernel
from nnjit.ops.conv import Conv2d, Conv2dInputGradient, Conv2dWeightGradient


def _launch_groups(
    program: CpuProgram, call: Call, x: np.ndarray, rows: np.ndarray, depths: np.ndarray, b: np.ndarray
) -> None:
    """One product a group: its channels of the images `x`, by its columns of `b`."""
    groups, channels, filters = call.op.groups, x.shape[-1], b.shape[-1]
    a, c = padded_images(program, call.op.window, x).reshape(-1), call.stored[-1].reshape(-1)
    bias = call.inputs[2] if len(call.inputs) == 3 else c[:0]
    whole = Product(a, rows, depths, b.reshape(-1), filters, 1, c, np.arange(len(rows)) * filters, filters, bias)
    products = [
        whole.columns(columns)._replace(a=a[group * channels // groups :])
        for group, columns in enumerate(chunks(slice(0, filters), filters // groups))
    ]
    launch_products(program, call, products)


@kernel(Conv2d, "cpu", layouts=images_by_filters, fuses=any_formula)
def tiled_conv(program: CpuProgram, call: Call) -> None:
    precompile_variants(program, call)
    x, weight, *_ = call.stored
    window, channels = call.op.window, x.shape[-1]
    taps = tap_offsets(window, channels, call.op.groups)
    _launch_groups(program, call, x, corner_offsets(window, len(x), channels), taps, weight)


@kernel(Conv2dWeightGradient, "cpu", layouts=images_by_images)
def tiled_conv_weight_gradient(program: CpuProgram, call: Call) -> None:
    precompile_variants(program, call)
    cotangent, x, _ = call.stored
    window, channels = call.op.window, x.shape[-1]
    taps = tap_offsets(window, channels, call.op.groups)
    _launch_groups(program, call, x, taps, corner_offsets(window, len(x), channels), cotangent)


@kernel(Conv2dInputGradient, "cpu", layouts=images_by_filters, fuses=any_formula)
def tiled_conv_input_gradient(program: CpuProgram, call: Call) -> None:
    precompile_variants(program, call)
    cotangent, weight, *bias, gradient = call.stored
    window, groups, channels, filters = call.op.window, call.op.groups, gradient.shape[-1], weight.shape[-1]
    at_once = min(len(gradient), cached_images(gradient))
    corners, taps = corner_offsets(window, at_once, channels), tap_offsets(window, channels, groups)
    depths = filters // groups
    pixels, depth_offsets = np.arange(len(corners)) * filters, np.arange(depths)
    # Taps that are neighbours in the image make one wide product.
    run = channels * window.size[1] if groups == window.dilation[1] == 1 else channels // groups

    def products(images: slice, sums: np.ndarray) -> Iterator[Product]:
        a, b, c = cotangent[images].reshape(-1), weight.reshape(-1), sums.reshape(-1)
        whole = Product(a, pixels, depth_offsets, b, 1, filters, c, corners, run, c[:0], accumulates=True)
        for group, index in np.ndindex(groups, len(taps) // run):
            yield whole.rows(slice(0, len(a) // filters))._replace(
                a=a[group * depths :],
                b=b[index * run * filters + group * depths :],
                c=c[taps[index * run] + group * channels // groups :],
            )

    def shard(pieces: list[slice]) -> Iterator[Launch]:
        panel, is_padded = new_panel(program, gradient.dtype), window.padded != window.image
        padded = program.scratch((at_once * is_padded, *window.padded, channels), gradient.dtype)
        for images in pieces:
            sums = padded[: images.stop - images.start] if is_padded else gradient[images]
            yield start_sums(sums, *bias)
            yield from ((multiply, product, panel) for product in products(images, sums))
            if is_padded:
                yield copy_interior(window, sums, gradient[images])
            yield from epilogue_of_samples(call, images)

    one_image = sum(map(cost, products(slice(0, 1), gradient)))
    program.launch_shards(map(shard, each_threads_images(program, gradient, len(gradient) * one_image)))
