"""Lookups. A table is seen as (outer, rows, inner), and what is taken from it as (outer, indices, inner).

Atomic additions would make the gradient differ from run to run. So the indices are sorted, as keys of
`row * len(indices) + place`, and each element of the table then adds up its own terms in their order.
"""

import numpy as np

from nnjit.backends.cuda.kernels.grid import ceil_divide, launch_over, unravel3
from nnjit.backends.cuda.kernels.team import TERMS_PER_THREAD, WARP, Team, launch_teams, my_place, team_sum
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS, device_function, my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import around_axes, flat
from nnjit.ops.index import Take, TakeGradient, missing

UNMERGED_BITS = 12  # sorting 2**12 keys by counting takes about as long as the launch of the merge that it spares
COUNTED_BITS, MERGED_BITS = 10, 6  # of more keys, runs of up to 2**10 are sorted so, and merged 2**6 at a time


@device_function
def row_at(index: int, length: int, wraps: bool) -> int:
    """The row that an index names, or `length` for none."""
    row = index + length if wraps and index < 0 else index
    return row if 0 <= row < length else length


@cuda.jit
def gather(table: Array, indices: Array, wraps: bool, taken: Array, fill: float) -> None:
    for index in my_share(taken.size):
        outer, place, inner = unravel3(index, taken.shape)
        row = row_at(indices[place], table.shape[1], wraps)
        taken[outer, place, inner] = table[outer, row, inner] if row < table.shape[1] else fill


@kernel(Take, "cuda")
def portable_take(program: CudaProgram, call: Call) -> None:
    op, (table, indices) = call.op, call.inputs
    table, taken = around_axes(table, op.axis, 1), around_axes(call.output, op.axis, indices.ndim)
    launch_over(program, gather, taken.size, table, flat(indices), op.wraps, taken, missing(table.dtype))


@device_function
def first_not_below(keys: Array, start: int, stop: int, key: int) -> int:
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if keys[middle] < key else (start, middle)
    return start


@cuda.jit
def sort_runs(team: Team, indices: Array, length: int, wraps: bool, run: int, keys: Array) -> None:
    """A team finds one key's place in its run, by counting the smaller ones."""
    place, rank, _ = my_place(team, 1)
    start, smaller = place & -run, 0
    key = row_at(indices[min(place, keys.size - 1)], length, wraps) * keys.size + place
    for other in range(start + rank, min(start + run, keys.size), team.depth):
        smaller += row_at(indices[other], length, wraps) * keys.size + other < key
    smaller = team_sum(team, smaller, cuda.shared.array(THREADS, np.int64))
    if place < keys.size and rank == 0:
        keys[start + smaller] = key


@cuda.jit
def merge_runs(team: Team, keys: Array, run: int, merged_run: int, merged: Array) -> None:
    """A team finds one key's place in its merged run, by counting the smaller keys in each of the runs that make it."""
    place, rank, _ = my_place(team, 1)
    start, key, smaller = place & -merged_run, keys[min(place, keys.size - 1)], 0
    for other in range(start + rank * run, min(start + merged_run, keys.size), team.depth * run):
        smaller += first_not_below(keys, other, min(other + run, keys.size), key) - other
    smaller = team_sum(team, smaller, cuda.shared.array(THREADS, np.int64))
    if place < keys.size and rank == 0:
        merged[start + smaller] = key


@cuda.jit
def sum_terms(taken: Array, keys: Array, table: Array) -> None:
    for index in my_share(table.size):
        outer, row, inner = unravel3(index, table.shape)
        base, total = row * keys.size, table.dtype.type(0)
        for term in range(first_not_below(keys, 0, keys.size, base), keys.size):
            place = keys[term] - base
            if place >= keys.size:
                break
            total += taken[outer, place, inner]
        table[outer, row, inner] = total


def sorted_keys(program: CudaProgram, indices: Array, length: int, wraps: bool) -> Array:
    keys, spare = (program.scratch((indices.size,), indices.dtype) for _ in range(2))
    levels = max(keys.size - 1, 0).bit_length()
    merges = 0 if levels <= UNMERGED_BITS else ceil_divide(levels - COUNTED_BITS, MERGED_BITS)
    run = 1 << (levels - merges * MERGED_BITS)

    def team_for(terms: int) -> Team:
        return Team.fitting(1 if program.device.simulated else min(terms, WARP * TERMS_PER_THREAD))

    launch_teams(program, sort_runs, team_for(run), keys.size, 1, flat(indices), length, wraps, run, keys)
    for _ in range(merges):
        launch_teams(
            program, merge_runs, team_for(1 << MERGED_BITS), keys.size, 1, keys, run, run << MERGED_BITS, spare
        )
        keys, spare, run = spare, keys, run << MERGED_BITS
    return keys


@kernel(TakeGradient, "cuda")
def portable_take_gradient(program: CudaProgram, call: Call) -> None:
    op, (cotangent, indices) = call.op, call.inputs
    keys = sorted_keys(program, indices, op.length, op.wraps)
    table, taken = around_axes(call.output, op.axis, 1), around_axes(cotangent, op.axis, indices.ndim)
    launch_over(program, sum_terms, table.size, taken, keys, table)
