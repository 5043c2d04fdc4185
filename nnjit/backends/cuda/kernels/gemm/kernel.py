"""The product kernel. Its grid is (tiles, splits, groups), and a block has two threads for each row of its tile."""

import functools
from typing import NamedTuple

from numpy import float32, int32, uint32

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.kernels.gemm.inner import WIDTH, arithmetic_for, height_of, own_column, own_row, rows_between
from nnjit.backends.cuda.kernels.gemm.output import Output, apply_epilogue, store_row
from nnjit.backends.cuda.kernels.gemm.staging import (
    BANDS,
    PAIR,
    QUAD,
    SKEW,
    ZERO,
    Operand,
    entry_words,
    fetch,
    inline,
    look_up,
    new_loader,
    share,
    stash,
    threads_for,
)
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array

RESIDENT_THREADS = 512  # on a multiprocessor, which leaves each 128 registers


class Schedule(NamedTuple):
    """Which tile and which steps each block takes."""

    tiles_across: uint32
    all_steps: uint32
    sections: Array  # (first step, steps) for each row of tiles, end to end. Empty if every tile takes all steps


@inline
def _assignment(schedule: Schedule) -> tuple[uint32, uint32, uint32, uint32]:
    """This block's row and column of tiles, and the range of its steps."""
    down, across = divmod(uint32(cuda.blockIdx.x), schedule.tiles_across)
    first, steps = ptx.load2(schedule.sections, 2 * down) if schedule.sections.size else (uint32(0), schedule.all_steps)
    each = uint32(steps + cuda.gridDim.y - 1) // uint32(cuda.gridDim.y)
    before = min(uint32(cuda.blockIdx.y * each), steps)
    return uint32(down), uint32(across), uint32(first + before), uint32(first + min(uint32(before + each), steps))


@functools.cache
def product_kernel(side: int, precision: str) -> Kernel:
    word, levels, to_words, multiply = arithmetic_for(side, precision)
    height, threads = height_of(side), threads_for(side)
    stage_length, entries_length = BANDS * (levels * side + SKEW), entry_words(side)

    @cuda.jit(launch_bounds=(threads, RESIDENT_THREADS // threads))
    def matrix_product(left_operand: Operand, right_operand: Operand, output: Output, schedule: Schedule) -> None:
        stages = cuda.shared.array((2, 2, stage_length), word, alignment=16)  # by the step's parity, then by operand
        entries = cuda.shared.array((2, entries_length), int32, alignment=16)
        patches = cuda.local.array((2, PAIR, QUAD), float32)
        sums = cuda.local.array((height, WIDTH), float32)
        for i in range(height):
            for j in range(WIDTH):
                sums[i, j] = ZERO

        down, across, first, end = _assignment(schedule)
        row, column = uint32(down * side), uint32(across * side)
        left = new_loader(left_operand, side, row, entries[0], patches[0])
        right = new_loader(right_operand, side, column, entries[1], patches[1])
        left_word, right_word = look_up(left, first), look_up(right, first)
        step = first

        # Three steps are under way at once: this one is fetched, the last multiplied, and the next looked up.
        while True:
            share(left, step, left_word)
            share(right, step, right_word)
            cuda.syncthreads()
            following, filling, full = uint32(step + 1), stages[step % 2], stages[1 - step % 2]
            if step < end:
                fetch(left, step)
                fetch(right, step)
                left_word, right_word = look_up(left, following), look_up(right, following)
            if step > first:
                multiply(full[0], full[1], sums)
            if step == end:
                break
            stash(left, filling[0], levels, to_words)
            stash(right, filling[1], levels, to_words)
            step = following

        group_start = cuda.blockIdx.z * output.columns
        column, last_column = uint32(group_start + column + own_column()), uint32(group_start + output.columns - 1)
        starts, own_starts = cuda.local.array(height, uint32), ptx.onward(output.starts, row + own_row(height))
        for i in range(height):
            starts[i] = own_starts[rows_between(i)]
        apply_epilogue(output, starts, column, last_column, sums)
        for i in range(height):
            store_row(output, starts[i], column, last_column, sums[i])

    return matrix_product
