"""Loops that look up rows of a table: their gradients are the unrolled program's, at a cost that is linear."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import nnjit as nj
from nnjit import ops
from nnjit.backends.device import Settings
from nnjit.compiler.engine import NativeEngine
from nnjit.compiler.memory import plan_memory
from nnjit.compiler.plan import Plan
from nnjit.compiler.workspace import Workspace
from nnjit.graph import Op
from nnjit.testing.comparison import traced
from tests.checks import assert_close

WIDTH = 4


class Flow(NamedTuple):
    scan: object
    cond: object


def unrolled_scan(step, carry, xs, reverse=False):
    for x in xs[::-1] if reverse else xs:
        carry, _ = step(carry, x)
    return carry, None


TRACED = Flow(nj.scan, nj.cond)
UNROLLED = Flow(unrolled_scan, lambda predicate, if_true, if_false: ops.where(predicate, if_true(), if_false()))

# Each gives a row of `WIDTH` from a table and an index.
LOOKUPS = {
    "row": lambda x, i: x[i],
    "column": lambda x, i: x.T[:, i],
    "element": lambda x, i: x[i, i % WIDTH] * np.ones(WIDTH, x.dtype),
    "window": lambda x, i: x[i + ops.arange(3)].sum(0),
    "take": lambda x, i: ops.take(x, i + ops.arange(WIDTH)),
    "along an axis": lambda x, i: ops.take_along_axis(x, (i + ops.arange(WIDTH))[None], 0)[0],
    "embedding": lambda x, i: ops.embedding(i, x),
    "sparse": lambda x, i: ops.sparse_linear(ops.stack([i, i + 1, 0 * i - 1]), x[i, :3], x.T),
    "reshaped": lambda x, i: x.reshape(-1, 2, 2)[i].reshape(-1),
    "sliced": lambda x, i: x[1:, ::-1][i],
    "cast": lambda x, i: x.astype(np.float64)[i].astype(x.dtype),
    "padded": lambda x, i: ops.concatenate([x[:1], x])[i],
    "several": lambda x, i: x[i] * x[i + 1] - x.T[:, 2 * i],
    "fixed": lambda x, i: x[i] * x[0] + x[np.array([1, 2])].sum(0) + x.mean(),
}
COMPUTED = {
    "scaled": lambda x, i: (x * x[0, 0])[i],
    "normalized": lambda x, i: (x / ops.sqrt((x * x).sum(1, keepdims=True)))[i],
    "projected": lambda x, i: ops.softmax(ops.layer_norm(ops.tanh(x @ x[:WIDTH])))[i],
}


def scanned(flow, look, x, indices, h, reverse=False):
    return flow.scan(lambda h, i: (ops.tanh(h + look(x, i)), None), h, indices, reverse=reverse)[0]


def in_reverse(flow, look, x, indices, h):
    return scanned(flow, look, x, indices, h, reverse=True)


def stopped_early(flow, look, x, indices, h):
    """The table is part of the state, and the last two rows of the stacks are not reached."""
    count = len(indices) - 2
    if flow is UNROLLED:
        return scanned(flow, look, x, indices[:count], h)

    def body(state):
        n, h, table = state
        return n + 1, ops.tanh(h + look(table, indices[n])), table

    return nj.while_loop(lambda state: state[0] < count, body, (0, h, x), max_steps=len(indices))[1]


def branching(flow, look, x, indices, h):
    def sometimes(x, i):
        return flow.cond(i % 2 == 0, lambda: look(x, i), lambda: flow.cond(i > 3, lambda: -x[i], lambda: h))

    return scanned(flow, sometimes, x, indices, h)


def nested(inner):
    return lambda flow, look, x, indices, h: flow.scan(
        lambda h, part: (inner(flow, look, x, part, h), None), h, indices.reshape(-1, 4)
    )[0]


LOOPS = {
    "reverse": in_reverse,
    "while": stopped_early,
    "cond": branching,
    "scan in scan": nested(scanned),
    "while in scan": nested(stopped_early),
    "cond in scan in scan": nested(branching),
}
CASES = {name: (scanned, look) for name, look in (LOOKUPS | COMPUTED).items()}
CASES |= {f"{name}, {look}": (loop, LOOKUPS[look]) for name, loop in LOOPS.items() for look in ("column", "sliced")}
CASES |= {f"{name}, sparse": (LOOPS[name], LOOKUPS["sparse"]) for name in ("while", "cond")}
CASES |= {f"{name}, normalized": (LOOPS[name], COMPUTED["normalized"]) for name in LOOPS if name != "reverse"}
ORDERS = [(name, 1) for name in CASES]
ORDERS += [(name, 2) for name in CASES if name.endswith(("column", "sparse", "normalized"))]
ALSO_DENSE = {"also dense": (scanned, lambda x, i: x[i] + (x * i).mean(0) + x[i + 1] + ops.tanh(x + i).mean(0))}


def gradient(case, flow=TRACED, order=1):
    loop, look = case

    def loss(x, indices):
        return loop(flow, look, x, indices, np.full(WIDTH, 0.1, x.dtype) + 0 * x[0]).sum()

    return nj.grad(loss) if order == 1 else nj.grad(lambda x, indices: (nj.grad(loss)(x, indices) ** 2).sum())


def inputs(rows=400, steps=8, dtype=np.float64):
    """The indices repeat."""
    random = np.random.default_rng(0)
    return random.uniform(-1, 1, (rows, WIDTH)).astype(dtype), random.integers(0, 7, steps)


def largest_in_a_loop(graph):
    """The most elements that one kernel within a loop writes. A row of a stack is all that `Record` writes."""
    depth, sizes = [], [0]
    for node in graph.nodes:
        if node.op.name.startswith("start of"):
            depth.append(node.op.repeats)
        elif node.op.name == "end":
            depth.pop()
        elif any(depth) and node.inputs and not node.op.is_view:
            sizes += [value.spec.size for value in (node.inputs[2:] if node.op.name == "record" else node.outputs)]
    return max(sizes)


def scheduled(function, arrays):
    return NativeEngine("cpu", Settings()).schedule(traced(function, arrays))[0]


@pytest.mark.parametrize(("name", "order"), [*ORDERS, ("also dense", 1), ("also dense", 2)])
def test_gradients_equal_the_unrolled_programs(name, order):
    case = (CASES | ALSO_DENSE)[name]
    looped, unrolled = (nj.function(gradient(case, flow, order), "reference")(*inputs()) for flow in (TRACED, UNROLLED))
    assert_close(looped, unrolled)


@pytest.mark.parametrize(("name", "order"), ORDERS)
def test_no_iteration_writes_as_much_as_the_table(name, order):
    assert 0 < largest_in_a_loop(scheduled(gradient(CASES[name], order=order), inputs(rows=4000))) <= 100


def test_rows_that_a_loop_did_not_reach_and_branches_that_it_did_not_take_add_nothing(device):
    def loss(x, indices, count):
        def body(state):
            n, total = state
            i = indices[n]
            sometimes = nj.cond(i % 2 == 0, lambda: LOOKUPS["sparse"](x, i), lambda: total)
            return n + 1, x[i] + x.T[:, i] + sometimes

        return nj.while_loop(lambda state: state[0] < count, body, (0, x[0]), max_steps=len(indices))[1].sum()

    x, indices = inputs(dtype=np.float32)
    graph, steps = NativeEngine(device, Settings()).schedule(traced(nj.grad(loss), [x, indices, np.array(0)]))
    assert largest_in_a_loop(graph) <= 100
    plan = Plan(graph, steps, plan_memory(graph, reuse=False), {}, Settings(), Workspace())
    plan.poison()
    for count in map(np.array, (3, 8, 5, 0)):  # a shorter run finds the rows of a longer one
        assert_close(plan(x, indices, count)[0], nj.function(nj.grad(loss), "reference")(x, indices, count))


@pytest.mark.parametrize("loop", [scanned, stopped_early])
def test_an_index_out_of_range_adds_nothing_and_a_negative_one_wraps(loop):
    def look(x, i):
        return ops.where(ops.isfinite(x[i]), x[i], 0)

    x, indices = inputs()[0], np.array([3, 400, -1, -401, 3, 2**62, 3, 3])
    looped, unrolled = (
        nj.function(gradient((loop, look), flow), "reference")(x, indices) for flow in (TRACED, UNROLLED)
    )
    assert_close(looped, unrolled)
    assert np.flatnonzero(looped.any(1)).tolist() == [3, 399]


def test_an_embedding_layer_in_a_loop_trains_at_a_linear_cost():
    class Reader(nj.Module):
        def __init__(self, flow):
            self.scan, self.embed = flow.scan, nj.Embedding(500, WIDTH)

        def forward(self, x):
            return self.scan(lambda h, words: (ops.tanh(h + self.embed(words)), None), self.embed(x[:, 0]), x.T)[0]

    x, y = inputs(steps=12)[1].reshape(2, 6), np.ones((2, WIDTH), np.float32)
    looped, unrolled = (
        nj.Model(Reader(flow), (6,), input_dtype="int64", loss="mse", device=device, seed=0)
        for flow, device in [(TRACED, "cpu"), (UNROLLED, "reference")]
    )
    assert_close(*(model.loss_and_gradients(x, y)[1]["embed.weight"] for model in (looped, unrolled)))
    backward_loop = looped.explain(batch_size=2).split("start of a loop")[2].split(" end")[0]
    assert "tanh gradient" in backward_loop
    assert "[500, 4]" not in backward_loop


@pytest.mark.parametrize("parts", [1, 16])
def test_a_loop_that_reads_the_whole_table_each_time_stacks_none_of_it(parts):
    def total(x, shifts):
        def step(total, shift):
            return total + sum(x[(part + shift) % 256].sum() for part in np.split(np.arange(256), parts)), None

        return nj.scan(step, 0, shifts)[0]

    x, shifts = np.zeros((256, 256)), np.arange(50)
    assert (
        max(value.spec.size for node in scheduled(nj.grad(total), [x, shifts]).nodes for value in node.outputs)
        <= x.size
    )


def test_what_never_ran_puts_no_nan_in_a_gradient():
    def never(x, n):
        def body(state):
            return state[0] + 1, state[1] + ops.sqrt(x)[state[0]].sum()

        def step(total, i):
            return total + nj.cond(i < n, lambda: ops.sqrt(x)[i].sum(), lambda: x[i, 0]), None

        return nj.while_loop(lambda s: s[0] < n, body, (0, 0), max_steps=3)[1] + nj.scan(step, 0, np.arange(3))[0]

    x = -np.ones((400, WIDTH))
    assert nj.function(nj.grad(never), "reference")(x, 0).sum() == 3
    assert not nj.function(nj.grad(lambda x, n: (nj.grad(never)(x, n) ** 2).sum()), "reference")(x, 0).any()


@dataclass(frozen=True)
class ClippedGradient(Op):
    def infer(self, x):
        return x

    def reference(self, x):
        return x

    def gradient(self, node, cotangent):
        return [ops.minimum(cotangent, 0.5)]


def test_a_gradient_rule_that_is_not_linear_applies_to_each_iteration():
    def total(x):
        return nj.scan(lambda total, i: (total + ClippedGradient()(x)[i].sum(), None), 0, np.zeros(6, int))[0]

    assert nj.function(nj.grad(total), "reference")(inputs()[0])[0].tolist() == [3] * WIDTH


def test_a_table_that_is_a_state_gets_the_gradient_of_the_last_state_too():
    def total(x):
        (total, last), _ = nj.scan(lambda s, i: ((s[0] + s[1][i].sum(), s[1]), None), (0, x), np.array([1, 1]))
        return total + last.sum()

    assert nj.function(nj.grad(total), "reference")(inputs()[0])[:3, 0].tolist() == [1, 3, 1]
