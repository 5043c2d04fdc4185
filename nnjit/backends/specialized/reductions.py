"""Loop forms of reductions, and of softmax. `added` is an addition that the compiler may reorder."""

import math

import numpy as np

from nnjit.backends.registry import Call
from nnjit.backends.specialized.forms import SCALAR_COST, elements, form
from nnjit.backends.specialized.source import Source
from nnjit.backends.strides import around_axes, as_rows, flat, reduction_view
from nnjit.ops.cumulative import Cumsum
from nnjit.ops.reduce import Reduce, SquaredNorm
from nnjit.ops.softmax import Softmax

COMBINERS = {"sum": "added", "mean": "added", "max": "larger", "min": "smaller"}
MOST_ADJACENT_TERMS, MOST_ROWS = 2048, 128  # in one sum. The kernels round less, by adding in blocks.


def _cost_of_reduction(call: Call) -> float:
    _, length, inner = reduction_view(call)[0].shape
    if length > (MOST_ADJACENT_TERMS if inner == 1 else MOST_ROWS):
        return math.inf
    return elements(call) * (SCALAR_COST // 4 if call.op.kind == "argmax" else 1)


@form(Reduce, cost=_cost_of_reduction)
def reduce(source: Source, call: Call) -> None:
    kind, (x, output) = call.op.kind, reduction_view(call)
    if kind == "argmax":
        _argmax(source, x, output)
        return
    (outer, length, inner), combine = x.shape, COMBINERS[kind]
    identity = source.literal(0 if kind == "mean" else call.op.identity(x.dtype), x.dtype)
    scaling = f" / {source.literal(length, x.dtype)}" * (kind == "mean")
    with source.loops(outer) as [i]:
        if inner == 1:
            result = source.let("result", identity)
            with source.loops(length) as [j]:
                source.line(f"{result} = {combine}({result}, {source.at(x, i, j, 0)})")
            source.line(f"{source.at(output, i, 0)} = {result}{scaling}")
            return
        with source.loops(inner) as [k]:
            source.line(f"{source.at(output, i, k)} = {identity}")
        with source.loops(length, inner) as [j, k]:
            source.line(f"{source.at(output, i, k)} = {combine}({source.at(output, i, k)}, {source.at(x, i, j, k)})")
        if scaling:
            with source.loops(inner) as [k]:
                source.line(f"{source.at(output, i, k)} = {source.at(output, i, k)}{scaling}")


def _argmax(source: Source, x: np.ndarray, winners: np.ndarray) -> None:
    with source.loops(*winners.shape) as [i, k]:
        winner, best = source.let("winner", "0"), source.let("best", source.at(x, i, 0, k))
        with source.loops(x.shape[1]) as [j]:
            term = source.let("x", source.at(x, i, j, k))
            wins = source.let("wins", f"({best} == {best}) & (not {term} <= {best})")  # the first NaN stays
            source.line(f"{winner} = select({wins}, int64({j}), int64({winner}))")
            source.line(f"{best} = select({wins}, {term}, {best})")
        source.line(f"{source.at(winners, i, k)} = {winner}")


@form(SquaredNorm, cost=lambda call: sum(array.size for array in call.inputs))
def squared_norm(source: Source, call: Call) -> None:
    zero, sums = source.literal(0, call.output.dtype), []
    for array, scale in zip(map(flat, call.inputs), call.op.scales(len(call.inputs)), strict=True):
        sums.append(total := source.let("total", zero))
        with source.loops(array.size) as [i]:
            x = source.at(array, i)
            source.line(f"{total} = added({total}, {x} {'*' if scale else '-'} {x})")
    source.line(f"{source.at(call.output)} = {' + '.join(sums)}")


def _cost_of_softmax(call: Call) -> float:
    return math.inf if call.output.shape[call.op.axis] > MOST_ADJACENT_TERMS else 4 * elements(call)


@form(Softmax, cost=_cost_of_softmax)
def softmax(source: Source, call: Call) -> None:
    x, y = as_rows(call)
    (rows, width), exp = x.shape, source.typed("exp", x.dtype)
    zero, one = source.literal(0, x.dtype), source.literal(1, x.dtype)
    with source.loops(rows) as [i]:
        largest = source.let("largest", source.literal(-np.inf, x.dtype))
        with source.loops(width) as [j]:
            source.line(f"{largest} = larger({largest}, {source.at(x, i, j)})")
        total = source.let("total", zero)
        maxima = source.let("maxima", zero) if call.op.log else None
        with source.loops(width) as [j]:
            shifted = source.let("shifted", f"{source.at(x, i, j)} - {largest}")
            term = source.let("term", f"{exp}({shifted})")
            source.line(f"{source.at(y, i, j)} = {shifted if maxima else term}")
            if maxima:  # the 1 of the maximum would round away a log-probability near 0
                source.line(f"{maxima} = added({maxima}, select({shifted} == {zero}, {one}, {zero}))")
                term = f"select({shifted} == {zero}, {zero}, {term})"
            source.line(f"{total} = added({total}, {term})")
        if maxima:
            total = source.let("log_total", f"{source.typed('log1p', x.dtype)}({total} + ({maxima} - {one}))")
        with source.loops(width) as [j]:
            source.line(f"{source.at(y, i, j)} {'-' if call.op.log else '/'}= {total}")


def _cost_of_cumsum(call: Call) -> float:
    return math.inf if call.output.shape[call.op.axis] > MOST_ROWS else SCALAR_COST * elements(call)


@form(Cumsum, cost=_cost_of_cumsum)
def cumulative_sum(source: Source, call: Call) -> None:
    x, y = (around_axes(array, call.layouts[0].index(call.op.axis), 1) for array in call.stored)
    outer, length, inner = x.shape
    with source.loops(outer, inner) as [i, k]:
        total = source.let("total", source.literal(0, x.dtype))
        with source.loops(length) as [j]:
            place = f"{length - 1} - {j}" if call.op.reverse else j
            source.line(f"{total} += {source.at(x, i, place, k)}")
            source.line(f"{source.at(y, i, place, k)} = {total}")
