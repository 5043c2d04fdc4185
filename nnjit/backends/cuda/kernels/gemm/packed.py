"""The product of packed operands, for large matrices. Its grid is (tiles across, tiles down).

A warp multiplies a strip of rows by a strip of columns. With g and t as in `ptx`, a lane sums the rows 16i + 2g and
the next, by the four columns from 16j + 4t, for each i and j below 4. A stage is two slices of each strip, and is
multiplied in *parts*: a slice on tensor cores, and a level in float32.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32, uint32

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.kernels.epilogue import Finish
from nnjit.backends.cuda.kernels.gemm.inner import LANES_ACROSS, written_out
from nnjit.backends.cuda.kernels.gemm.output import Output, Patch, storing
from nnjit.backends.cuda.kernels.gemm.packing import SLICE, SLICE_LEVELS, STRIP, slices_in_a_step
from nnjit.backends.cuda.kernels.gemm.splits import clear
from nnjit.backends.cuda.kernels.gemm.staging import PAIR, QUAD, STEP
from nnjit.backends.cuda.kernels.team import WARP
from nnjit.backends.cuda.threads import inline
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array

STRIPS_DOWN, STRIPS_ACROSS = 2, 4
ROWS, COLUMNS = STRIPS_DOWN * STRIP, STRIPS_ACROSS * STRIP  # of a tile
THREADS = STRIPS_DOWN * STRIPS_ACROSS * WARP
SUMS = ROWS * COLUMNS // THREADS
STAGES, STAGE_SLICES = 4, 2
LEFT_WORDS, RIGHT_WORDS = (STAGE_SLICES * strips * SLICE for strips in (STRIPS_DOWN, STRIPS_ACROSS))
STAGE_WORDS = LEFT_WORDS + RIGHT_WORDS
SHARED_BYTES = STAGES * STAGE_WORDS * 4  # 96 KiB, which every card with asynchronous copies has
BEHIND_THE_FIRST, BEHIND_THE_NEXT = STAGES - 1, STAGES - 2  # stages that may still be on their way
HEIGHT, SPAN = 8, 16  # a lane's rows, and the distance between its pairs of rows or its quads of columns


def stage_depth(precision: str) -> int:
    return STEP * STAGE_SLICES // slices_in_a_step(precision)


class Method(NamedTuple):
    """All that a precision decides. `factors` are (left or right, quad, word), and `sums` (quad, row, column)."""

    word: Any
    parts: int  # of a stage
    read: Callable[[Array, uint32, Array], None]  # (stage, part, factors)
    add: Callable[[Array, Array, Array, int], None]  # (left factors, right factors, sums, 0)


@inline
def _position() -> tuple[uint32, uint32, uint32, uint32]:
    """The warp's strip of rows and of columns, and the lane's g and t."""
    warp, lane = divmod(uint32(cuda.threadIdx.x), WARP)
    return warp % STRIPS_DOWN, warp // STRIPS_DOWN, lane // LANES_ACROSS, lane % LANES_ACROSS


@inline
def _read_quads(stage: Array, start: uint32, spacing: int, quads: Array) -> None:
    own = ptx.onward(stage, uint32(start))
    for i in range(len(quads)):
        quads[i, 0], quads[i, 1], quads[i, 2], quads[i, 3] = ptx.load4(own, i * spacing)


@inline
def _read_fragments(stage: Array, part: uint32, factors: Array) -> None:
    down, across, g, t = _position()
    own = (g * LANES_ACROSS + t) * QUAD
    _read_quads(stage, (part * STRIPS_DOWN + down) * SLICE + own, WARP * QUAD, factors[0])
    _read_quads(stage, LEFT_WORDS + (part * STRIPS_ACROSS + across) * SLICE + own, WARP * QUAD, factors[1])


@inline
def _read_level(stage: Array, part: uint32, factors: Array) -> None:
    down, across, g, t = _position()
    slice_, level = part // SLICE_LEVELS, part % SLICE_LEVELS * STRIP
    _read_quads(stage, (slice_ * STRIPS_DOWN + down) * SLICE + level + g * QUAD, STRIP // 2, factors[0, :2])
    _read_quads(stage, LEFT_WORDS + (slice_ * STRIPS_ACROSS + across) * SLICE + level + t * QUAD, SPAN, factors[1])


@inline
def _add_outer_product(rows: Array, columns: Array, sums: Array, quad: int) -> None:
    for i in range(HEIGHT):
        for j in range(QUAD):
            sums[quad, i, j] += rows[i // QUAD, i % QUAD] * columns[quad, j]


@functools.cache
def _method_for(precision: str) -> Method:
    if precision == "full":
        return Method(float32, STAGE_SLICES * SLICE_LEVELS, _read_level, written_out(QUAD, _add_outer_product))
    mma = ptx.mma_tf32 if precision == "tf32" else ptx.mma_bf16

    @inline
    def add_fragments(rows: Array, columns: Array, sums: Array, quad: int) -> None:
        """A quad of `columns` feeds two instructions, the first with the even columns and the second with the odd."""
        own = sums[quad]
        for j in range(PAIR):
            b = columns[quad, PAIR * j], columns[quad, PAIR * j + 1]
            for pair in range(QUAD):
                a, i = (rows[pair, 0], rows[pair, 1], rows[pair, 2], rows[pair, 3]), PAIR * pair
                c = mma(a, b, (own[i, j], own[i, j + PAIR], own[i + 1, j], own[i + 1, j + PAIR]))
                own[i, j], own[i, j + PAIR], own[i + 1, j], own[i + 1, j + PAIR] = c

    return Method(uint32, STAGE_SLICES, _read_fragments, written_out(QUAD, add_fragments))


@inline
def _stage_start(step: uint32) -> uint32:
    return uint32(step % STAGES * STAGE_WORDS)


@inline
def _copy(target: Array, source: Array, step: uint32, words: int) -> None:
    own = uint32(cuda.threadIdx.x * QUAD)
    target, source = ptx.onward(target, own), ptx.onward(source, step * words + own)
    for start in range(0, words, THREADS * QUAD):
        ptx.copy_async(target, start, source, start)


@inline
def _request(stages: Array, left: Array, right: Array, step: uint32) -> None:
    """Begin to fill a step's stage. Past the last step the group is empty, so that the count of groups holds."""
    if step < uint32(len(left)):
        stage = ptx.onward(stages, _stage_start(step))
        _copy(stage, left, step, LEFT_WORDS)
        _copy(ptx.onward(stage, LEFT_WORDS), right, step, RIGHT_WORDS)
    ptx.commit_copies()


@functools.cache
def packed_kernel(precision: str, finish: Finish) -> Kernel:
    word, parts, read, add = _method_for(precision)
    store = storing(finish, HEIGHT)

    @inline
    def read_and_add(stage: Array, factors: Array, sums: Array, part: int) -> None:
        """The next part is read while this one is multiplied."""
        read(stage, uint32(part + 1), factors[1 - part % 2])
        add(factors[part % 2, 0], factors[part % 2, 1], sums, 0)

    @inline
    def store_quad(output: Output, starts: Array, sums: Array, quad: int) -> None:
        _, across, _, t = _position()
        column = uint32((cuda.blockIdx.x * STRIPS_ACROSS + across) * STRIP + quad * SPAN + t * QUAD)
        store(output, Patch(starts, column, uint32(output.columns - 1)), sums[quad])

    add_all_but_the_last, store_quads = written_out(parts - 1, read_and_add), written_out(QUAD, store_quad)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def packed_product(left_tiles: Array, right_tiles: Array, spans: Array, output: Output) -> None:
        """The operands are (tiles, steps, words). `spans` says which of the right's steps each left tile has."""
        stages = cuda.shared.array(0, word, alignment=16)
        factors = cuda.local.array((2, 2, QUAD, QUAD), word)  # by the part's parity
        sums = cuda.local.array((QUAD, HEIGHT, QUAD), float32)
        clear(sums)

        first, steps = spans[cuda.blockIdx.y, 0], spans[cuda.blockIdx.y, 1]
        left, right = left_tiles[cuda.blockIdx.y][:steps], right_tiles[cuda.blockIdx.x][first:]
        for early in range(STAGES):
            _request(stages, left, right, uint32(early))
        ptx.await_copies(BEHIND_THE_FIRST)
        cuda.syncthreads()
        read(stages, uint32(0), factors[0])

        step = uint32(0)
        while step < uint32(len(left)):
            add_all_but_the_last(ptx.onward(stages, _stage_start(step)), factors, sums, 0)
            ptx.await_copies(BEHIND_THE_NEXT)
            cuda.syncthreads()
            read(ptx.onward(stages, _stage_start(uint32(step + 1))), uint32(0), factors[0])
            _request(stages, left, right, uint32(step + STAGES))
            add(factors[1, 0], factors[1, 1], sums, 0)
            step = uint32(step + 1)

        down, _, g, _ = _position()
        starts = cuda.local.array(HEIGHT, uint32)
        for i in range(HEIGHT):
            starts[i] = output.starts[
                (cuda.blockIdx.y * STRIPS_DOWN + down) * STRIP + i // PAIR * SPAN + g * PAIR + i % PAIR
            ]
        store_quads(output, starts, sums, 0)

    return packed_product
