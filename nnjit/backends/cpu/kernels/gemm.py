"""The one matrix product that linear layers and convolutions share, in all three passes.

    c[c_rows[m] + n] = bias[n] + sum over k of a[a_rows[m] + a_depths[k]] * b[k * b_depth_step + n * b_column_step]

Tables of offsets let `a` be a matrix, its transpose, or the windows of an image, with no copy. A *tile* of `c`
is accumulated in registers: each step multiplies a few elements of `a` by one row of a *panel*, which is a
tile-wide strip of `b`, DEPTH rows deep and packed so that it stays in cache while tiles sweep down it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import REGISTER_BYTES, VECTOR_UNIT
from nnjit.backends.cpu.intrinsics import not_unrolled, prefetch, prefetch_near
from nnjit.backends.cpu.simd import filled, lanes_of, load, store
from nnjit.backends.cpu.tile import add_row, multiply_add, row_starts, transpose_square, write_tile, zero_tile

PANEL_VECTORS = len(VECTOR_UNIT.tile_rows)
DEPTH = 256
PANEL_BYTES = DEPTH * PANEL_VECTORS * REGISTER_BYTES
ROW_BLOCK, COLUMN_BLOCK = 264, 512  # blocks of `a` and `c` that share the second-level cache
LARGE_BYTES = 512 * 1024  # of a `b` that the second-level cache will not hold
TERMS_AHEAD = 6  # how early a tile sends for the elements of a transposed `a`
ROW_MULTIPLE = 24  # of every tile's height


class Product(NamedTuple):
    a: np.ndarray
    a_rows: np.ndarray
    a_depths: np.ndarray
    b: np.ndarray
    b_depth_step: int
    b_column_step: int  # this step or the other is 1
    c: np.ndarray
    c_rows: np.ndarray
    width: int
    bias: np.ndarray  # empty for none
    accumulates: bool = False  # add to `c`, whose rows may then overlap
    repeats: int = 1  # how many products like this one there are
    strides: tuple[int, int, int] = (0, 0, 0)  # from each of them to the next, in `a`, `b` and `c`

    def rows(self, part: slice) -> Product:
        return self._replace(a_rows=self.a_rows[part], c_rows=self.c_rows[part])

    def columns(self, part: slice) -> Product:
        b, c = self.b[part.start * self.b_column_step :], self.c[part.start :]
        return self._replace(b=b, c=c, width=part.stop - part.start, bias=self.bias[part])

    def depths(self, part: slice) -> Product:
        """These terms of the sum. The bias goes with the first."""
        b, bias = self.b[part.start * self.b_depth_step :], self.bias[:0] if part.start else self.bias
        return self._replace(a_depths=self.a_depths[part], b=b, bias=bias)


class Block(NamedTuple):
    """The part of a product that one panel serves."""

    first_row: int
    end_row: int
    first_depth: int
    depth: int
    column: int
    width: int
    ahead: int  # where in `p.b` the next panel starts, or 0 if it is likely to be in cache


def _sweeper(vectors: int) -> Callable[..., None]:
    """The sweep with tiles `vectors` wide. It hands a block that fewer would cover to the next narrower one."""
    rows, narrower = VECTOR_UNIT.tile_rows[vectors - 1], _sweeper(vectors - 1) if vectors > 1 else None

    @njit
    def sweep(p: Product, a: np.ndarray, c: np.ndarray, block: Block, panel: np.ndarray, panel_step: int) -> None:
        if narrower is not None and block.width <= (vectors - 1) * lanes_of(panel):
            narrower(p, a, c, block, panel, panel_step)
            return
        a_depths, strip = p.a_depths[block.first_depth :], 0
        a_step = a_depths[1] - a_depths[0] if block.depth > 1 else 0
        for row in range(block.first_row, block.end_row, rows):
            tile = zero_tile(panel, rows, vectors)
            a_starts = row_starts(tile, p.a_rows, row)
            if block.ahead and strip < vectors:  # the first tiles each send for a strip of the next panel
                for k in range(block.depth):
                    prefetch(p.b, block.ahead + k * p.b_depth_step + strip * lanes_of(panel))
                    tile = multiply_add(tile, a, a_starts, not_unrolled(a_depths[k]), panel, k * panel_step)
                strip += 1
            elif vectors == 4 and a_step >= lanes_of(panel):  # else the tile would wait for a cache line at each term
                for k in range(block.depth):
                    a_depth = not_unrolled(a_depths[k])
                    prefetch_near(a, a_starts[-1] + TERMS_AHEAD * a_step + a_depth)
                    tile = multiply_add(tile, a, a_starts, a_depth, panel, k * panel_step)
            else:
                for k in range(block.depth):
                    # Unrolled, the loads of two steps are gathered together and push the tile out of the registers.
                    a_depth = not_unrolled(a_depths[k]) if vectors > 1 else a_depths[k]
                    tile = multiply_add(tile, a, a_starts, a_depth, panel, k * panel_step)
            if block.first_depth == 0 and len(p.bias):
                tile = add_row(tile, p.bias, block.column, block.width)
            if block.first_depth or p.accumulates:
                write_tile(tile, c, p.c_rows, row, block.column, block.width, True)
            else:
                write_tile(tile, c, p.c_rows, row, block.column, block.width, False)

    return sweep


_sweep = _sweeper(PANEL_VECTORS)


@njit
def _packed(p: Product, start: int, depth: int, width: int, panel: np.ndarray) -> tuple[np.ndarray, int]:
    """The part of `b` from `start` as a panel, and the step between that panel's rows."""
    lanes = lanes_of(panel)
    step = (width + lanes - 1) // lanes * lanes
    if p.b_column_step != 1:
        for k in range(depth * (width < step)):  # stale lanes could hold subnormals, which multiply slowly
            store(panel, (k + 1) * step - lanes, lanes, filled(panel, 0))
        for n in range(0, width, lanes):
            for k in range(0, depth, lanes):
                b_at = (start + n * p.b_column_step + k, p.b_column_step)
                transpose_square(p.b, b_at, panel, (k * step + n, step), (width - n, depth - k))
    elif p.b_depth_step == width == step:
        return p.b[start:], step
    else:
        for k in range(depth):
            for n in range(0, width, lanes):
                store(panel, k * step + n, lanes, load(p.b, start + k * p.b_depth_step + n, width - n))
    return panel, step


@njit
def multiply(p: Product, panel: np.ndarray) -> None:
    height, depth, panel_width = len(p.a_rows), len(p.a_depths), PANEL_VECTORS * lanes_of(panel)
    is_large = p.b_column_step == 1 and depth * p.width * panel.itemsize > LARGE_BYTES
    for n in range(p.repeats):
        a, b_start, c = p.a[n * p.strides[0] :], n * p.strides[1], p.c[n * p.strides[2] :]
        for first_column in range(0, p.width, COLUMN_BLOCK):
            end_column = min(first_column + COLUMN_BLOCK, p.width)
            for first_row in range(0, height, ROW_BLOCK):
                for first_depth in range(0, max(depth, 1), DEPTH):
                    for column in range(first_column, end_column, panel_width):
                        start = b_start + first_depth * p.b_depth_step + column * p.b_column_step
                        ahead = start + panel_width * p.b_column_step
                        if column + panel_width >= end_column:
                            ahead = start + DEPTH * p.b_depth_step - (column - first_column) * p.b_column_step
                        ahead *= is_large
                        size = min(DEPTH, depth - first_depth), min(panel_width, p.width - column)
                        end_row = min(first_row + ROW_BLOCK, height)
                        block = Block(first_row, end_row, first_depth, size[0], column, size[1], ahead)
                        _sweep(p, a, c, block, *_packed(p, start, size[0], size[1], panel))
