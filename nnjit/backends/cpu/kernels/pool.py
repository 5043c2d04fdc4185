"""Pooling over channels-last images, a vector of channels at a time. Batch-last, the two axes swap roles."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import select
from nnjit.backends.cpu.kernels.copy import clear
from nnjit.backends.cpu.kernels.elementwise import epilogue_of_lines
from nnjit.backends.cpu.kernels.images import Band, each_threads_images
from nnjit.backends.cpu.program import CpuProgram, Launch, streaming
from nnjit.backends.cpu.simd import filled, lanes_of, load, load_ahead, store, store_ahead
from nnjit.backends.layouts import BATCH_LAST, pooling
from nnjit.backends.registry import Call, any_formula, kernel
from nnjit.ops.pool import AvgPool2d, AvgPool2dGradient, MaxPool2d, MaxPool2dGradient
from nnjit.ops.window import Window


class Cells(NamedTuple):
    """The cells of one image that each window covers, padding left out: `offsets[bounds[w] : bounds[w + 1]]`."""

    offsets: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, window: Window, channels: int) -> "Cells":
        image = window.pad(np.arange(np.prod(window.image)).reshape(window.image) * channels, fill=-1)
        covered = np.stack([image[cells].reshape(-1) for _, cells in window.taps()], axis=1)
        return cls(covered[covered >= 0], np.r_[0, (covered >= 0).sum(axis=1).cumsum()])

    def inverted(self, cells: int, channels: int) -> "Cells":
        """For each of an image's cells, the windows that cover it."""
        covered, taps = self.offsets // channels, np.diff(self.bounds)
        windows = np.repeat(np.arange(len(taps)), taps)[np.argsort(covered, kind="stable")]
        counts = np.bincount(covered, minlength=cells)
        return Cells(windows * channels, np.r_[0, counts.cumsum()])


@njit
def _cells_of(cells: Cells, window: int) -> tuple[np.ndarray, int]:
    """Where the window's offsets start, and how many there are."""
    start = cells.bounds[np.uint64(window)]
    return cells.offsets[np.uint64(start) :], cells.bounds[np.uint64(window + 1)] - start


@njit
def _larger(best: Any, cell: Any) -> Any:
    return select((cell > best) | (cell != cell), cell, best)


@njit
def _four_cells(image: np.ndarray, at: np.ndarray, channel: int, count: int) -> Any:
    """The usual window gets code of its own, since a loop this short costs more than its work."""
    a, b, c, d = at[0] + channel, at[1] + channel, at[2] + channel, at[3] + channel
    return (
        load_ahead(image, a, count),
        load_ahead(image, b, count),
        load_ahead(image, c, count),
        load_ahead(image, d, count),
    )


@njit
def pool_images(x: np.ndarray, y: np.ndarray, cells: Cells, windows: tuple[int, int], channels: int) -> None:
    for image in range(len(x)):
        source, target = x[image], y[image]
        for window in range(*windows):
            at, taps = _cells_of(cells, window)
            for channel in range(0, channels, lanes_of(x)):
                count, best = channels - channel, filled(x, -np.inf)
                if taps == 4:
                    a, b, c, d = _four_cells(source, at, channel, count)
                    best = _larger(_larger(a, b), _larger(c, d))
                else:
                    for tap in range(taps):
                        best = _larger(best, load(source, at[tap] + channel, count))
                store_ahead(target, window * channels + channel, count, best)


@njit
def _beats(cell: Any, best: Any) -> Any:
    """Whether `cell` takes the place of an earlier one."""
    return ((cell > best) | (cell != cell)) & (best == best)


@njit
def unpool_images(
    cotangent: np.ndarray,
    x: np.ndarray,
    gradient: np.ndarray,
    cells: Cells,
    windows: tuple[int, int],
    channels: int,
    overlapping: bool,
) -> None:
    """Find each window's winner again, which is cheaper than having stored it."""
    zero, one = filled(x, 0), filled(x, 1)
    for image in range(len(x)):
        incoming, source, target = cotangent[image], x[image], gradient[image]
        for window in range(*windows):
            at, taps = _cells_of(cells, window)
            for channel in range(0, channels, lanes_of(x)):
                count = channels - channel
                dy = load_ahead(incoming, window * channels + channel, count)
                if taps == 4 and not overlapping:
                    a, b, c, d = _four_cells(source, at, channel, count)
                    b_wins, d_wins = _beats(b, a), _beats(d, c)
                    lower_wins = _beats(select(d_wins, d, c), select(b_wins, b, a))
                    upper, lower = select(lower_wins, zero, dy), select(lower_wins, dy, zero)
                    store_ahead(target, at[0] + channel, count, select(b_wins, zero, upper))
                    store_ahead(target, at[1] + channel, count, select(b_wins, upper, zero))
                    store_ahead(target, at[2] + channel, count, select(d_wins, zero, lower))
                    store_ahead(target, at[3] + channel, count, select(d_wins, lower, zero))
                    continue
                best, winner, place = filled(x, -np.inf), zero, zero
                for tap in range(taps):
                    cell = load(source, at[tap] + channel, count)
                    wins = _beats(cell, best)
                    best, winner, place = select(wins, cell, best), select(wins, place, winner), place + one
                place = zero
                for tap in range(taps):
                    won, place = select(place == winner, dy, zero), place + one
                    earlier = load(target, at[tap] + channel, count) if overlapping else zero
                    store(target, at[tap] + channel, count, won + earlier)


@njit
def sum_cells(
    x: np.ndarray, y: np.ndarray, cells: Cells, windows: tuple[int, int], channels: int, scale: float
) -> None:
    for image in range(len(x)):
        source, target = x[image], y[image]
        for channel in range(0, channels, lanes_of(x)):
            count = channels - channel
            for window in range(*windows):
                (at, taps), total = _cells_of(cells, window), filled(x, 0)
                for tap in range(taps):
                    total = total + load(source, at[tap] + channel, count)
                store(target, window * channels + channel, count, total * filled(x, scale))


def _by_image(call: Call) -> list[np.ndarray]:
    return [array.reshape(len(array), -1) for array in call.stored]


def _bands(program: CpuProgram, call: Call, height: int) -> list[list[Band]]:
    """Each thread's part of an image that has so many lines of windows."""
    largest, cost = max(call.stored, key=np.size), 2 * streaming(*call.stored)
    if height > 1 and (call.layouts[-1] == BATCH_LAST or len(largest) < program.shard_count(cost)):
        return [[Band(slice(0, len(largest)), lines)] for lines in program.split(height, cost)]
    return [[Band(images, slice(0, height)) for images in own] for own in each_threads_images(program, largest, cost)]


def _launch(program: CpuProgram, call: Call, pool: Any, cells: Cells, *others: float) -> None:
    (x, y), (_, height, width, channels) = _by_image(call), call.stored[-1].shape

    def shard(bands: list[Band]) -> Iterator[Launch]:
        for images, lines in bands:
            yield pool, x[images], y[images], cells, (lines.start * width, lines.stop * width), channels, *others
            yield from epilogue_of_lines(call, images, lines)

    program.launch_shards(map(shard, _bands(program, call, height)))


@kernel(MaxPool2d, "cpu", layouts=pooling, fuses=any_formula)
def vector_max_pool(program: CpuProgram, call: Call) -> None:
    _launch(program, call, pool_images, Cells.of(call.op.window, call.stored[-1].shape[3]))


def _tiles_the_image(window: Window) -> bool:
    """Whether the windows lie side by side, and cover all of it."""
    axes = zip(window.image, window.size, window.stride, window.output, strict=True)
    is_plain = window.padded == window.image and window.dilation == (1, 1)
    return is_plain and all(size == stride and size * count == length for length, size, stride, count in axes)


@kernel(
    MaxPool2dGradient,
    "cpu",
    layouts=pooling,
    fuses=any_formula,
    reuses=lambda op: [1] if _tiles_the_image(op.window) else [],
)
def vector_max_pool_gradient(program: CpuProgram, call: Call) -> None:
    (cotangent, x, gradient), window, channels = _by_image(call), call.op.window, call.stored[-1].shape[3]
    cells, is_tiled = Cells.of(window, channels), _tiles_the_image(window)
    overlapping = not is_tiled and len(np.unique(cells.offsets)) < len(cells.offsets)
    height = window.output[0] if is_tiled else 1  # otherwise an image's windows all count as one line
    width, depth = (len(cells.bounds) - 1) // height, window.image[0] // height

    def shard(bands: list[Band]) -> Iterator[Launch]:
        for images, lines in bands:
            arrays, windows = (
                (cotangent[images], x[images], gradient[images]),
                (lines.start * width, lines.stop * width),
            )
            yield clear, gradient[images].reshape(-1)[: 0 if is_tiled else None]
            yield unpool_images, *arrays, cells, windows, channels, overlapping
            yield from epilogue_of_lines(call, images, slice(lines.start * depth, lines.stop * depth))

    program.launch_shards(map(shard, _bands(program, call, height)))


@kernel(AvgPool2d, "cpu", layouts=pooling, fuses=any_formula)
@kernel(AvgPool2dGradient, "cpu", layouts=pooling, fuses=any_formula)
def vector_avg_pool(program: CpuProgram, call: Call) -> None:
    """Forward, a window sums its cells. Backward, a cell sums its windows."""
    window, channels = call.op.window, call.stored[-1].shape[3]
    cells = Cells.of(window, channels)
    if isinstance(call.op, AvgPool2dGradient):
        cells = cells.inverted(math.prod(window.image), channels)
    _launch(program, call, sum_cells, cells, 1 / math.prod(window.size))
