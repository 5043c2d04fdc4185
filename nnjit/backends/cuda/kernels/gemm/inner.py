"""Multiplying one stage into a thread's sums, with float32 arithmetic or on tensor cores.

A tile's warps stand in two rows, each warp over 32 columns, and a warp's lanes in 8 rows of 4. At every
precision a lane owns the same sums: 8 adjacent columns of `side / 16` rows, which come in runs of up to four.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from numpy import float32, uint32

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.kernels.gemm.staging import PAIR, QUAD, STEP, level_start
from nnjit.backends.cuda.kernels.team import WARP
from nnjit.backends.cuda.threads import inline
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array

LANES_DOWN, LANES_ACROSS = 8, 4
WIDTH = 8  # of a thread's sums

Multiply: TypeAlias = Callable[[Array, Array, Array], None]  # (left stage, right stage, sums)
Term: TypeAlias = Callable[[Any, Any, Any, int], None]  # the body of a loop, with its index last


class Arithmetic(NamedTuple):
    """All that a precision decides."""

    word: Any  # the type that a stage holds
    levels: int  # in a band
    to_words: Callable[[float32, float32], Any]  # as `stash` takes it
    multiply: Multiply


def height_of(side: int) -> int:
    """The number of rows in a thread's sums."""
    return side // (2 * LANES_DOWN)


@inline
def _position() -> tuple[uint32, uint32, uint32, uint32]:
    """The warp's row and column in the block, and the lane's in the warp."""
    warp, lane = divmod(uint32(cuda.threadIdx.x), WARP)
    return warp % 2, warp // 2, lane // LANES_ACROSS, lane % LANES_ACROSS


@inline
def own_row(height: int) -> uint32:
    """The tile's row for this thread's first sums."""
    warp_down, _, lane_down, _ = _position()
    return uint32(warp_down * LANES_DOWN * height + lane_down * min(height, QUAD))


@inline
def rows_between(i: int) -> int:
    """From a thread's first row to its i-th."""
    return i // QUAD * (QUAD * LANES_DOWN) + i % QUAD


@inline
def own_column() -> uint32:
    _, warp_across, _, lane_across = _position()
    return uint32((warp_across * LANES_ACROSS + lane_across) * WIDTH)


@functools.cache
def arithmetic_for(side: int, precision: str) -> Arithmetic:
    """bf16 is rounded on its way into a stage, which halves the stage.

    tf32 is rounded on its way out, since its words must then change registers anyway.
    """
    if precision == "bf16":
        return Arithmetic(uint32, PAIR, _as_bf16_pair, _on_tensor_cores(side, PAIR, _as_it_is, ptx.mma_bf16))
    multiply = _on_tensor_cores(side, QUAD, ptx.to_tf32, ptx.mma_tf32) if precision == "tf32" else _in_float32(side)
    return Arithmetic(float32, QUAD, _as_floats, multiply)


@inline
def _as_floats(first: float32, second: float32) -> tuple[float32, float32]:
    return first, second


@inline
def _as_bf16_pair(first: float32, second: float32) -> tuple[uint32]:
    return (ptx.to_bf16_pair(first, second),)


@inline
def _as_it_is(word: Any) -> Any:
    return word


def _reader(count: int, convert: Any = _as_it_is) -> Callable[[Array, int, Array], None]:
    """A device function that reads `count` words from a level, spaced as a thread's rows are."""
    run = min(count, QUAD)
    load_run = ptx.load4 if run == QUAD else ptx.load2

    @inline
    def read(stage: Array, start: int, values: Array) -> None:
        for first in range(0, count, run):
            loaded = load_run(stage, start + rows_between(first))
            for i in range(run):
                values[first + i] = convert(loaded[i])

    return read


def _in_float32(side: int) -> Multiply:
    height = height_of(side)
    read_rows = _reader(height)

    @inline
    def add_outer_product(left: Array, right: Array, sums: Array, depth: int) -> None:
        start, rows = level_start(side, QUAD, depth), cuda.local.array(height, float32)
        read_rows(left, start, rows)
        columns = ptx.load4(right, start) + ptx.load4(right, start + QUAD)
        for i in range(height):
            for j in range(WIDTH):
                sums[i, j] += rows[i] * columns[j]

    add_every_depth = written_out(STEP, add_outer_product)

    @inline
    def multiply(left: Array, right: Array, sums: Array) -> None:
        add_every_depth(ptx.onward(left, own_row(height)), ptx.onward(right, own_column()), sums, 0)

    return multiply


@functools.cache
def written_out(count: int, term: Term) -> Term:
    """`term` for `count` indices from the one given. NVVM will not unroll a loop over one this large."""
    if count == 1:
        return term
    half = count // 2
    first, second = written_out(half, term), written_out(count - half, term)

    @inline
    def both(a: Any, b: Any, c: Any, start: int) -> None:
        first(a, b, c, start)
        second(a, b, c, start + half)

    return both


def _on_tensor_cores(side: int, levels: int, convert: Any, mma: Any) -> Multiply:
    """An `mma` does not care which rows, columns and depths its own stand for, so they are chosen to load well.

    Lane (g, t) supplies band t, two levels to an instruction. Its rows i and i + 1 stand for the instruction's rows
    g and g + 8, and in the j-th instruction the warp's column 4c + j stands for column c. The lane gets back the
    columns 2t and 2t + 1: the warp's 8t + j and 8t + 4 + j, which are its own j and j + 4.
    """
    height = height_of(side)
    read_rows, read_columns = _reader(height, convert), _reader(QUAD, convert)

    @inline
    def multiply(left: Array, right: Array, sums: Array) -> None:
        _, warp_across, g, t = _position()
        band = level_start(side, levels, t * levels)
        left = ptx.onward(left, uint32(band + own_row(height)))
        right = ptx.onward(right, uint32(band + warp_across * LANES_ACROSS * WIDTH + g * QUAD))
        rows, columns = cuda.local.array((2, height), uint32), cuda.local.array((2, QUAD), uint32)
        for level in range(0, levels, 2):
            for word in range(2):
                read_columns(right, (level + word) * side, columns[word])
                read_rows(left, (level + word) * side, rows[word])
            for i in range(0, height, 2):
                a = rows[0, i], rows[0, i + 1], rows[1, i], rows[1, i + 1]
                for j in range(QUAD):
                    c = sums[i, j], sums[i, j + QUAD], sums[i + 1, j], sums[i + 1, j + QUAD]
                    c = mma(a, (columns[0, j], columns[1, j]), c)
                    sums[i, j], sums[i, j + QUAD], sums[i + 1, j], sums[i + 1, j + QUAD] = c

    return multiply
