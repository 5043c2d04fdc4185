"""The product kernel. Its grid is (tiles, splits, groups), and a block is (two threads for each row of a tile, crews).

Each crew takes steps of its own, through entries and stages of its own in shared memory.
"""

import functools
from typing import NamedTuple

from numpy import float32, int32, uint32

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.kernels.epilogue import Finish
from nnjit.backends.cuda.kernels.gemm.column_sums import ColumnSums, sum_columns
from nnjit.backends.cuda.kernels.gemm.inner import WIDTH, arithmetic_for, height_of, own_column, own_row, rows_between
from nnjit.backends.cuda.kernels.gemm.output import Output, Patch, storing
from nnjit.backends.cuda.kernels.gemm.splits import Crew, Tree, add_blocks, add_crews, clear
from nnjit.backends.cuda.kernels.gemm.staging import (
    PAIR,
    QUAD,
    Operand,
    entry_words,
    fetch,
    look_up,
    new_loader,
    share,
    stage_words,
    stash,
    threads_for,
)
from nnjit.backends.cuda.threads import inline
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array

RESIDENT_THREADS = 512  # on a multiprocessor, which leaves each 128 registers


class Schedule(NamedTuple):
    """Which tile and which steps each block takes."""

    tiles_across: uint32
    all_steps: uint32
    sections: Array  # (first step, steps) for each row of tiles, end to end. Empty if every tile takes all steps


@inline
def assignment(schedule: Schedule, crew: Crew) -> tuple[uint32, uint32, uint32, uint32, uint32]:
    """This block's row and column of tiles, the range of this crew's steps, and the most steps that any crew has."""
    down, across = divmod(uint32(cuda.blockIdx.x), schedule.tiles_across)
    first, steps = ptx.load2(schedule.sections, 2 * down) if schedule.sections.size else (uint32(0), schedule.all_steps)
    crews, rank = uint32(cuda.gridDim.y * crew.crews), uint32(cuda.blockIdx.y * crew.crews + crew.rank)
    each = uint32(uint32(steps + crews - 1) // crews)
    before = min(uint32(rank * each), steps)
    return uint32(down), uint32(across), uint32(first + before), uint32(first + min(uint32(before + each), steps)), each


@inline
def columns_from(output: Output, column: uint32) -> tuple[uint32, uint32]:
    """Among the columns of all groups: this one of the block's group, and that group's last."""
    group_start = cuda.blockIdx.z * output.columns
    return uint32(group_start + column), uint32(group_start + output.columns - 1)


def most_crews(side: int) -> int:
    """The largest tile has no register to spare for telling crews apart."""
    return RESIDENT_THREADS // threads_for(side) if side < 128 else 1


def shared_bytes(side: int, precision: str, crews: int) -> int:
    staging = 2 * entry_words(side) + 4 * stage_words(side, arithmetic_for(side, precision).levels)
    return 4 * max(crews * staging, (crews - 1) * side * side)


@functools.cache
def product_kernel(side: int, precision: str, finish: Finish, can_sum_columns: bool) -> Kernel:
    word, levels, to_words, multiply = arithmetic_for(side, precision)
    height, threads, store = height_of(side), threads_for(side), storing(finish, height_of(side))
    stage_length, entries_length = stage_words(side, levels), entry_words(side)
    has_crews, most_threads = most_crews(side) > 1, most_crews(side) * threads

    @cuda.jit(launch_bounds=(most_threads, RESIDENT_THREADS // most_threads))
    def matrix_product(
        left_operand: Operand, right_operand: Operand, output: Output, schedule: Schedule, tree: Tree, also: ColumnSums
    ) -> None:
        crew = Crew(cuda.threadIdx.y if has_crews else 0, cuda.blockDim.y if has_crews else 1, threads)
        if can_sum_columns:  # noqa: SIM102 (Numba prunes this branch, which spares a quarter of the compile)
            # It leaves before anything else is worked out, or the largest tile would spill.
            if also.totals.size > 0 and uint32(cuda.blockIdx.x + schedule.tiles_across) >= uint32(cuda.gridDim.x):
                _, across, first, end, _ = assignment(schedule, crew)
                first_column, last_column = columns_from(output, uint32(across * side))
                sum_columns(also, crew, tree, first_column, last_column, range(first, end))
                return
        own = uint32(crew.rank * (2 * entries_length + 4 * stage_length))
        entries = ptx.onward(cuda.shared.array(0, int32, alignment=16), own)
        stages = ptx.onward(cuda.shared.array(0, word, alignment=16), own + 2 * entries_length)
        patches = cuda.local.array((2, PAIR, QUAD), float32)
        sums = cuda.local.array((height, WIDTH), float32)
        clear(sums)

        down, across, first, end, rounds = assignment(schedule, crew)
        row, column = uint32(down * side), uint32(across * side)
        left = new_loader(left_operand, side, row, entries, patches[0])
        right = new_loader(right_operand, side, column, ptx.onward(entries, entries_length), patches[1])
        left_word, right_word = look_up(left, first), look_up(right, first)
        step, last = first, uint32(first + rounds) if has_crews else end

        # Three steps are under way at once: this one is fetched, the last multiplied, and the next looked up.
        while True:
            share(left, step, left_word)
            share(right, step, right_word)
            cuda.syncthreads()
            following = uint32(step + 1)
            filling = ptx.onward(stages, uint32(step % 2 * 2 * stage_length))
            full = ptx.onward(stages, uint32(following % 2 * 2 * stage_length))
            if step < end:
                fetch(left, step)
                fetch(right, step)
                left_word, right_word = look_up(left, following), look_up(right, following)
            if first < step <= end:
                multiply(full, ptx.onward(full, stage_length), sums)
            if step == last:
                break
            stash(left, filling, levels, to_words)
            stash(right, ptx.onward(filling, stage_length), levels, to_words)
            step = following

        add_crews(crew, sums)
        if not add_blocks(crew, tree, sums) or crew.rank:
            return
        starts, own_starts = cuda.local.array(height, uint32), ptx.onward(output.starts, uint32(row + own_row(height)))
        for i in range(height):
            starts[i] = own_starts[rows_between(i)]
        column, last_column = columns_from(output, uint32(column + own_column()))
        store(output, Patch(starts, column, last_column), sums)

    return matrix_product
