"""The transforms of Winograd's F(2x2, 3x3), as in Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".

Each applies one small matrix along both axes of a square of cells, a vector of channels at a time. A *gather* takes
the squares of some images to 16 *planes*, each with a row for every square. A *scatter* goes the other way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import not_unrolled, prefetch, select
from nnjit.backends.cpu.simd import AHEAD, filled, lanes_of, load, store, store_ahead


class Squares(NamedTuple):
    """Squares of cells in channels-last images."""

    images: np.ndarray  # (images, cells * channels)
    cells: np.ndarray  # (squares in an image, 16): where each cell starts, or -1 outside the image, where all is zero
    channels: int
    first: int  # of the squares to take, counted over all images
    end: int


class Planes(NamedTuple):
    values: np.ndarray  # flat
    step: int  # from one plane to the next


@njit
def _of_inputs(d: Any, half: Any) -> Any:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]


@njit
def _of_weights(g: Any, half: Any) -> Any:
    return g[0], (g[0] + g[2] + g[1]) * half, (g[0] + g[2] - g[1]) * half, g[2]


@njit
def _of_flipped_weights(g: Any, half: Any) -> Any:
    return _of_weights((g[2], g[1], g[0]), half)


@njit
def _to_outputs(m: Any, half: Any) -> Any:
    return m[0] + m[1] + m[2], m[1] - m[2] + m[3], half, half


# A weight's gradient takes the transposes of the last two. What a square does not have is padding.


@njit
def _of_outputs(y: Any, half: Any) -> Any:
    return y[0], y[0] + y[1], y[0] - y[1], y[1]


@njit
def _to_weights(u: Any, half: Any) -> Any:
    return u[0] + (u[1] + u[2]) * half, (u[1] - u[2]) * half, (u[1] + u[2]) * half + u[3], half


def _both_ways(transform: Callable[..., Any]) -> Callable[..., Any]:
    @njit
    def columns_of(rows: Any, half: Any) -> Any:
        a, b, c, d = rows
        return (
            transform((a[0], b[0], c[0], d[0]), half),
            transform((a[1], b[1], c[1], d[1]), half),
            transform((a[2], b[2], c[2], d[2]), half),
            transform((a[3], b[3], c[3], d[3]), half),
        )

    @njit
    def both_ways(rows: Any, half: Any) -> Any:
        return columns_of(columns_of(rows, half), half)

    return both_ways


@njit
def _cell(image: np.ndarray, start: int, channel: int, count: int) -> Any:
    return select(start < 0, filled(image, 0), load(image, max(start, 0) + channel, count))


@njit
def _cells(image: np.ndarray, starts: np.ndarray, channel: int, count: int) -> Any:
    a, b, c, d = starts[0], starts[1], starts[2], starts[3]
    return (
        _cell(image, a, channel, count),
        _cell(image, b, channel, count),
        _cell(image, c, channel, count),
        _cell(image, d, channel, count),
    )


@njit
def _next(at: int, step: int) -> int:
    """at + step, hidden from LLVM. It would keep a counter for each of 16 cells, which do not fit in registers."""
    return not_unrolled(at + step)


@njit
def _read_row(array: np.ndarray, a: int, step: int, count: int) -> Any:
    b = _next(a, step)
    c = _next(b, step)
    return load(array, a, count), load(array, b, count), load(array, c, count), load(array, c + step, count)


@njit
def _read_grid(array: np.ndarray, a: int, down: int, across: int, count: int) -> Any:
    """Four rows of four evenly spaced vectors. Reads whose results go unused are dropped."""
    b = _next(a, down)
    c = _next(b, down)
    return (
        _read_row(array, a, across, count),
        _read_row(array, b, across, count),
        _read_row(array, c, across, count),
        _read_row(array, _next(c, down), across, count),
    )


@njit
def _read_square(image: np.ndarray, starts: np.ndarray, channel: int, count: int) -> Any:
    if starts[0] >= 0 and starts[15] >= 0:  # all of it lies within the image
        return _read_grid(image, starts[0] + channel, starts[4] - starts[0], starts[1] - starts[0], count)
    return (
        _cells(image, starts[0:], channel, count),
        _cells(image, starts[4:], channel, count),
        _cells(image, starts[8:], channel, count),
        _cells(image, starts[12:], channel, count),
    )


@njit
def _write_row(planes: Planes, a: int, count: int, row: Any) -> int:
    """Write to four planes in turn, and give the same place in the next."""
    b = _next(a, planes.step)
    c = _next(b, planes.step)
    d = _next(c, planes.step)
    store(planes.values, a, count, row[0])
    store(planes.values, b, count, row[1])
    store(planes.values, c, count, row[2])
    store(planes.values, d, count, row[3])
    return _next(d, planes.step)


def _gatherer(transform: Callable[..., Any]) -> Callable[..., None]:
    both_ways = _both_ways(transform)

    @njit
    def gather(squares: Squares, planes: Planes) -> None:
        (image, square), channels = divmod(squares.first, len(squares.cells)), squares.channels
        for row in range(squares.end - squares.first):
            source, starts = squares.images[np.uint64(image)], squares.cells[np.uint64(square)]
            for channel in range(0, channels, lanes_of(source)):
                count = channels - channel
                for cell in 0, 1, 4, 5:  # these of all squares cover the image
                    prefetch(source, starts[cell] + channel + AHEAD)
                results = both_ways(_read_square(source, starts, channel, count), filled(source, 0.5))
                a = row * channels + channel
                b = _write_row(planes, a, count, results[0])
                c = _write_row(planes, b, count, results[1])
                _write_row(planes, _write_row(planes, c, count, results[2]), count, results[3])
            image, square = (image, square + 1) if square + 1 < len(squares.cells) else (image + 1, 0)

    return gather


def _scatterer(transform: Callable[..., Any], side: int) -> Callable[..., None]:
    both_ways = _both_ways(transform)

    @njit
    def scatter(planes: Planes, bias: np.ndarray, squares: Squares) -> None:
        (image, square), channels = divmod(squares.first, len(squares.cells)), squares.channels
        for row in range(squares.end - squares.first):
            target, starts = squares.images[np.uint64(image)], squares.cells[np.uint64(square)]
            for channel in range(0, channels, lanes_of(target)):
                count = channels - channel
                sums = _read_grid(planes.values, row * channels + channel, 4 * planes.step, planes.step, count)
                results = both_ways(sums, filled(target, 0.5))
                shift = load(bias, channel, count) if len(bias) else filled(target, 0)
                for i in range(side):
                    for j in range(side):
                        if starts[4 * i + j] >= 0:
                            store_ahead(target, starts[4 * i + j] + channel, count, results[i][j] + shift)
            image, square = (image, square + 1) if square + 1 < len(squares.cells) else (image + 1, 0)

    return scatter


gather_inputs, gather_outputs = _gatherer(_of_inputs), _gatherer(_of_outputs)
gather_weights, gather_flipped_weights = _gatherer(_of_weights), _gatherer(_of_flipped_weights)
scatter_outputs, scatter_weights = _scatterer(_to_outputs, 2), _scatterer(_to_weights, 3)
