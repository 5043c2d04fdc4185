"""Products of a few rows with a matrix that serves many of them in turn, as a recurrent weight does.

The matrix is packed once, as panels, with zeros to fill the last. So every tile is a whole panel wide.
Tiles come in several heights instead, since the number of rows is small and may change from one product to the next.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import not_unrolled
from nnjit.backends.cpu.kernels.panels import PANEL_VECTORS, TILE_ROWS, Panels, launch_packing, packed_shape
from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.cpu.simd import lanes_of
from nnjit.backends.cpu.tile import multiply_add, row_starts, write_tile, zero_tile

DEPTH = 128  # rows of a panel that stay in the first-level cache while the tiles pass
LEAST_USES = 4  # of a matrix, for packing it to pay


class Packed(NamedTuple):
    panels: Panels
    depth: int
    width: int  # of all the panels together


def packed(program: CpuProgram, matrix: np.ndarray, uses: int) -> Packed:
    """A row-major matrix as panels. For few `uses` it is read where it lies, if its width allows."""
    count, depth, each = shape = packed_shape(matrix)
    if uses < LEAST_USES and matrix.shape[1] % each == 0:
        return Packed(Panels(matrix.reshape(-1), each, count * each), depth, count * each)
    array = program.in_form(launch_packing, matrix, shape)
    return Packed(Panels(array.reshape(-1), depth * each, each), depth, count * each)


def _tile_adder(rows: int) -> Callable[..., None]:
    @njit
    def add_tile(a: np.ndarray, a_rows: np.ndarray, b: Packed, c: np.ndarray, c_rows: np.ndarray, at: tuple) -> None:
        row, first_depth, column, start = at
        tile = zero_tile(c, rows, PANEL_VECTORS)
        a_starts = row_starts(tile, a_rows, row)
        for k in range(first_depth, min(first_depth + DEPTH, b.depth)):
            tile = multiply_add(tile, a, a_starts, not_unrolled(k), b.panels.array, start + k * b.panels.depth_step)
        write_tile(tile, c, c_rows, row, column, PANEL_VECTORS * lanes_of(c), True)

    return add_tile


_add_whole_tile, _add_four_rows, _add_two_rows, _add_one_row = map(_tile_adder, (TILE_ROWS, 4, 2, 1))


@njit
def add_product(a: np.ndarray, a_rows: np.ndarray, b: Packed, c: np.ndarray, c_rows: np.ndarray, turn: int) -> None:
    """c[c_rows[m] :][: b.width] += a[a_rows[m] :][: b.depth] @ b

    An odd `turn` takes the panels from last to first, so that it starts with those that the turn before left in cache.
    """
    panel_width = PANEL_VECTORS * lanes_of(c)
    count = b.width // panel_width
    for place in range(count):
        n = count - 1 - place if turn % 2 else place
        for first_depth in range(0, b.depth, DEPTH):
            for row in range(0, len(a_rows), TILE_ROWS):
                left, at = len(a_rows) - row, (row, first_depth, n * panel_width, n * b.panels.panel_step)
                if left > 4:
                    _add_whole_tile(a, a_rows, b, c, c_rows, at)
                elif left > 2:
                    _add_four_rows(a, a_rows, b, c, c_rows, at)
                elif left > 1:
                    _add_two_rows(a, a_rows, b, c, c_rows, at)
                else:
                    _add_one_row(a, a_rows, b, c, c_rows, at)
