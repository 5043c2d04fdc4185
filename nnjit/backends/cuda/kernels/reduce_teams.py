"""Tuned reductions, by teams of threads. A kernel sees its input as (outer, reduced, inner)."""

import math
from collections.abc import Sequence

from nnjit.backends import layouts
from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.device import CudaDevice
from nnjit.backends.cuda.kernels.chunks import chunk_length, chunk_table
from nnjit.backends.cuda.kernels.grid import ceil_divide
from nnjit.backends.cuda.kernels.parts import Parts, complete, launch_sums, my_terms, new_parts
from nnjit.backends.cuda.kernels.reduce import beats, portable_squared_norm
from nnjit.backends.cuda.kernels.team import (
    Team,
    launch_teams,
    my_place,
    needs_real_gpu,
    needs_whole_gpu,
    team_max,
    team_min,
)
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS
from nnjit.backends.cuda.toolkit import cuda, types
from nnjit.backends.device import Array, Settings
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat, reduction_view
from nnjit.graph import Spec
from nnjit.ops.reduce import Reduce, SquaredNorm


@cuda.jit
def sum_columns(team: Team, parts: Parts, x: Array, output: Array, divisor: float) -> None:
    outer, terms, inner = my_terms(team, parts)
    total = cuda.local.array(1, x.dtype)
    total[0] = 0
    for term in terms:
        total[0] += x[outer, term, inner]
    if complete(team, parts, total):
        output[outer, inner] = total[0] / divisor


@cuda.jit
def find_maxima(team: Team, x: Array, output: Array) -> None:
    """Each thread finds the best of its own terms. Of those that tie for the team's best, the earliest wins."""
    outer, rank, inner = my_place(team, x.shape[2])
    inside = outer < x.shape[0] and inner < x.shape[2]
    nowhere = x.shape[1]
    winner, best = nowhere, x.dtype.type(-math.inf)
    if inside:
        for term in range(rank, x.shape[1], team.depth):
            value = x[outer, term, inner]
            if term == rank or beats(value, best):
                winner, best = term, value
    overall = team_max(team, best, cuda.shared.array(THREADS, x.dtype))
    candidate = winner if best == overall or best != best else nowhere
    winner = team_min(team, candidate, cuda.shared.array(THREADS, types.int64))
    if inside and rank == 0:
        output[outer, inner] = winner


def _declines(op: Reduce, specs: Sequence[Spec], device: CudaDevice, settings: Settings) -> str | None:
    if op.kind in ("max", "min") or specs[0].dtype.kind != "f":
        return "it takes only the sum, mean and argmax of floats"
    return needs_real_gpu(op, specs, device, settings)


@kernel(Reduce, "cuda", layouts=layouts.reducing, declines=_declines, tuned=True)
def team_reduce(program: CudaProgram, call: Call) -> None:
    x, output = reduction_view(call)
    outer, terms, inner = x.shape
    if call.op.kind == "argmax":
        launch_teams(program, find_maxima, Team.fitting(terms, inner), outer, inner, x, output)
    else:
        divisor = x.dtype.type(terms if call.op.kind == "mean" else 1)
        launch_sums(program, sum_columns, x.shape, 1, x.dtype, x, output, divisor, may_follow=output.size == 1)


@cuda.jit
def square_chunks(parts: Parts, chunks: Array, first_checked: int, output: Array) -> None:
    x = ptx.array_at(chunks[cuda.blockIdx.x, 1], chunks[cuda.blockIdx.x, 0], output)
    total = cuda.local.array(1, x.dtype)
    total[0], scale = 0, x.dtype.type(cuda.blockIdx.x < first_checked)
    for index in range(cuda.threadIdx.x, x.size, THREADS):
        total[0] += (scale * x[index]) * (scale * x[index])
    if complete(Team(THREADS, 1), parts, total):
        output[0] = total[0]


@kernel(SquaredNorm, "cuda", layouts=layouts.any_input, declines=needs_whole_gpu, tuned=True)
def one_launch_squared_norm(program: CudaProgram, call: Call) -> None:
    groups = [[x] for x in call.inputs]
    chunks, length = chunk_table(program, groups), chunk_length(groups)
    first_checked = sum(ceil_divide(x.size, length) for x in call.inputs[: len(groups) - call.op.checked])
    if len(chunks):
        parts = new_parts(program, (1, len(chunks), 1), len(chunks), 1, call.output.dtype)
        program.launch_blocks(square_chunks, len(chunks), parts, chunks, first_checked, flat(call.output))
    else:
        portable_squared_norm(program, call)
