"""Attention for a block of BLOCK queries at a time, against all the keys that the block can see.

A block's scores lie transposed, as (keys, BLOCK). Each query then has a lane to itself, and the softmax only combines
whole vectors. The backward pass computes a block's weights again, so memory is linear in the length.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import VECTOR_UNIT, lanes
from nnjit.backends.cpu.intrinsics import not_unrolled, select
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
from nnjit.backends.cpu.kernels.copy import clear
from nnjit.backends.cpu.maths import library
from nnjit.backends.cpu.precompile import precompile_variants
from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.cpu.simd import filled, lanes_of, load, store
from nnjit.backends.cpu.tile import multiply_add, row_starts, transpose_square, write_tile, zero_tile
from nnjit.backends.registry import Call, kernel
from nnjit.ops import attention
from nnjit.ops.attention import Attention, AttentionGradient

BLOCK = 32
TILE_VECTORS = 2
TILE_ROWS = VECTOR_UNIT.tile_rows[TILE_VECTORS - 1]
DEPTH = 128  # terms of a product at a time, whose factors stay in the first-level cache

dropout_bits = njit(attention.dropout_bits)


class Matrix(NamedTuple):
    """A matrix in scratch memory, with element (i, j) at rows[i] + columns[j]. Its rows have room for whole tiles."""

    data: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    step: int  # between rows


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
def _top(m: Matrix, rows: int, columns: int) -> Matrix:
    return Matrix(m.data, m.rows[:rows], m.columns[:columns], m.step)


@njit
def _transposed(m: Matrix) -> Matrix:
    return Matrix(m.data, m.columns, m.rows, 1)


@njit(inlined=False)
def _multiply(a: Matrix, b: Matrix, c: Matrix, adds: bool) -> None:
    """c = a @ b in the first rows of `c`, or c += a @ b. Only `a` may be transposed."""
    tile_width, c_rows = TILE_VECTORS * lanes_of(c.data), c.rows[: len(a.rows)]
    for first in range(0, max(len(a.columns), 1), DEPTH):
        depths = a.columns[first : first + DEPTH]
        for row in range(0, len(a.rows), TILE_ROWS):
            for column in range(0, len(b.columns), tile_width):
                tile = zero_tile(c.data, TILE_ROWS, TILE_VECTORS)
                starts = row_starts(tile, a.rows, row)
                for k in range(len(depths)):
                    b_start = (first + k) * b.step + column
                    tile = multiply_add(tile, a.data, starts, not_unrolled(depths[k]), b.data, b_start)
                if adds or first:
                    write_tile(tile, c.data, c_rows, row, column, tile_width, True)
                else:
                    write_tile(tile, c.data, c_rows, row, column, tile_width, False)


@njit(inlined=False)
def _transpose(source: np.ndarray, source_at: tuple, target: np.ndarray, target_at: tuple, size: tuple) -> None:
    """Each `at` is a matrix's (start, step between rows), and `size` is the source's."""
    for i in range(0, size[0], lanes_of(source)):
        for j in range(0, size[1], lanes_of(source)):
            ends = (
                (source_at[0] + i * source_at[1] + j, source_at[1]),
                (target_at[0] + j * target_at[1] + i, target_at[1]),
            )
            transpose_square(source, ends[0], target, ends[1], (size[0] - i, size[1] - j))


@njit
def _read_rows(x: Heads, head: int, first: int, count: int, target: Matrix) -> Matrix:
    start, lanes = x.starts[head] + first * x.step, lanes_of(x.data)
    for row in range(count):
        for i in range(0, target.step, lanes):
            store(target.data, row * target.step + i, lanes, load(x.data, start + row * x.step + i, x.width - i))
    return _top(target, count, x.width)


@njit
def _write_rows(source: Matrix, y: Heads, head: int) -> None:
    lanes = lanes_of(y.data)
    for row in range(y.rows):
        for i in range(0, y.width, lanes):
            vector = load(source.data, row * source.step + i, lanes)
            store(y.data, y.starts[head] + row * y.step + i, y.width - i, vector)


@njit
def _read_across(x: Heads, head: int, first: int, count: int, width: int, target: Matrix) -> Matrix:
    """The first `width` columns of `count` rows, transposed. The lanes past the last row are zero."""
    if count < BLOCK:
        clear(target.data[: width * BLOCK])
    _transpose(x.data, (x.starts[head] + first * x.step, x.step), target.data, (0, BLOCK), (count, width))
    return _top(target, width, BLOCK)


@njit
def _write_across(source: Matrix, y: Heads, head: int, first: int, count: int) -> None:
    _transpose(source.data, (0, BLOCK), y.data, (y.starts[head] + first * y.step, y.step), (y.width, count))


@njit
def _drop(p: Problem, head: int, first: int, count: int, block: Matrix) -> None:
    if len(p.seeds.data):
        seeds, zero = p.seeds.data[p.seeds.starts[head] + first :], block.data.dtype.type(0)
        for key in range(len(block.rows)):
            row = block.data[key * BLOCK :]
            for i in range(count):
                row[i] *= select(dropout_bits(seeds[i], key) < p.threshold, zero, p.kept_scale)


@functools.cache
def _kernels(dtype: np.dtype) -> tuple[Any, Any]:
    exp, zero, one, hidden = library(dtype)["exp"], dtype.type(0), dtype.type(1), dtype.type(-np.inf)

    @njit
    def exponentiate(scores: np.ndarray, negligible: float, inverse_totals: np.ndarray) -> None:
        """Each score becomes exp(score - its query's largest)."""
        lanes, zeros, lowest = lanes_of(scores), filled(scores, zero), filled(scores, hidden)
        for lane in range(0, BLOCK, lanes):
            top = lowest
            for at in range(lane, len(scores), BLOCK):
                top = select(load(scores, at, lanes) > top, load(scores, at, lanes), top)
            top = select(top == lowest, zeros, top)
            for at in range(lane, len(scores), BLOCK):
                store(scores, at, lanes, load(scores, at, lanes) - top)
        for i in range(len(scores)):
            is_negligible = scores[i] < negligible
            scores[i] = select(is_negligible, zero, exp(select(is_negligible, zero, scores[i])))
        for lane in range(0, BLOCK, lanes):
            total = zeros
            for at in range(lane, len(scores), BLOCK):
                total = total + load(scores, at, lanes)
            store(inverse_totals, lane, lanes, total)
        for i in range(BLOCK):
            inverse_totals[i] = select(inverse_totals[i] == 0, zero, one / inverse_totals[i])

    @njit(inlined=False)
    def weigh(p: Problem, head: int, reach: Reach, first: int, count: int, s: Scratch) -> int:
        """Compute a block's weights, short of dividing by their totals. Returns how many keys it sees."""
        seen, lanes = max(0, min(reach.keys, first + count - 1 + reach.ahead)), lanes_of(s.weights.data)
        queries, scores = _read_across(p.query, head, first, count, p.query.width, s.across), s.weights.data
        for i in range(p.query.width * BLOCK):
            queries.data[i] *= reach.scale
        _multiply(_top(s.keys, seen, p.key.width), queries, s.weights, False)
        if len(p.mask.data):
            mask = _read_across(p.mask, head, first, count, seen, s.spare).data
            for i in range(seen * BLOCK):
                scores[i] += mask[i]
        for key in range(max(0, first + reach.ahead), seen):
            too_early = key - first - reach.ahead + 1  # how many of the queries cannot see it
            for lane in range(0, too_early, lanes):
                store(scores, key * BLOCK + lane, too_early - lane, filled(scores, hidden))
        exponentiate(scores[: seen * BLOCK], p.negligible, s.inverse_totals)
        return seen

    @njit
    def attend(p: Problem, first_head: int, end_head: int, s: Scratch, output: Heads) -> None:
        for head in range(first_head, end_head):
            reach = reach_of(p, head)
            _read_rows(p.key, head, 0, reach.keys, s.keys), _read_rows(p.value, head, 0, reach.keys, s.values)
            for first in range(0, p.query.rows, BLOCK):
                count = min(BLOCK, p.query.rows - first)
                seen = weigh(p, head, reach, first, count, s)
                weights = _top(s.weights, seen, BLOCK)
                _drop(p, head, first, count, weights)
                _multiply(_transposed(_top(s.values, seen, p.value.width)), weights, s.across, False)
                _scale_lanes(s.across.data[: p.value.width * BLOCK], s.inverse_totals)
                _write_across(s.across, output, head, first, count)

    @njit
    def attend_backward(
        p: Problem, first_head: int, end_head: int, s: Scratch, g: GradientScratch, cotangent: Heads, results: tuple
    ) -> None:
        dquery, dkey, dvalue = results
        for head in range(first_head, end_head):
            reach = reach_of(p, head)
            _read_rows(p.key, head, 0, reach.keys, s.keys), _read_rows(p.value, head, 0, reach.keys, s.values)
            if head % p.group == 0:
                clear(g.dkeys.data), clear(g.dvalues.data)
            for first in range(0, p.query.rows, BLOCK):
                count = min(BLOCK, p.query.rows - first)
                seen = weigh(p, head, reach, first, count, s)
                weights, dscores = _top(s.weights, seen, count), _top(s.spare, seen, count)
                across = _read_across(cotangent, head, first, count, cotangent.width, s.across)
                _multiply(_top(s.values, seen, p.value.width), across, dscores, False)
                _drop(p, head, first, count, dscores)
                _softmax_backward(weights.data[: seen * BLOCK], s.inverse_totals, dscores.data, reach.scale)
                _drop(p, head, first, count, weights)
                _multiply(weights, _read_rows(cotangent, head, first, count, g.rows), g.dvalues, True)
                _multiply(dscores, _read_rows(p.query, head, first, count, g.rows), g.dkeys, True)
                _multiply(_transposed(_top(s.keys, seen, p.key.width)), dscores, s.across, False)
                _write_across(s.across, dquery, head, first, count)
            if (head + 1) % p.group == 0:
                _write_rows(g.dkeys, dkey, head), _write_rows(g.dvalues, dvalue, head)

    return attend, attend_backward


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


def _matrices(program: CpuProgram, dtype: np.dtype, *shapes: tuple[int, int]) -> list[Matrix]:
    tile_width, matrices = TILE_VECTORS * lanes(dtype), []
    for height, width in shapes:
        step = -(-width // tile_width) * tile_width
        data = program.scratch((height * step,), dtype)
        matrices.append(Matrix(data, np.arange(height) * step, np.arange(width), step))
    return matrices


def _scratch(program: CpuProgram, p: Problem) -> Scratch:
    dtype, keys, widths = p.key.data.dtype, p.key.rows, (p.key.width, p.value.width)
    shapes = *((keys, width) for width in (*widths, BLOCK, BLOCK)), (max(widths), BLOCK)
    return Scratch(program.scratch((BLOCK,), dtype), *_matrices(program, dtype, *shapes))


def _gradient_scratch(program: CpuProgram, p: Problem) -> GradientScratch:
    keys, widths = p.key.rows, (p.key.width, p.value.width)
    shapes = *((keys, width) for width in widths), (BLOCK, max(widths))
    return GradientScratch(*_matrices(program, p.key.data.dtype, *shapes))


@kernel(Attention, "cpu", layouts=features_last)
def blocked_attention(program: CpuProgram, call: Call) -> None:
    precompile_variants(program, call)
    p, output = problem_of(call.op, call.op.operands(call.inputs)), heads_of(call.output, call.output)
    attend, _ = _kernels(call.output.dtype)
    program.launch_shards(
        [(attend, p, part.start, part.stop, _scratch(program, p), output)] for part in shares(program, p, 2)
    )


@kernel(AttentionGradient, "cpu", layouts=features_last)
def blocked_attention_gradient(program: CpuProgram, call: Call) -> None:
    cotangent, *inputs = call.inputs
    p, (_, backward) = problem_of(call.op, call.op.operands(inputs)), _kernels(cotangent.dtype)
    arrays = heads_of(cotangent, cotangent), tuple(heads_of(result, cotangent) for result in call.outputs)
    program.launch_shards(
        [(backward, p, part.start, part.stop, _scratch(program, p), _gradient_scratch(program, p), *arrays)]
        for part in shares(program, p, 5)
    )
