"""Small matrices in a thread's scratch memory: products of them, and copies to and from a head."""

from typing import NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import VECTOR_UNIT, lanes
from nnjit.backends.cpu.intrinsics import not_unrolled
from nnjit.backends.cpu.kernels.attention.heads import (
    Heads,
)
from nnjit.backends.cpu.kernels.copy import clear
from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.cpu.simd import lanes_of, load, store
from nnjit.backends.cpu.tile import multiply_add, row_starts, transpose_square, write_tile, zero_tile

BLOCK = 32
TILE_VECTORS = 2
TILE_ROWS = VECTOR_UNIT.tile_rows[TILE_VECTORS - 1]
DEPTH = 128  # terms of a product at a time, whose factors stay in the first-level cache


class Matrix(NamedTuple):
    """A matrix in scratch memory, with element (i, j) at rows[i] + columns[j]. Its rows have room for whole tiles."""

    data: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    step: int  # between rows


def new_matrices(program: CpuProgram, dtype: np.dtype, *shapes: tuple[int, int]) -> list[Matrix]:
    tile_width, matrices = TILE_VECTORS * lanes(dtype), []
    for height, width in shapes:
        step = -(-width // tile_width) * tile_width
        data = program.scratch((height * step,), dtype)
        matrices.append(Matrix(data, np.arange(height) * step, np.arange(width), step))
    return matrices


@njit
def corner(m: Matrix, rows: int, columns: int) -> Matrix:
    return Matrix(m.data, m.rows[:rows], m.columns[:columns], m.step)


@njit
def transposed(m: Matrix) -> Matrix:
    return Matrix(m.data, m.columns, m.rows, 1)


@njit(forceinline=False)  # it has several callers, and compiles slowly
def multiply(a: Matrix, b: Matrix, c: Matrix, adds: bool) -> None:
    """c = a @ b in the first rows of `c`, or c += a @ b. Only `a` may be transposed."""
    tile_width, c_rows = TILE_VECTORS * lanes_of(c.data), c.rows[: len(a.rows)]
    for first in range(0, max(len(a.columns), 1), DEPTH):
        depths = a.columns[first : first + DEPTH]
        for row in range(0, len(a.rows), TILE_ROWS):
            for column in range(0, len(b.columns), tile_width):
                tile = zero_tile(c.data, TILE_ROWS, TILE_VECTORS)
                starts = row_starts(tile, a.rows, row)
                for k in range(len(depths)):
                    b_start = (first + k) * b.step + column
                    tile = multiply_add(tile, a.data, starts, not_unrolled(depths[k]), b.data, b_start)
                write_tile(tile, c.data, c_rows, row, column, tile_width, adds or first > 0)


@njit(forceinline=False)  # it has several callers, and compiles slowly
def _transpose(source: np.ndarray, source_at: tuple, target: np.ndarray, target_at: tuple, size: tuple) -> None:
    """Each `at` is a matrix's (start, step between rows), and `size` is the source's."""
    for i in range(0, size[0], lanes_of(source)):
        for j in range(0, size[1], lanes_of(source)):
            ends = (
                (source_at[0] + i * source_at[1] + j, source_at[1]),
                (target_at[0] + j * target_at[1] + i, target_at[1]),
            )
            transpose_square(source, ends[0], target, ends[1], (size[0] - i, size[1] - j))


@njit
def read_rows(x: Heads, head: int, first: int, count: int, target: Matrix) -> Matrix:
    start, lanes = x.starts[head] + first * x.step, lanes_of(x.data)
    for row in range(count):
        for i in range(0, target.step, lanes):
            store(target.data, row * target.step + i, lanes, load(x.data, start + row * x.step + i, x.width - i))
    return corner(target, count, x.width)


@njit
def write_rows(source: Matrix, y: Heads, head: int) -> None:
    lanes = lanes_of(y.data)
    for row in range(y.rows):
        for i in range(0, y.width, lanes):
            vector = load(source.data, row * source.step + i, lanes)
            store(y.data, y.starts[head] + row * y.step + i, y.width - i, vector)


@njit
def read_across(x: Heads, head: int, first: int, count: int, width: int, target: Matrix) -> Matrix:
    """The first `width` columns of `count` rows, transposed. The lanes past the last row are zero."""
    if count < BLOCK:
        clear(target.data[: width * BLOCK])
    _transpose(x.data, (x.starts[head] + first * x.step, x.step), target.data, (0, BLOCK), (count, width))
    return corner(target, width, BLOCK)


@njit
def write_across(source: Matrix, y: Heads, head: int, first: int, count: int) -> None:
    _transpose(source.data, (0, BLOCK), y.data, (y.starts[head] + first * y.step, y.step), (y.width, count))
