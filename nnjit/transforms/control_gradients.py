"""The gradients of branches, loops and foreign functions.

A branch's gradient is a branch, and a loop's is a loop that runs the other way. They read the residuals that the
forward node saved, so no lifted function is called twice. Only what is the same in every iteration is computed again.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from nnjit.errors import TraceError
from nnjit.graph import Constant, Graph, Node, Value, constant, placeholder
from nnjit.graph.closure import Closure, closed_together
from nnjit.graph.trace import TRACE, Trace, tracing, within
from nnjit.ops.arithmetic import where
from nnjit.ops.control import Cond, Loop
from nnjit.ops.host import Chain, by_grad
from nnjit.ops.reduce import broadcast_to
from nnjit.ops.shape import Transpose
from nnjit.transforms.invariants import invariants
from nnjit.transforms.postponed import Postponed, Scatter, Split, split

Gradients: TypeAlias = Callable[..., list[Value]]
ByPosition: TypeAlias = Mapping[int, Value]


def pull_back(
    node: Node, cotangents: ByPosition, wanted: Sequence[int], gradients: Gradients, invariant: Container[Value]
) -> ByPosition:
    """The gradients of the inputs at `wanted`, given the cotangents of some of the outputs. A missing one is zero."""
    match node.op:
        case Cond():
            return _cond(node.op, node, cotangents, wanted, gradients, invariant)
        case Loop():
            return _loop(node.op, node, cotangents, wanted, gradients)
    assert isinstance(node.op, Chain)
    return _chain(node.op, node, cotangents, wanted, gradients)


def zeros_for(value: Value) -> Value:
    return broadcast_to(constant(0, value.dtype), value.shape)


def distinct(value: Value) -> Value:
    """The same array as another value, whose gradient counts only its own uses."""
    return Transpose(tuple(range(value.ndim)))(value)


def _backward_closure(
    trace: Trace, forward: Graph, parameters: Sequence[Value], outputs: Sequence[Value], fixed: Iterable[Value] = ()
) -> Closure:
    """The closure of a backward graph. It makes its own views, variables, and all that follows from `fixed` inputs."""
    free = {node for node in forward.nodes if node.op.is_view or not node.inputs}
    free |= {value.node for value in invariants(forward.nodes, fixed)}
    free -= {value.node for value in forward.inputs}
    return Closure(parameters, outputs, trace.effects, lambda node: node.trace is trace or node in free)


def _cond(
    op: Cond,
    node: Node,
    cotangents: ByPosition,
    wanted: Sequence[int],
    gradients: Gradients,
    invariant: Container[Value],
) -> ByPosition:
    """For the inputs that a loop around it holds `invariant`, what can wait follows the backward branch.

    The loop finds it there, and postpones it in turn.
    """
    branches, outside = list[_Branch](), dict[Value, Value]()
    for graph, branch_outputs in zip(op.graphs, op.branch_outputs, strict=True):
        outside |= {value: node.outputs[n] for n, value in branch_outputs.items()}
        outside.update(zip(graph.inputs, node.inputs[1:], strict=True))
        fixed = [value for value in graph.inputs if outside[value] in invariant]
        own = [n for n in cotangents if n in branch_outputs]
        with tracing() as trace:
            ends, seeds = [branch_outputs[n] for n in own], [cotangents[n] for n in own]
            terms = gradients(ends, seeds, [graph.inputs[n - 1] for n in wanted], invariants(graph.nodes, fixed))
            found = dict(zip(wanted, terms, strict=True))
            splits = split({n: found[n] for n in wanted if node.inputs[n] in invariant}, fixed)
        branches.append(_Branch(graph, trace, fixed, {n: splits.get(n, Split(found[n])) for n in wanted}))

    dense = [n for n in wanted if any(branch.splits[n].now is not None for branch in branches)]
    later = [(branch, n, each.later) for branch in branches for n, each in branch.splits.items() if each.later]
    closures = []
    for branch in branches:
        with within(branch.trace):
            outputs = [zeros_for(node.inputs[n]) if (now := branch.splits[n].now) is None else now for n in dense]
            outputs += [value for owner, _, part in later for value in _handed_on(part, is_taken=owner is branch)]
        closures.append(_backward_closure(branch.trace, branch.forward, [], outputs, branch.fixed))
    graphs, captured = closed_together(*closures)
    predicate = node.inputs[0]
    results = iter(Node(Cond(*graphs), [predicate, *(outside.get(value, value) for value in captured)]).outputs[1:])

    totals = dict(zip(dense, results, strict=False))
    for branch, n, part in later:
        sums = [next(results) for _ in part.summands]
        sums += [scatter.of([next(results) for _ in scatter.node.inputs]) for scatter in part.scatters]
        ran = predicate if branch is branches[0] else ~predicate
        _add(totals, n, part.finished(sums, [outside[value] for value in part.coefficients], ran))
    return totals


class _Branch(NamedTuple):
    """The backward pass of one branch, before it is closed."""

    forward: Graph
    trace: Trace
    fixed: list[Value]
    splits: dict[int, Split]


def _handed_on(part: Postponed, is_taken: bool) -> list[Value]:
    """What a branch gives for a postponed term: its summands and its scatters' operands, or else what adds nothing."""
    if is_taken:
        return [*part.summands, *(operand for scatter in part.scatters for operand in scatter.node.inputs)]
    blanks = list(map(zeros_for, part.summands))
    for scatter in part.scatters:
        *terms, indices = scatter.node.inputs
        blanks += [*map(zeros_for, terms), broadcast_to(scatter.nowhere, indices.shape)]
    return blanks


def _loop(op: Loop, node: Node, cotangents: ByPosition, wanted: Sequence[int], gradients: Gradients) -> ByPosition:
    """The backward loop's state is the cotangent of the forward state, and running sums for the inputs that are fixed.

    It stacks the cotangents of the sequences' rows, and the operands of the scatters that follow it.
    """
    if (row_count := op.row_count(node.inputs)) is None:
        raise TraceError(
            f"The gradient of {node} needs room for the values of every iteration: give `while_loop` a `max_steps=`."
        )
    body, unchanged = op.body, op.unchanged
    _, state, sequences, captured = op.split(range(len(node.inputs)))
    fixed = {body.inputs[n]: node.inputs[n] for n in (*unchanged, *captured)}
    reached = frozenset[int]().union(*(op.sources[n] for n in cotangents))
    carried = [n for n in state if n in reached and n not in unchanged and not op.sources[n].isdisjoint(wanted)]
    sliced, summed = ([n for n in part if n in wanted] for part in (sequences, [*unchanged, *captured]))
    fed = [n for n in cotangents if n in op.stacked]

    with tracing() as trace:
        carries = [placeholder(body.inputs[n].spec) for n in carried]
        rows = [placeholder(op.stacked[n].spec) for n in fed]
        ends = [*(body.outputs[n - 1] for n in carried), *map(op.stacked.__getitem__, fed)]
        positions = [*carried, *summed, *sliced]
        terms = gradients(ends, carries + rows, [body.inputs[n] for n in positions], invariants(body.nodes, fixed))
        found = dict(zip(positions, terms, strict=True))
        sums = _Sums(split({n: found[n] for n in summed}, fixed))
        outputs = [*map(found.__getitem__, carried), *sums.after, *map(found.__getitem__, sliced), *sums.rows]
    closure = _backward_closure(trace, body, [body.inputs[0], *carries, *sums.before, *rows], outputs, fixed)

    histories = {value: node.outputs[n] for n, value in reversed(op.stacked.items())}
    histories |= {body.inputs[n]: node.inputs[n] for n in sequences}
    histories = {value: histories[value] for value in closure.captured if value not in fixed}
    read = {value: fixed[value] for value in closure.captured if value in fixed}
    counts = len(carried) + len(sums.before), len(fed) + len(histories), row_count
    backward = Loop(closure.closed([*histories, *read]), None, *counts, reverse=not op.reverse)
    first = [cotangents[n] if n in cotangents else zeros_for(node.inputs[n]) for n in carried]
    first += map(zeros_for, sums.before)
    iterations = node.outputs[0] if op.test else node.inputs[0]
    inputs = [iterations, *first, *map(cotangents.__getitem__, fed), *histories.values(), *read.values()]
    results = iter(Node(backward, inputs).outputs[1:])

    totals, last_sums = {n: next(results) for n in carried}, [next(results) for _ in sums.after]
    totals |= {n: next(results) for n in sliced} | sums.totals(last_sums, results, fixed, iterations)
    for n in summed:
        if n in unchanged and n in cotangents:
            _add(totals, n, cotangents[n])
    return totals


class _Sums:
    """How a backward loop adds gradients up: running sums, `before` and `after` an iteration, and `rows` to stack."""

    def __init__(self, splits: Mapping[int, Split]) -> None:
        self._now = {n: each.now for n, each in splits.items() if each.now is not None}
        self._later = {n: each.later for n, each in splits.items() if each.later}
        parts = self._later.values()
        self._summands = list(dict.fromkeys([*self._now.values(), *(x for part in parts for x in part.summands)]))
        self._scatters = list(dict.fromkeys(scatter for part in parts for scatter in part.scatters))
        self.before = [placeholder(summand.spec) for summand in self._summands]
        self.after = [total + summand for total, summand in zip(self.before, self._summands, strict=True)]
        self.rows = [operand for scatter in self._scatters for operand in scatter.node.inputs]

    def totals(
        self, sums: Sequence[Value], stacks: Iterator[Value], outside: Mapping[Value, Value], iterations: Value
    ) -> dict[int, Value]:
        """The gradients, from the loop's results. `outside` says what the fixed inputs of the forward body are."""
        sum_of = dict(zip(self._summands, sums, strict=True))
        scattered = {x: _scattered(x, [next(stacks) for _ in x.node.inputs], iterations) for x in self._scatters}
        ran = None if _is_at_least(iterations, 1) else constant(0) < iterations
        totals = {n: sum_of[summand] for n, summand in self._now.items()}
        for n, part in self._later.items():
            arguments = [*map(sum_of.__getitem__, part.summands), *map(scattered.__getitem__, part.scatters)]
            _add(totals, n, part.finished(arguments, [outside[value] for value in part.coefficients], ran))
        return totals


def _scattered(scatter: Scatter, stacks: Sequence[Value], iterations: Value) -> Value:
    """The sum of a scatter over a loop's iterations. Rows that were not reached hold anything, and are left out."""
    *terms, indices = stacks
    if not _is_at_least(iterations, len(indices)):
        row_numbers = constant(np.arange(len(indices)).reshape(-1, *[1] * (indices.ndim - 1)))
        indices = where(row_numbers < iterations, indices, scatter.nowhere)
    return scatter.of_stacks([*terms, indices])


def _is_at_least(count: Value, least: int) -> bool:
    """Whether that is known before the graph runs."""
    return isinstance(count.node.op, Constant) and int(count.node.op.array) >= least


def _add(totals: dict[int, Value], position: int, term: Value) -> None:
    totals[position] = totals[position] + term if position in totals else term


def _chain(op: Chain, node: Node, cotangents: ByPosition, wanted: Sequence[int], gradients: Gradients) -> ByPosition:
    """A foreign function's gradient: its `grad=`, or else its fallback's, whichever link runs forward."""
    if op.fallback and "grad" not in op.function.links:
        inputs = list(map(distinct, node.inputs))
        effects = trace.effects if (trace := TRACE.get()) else []
        count, outputs = len(effects), op.fallback(*inputs)
        del effects[count:]  # the forward node has had them
        found = gradients([outputs[n] for n in cotangents], list(cotangents.values()), [inputs[n] for n in wanted])
        return dict(zip(wanted, found, strict=True))
    every = [cotangents[n] if n in cotangents else zeros_for(value) for n, value in enumerate(node.outputs)]
    return {n: each for n, each in enumerate(by_grad(op.function, op.signature, node, every)) if each is not None}
