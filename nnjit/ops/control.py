"""Branches and loops: the ops that hold graphs.

A graph inside an op is closed. What it uses of its surroundings, weights included, comes last among its inputs and
among the node's. After its own results such an op also gives out its residuals: the values inside it, which its
gradient needs. Those that nothing reads are never stored, and the others become results when a graph is rewritten.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Graph, Op, Spec, Value
from nnjit.graph.conditions import at_least, same_shape
from nnjit.graph.size import Length
from nnjit.graph.trace import tracing
from nnjit.ops.jumps import Slot

Item = TypeVar("Item")
Run: TypeAlias = Callable[[Graph, Sequence[np.ndarray], Sequence[Value]], list[np.ndarray]]
"""`run(graph, inputs, values)` interprets a graph, and gives those of its values."""

COUNT, TRUTH = Spec((), np.int64), Spec((), bool)
NO_LIMIT = 2**63 - 1


class Control(Op):
    """An op that holds graphs.

    Its `reference` takes a `Run` and the positions of the wanted outputs, then the arrays.
    """

    sources: Sequence[frozenset[int]]
    """For each output, the positions of the inputs that a gradient can flow back to."""

    @property
    def impure(self) -> bool:  # type: ignore[override]
        return any(graph.effects for graph in self.graphs)

    @property
    def result_count(self) -> int:
        """How many of its outputs are not residuals."""
        return len(self.sources)

    def returning(self, residuals: Sequence[int]) -> Self:
        """The same op, with the residuals at these positions as further results."""
        raise NotImplementedError

    def _check_inputs(self, inputs: Sequence[Spec]) -> None:
        expected = [value.spec for value in self.graphs[0].inputs]
        if any([value.spec for value in graph.inputs] != self.parameters(inputs) for graph in self.graphs):
            raise ShapeError(f"its graph takes {expected}, which {list(inputs)} cannot supply")


def inner_values(graph: Graph) -> list[Value]:
    """The graph's possible residuals: values that a gradient could otherwise get only by recomputing them."""
    return [value for node in graph.nodes if node.inputs and not node.op.is_view for value in node.outputs]


def sources_within(graph: Graph, of_inputs: Sequence[frozenset[int]]) -> dict[Value, frozenset[int]]:
    """For each value, the union of `of_inputs` over the inputs that a gradient can flow back to."""
    found = dict(zip(graph.inputs, of_inputs, strict=True))
    for node in graph.nodes:
        for position, value in enumerate(node.outputs):
            reads = node.op.sources[position] if isinstance(node.op, Control) else range(len(node.inputs))
            own = found.get(value, frozenset()).union(*(found[node.inputs[n]] for n in reads))
            found[value] = own if value.dtype.kind == "f" else frozenset()
    return found


@dataclass(frozen=True, eq=False)
class Cond(Control, saved_as="op.cond"):
    """(predicate, *captured) -> (predicate, *results, *values inside `if_true`, *values inside `if_false`)"""

    if_true: Graph
    if_false: Graph

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.if_true, self.if_false

    def with_graphs(self, *graphs: Graph) -> Self:
        return type(self)(*graphs)

    def parameters(self, inputs: Sequence[Spec]) -> list[Spec]:
        return list(inputs[1:])

    @property
    def result_count(self) -> int:
        return 1 + len(self.if_true.outputs)

    def returning(self, residuals: Sequence[int]) -> Self:
        """The same op, with these residuals as further results. A branch leaves the other's unwritten."""
        either = self.branch_outputs[0] | self.branch_outputs[1]
        with tracing():
            extra = [[own[n] if n in own else Slot(either[n].spec)() for n in residuals] for own in self.branch_outputs]
        return type(self)(*map(_with_more_outputs, self.graphs, extra))

    @cached_property
    def branch_outputs(self) -> list[dict[int, Value]]:
        """For each branch, the outputs that it writes: their positions, and its values for them."""
        count, first, second = len(self.if_true.outputs), inner_values(self.if_true), inner_values(self.if_false)
        return [
            dict(enumerate([*self.if_true.outputs, *first], 1)),
            dict(enumerate(self.if_false.outputs, 1)) | dict(enumerate(second, 1 + count + len(first))),
        ]

    @cached_property
    def sources(self) -> list[frozenset[int]]:  # type: ignore[override]
        sources = {0: frozenset[int]()}
        for graph, branch_outputs in zip(self.graphs, self.branch_outputs, strict=True):
            within = sources_within(graph, [frozenset([1 + n]) for n in range(len(graph.inputs))])
            sources |= {n: sources.get(n, frozenset()) | within[value] for n, value in branch_outputs.items()}
        return list(sources.values())

    def infer(self, *inputs: Spec) -> list[Spec]:
        self._check_inputs(inputs)
        first, second = ([value.spec for value in graph.outputs] for graph in self.graphs)
        if inputs[0] != TRUTH or len(first) != len(second) or not all(map(Spec.agrees_with, first, second)):
            raise ShapeError(f"expected a boolean and branches that agree, but got {inputs[0]}, {first} and {second}")
        return [TRUTH, *(value.spec for value in (self.branch_outputs[0] | self.branch_outputs[1]).values())]

    def reference(self, run: Run, wanted: Container[int], predicate: np.ndarray, *captured: np.ndarray) -> Any:
        chosen = 0 if predicate else 1
        arrays = {n: _blank(value.spec) for n, value in self.branch_outputs[1 - chosen].items() if n in wanted}
        values = {n: value for n, value in self.branch_outputs[chosen].items() if n in wanted}
        arrays.update(zip(values, run(self.graphs[chosen], captured, list(values.values())), strict=True))
        return predicate, *map(arrays.get, range(1, len(self.sources)))


@dataclass(frozen=True, eq=False)
class Loop(Control, saved_as="op.loop"):
    """(limit, *state, *sequences, *captured) -> (iterations taken, *state, *stacks)

    Its graphs take (iteration, *state, *a row of each sequence, *captured). `body` gives the new state, and then a row
    of each of the first stacks. The other stacks are residuals: the state and `body`'s own values in each iteration.

    It takes `limit` iterations, or fewer if `test` gives False or the rows run out. Rows that it does not reach hold
    anything. With `reverse` the iterations are numbered from the last down to 0.
    """

    body: Graph
    test: Graph | None
    states: int
    sequences: int
    rows: Length | None  # of the stacks, if there is no sequence to say. With neither there are no stacks.
    reverse: bool = False

    @property
    def name(self) -> str:
        return "while_loop" if self.test else "scan"

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.body, self.test) if self.test else (self.body,)

    def with_graphs(self, *graphs: Graph) -> Self:
        return replace(self, body=graphs[0], test=graphs[1] if self.test else None)

    def split(self, inputs: Sequence[Item]) -> tuple[Item, Sequence[Item], Sequence[Item], Sequence[Item]]:
        """The inputs as (limit or iteration, state, sequences or their rows, captured values)."""
        middle, last = 1 + self.states, 1 + self.states + self.sequences
        return inputs[0], inputs[1:middle], inputs[middle:last], inputs[last:]

    def parameters(self, inputs: Sequence[Spec]) -> list[Spec]:
        _, state, sequences, captured = self.split(inputs)
        return [COUNT, *state, *(spec.with_shape(spec.shape[1:]) for spec in sequences), *captured]

    @property
    def result_count(self) -> int:
        return 1 + len(self.body.outputs)

    def returning(self, residuals: Sequence[int]) -> Self:
        return replace(self, body=_with_more_outputs(self.body, [self.stacked[n] for n in residuals]))

    def row_count(self, inputs: Sequence[Any]) -> Any:
        return inputs[1 + self.states].shape[0] if self.sequences else self.rows

    @cached_property
    def stacked(self) -> dict[int, Value]:
        """The position of each stack among the outputs, and the value of `body` that it holds."""
        if self.rows is None and not self.sequences:
            return {}
        values = [*self.body.outputs[self.states :], *self.split(self.body.inputs)[1], *inner_values(self.body)]
        return dict(enumerate(values, 1 + self.states))

    @cached_property
    def sources(self) -> list[frozenset[int]]:  # type: ignore[override]
        of_inputs = [frozenset([n]) for n in range(len(self.body.inputs))]
        while True:
            within = sources_within(self.body, of_inputs)
            state = [within[old] | within[new] for old, new in self.transitions]
            if state == of_inputs[1 : 1 + self.states]:
                return [frozenset(), *state, *map(within.__getitem__, self.stacked.values())]
            of_inputs[1 : 1 + self.states] = state

    @property
    def transitions(self) -> list[tuple[Value, Value]]:
        """Each part of the state, before and after `body`."""
        return list(zip(self.split(self.body.inputs)[1], self.body.outputs[: self.states], strict=True))

    @property
    def unchanged(self) -> list[int]:
        """The positions, among the inputs, of the parts of the state that `body` passes on as they are."""
        return [n for n, (old, new) in enumerate(self.transitions, 1) if new is old]

    def infer(self, *inputs: Spec) -> list[Spec]:
        limit, state, sequences, _ = self.split(inputs)
        are_counts = all(at_least(count, 0) for count in (self.states, self.sequences, self.rows) if count is not None)
        if not are_counts or len(inputs) <= self.states + self.sequences:
            raise ShapeError(f"{list(inputs)} cannot be {self.states} states and {self.sequences} sequences")
        self._check_inputs(inputs)
        if limit != COUNT or not all(old.spec.agrees_with(new.spec) for old, new in self.transitions):
            raise ShapeError(f"expected an integer limit and a body that keeps the state {list(state)}")
        if self.test and (self.reverse or [value.spec for value in self.test.outputs] != [TRUTH]):
            raise ShapeError("expected a test that gives one boolean, in a loop that counts up")
        rows = self.row_count(inputs)
        if not all(same_shape(spec.shape[:1], (rows,)) for spec in sequences):
            raise ShapeError(f"expected sequences of one length, but got {list(sequences)}")
        return [COUNT, *state, *(value.spec.with_shape((rows, *value.shape)) for value in self.stacked.values())]

    def reference(self, run: Run, wanted: Container[int], *inputs: np.ndarray) -> Any:
        limit, state, sequences, captured = self.split(inputs)
        rows, kept = self.row_count(inputs), {n: value for n, value in self.stacked.items() if n in wanted}
        stacks = {n: _blank(value.spec.with_shape((rows, *value.shape))) for n, value in kept.items()}
        iterations, taken = range(min(int(limit), NO_LIMIT if rows is None else rows)), 0
        for iteration in reversed(iterations) if self.reverse else iterations:
            arguments = [np.asarray(iteration), *state, *(sequence[iteration] for sequence in sequences), *captured]
            if self.test and not run(self.test, arguments, self.test.outputs)[0]:
                break
            results = run(self.body, arguments, [*self.body.outputs[: self.states], *kept.values()])
            state, taken = results[: self.states], taken + 1
            for stack, row in zip(stacks.values(), results[self.states :], strict=True):
                stack[iteration] = row
        return np.asarray(taken), *state, *map(stacks.get, self.stacked)


def _with_more_outputs(graph: Graph, values: Sequence[Value]) -> Graph:
    return Graph(graph.inputs, [*graph.outputs, *values], graph.effects)


def _blank(spec: Spec) -> np.ndarray:
    return Slot(spec).reference()
