"""The part of a gradient that can wait until a backward loop has ended.

The gradient of a lookup is a scatter: a few rows, spread over zeros as large as the table. To add one up in every
iteration would cost iterations times table. So the loop stacks the rows and their indices, and one scatter follows it.
The linear steps from there to the gradient, such as those that undo a slice or a cast, wait too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from nnjit.graph import Constant, Graph, Input, Node, Spec, Value, constant, placeholder, scope
from nnjit.graph.closure import Closure
from nnjit.graph.graph import ancestors
from nnjit.graph.trace import TRACE, tracing
from nnjit.ops.control import Cond
from nnjit.ops.creation import zeros_like
from nnjit.ops.elementwise import cast
from nnjit.ops.index import TakeGradient
from nnjit.ops.reduce import Broadcast
from nnjit.ops.shape import moveaxis
from nnjit.ops.sparse import SparseLinearWeightGradient
from nnjit.transforms.invariants import invariants
from nnjit.transforms.linearity import is_linear, is_sum

LEAST_GROWTH = 8  # from a node's operands to its result. With less, to wait saves little time and may take much memory.

_SPARSE: ContextVar[frozenset[Spec]] = ContextVar("sparse tables", default=frozenset())


@contextmanager
def always_postponing(tables: Iterable[Value]) -> Iterator[None]:
    """Inside, a scatter for a table like one of these waits whatever that costs: a sparse update reads its operands."""
    token = _SPARSE.set(_SPARSE.get() | {table.spec for table in tables})
    try:
        yield
    finally:
        _SPARSE.reset(token)


@dataclass(frozen=True)
class Scatter:
    """The gradient of a lookup. Its last operand is the indices, and one that is out of range adds nothing."""

    node: Node

    @property
    def nowhere(self) -> Value:
        """An index that is out of range."""
        op = self.node.op
        return constant(op.length if isinstance(op, TakeGradient) else self.node.output.shape[1])

    def of(self, operands: Sequence[Value]) -> Value:
        with scope(*self.node.scope):
            return self.node.op(*operands)

    def of_stacks(self, stacks: Sequence[Value]) -> Value:
        """The sum of its results for each row of the stacks."""
        op, (terms, *others) = self.node.op, stacks
        return self.of([moveaxis(terms, 0, op.axis) if isinstance(op, TakeGradient) else terms, *others])


class Postponed(NamedTuple):
    """`finish` takes the sum of each summand and of each scatter over the iterations, and then the coefficients."""

    finish: Graph
    summands: list[Value]
    scatters: list[Scatter]
    coefficients: list[Value]  # inputs of the forward graph

    def finished(self, sums: Sequence[Value], coefficients: Sequence[Value], ran: Value | None) -> Value:
        """The term. Unless the loop or the branch `ran` it is zero, even with a coefficient that is not finite."""
        if ran is not None and any(value.dtype.kind == "f" for value in coefficients):
            return Cond(self.finish, _Otherwise(self.finish, len(sums)))(ran, *sums, *coefficients)[1]
        given = {value.node: [x] for value, x in zip(self.finish.inputs, [*sums, *coefficients], strict=True)}
        # A plain call would rewrite the graphs inside, and so lose each `_Otherwise`.
        new = self.finish.replay(lambda node, inputs: given.get(node) or Node(node.op, inputs).outputs)
        return new[self.finish.outputs[0]]


class _Otherwise(Graph):
    """The branch of zeros beside a `finish`, by which a loop further out knows that it can postpone both again."""

    def __init__(self, finish: Graph, sum_count: int) -> None:
        with tracing():
            super().__init__([placeholder(value.spec) for value in finish.inputs], map(zeros_like, finish.outputs))
        self.sum_count = sum_count


class Split(NamedTuple):
    """A gradient as two terms: one to add up as it comes, and one that waits. None is zero."""

    now: Value | None
    later: Postponed | None = None


def split(gradients: Mapping[int, Value], fixed: Collection[Value]) -> dict[int, Split]:
    """Split gradients that were made in the current trace. The `fixed` inputs are the same in every iteration."""
    nodes = ancestors(gradient.node for gradient in gradients.values())
    trace, splitter = TRACE.get(), _Splitter(invariants(nodes, fixed))
    for node in nodes:
        if node.trace is trace:
            with scope(*node.scope):
                splitter.visit(node)
    return {n: splitter.split(gradient) for n, gradient in gradients.items()}


def _added(*terms: Value | None) -> Value | None:
    """The sum, where None is zero."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


_Terms: TypeAlias = tuple[Value | None, Value | None]  # of one value: for now, and for later


class _Splitter:
    """Follows a backward pass, and copies the nodes that can wait, with placeholders for the sums that they need."""

    def __init__(self, invariant: Collection[Value]) -> None:
        self._invariant = invariant
        self._terms: dict[Value, _Terms] = {}  # of each value that has one for later
        self._summands: dict[Value, Value] = {}  # by their placeholders, as the scatters are
        self._scatters: dict[Value, Scatter] = {}

    def visit(self, node: Node) -> None:
        varying = {n: value for n, value in enumerate(node.inputs) if value not in self._invariant}
        follows = any(value in self._terms for value in node.inputs)
        if follows and is_sum(node):  # regrouped, so that any number of dense terms need one running sum
            now, later = zip(*map(self._terms_of, node.inputs), strict=True)
            self._terms[node.output] = _added(*now), _added(*later)
        elif _is_scatter(node) and node.output.spec in _SPARSE.get():
            self._postpone_scatter(node)
        elif is_linear(node, varying) and (follows or _grows(node, list(varying.values()))):
            operands = [self._total(value) if n in varying else value for n, value in enumerate(node.inputs)]
            self._terms[node.output] = None, node.op(*operands)
        elif varying and _is_scatter(node) and _grows(node, node.inputs):
            self._postpone_scatter(node)
        elif isinstance(node.op, Cond) and isinstance(node.op.if_false, _Otherwise):
            self._visit_guarded(node, node.op.if_false.sum_count)

    def _postpone_scatter(self, node: Node) -> None:
        self._scatters[total := placeholder(node.output.spec)] = Scatter(node)
        self._terms[node.output] = None, total

    def _visit_guarded(self, node: Node, sum_count: int) -> None:
        """Its sums are zero whenever it did not run, so it can run once, on their totals, if it ever did."""
        ran, sums, coefficients = node.inputs[0], node.inputs[1 : 1 + sum_count], node.inputs[1 + sum_count :]
        if all(value in self._invariant for value in coefficients):
            ever_ran = self._total(cast(ran, node.outputs[1].dtype)) > 0
            self._terms[node.outputs[1]] = None, node.op(ever_ran, *map(self._total, sums), *coefficients)[1]

    def split(self, gradient: Value) -> Split:
        now, later = self._terms_of(gradient)
        if later is None:
            return Split(now)
        sources = [node.output for node in ancestors([later.node]) if not node.inputs]
        summands = {total: self._summands[total] for total in sources if total in self._summands}
        scatters = {total: self._scatters[total] for total in sources if total in self._scatters}
        stacked = _nbytes([operand for each in scatters.values() for operand in each.node.inputs])
        are_most_of_table = scatters and 2 * stacked > max(total.spec.nbytes for total in scatters)
        if are_most_of_table and gradient.spec not in _SPARSE.get():
            return Split(gradient)
        closure = Closure([*summands, *scatters], [later], [], lambda node: not isinstance(node.op, Input))
        finish = closure.closed(closure.captured)
        return Split(now, Postponed(finish, [*summands.values()], [*scatters.values()], closure.captured))

    def _terms_of(self, value: Value) -> _Terms:
        return self._terms.get(value, (None if is_zero(value) else value, None))

    def _total(self, value: Value) -> Value:
        """What stands for the value's sum over the iterations."""
        now, later = self._terms.get(value, (value, None))
        if now is None:
            assert later is not None
            return later
        self._summands[total := placeholder(now.spec)] = now
        return total if later is None else total + later


def _nbytes(values: Sequence[Value]) -> int:
    return sum(value.spec.nbytes for value in values)


def _is_scatter(node: Node) -> bool:
    return isinstance(node.op, TakeGradient | SparseLinearWeightGradient)


def _grows(node: Node, operands: Sequence[Value]) -> bool:
    return _nbytes(node.outputs) >= LEAST_GROWTH * _nbytes(operands) > 0


def is_zero(value: Value) -> bool:
    source = value.node.inputs[0].node.op if isinstance(value.node.op, Broadcast) else value.node.op
    return isinstance(source, Constant) and not source.array.any()
