"""Products of a few rows with a matrix that serves many of them in turn, as a recurrent weight does.

The matrix is packed once, as the panels of `gemm`, with zeros to fill the last. So every tile is a whole panel wide.
Tiles come in several heights instead, since the number of rows is small and may change from one product to the next.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import VECTOR_UNIT, lanes
from nnjit.backends.cpu.intrinsics import not_unrolled
from nnjit.backends.cpu.kernels.gemm import PANEL_VECTORS
from nnjit.backends.cpu.program import CpuProgram, streaming
from nnjit.backends.cpu.simd import lanes_of, load, store
from nnjit.backends.cpu.tile import multiply_add, row_starts, write_tile, zero_tile

TILE_ROWS = VECTOR_UNIT.tile_rows[-1]
DEPTH = 128  # rows of a panel that stay in the first-level cache while the tiles pass
LEAST_USES = 4  # of a matrix, for packing it to pay


class Panels(NamedTuple):
    """Row k of panel n starts at `array[n * panel_step + k * depth_step]`."""

    array: np.ndarray
    panel_step: int
    depth_step: int
    depth: int
    width: int  # of all the panels together


@njit
def pack_panels(matrix: np.ndarray, panels: np.ndarray, start: int, stop: int) -> None:
    width = panels.shape[2]
    for n in range(start, stop):
        for k in range(len(matrix)):
            for j in range(0, width, lanes_of(matrix)):
                column = n * width + j
                store(panels[n, k], j, width, load(matrix[k], column, max(matrix.shape[1] - column, 0)))


def launch_packing(program: CpuProgram, matrix: np.ndarray, uses: int) -> Panels:
    """A row-major matrix as panels. For few `uses` it is read where it lies, if its width allows."""
    (depth, width), panel_width = matrix.shape, PANEL_VECTORS * lanes(matrix.dtype)
    if uses < LEAST_USES and width % panel_width == 0:
        return Panels(matrix.reshape(-1), panel_width, width, depth, width)
    panels = program.scratch((-(-width // panel_width), depth, panel_width), matrix.dtype)
    parts = program.split(len(panels), streaming(matrix, panels))
    program.launch_shards([(pack_panels, matrix, panels, part.start, part.stop)] for part in parts)
    return Panels(panels.reshape(-1), depth * panel_width, panel_width, depth, len(panels) * panel_width)


def _tile_adder(rows: int) -> Callable[..., None]:
    @njit
    def add_tile(a: np.ndarray, a_rows: np.ndarray, b: Panels, c: np.ndarray, c_rows: np.ndarray, at: tuple) -> None:
        row, first_depth, column, start = at
        tile = zero_tile(c, rows, PANEL_VECTORS)
        a_starts = row_starts(tile, a_rows, row)
        for k in range(first_depth, min(first_depth + DEPTH, b.depth)):
            tile = multiply_add(tile, a, a_starts, not_unrolled(k), b.array, start + k * b.depth_step)
        write_tile(tile, c, c_rows, row, column, PANEL_VECTORS * lanes_of(c), True)

    return add_tile


_add_whole_tile, _add_four_rows, _add_two_rows, _add_one_row = map(_tile_adder, (TILE_ROWS, 4, 2, 1))


@njit
def add_product(a: np.ndarray, a_rows: np.ndarray, b: Panels, c: np.ndarray, c_rows: np.ndarray, turn: int) -> None:
    """c[c_rows[m] :][: b.width] += a[a_rows[m] :][: b.depth] @ b

    An odd `turn` takes the panels from last to first, so that it starts with those that the turn before left in cache.
    """
    panel_width = PANEL_VECTORS * lanes_of(c)
    count = b.width // panel_width
    for place in range(count):
        n = count - 1 - place if turn % 2 else place
        for first_depth in range(0, b.depth, DEPTH):
            for row in range(0, len(a_rows), TILE_ROWS):
                left, at = len(a_rows) - row, (row, first_depth, n * panel_width, n * b.panel_step)
                if left > 4:
                    _add_whole_tile(a, a_rows, b, c, c_rows, at)
                elif left > 2:
                    _add_four_rows(a, a_rows, b, c, c_rows, at)
                elif left > 1:
                    _add_two_rows(a, a_rows, b, c, c_rows, at)
                else:
                    _add_one_row(a, a_rows, b, c, c_rows, at)
