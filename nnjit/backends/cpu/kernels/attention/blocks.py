"""Attention for a block of BLOCK queries at a time, against all the keys that the block can see.

A block's scores lie transposed, as (keys, BLOCK). Each query then has a lane to itself, and the softmax only combines
whole vectors. The backward pass computes a block's weights again, so memory is linear in the length.
"""

from typing import NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import select
from nnjit.backends.cpu.kernels.attention.exp import exp_of_lanes
from nnjit.backends.cpu.kernels.attention.heads import (
    Heads,
    Problem,
    Reach,
    features_last,
    heads_of,
    problem_of,
    reach_of,
    shares,
)
from nnjit.backends.cpu.kernels.attention.matrices import (
    BLOCK,
    Matrix,
    corner,
    multiply,
    new_matrices,
    read_across,
    read_rows,
    transposed,
    write_across,
    write_rows,
)
from nnjit.backends.cpu.kernels.copy import clear
from nnjit.backends.cpu.precompile import precompile_variants
from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.cpu.simd import filled, lanes_of, load, store
from nnjit.backends.registry import Call, kernel
from nnjit.ops import attention
from nnjit.ops.attention import Attention, AttentionGradient

dropout_bits = njit(attention.dropout_bits)


class Scratch(NamedTuple):
    """One thread's working memory."""

    inverse_totals: np.ndarray  # by which each query's weights are yet to be multiplied
    keys: Matrix  # a head's, close together
    values: Matrix
    weights: Matrix  # (keys, BLOCK)
    spare: Matrix  # (keys, BLOCK)
    across: Matrix  # a block's rows of an operand or a result, transposed: (features, BLOCK)


class GradientScratch(NamedTuple):
    dkeys: Matrix
    dvalues: Matrix
    rows: Matrix  # a block's rows of an operand: (BLOCK, features)


@njit
def _drop(p: Problem, head: int, first: int, count: int, block: Matrix) -> None:
    if len(p.seeds.data):
        seeds, zero = p.seeds.data[p.seeds.starts[head] + first :], block.data.dtype.type(0)
        for key in range(len(block.rows)):
            row = block.data[key * BLOCK :]
            for i in range(count):
                row[i] *= select(dropout_bits(seeds[i], key) < p.threshold, zero, p.kept_scale)


@njit
def _exponentiate(scores: np.ndarray, inverse_totals: np.ndarray) -> None:
    """Each score becomes exp(score - its query's largest). A query that sees no key gets zeros throughout."""
    lanes, zeros, hidden = lanes_of(scores), filled(scores, 0), filled(scores, -np.inf)
    for lane in range(0, BLOCK, lanes):
        top, total = hidden, zeros
        for at in range(lane, len(scores), BLOCK):
            top = select(load(scores, at, lanes) > top, load(scores, at, lanes), top)
        top = select(top == hidden, zeros, top)
        for at in range(lane, len(scores), BLOCK):
            power = exp_of_lanes(load(scores, at, lanes) - top)
            store(scores, at, lanes, power)
            total = total + power
        store(inverse_totals, lane, lanes, select(total == zeros, zeros, filled(scores, 1) / total))


@njit
def _scale_lanes(block: np.ndarray, factors: np.ndarray) -> None:
    lanes = lanes_of(block)
    for at in range(0, len(block), lanes):
        store(block, at, lanes, load(block, at, lanes) * load(factors, at % BLOCK, lanes))


@njit
def _softmax_backward(weights: np.ndarray, inverse_totals: np.ndarray, gradient: np.ndarray, scale: float) -> None:
    """Normalise `weights`, and turn their `gradient` into that of the products of queries and keys."""
    lanes, scales = lanes_of(weights), filled(weights, scale)
    for lane in range(0, BLOCK, lanes):
        inverse, mean = load(inverse_totals, lane, lanes), filled(weights, 0)
        for at in range(lane, len(weights), BLOCK):
            mean = mean + load(weights, at, lanes) * load(gradient, at, lanes)
        mean = mean * inverse
        for at in range(lane, len(weights), BLOCK):
            weight = load(weights, at, lanes) * inverse
            store(weights, at, lanes, weight)
            store(gradient, at, lanes, weight * (load(gradient, at, lanes) - mean) * scales)


@njit
def _weigh(p: Problem, head: int, reach: Reach, first: int, count: int, s: Scratch) -> int:
    """Compute a block's weights, short of dividing by their totals. Returns how many keys it sees."""
    seen, lanes = max(0, min(reach.keys, first + count - 1 + reach.ahead)), lanes_of(s.weights.data)
    queries, scores = read_across(p.query, head, first, count, p.query.width, s.across), s.weights.data
    for i in range(p.query.width * BLOCK):
        queries.data[i] *= reach.scale
    multiply(corner(s.keys, seen, p.key.width), queries, s.weights, False)
    if len(p.mask.data):
        mask = read_across(p.mask, head, first, count, seen, s.spare).data
        for i in range(seen * BLOCK):
            scores[i] += mask[i]
    for key in range(max(0, first + reach.ahead), seen):
        too_early = key - first - reach.ahead + 1  # how many of the queries cannot see it
        for lane in range(0, too_early, lanes):
            store(scores, key * BLOCK + lane, too_early - lane, filled(scores, -np.inf))
    _exponentiate(scores[: seen * BLOCK], s.inverse_totals)
    return seen


@njit
def attend(p: Problem, first_head: int, end_head: int, s: Scratch, output: Heads) -> None:
    for head in range(first_head, end_head):
        reach = reach_of(p, head)
        read_rows(p.key, head, 0, reach.keys, s.keys), read_rows(p.value, head, 0, reach.keys, s.values)
        for first in range(0, p.query.rows, BLOCK):
            count = min(BLOCK, p.query.rows - first)
            seen = _weigh(p, head, reach, first, count, s)
            weights = corner(s.weights, seen, BLOCK)
            _drop(p, head, first, count, weights)
            multiply(transposed(corner(s.values, seen, p.value.width)), weights, s.across, False)
            _scale_lanes(s.across.data[: p.value.width * BLOCK], s.inverse_totals)
            write_across(s.across, output, head, first, count)


@njit
def attend_backward(
    p: Problem, first_head: int, end_head: int, s: Scratch, g: GradientScratch, cotangent: Heads, results: tuple
) -> None:
    dquery, dkey, dvalue = results
    for head in range(first_head, end_head):
        reach = reach_of(p, head)
        read_rows(p.key, head, 0, reach.keys, s.keys), read_rows(p.value, head, 0, reach.keys, s.values)
        if head % p.group == 0:
            clear(g.dkeys.data), clear(g.dvalues.data)
        for first in range(0, p.query.rows, BLOCK):
            count = min(BLOCK, p.query.rows - first)
            seen = _weigh(p, head, reach, first, count, s)
            weights, dscores = corner(s.weights, seen, count), corner(s.spare, seen, count)
            across = read_across(cotangent, head, first, count, cotangent.width, s.across)
            multiply(corner(s.values, seen, p.value.width), across, dscores, False)
            _drop(p, head, first, count, dscores)
            _softmax_backward(weights.data[: seen * BLOCK], s.inverse_totals, dscores.data, reach.scale)
            _drop(p, head, first, count, weights)
            multiply(weights, read_rows(cotangent, head, first, count, g.rows), g.dvalues, True)
            multiply(dscores, read_rows(p.query, head, first, count, g.rows), g.dkeys, True)
            multiply(transposed(corner(s.keys, seen, p.key.width)), dscores, s.across, False)
            write_across(s.across, dquery, head, first, count)
        if (head + 1) % p.group == 0:
            write_rows(g.dkeys, dkey, head), write_rows(g.dvalues, dvalue, head)


def _scratch(program: CpuProgram, p: Problem) -> Scratch:
    dtype, keys, widths = p.key.data.dtype, p.key.rows, (p.key.width, p.value.width)
    shapes = *((keys, width) for width in (*widths, BLOCK, BLOCK)), (max(widths), BLOCK)
    return Scratch(program.scratch((BLOCK,), dtype), *new_matrices(program, dtype, *shapes))


def _gradient_scratch(program: CpuProgram, p: Problem) -> GradientScratch:
    keys, widths = p.key.rows, (p.key.width, p.value.width)
    shapes = *((keys, width) for width in widths), (BLOCK, max(widths))
    return GradientScratch(*new_matrices(program, p.key.data.dtype, *shapes))


@kernel(Attention, "cpu", layouts=features_last)
def blocked_attention(program: CpuProgram, call: Call) -> None:
    precompile_variants(program, call)
    p, output = problem_of(call.op, call.op.operands(call.inputs)), heads_of(call.output, call.output)
    program.launch_shards(
        [(attend, p, part.start, part.stop, _scratch(program, p), output)] for part in shares(program, p, 2)
    )


@kernel(AttentionGradient, "cpu", layouts=features_last)
def blocked_attention_gradient(program: CpuProgram, call: Call) -> None:
    cotangent, *inputs = call.inputs
    p = problem_of(call.op, call.op.operands(inputs))
    arrays = heads_of(cotangent, cotangent), tuple(heads_of(result, cotangent) for result in call.outputs)
    program.launch_shards(
        [(attend_backward, p, part.start, part.stop, _scratch(program, p), _gradient_scratch(program, p), *arrays)]
        for part in shares(program, p, 5)
    )
