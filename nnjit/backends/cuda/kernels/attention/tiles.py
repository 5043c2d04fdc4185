"""A block's products of tiles: 32 rows of queries, keys or values, in shared memory.

Its threads stand in 8 rows of 8. Of a square of scores, each has every 8th row and column from its own place. Of a tile
that it sums, it has the same rows, and every 8th quad of features.
"""

from typing import Any, NamedTuple

from numpy import float32, int32, uint32

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.kernels.gemm.staging import PAIR, QUAD, ZERO
from nnjit.backends.cuda.kernels.team import ALL_LANES
from nnjit.backends.cuda.threads import inline
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array

TILE, ACROSS = 32, 8
OWN = TILE // ACROSS  # a thread's rows, and its columns
THREADS = ACROSS * ACROSS
WARPS = 2
BAND = ACROSS * QUAD  # features, of which each thread has one quad
# These spare words put the rows that a warp touches together in different banks.
ROW_SKEW, SQUARE_PITCH = QUAD, TILE + ACROSS
SQUARE_WORDS = TILE * SQUARE_PITCH


class Heads(NamedTuple):
    """An array (batch, heads, rows, features), whose features lie together. Its indices are 32 bits wide."""

    data: Array
    shape: tuple[int32, ...]
    steps: tuple[uint32, ...]


def tile_words(bands: int) -> int:
    return TILE * (bands * BAND + ROW_SKEW)


@inline
def own_row(i: int) -> int32:
    return int32(uint32(cuda.threadIdx.x) // ACROSS + i * ACROSS)


@inline
def own_column(j: int) -> int32:
    return int32(uint32(cuda.threadIdx.x) % ACROSS + j * ACROSS)


@inline
def across_row(value: float32, combine: Any) -> float32:
    """The values of the threads that share a row, combined."""
    for distance in 1, 2, 4:
        value = combine(value, cuda.shfl_xor_sync(ALL_LANES, value, distance))
    return value


@inline
def row_start(array: Heads, sample: int32, head: int32, row: int32) -> uint32:
    return uint32(sample * array.steps[0] + head * array.steps[1] + row * array.steps[2])


@inline
def load(tile: Array, bands: int, source: Heads, sample: int32, head: int32, first: int32, end: int32) -> None:
    """Fill a tile with the rows from `first`. Those from `end` on, and the features that it lacks, are zeros."""
    warp, lane = divmod(uint32(cuda.threadIdx.x), BAND)
    pitch, start = bands * BAND + ROW_SKEW, row_start(source, sample, head, first + warp)
    for feature in range(lane, lane + bands * BAND, BAND):
        rows = int32(end - first - warp if feature < source.shape[3] else 0)
        own = ptx.onward(tile, uint32(warp * pitch + feature))
        for row in range(0, TILE, WARPS):
            own[row * pitch] = source.data[uint32(start + feature + row * source.steps[2])] if row < rows else ZERO


@inline
def store(sums: Array, scales: Array, target: Heads, sample: int32, head: int32, first: int32) -> None:
    """Write a thread's `sums` (bands, rows, quad), each row times its scale, to the rows from `first`."""
    for i in range(OWN):
        row = int32(first + own_row(i))
        start = uint32(row_start(target, sample, head, row) + own_column(0) * QUAD)
        features = int32(target.shape[3] - own_column(0) * QUAD if row < target.shape[2] else 0)
        for band in range(len(sums)):
            for j in range(QUAD):
                if band * BAND + j < features:
                    target.data[uint32(start + band * BAND + j)] = sums[band, i, j] * scales[i]


@inline
def dot_rows(left: Array, right: Array, bands: int, square: Array) -> None:
    """square = this thread's part of left @ right.T"""
    pitch = bands * BAND + ROW_SKEW
    left, right = ptx.onward(left, uint32(own_row(0) * pitch)), ptx.onward(right, uint32(own_column(0) * pitch))
    for i in range(OWN):
        for j in range(OWN):
            square[i, j] = ZERO
    for feature in range(0, bands * BAND, QUAD):
        for i in range(OWN):
            a = ptx.load4(left, i * ACROSS * pitch + feature)
            for j in range(OWN):
                b = ptx.load4(right, j * ACROSS * pitch + feature)
                for k in range(QUAD):
                    square[i, j] += a[k] * b[k]


@inline
def add_product(square: Array, tile: Array, exchange: Array, sums: Array) -> None:
    """sums += square @ tile. The threads of a row, which are in one warp, pass it their squares through `exchange`."""
    pitch = len(sums) * BAND + ROW_SKEW
    rows, quads = (
        ptx.onward(exchange, uint32(own_row(0) * SQUARE_PITCH)),
        ptx.onward(tile, uint32(own_column(0) * QUAD)),
    )
    cuda.syncwarp(ALL_LANES)
    for i in range(OWN):
        for j in range(OWN):
            ptx.onward(rows, uint32(own_column(0)))[(i * SQUARE_PITCH + j) * ACROSS] = square[i, j]
    cuda.syncwarp(ALL_LANES)
    for term in range(0, TILE, PAIR):
        for i in range(OWN):
            first, second = ptx.load2(rows, i * ACROSS * SQUARE_PITCH + term)
            for band in range(len(sums)):
                start = term * pitch + band * BAND
                a, b = ptx.load4(quads, start), ptx.load4(quads, start + pitch)
                for j in range(QUAD):
                    sums[band, i, j] = sums[band, i, j] + first * a[j] + second * b[j]
