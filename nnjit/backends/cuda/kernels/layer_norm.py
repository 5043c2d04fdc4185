"""Layer normalisation, with a team for each row. A team of one needs no shuffles, so the simulator can run it."""

from typing import Any

from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.kernels.scalar import sqrt
from nnjit.backends.cuda.kernels.team import Team, launch_teams, my_place, team_sum
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS, device_function
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import as_matrix
from nnjit.ops.layer_norm import LayerNorm, LayerNormInputGradient


@device_function
def statistics(team: Team, x: Array, row: int, columns: range, eps: float, exchange: Array) -> tuple[Any, Any, Any]:
    """The row's center, what rounding left out of that, and 1 / std."""
    zero, width = x.dtype.type(0), x.dtype.type(x.shape[1])
    total = first = second = zero
    for column in columns:
        total += x[row, column]
    center = team_sum(team, total, exchange) / width
    for column in columns:
        distance = x[row, column] - center
        first += distance
        second += distance * distance
    offset = team_sum(team, first, exchange) / width
    variance = team_sum(team, second, exchange) / width - offset * offset
    return center, offset, x.dtype.type(1) / sqrt((zero if variance < zero else variance) + eps)


@cuda.jit
def layer_norm_forward(team: Team, x: Array, weight: Array, bias: Array, y: Array, eps: float) -> None:
    exchange = cuda.shared.array(THREADS, x.dtype)
    row, rank, _ = my_place(team, 1)
    columns = range(rank, x.shape[1] if row < x.shape[0] else 0, team.depth)
    center, offset, scale = statistics(team, x, row, columns, eps, exchange)
    for column in columns:
        y[row, column] = (x[row, column] - center - offset) * scale * weight[0, column] + bias[0, column]


@cuda.jit
def layer_norm_backward(team: Team, cotangent: Array, x: Array, weight: Array, dx: Array, eps: float) -> None:
    exchange = cuda.shared.array(THREADS, x.dtype)
    row, rank, _ = my_place(team, 1)
    columns = range(rank, x.shape[1] if row < x.shape[0] else 0, team.depth)
    center, offset, scale = statistics(team, x, row, columns, eps, exchange)
    level = slope = x.dtype.type(0)
    for column in columns:
        weighted = cotangent[row, column] * weight[0, column]
        level += weighted
        slope += weighted * ((x[row, column] - center - offset) * scale)
    level = team_sum(team, level, exchange) / x.dtype.type(x.shape[1])
    slope = team_sum(team, slope, exchange) / x.dtype.type(x.shape[1])
    for column in columns:
        normal = (x[row, column] - center - offset) * scale
        dx[row, column] = (cotangent[row, column] * weight[0, column] - level - normal * slope) * scale


def _launch(program: CudaProgram, call: Call, by_team: Kernel) -> None:
    *inputs, output = map(as_matrix, call.stored)
    team = Team(1, 1) if program.device.simulated else Team.fitting(output.shape[1])
    launch_teams(program, by_team, team, len(output), 1, *inputs, output, output.dtype.type(call.op.eps))


@kernel(LayerNorm, "cuda")
def team_layer_norm(program: CudaProgram, call: Call) -> None:
    _launch(program, call, layer_norm_forward)


@kernel(LayerNormInputGradient, "cuda")
def team_layer_norm_input_gradient(program: CudaProgram, call: Call) -> None:
    _launch(program, call, layer_norm_backward)
