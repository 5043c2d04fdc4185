"""Softmax along rows, in three passes: the maximum, the sum, the results.

A NaN may get lost in the maximum, but it reaches every result through the sum.
"""

import math
from typing import Any

from nnjit.backends import layouts
from nnjit.backends.cuda.kernels.grid import launch_over
from nnjit.backends.cuda.kernels.scalar import exp, log1p
from nnjit.backends.cuda.kernels.team import Team, launch_teams, my_place, needs_real_gpu, team_max, team_sum
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS, device_function, my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import as_matrix, flat
from nnjit.ops.softmax import Softmax
from nnjit.ops.softmax_cross_entropy import SoftmaxCrossEntropy


@cuda.jit
def softmax_by_thread(x: Array, y: Array, logarithm: bool) -> None:
    for row in my_share(x.shape[0]):
        columns = range(x.shape[1])
        largest = x[row, 0]
        for column in columns:
            largest = max(largest, x[row, column])
        # Kahan's summation, or a long row's small terms would vanish beside its largest.
        zero = others = excess = maxima = x.dtype.type(0)
        one = x.dtype.type(1)
        for column in columns:
            shifted = x[row, column] - largest
            maxima += one if shifted == zero else zero
            term = (zero if shifted == zero else exp(shifted)) - excess
            excess = ((others + term) - others) - term
            others += term
        total, log_total = others + maxima, log1p(others + (maxima - one))  # as in `normalizers`
        for column in columns:
            shifted = x[row, column] - largest
            y[row, column] = shifted - log_total if logarithm else exp(shifted) / total


@kernel(Softmax, "cuda", layouts=layouts.axis_last)
def portable_softmax(program: CudaProgram, call: Call) -> None:
    x, y = map(as_matrix, call.stored)
    launch_over(program, softmax_by_thread, len(x), x, y, call.op.log)


@device_function
def normalizers(team: Team, x: Array, row: int, columns: range) -> tuple[Any, Any]:
    """The row's maximum, and the sum of its exponentials once that is subtracted, less 1.

    The 1 is that of the maximum. Added in, it would round away the digits of a loss near 0.
    """
    exchange = cuda.shared.array(THREADS, x.dtype)
    largest = x.dtype.type(-math.inf)
    for column in columns:
        largest = max(largest, x[row, column])
    largest = team_max(team, largest, exchange)
    zero = others = maxima = x.dtype.type(0)
    one = x.dtype.type(1)
    for column in columns:
        shifted = x[row, column] - largest
        maxima += one if shifted == zero else zero
        others += zero if shifted == zero else exp(shifted)
    return largest, team_sum(team, others, exchange) + (team_sum(team, maxima, exchange) - one)


@cuda.jit
def softmax_by_team(team: Team, x: Array, y: Array, logarithm: bool) -> None:
    row, rank, _ = my_place(team, 1)
    columns = range(rank, x.shape[1] if row < x.shape[0] else 0, team.depth)
    largest, excess = normalizers(team, x, row, columns)
    total, log_total = excess + x.dtype.type(1), log1p(excess)
    for column in columns:
        shifted = x[row, column] - largest
        y[row, column] = shifted - log_total if logarithm else exp(shifted) / total


@kernel(Softmax, "cuda", layouts=layouts.axis_last, declines=needs_real_gpu, tuned=True)
def team_softmax(program: CudaProgram, call: Call) -> None:
    x, y = map(as_matrix, call.stored)
    launch_teams(program, softmax_by_team, Team.fitting(x.shape[1]), len(x), 1, x, y, call.op.log)


@cuda.jit
def cross_entropy(team: Team, logits: Array, labels: Array, losses: Array, probabilities: Array) -> None:
    row, rank, _ = my_place(team, 1)
    rows, classes = logits.shape
    columns = range(rank, classes if row < rows else 0, team.depth)
    label = labels[min(row, rows - 1)]
    largest, excess = normalizers(team, logits, row, columns)
    if row < rows and rank == 0:
        losses[row] = log1p(excess) - (logits[row, label] - largest) if 0 <= label < classes else logits.dtype.type(0)
    for column in columns:
        probabilities[row, column] = exp(logits[row, column] - largest) / (excess + logits.dtype.type(1))


@kernel(SoftmaxCrossEntropy, "cuda", declines=needs_real_gpu, tuned=True)
def team_softmax_cross_entropy(program: CudaProgram, call: Call) -> None:
    logits, labels, losses, probabilities = call.stored
    arrays = as_matrix(logits), flat(labels), flat(losses), as_matrix(probabilities)
    launch_teams(program, cross_entropy, Team.fitting(logits.shape[-1]), losses.size, 1, *arrays)
