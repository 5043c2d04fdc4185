"""Long sums in one launch: blocks each add up a part, and the last of them to end adds up the parts.

Only a count of blocks is atomic. The parts are added in one order whichever is last, so results repeat bit for bit.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.kernels.grid import ceil_divide, split
from nnjit.backends.cuda.kernels.team import Team, launch_teams, my_place, team_sum
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS, device_function, is_last_block
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array

LONGEST_WHOLE = 32  # terms for a thread; past this, meeting other blocks costs less than the wait
SHORTEST_PART = 8  # terms for a thread


class Parts(NamedTuple):
    """How the columns of an array (outer, terms, inner) are summed. With several parts, a team is a whole block."""

    sums: Array  # (outer, parts, kinds of sum, inner)
    arrivals: Array  # for each outer index and strip of columns, how many blocks have ended. It is 0 between launches
    run: int  # the terms in a part
    terms: int


def launch_sums(
    program: CudaProgram,
    kernel: Kernel,
    shape: tuple[int, ...],
    kinds: int,
    dtype: np.dtype,
    *args: Any,
    may_follow: bool = False,
) -> None:
    """Launch `kernel(team, parts, *args)`, to make `kinds` sums over the middle axis of `shape`."""
    outer, terms, inner = shape
    team, count = Team(1, 1) if program.device.simulated else Team.fitting(terms, inner), 1
    if terms > team.depth * LONGEST_WHOLE and not program.device.simulated:
        # The square root gives both stages sums of the same length.
        count = min(math.isqrt(terms), ceil_divide(terms, team.depth * SHORTEST_PART))
    parts = new_parts(program, shape, count, kinds, dtype)
    launch_teams(program, kernel, team, outer * count, inner, parts, *args, may_follow=may_follow)


def new_parts(program: CudaProgram, shape: tuple[int, ...], count: int, kinds: int, dtype: np.dtype) -> Parts:
    outer, terms, inner = shape
    strips = ceil_divide(inner, Team.fitting(terms, inner).width) if count > 1 else 0
    sums = program.scratch((outer, count, kinds if count > 1 else 0, inner), dtype)
    return Parts(sums, program.constant(np.zeros(outer * strips, np.uint32)), ceil_divide(terms, count), terms)


@device_function
def my_terms(team: Team, parts: Parts) -> tuple[int, range, int]:
    """This thread's outer index, terms and column. It has no terms if either of the others is past the end."""
    task, rank, inner = my_place(team, parts.sums.shape[3])
    outer, part = split(task, parts.sums.shape[1])
    inside = outer < parts.sums.shape[0] and inner < parts.sums.shape[3]
    end = min((part + 1) * parts.run, parts.terms) if inside else 0
    return outer, range(part * parts.run + rank, end, team.depth), inner


@device_function
def hand_in(team: Team, parts: Parts, totals: Array) -> bool:
    """Publish a part's totals, which all its threads hold. True in the block that can then read those of every part."""
    outers, count, _, columns = parts.sums.shape
    task, rank, inner = my_place(team, columns)
    outer, part = split(task, count)
    if outer < outers and inner < columns and rank == 0:
        for kind in range(len(totals)):
            parts.sums[outer, part, kind, inner] = totals[kind]
    return is_last_block(parts.arrivals, split(inner, team.width)[0] * outers + outer, count)


@device_function
def complete(team: Team, parts: Parts, totals: Array) -> bool:
    """Turn each thread's `totals` into those of whole columns. One thread for each column gets them, and True."""
    exchange = cuda.shared.array(THREADS, totals.dtype)
    outers, count, _, columns = parts.sums.shape
    task, rank, inner = my_place(team, columns)
    outer = split(task, count)[0]
    inside = outer < outers and inner < columns
    for kind in range(len(totals)):
        totals[kind] = team_sum(team, totals[kind], exchange)
    if count > 1:
        if not hand_in(team, parts, totals):
            return False
        for kind in range(len(totals)):
            totals[kind] = 0
        for other in range(rank, count if inside else 0, team.depth):
            for kind in range(len(totals)):
                totals[kind] += parts.sums[outer, other, kind, inner]
        for kind in range(len(totals)):
            totals[kind] = team_sum(team, totals[kind], exchange)
    return inside and rank == 0
