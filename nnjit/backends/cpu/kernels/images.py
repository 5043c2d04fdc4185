"""What convolution and pooling do with channels-last images: share them out, pad them, and find their windows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.kernels.copy import clear
from nnjit.backends.cpu.program import CACHED_BYTES, CpuProgram, Launch, chunks, streaming
from nnjit.backends.cpu.simd import lanes_of, load, store
from nnjit.backends.strides import offsets
from nnjit.ops.window import Window

LARGEST_BAND_BYTES = 2 * CACHED_BYTES


@njit
def copy_lines(source: np.ndarray, source_corner: tuple, target: np.ndarray, target_corner: tuple, size: tuple) -> None:
    """Copy a rectangle of each image. The arrays are (images, lines, width * channels)."""
    for image in range(len(source)):
        for line in range(size[0]):
            source_line = source[image, source_corner[0] + line, source_corner[1] :]
            target_line = target[image, target_corner[0] + line, target_corner[1] :]
            for i in range(size[1]):
                target_line[i] = source_line[i]


@njit
def fill_pixels(pixels: np.ndarray, bias: np.ndarray) -> None:
    channels = len(bias)
    for start in range(0, len(pixels), channels):
        for channel in range(0, channels, lanes_of(bias)):
            store(pixels, start + channel, channels - channel, load(bias, channel, channels - channel))


def start_sums(images: np.ndarray, *bias: np.ndarray) -> Launch:
    """Set each pixel to the bias, or to zeros if there is none."""
    return (fill_pixels if bias else clear), images.reshape(-1), *bias


def copy_interior(window: Window, source: np.ndarray, target: np.ndarray) -> Launch:
    """Copy images into the middle of padded ones, or back out."""
    channels = source.shape[-1]

    def place(images: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
        top, left = (0, 0) if images.shape[1:3] == window.image else window.before
        return images.reshape(*images.shape[:2], -1), (top, left * channels)

    return copy_lines, *place(source), *place(target), (window.image[0], window.image[1] * channels)


def cached_images(images: np.ndarray) -> int:
    return max(1, CACHED_BYTES * len(images) // images.nbytes)


def each_threads_images(program: CpuProgram, images: np.ndarray, nanoseconds: float) -> list[list[slice]]:
    """A part of the batch for each thread, in pieces that stay in cache from one launch to the next."""
    return [chunks(part, cached_images(images)) for part in program.split(len(images), nanoseconds)]


class Band(NamedTuple):
    """A contiguous part of a batch: some whole images, or some lines of one."""

    images: slice
    lines: slice


def each_threads_bands(program: CpuProgram, images: np.ndarray, nanoseconds: float) -> list[list[Band]]:
    """`each_threads_images`, but it cuts images that are too few to go round, or too large for the cache."""
    count, height = images.shape[:2]
    if count >= program.shard_count(nanoseconds) and images[0].nbytes <= LARGEST_BAND_BYTES:
        shards = each_threads_images(program, images, nanoseconds)
        return [[Band(piece, slice(0, height)) for piece in pieces] for pieces in shards]

    def bands(part: slice) -> Iterator[Band]:
        for image in range(part.start // height, -(-part.stop // height)):
            own = slice(max(part.start - image * height, 0), min(part.stop - image * height, height))
            for lines in chunks(own, max(1, LARGEST_BAND_BYTES // images[0, 0].nbytes)):
                yield Band(slice(image, image + 1), lines)

    return [list(bands(part)) for part in program.split(count * height, nanoseconds)]


def padded_images(program: CpuProgram, window: Window, x: np.ndarray) -> np.ndarray:
    if window.padded == window.image or not len(x):
        return x
    padded = program.scratch((len(x), *window.padded, x.shape[-1]), x.dtype)

    def pad(pieces: list[slice]) -> Iterator[Launch]:
        for images in pieces:
            yield clear, padded[images].reshape(-1)
            yield copy_interior(window, x[images], padded[images])

    program.launch_shards(map(pad, each_threads_images(program, padded, streaming(x, padded))))
    return padded


def corner_offsets(window: Window, images: int, channels: int) -> np.ndarray:
    line = window.padded[1] * channels
    strides = window.padded[0] * line, window.stride[0] * line, window.stride[1] * channels
    return offsets((images, *window.output), strides)


def tap_offsets(window: Window, channels: int, groups: int) -> np.ndarray:
    strides = window.dilation[0] * window.padded[1] * channels, window.dilation[1] * channels, 1
    return offsets((*window.size, channels // groups), strides)
