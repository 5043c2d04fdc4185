"""The right operand of a matrix product, packed as *panels*: strips that are as wide as a tile of registers."""

from typing import NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import VECTOR_UNIT, lanes
from nnjit.backends.cpu.program import CpuProgram, Launch, streaming
from nnjit.backends.cpu.simd import filled, lanes_of, load, store
from nnjit.backends.cpu.tile import transpose_square

PANEL_VECTORS, TILE_ROWS = len(VECTOR_UNIT.tile_rows), VECTOR_UNIT.tile_rows[-1]


class Panels(NamedTuple):
    """Row k of panel n starts at `array[n * panel_step + k * depth_step]`."""

    array: np.ndarray
    panel_step: int
    depth_step: int


def panel_width(dtype: np.dtype) -> int:
    return PANEL_VECTORS * lanes(dtype)


@njit
def place_of(panels: Panels, row: int, vector: int) -> int:
    """Where a vector of a row of the matrix lies."""
    panel, within = divmod(np.uint64(vector), np.uint64(PANEL_VECTORS))
    return np.int64(panel) * panels.panel_step + row * panels.depth_step + np.int64(within) * lanes_of(panels.array)


@njit
def pack_rows(matrix: np.ndarray, row_step: int, depth: int, width: int, panels: Panels, vectors: int) -> None:
    """Write so many vectors of each row, with zeros past the `width`."""
    lanes = lanes_of(matrix)
    for k in range(depth):
        for vector in range(vectors):
            values = load(matrix, k * row_step + vector * lanes, max(width - vector * lanes, 0))
            store(panels.array, place_of(panels, k, vector), lanes, values)


@njit
def pack_columns(matrix: np.ndarray, column_step: int, depth: int, width: int, panels: Panels, vectors: int) -> None:
    """`pack_rows`, for a matrix whose columns are contiguous."""
    lanes = lanes_of(matrix)
    for vector in range(vectors):
        n = vector * lanes
        for k in range(depth * (width - n < lanes)):  # stale lanes could hold subnormals, which multiply slowly
            store(panels.array, place_of(panels, k, vector), lanes, filled(matrix, 0))
        for k in range(0, depth, lanes):
            target = place_of(panels, k, vector), panels.depth_step
            transpose_square(matrix, (n * column_step + k, column_step), panels.array, target, (width - n, depth - k))


def packed_shape(matrices: np.ndarray) -> tuple[int, ...]:
    """(..., panels, depth, panel width)"""
    (*stack, depth, width), each = matrices.shape, panel_width(matrices.dtype)
    return *stack, -(-width // each), depth, each


def launch_packing(program: CpuProgram, matrices: np.ndarray, packed: np.ndarray) -> None:
    """Pack a row-major matrix, or a stack of them, into an array of the `packed_shape`."""
    (depth, width), (count, _, each) = matrices.shape[-2:], packed.shape[-3:]

    def launch(index: tuple[int, ...], rows: slice) -> Launch:
        panels = Panels(packed[index].reshape(-1)[rows.start * each :], depth * each, each)
        source = matrices[index][rows].reshape(-1)
        return pack_rows, source, width, rows.stop - rows.start, width, panels, count * PANEL_VECTORS

    parts = program.split(depth, streaming(matrices, packed))
    program.launch_shards([launch(index, rows) for index in np.ndindex(matrices.shape[:-2])] for rows in parts)
