"""Attention for one query at a time, as in generating text: too few for a block, or for packing the keys to pay."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import lanes
from nnjit.backends.cpu.intrinsics import larger, select
from nnjit.backends.cpu.kernels.attention.exp import exp_of_lanes
from nnjit.backends.cpu.kernels.attention.heads import (
    Heads,
    Problem,
    features_last,
    heads_of,
    problem_of,
    reach_of,
    shares,
)
from nnjit.backends.cpu.precompile import precompile_variants
from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.cpu.simd import filled, lanes_of, load, store, sum_of_lanes
from nnjit.backends.device import Settings
from nnjit.backends.registry import Call, Unprofitable, kernel
from nnjit.graph import Spec
from nnjit.ops.attention import Attention

MOST_QUERIES = 3


@njit
def _score(p: Problem, head: int, query: int, scale: float, scores: np.ndarray) -> None:
    start = p.query.starts[head] + query * p.query.step
    for key in range(len(scores)):
        at, products = p.key.starts[head] + key * p.key.step, filled(scores, 0)
        for i in range(0, p.key.width, lanes_of(scores)):
            rest = p.key.width - i
            products = products + load(p.query.data, start + i, rest) * load(p.key.data, at + i, rest)
        scores[key] = scale * sum_of_lanes(products)
    if len(p.mask.data):
        mask = p.mask.data[p.mask.starts[head] + query * p.mask.step :]
        for key in range(len(scores)):
            scores[key] += mask[key]


@njit
def _mix(value: Heads, head: int, weights: np.ndarray, factor: float, row: np.ndarray) -> None:
    """row = factor * weights @ value"""
    for i in range(0, value.width, lanes_of(row)):
        total, start, rest = filled(row, 0), value.starts[head] + i, value.width - i
        for key in range(len(weights)):
            total = total + filled(row, weights[key]) * load(value.data, start + key * value.step, rest)
        store(row, i, rest, total * filled(row, factor))


@njit
def _exponentiate(scores: np.ndarray, count: int) -> Any:
    """The first `count` scores become exp(score - the largest). Returns 1 / their total, or 0 if all are hidden."""
    lanes, number = lanes_of(scores), scores.dtype.type
    top, totals = number(-np.inf), filled(scores, 0)
    for key in range(count):
        top = larger(top, scores[key])
    tops = filled(scores, select(top == -np.inf, number(0), top))
    store(scores, count, lanes, filled(scores, -np.inf))  # fills the last vector
    for at in range(0, count, lanes):
        powers = exp_of_lanes(load(scores, at, lanes) - tops)
        store(scores, at, lanes, powers)
        totals = totals + powers
    total = sum_of_lanes(totals)
    return select(total == 0, number(0), number(1) / total)


@njit
def attend_singly(p: Problem, first_head: int, end_head: int, weights: np.ndarray, output: Heads) -> None:
    for head in range(first_head, end_head):
        reach = reach_of(p, head)
        for query in range(p.query.rows):
            seen, row = max(0, min(reach.keys, query + reach.ahead)), output.starts[head] + query * output.step
            _score(p, head, query, reach.scale, weights[:seen])
            _mix(p.value, head, weights[:seen], _exponentiate(weights, seen), output.data[row:])


def _has_many_queries(op: Attention, specs: Sequence[Spec], device: Any, settings: Settings) -> str | None:
    if op.dropout:
        return "it has no dropout"
    queries = specs[0].shape[2]
    is_few = isinstance(queries, int) and queries <= MOST_QUERIES
    return None if is_few else Unprofitable(f"it is for at most {MOST_QUERIES} queries")


@kernel(Attention, "cpu", layouts=features_last, declines=_has_many_queries, tuned=True)
def few_queries_attention(program: CpuProgram, call: Call) -> None:
    precompile_variants(program, call)
    p, output = problem_of(call.op, call.op.operands(call.inputs)), heads_of(call.output, call.output)
    dtype = call.output.dtype
    program.launch_shards(
        [(attend_singly, p, part.start, part.stop, program.scratch((p.key.rows + lanes(dtype),), dtype), output)]
        for part in shares(program, p, 2)
    )
