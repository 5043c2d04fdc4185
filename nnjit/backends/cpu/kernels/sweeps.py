"""Covering a block of a matrix product with tiles.

A *tile* of the result is accumulated in registers: each step multiplies a few elements of the left operand by one row
of a *panel*, which is a tile-wide strip of the right. A few rows at a time stay in the first-level cache, and meet each
panel in turn.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import VECTOR_UNIT
from nnjit.backends.cpu.intrinsics import not_unrolled, prefetch
from nnjit.backends.cpu.kernels.panels import PANEL_VECTORS, TILE_ROWS, Panels
from nnjit.backends.cpu.simd import lanes_of
from nnjit.backends.cpu.tile import add_row, row_starts, write_tile, zero_tile

LOW_ROWS = 2  # of the tile for the rows that are left over
LINE_BYTES = 64


class Left(NamedTuple):
    """Element (m, k) is `array[rows[m] + depths[k]]`."""

    array: np.ndarray
    rows: np.ndarray
    depths: np.ndarray


class Sums(NamedTuple):
    """Element (m, n) goes to `array[rows[m] + n]`."""

    array: np.ndarray
    rows: np.ndarray
    width: int
    bias: np.ndarray  # empty for none
    adds: bool  # to what is there


class Coming(NamedTuple):
    """What the next block will read, as evenly spaced runs. Each tile sends for its share."""

    array: np.ndarray
    runs: int
    length: int
    step: int


@njit
def _send_for(coming: Coming, tile: int, tiles: int, c: Sums, rows: tuple[int, int], column: int) -> None:
    """Before one of so many tiles, prefetch its share of the next block, and its own rows of the result."""
    line, length = LINE_BYTES // c.array.itemsize, coming.length
    lines = -(-length // line)  # in a run
    share = -(-coming.runs * lines // tiles)
    run, place = divmod(tile * share, lines)
    for _ in range(min(share, coming.runs * lines - tile * share)):
        prefetch(coming.array, run * coming.step + place * line)
        run, place = (run, place + 1) if place + 1 < lines else (run + 1, 0)
    for row in range(*rows):
        for at in range(column, column + PANEL_VECTORS * lanes_of(c.array), line):
            prefetch(c.array, c.rows[row] + at)


def _tiles(multiply_add: Any, rows: int, vectors: int) -> Callable[..., None]:
    is_usual, is_wide = (rows, vectors) == (TILE_ROWS, PANEL_VECTORS), vectors > 1

    @njit
    def tiles(a: Left, b: Panels, c: Sums, area: tuple[int, int, int, int], coming: Coming) -> None:
        """`area` has the first row and the end of the rows, and the same for the panels."""
        (left, left_rows, depths), (right, panel_step, depth_step), (result, result_rows, width, bias, adds) = a, b, c
        first_row, end_row, first_panel, end_panel = area
        for row in range(first_row, end_row, rows):
            for panel in range(first_panel, end_panel):
                column, tile = panel * PANEL_VECTORS * lanes_of(result), zero_tile(result, rows, vectors)
                if is_usual and coming.runs:
                    number, count = row // rows * end_panel + panel, -(-end_row // rows) * end_panel
                    _send_for(coming, number, count, c, (row, min(row + rows, end_row)), column)
                starts = row_starts(tile, left_rows, row)
                for k in range(len(depths)):
                    # Unrolled, the loads of two steps are gathered together and push the tile out of the registers.
                    depth = not_unrolled(depths[k]) if is_wide else depths[k]
                    tile = multiply_add(tile, left, starts, depth, right, panel * panel_step + k * depth_step)
                if len(bias):
                    tile = add_row(tile, bias, column, width - column)
                write_tile(tile, result, result_rows, row, column, width - column, adds)

    return tiles


def sweeper(multiply_add: Any) -> Callable[..., None]:
    """The function that computes a block, by steps of the intrinsic `multiply_add`."""
    usual, low = (_tiles(multiply_add, rows, PANEL_VECTORS) for rows in (TILE_ROWS, LOW_ROWS))
    narrower: list[Any] = [
        _tiles(multiply_add, rows, vectors) for vectors, rows in enumerate(VECTOR_UNIT.tile_rows[:-1], 1)
    ]
    one_wide, two_wide, three_wide = narrower + [None] * (3 - len(narrower))

    @njit
    def sweep(a: Left, b: Panels, c: Sums, coming: Coming) -> None:
        whole, vectors_over = divmod((c.width - 1) // lanes_of(c.array) + 1, PANEL_VECTORS)
        height = len(a.rows)
        tall = height if height % TILE_ROWS > PANEL_VECTORS else height - height % TILE_ROWS
        if whole:
            usual(a, b, c, (0, tall, 0, whole), coming)
            low(a, b, c, (tall, height, 0, whole), coming)
        last = 0, height, whole, whole + 1
        if vectors_over == 1:
            one_wide(a, b, c, last, coming)
        elif two_wide is not None and vectors_over == 2:
            two_wide(a, b, c, last, coming)
        elif three_wide is not None and vectors_over == 3:
            three_wide(a, b, c, last, coming)

    return sweep
