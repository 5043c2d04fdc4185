"""The gradients of branches, loops and foreign functions.

A branch's gradient is a branch, and a loop's is a loop that runs the other way. They read the residuals that the
forward node saved, so nothing is computed twice and no lifted function is called twice.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from nnjit.errors import TraceError
from nnjit.graph import Graph, Node, Value, constant, placeholder
from nnjit.graph.closure import Closure, closed_together
from nnjit.graph.trace import TRACE, Trace, tracing
from nnjit.ops.control import Cond, Loop
from nnjit.ops.host import Chain, by_grad
from nnjit.ops.reduce import broadcast_to
from nnjit.ops.shape import Transpose

Gradients: TypeAlias = Callable[[Sequence[Value], Sequence[Value], Sequence[Value]], list[Value]]
ByPosition: TypeAlias = Mapping[int, Value]


def pull_back(node: Node, cotangents: ByPosition, wanted: Sequence[int], gradients: Gradients) -> ByPosition:
    """The gradients of the inputs at `wanted`, given the cotangents of some of the outputs."""
    match node.op:
        case Cond():
            return _cond(node.op, node, cotangents, wanted, gradients)
        case Loop():
            return _loop(node.op, node, cotangents, wanted, gradients)
    assert isinstance(node.op, Chain)
    return _chain(node.op, node, cotangents, wanted, gradients)


def zeros_for(value: Value) -> Value:
    return broadcast_to(constant(0, value.dtype), value.shape)


def distinct(value: Value) -> Value:
    """The same array as another value, whose gradient counts only its own uses."""
    return Transpose(tuple(range(value.ndim)))(value)


def _backward_closure(trace: Trace, forward: Graph, parameters: Sequence[Value], outputs: Sequence[Value]) -> Closure:
    """The closure of a backward graph. Views and variables are not saved as residuals, so it makes its own."""
    free = {node for node in forward.nodes if node.op.is_view or not node.inputs} - {x.node for x in forward.inputs}
    return Closure(parameters, outputs, trace.effects, lambda node: node.trace is trace or node in free)


def _cond(op: Cond, node: Node, cotangents: ByPosition, wanted: Sequence[int], gradients: Gradients) -> ByPosition:
    closures, outside = [], dict[Value, Value]()
    for graph, branch_outputs in zip(op.graphs, op.branch_outputs, strict=True):
        outside |= {value: node.outputs[n] for n, value in branch_outputs.items()}
        outside.update(zip(graph.inputs, node.inputs[1:], strict=True))
        own = {n: cotangent for n, cotangent in cotangents.items() if n in branch_outputs}
        with tracing() as trace:
            found = gradients(
                [branch_outputs[n] for n in own], list(own.values()), [graph.inputs[n - 1] for n in wanted]
            )
        closures.append(_backward_closure(trace, graph, [], found))
    graphs, captured = closed_together(*closures)
    backward = Node(Cond(*graphs), [node.inputs[0], *(outside.get(value, value) for value in captured)])
    return dict(zip(wanted, backward.outputs[1:], strict=False))


def _loop(op: Loop, node: Node, cotangents: ByPosition, wanted: Sequence[int], gradients: Gradients) -> ByPosition:
    """The backward loop's state is the cotangent of the forward state, and a running sum for each captured value."""
    if op.row_count(node.inputs) is None:
        raise TraceError(
            f"The gradient of {node} needs room for the values of every iteration: give `while_loop` a `max_steps=`."
        )
    body = op.body
    _, state, sequences, captured = op.split(range(len(node.inputs)))
    reached = frozenset[int]().union(*(op.sources[n] for n in cotangents))
    carried = [n for n in state if n in reached and not op.sources[n].isdisjoint(wanted)]
    sliced, summed = ([n for n in part if n in wanted] for part in (sequences, captured))
    fed = [n for n in cotangents if n in op.stacked]

    with tracing() as trace:
        carries, sums = ([placeholder(body.inputs[n].spec) for n in part] for part in (carried, summed))
        rows = [placeholder(op.stacked[n].spec) for n in fed]
        ends = [*(body.outputs[n - 1] for n in carried), *map(op.stacked.__getitem__, fed)]
        positions = [*carried, *summed, *sliced]
        found = dict(zip(positions, gradients(ends, carries + rows, [body.inputs[n] for n in positions]), strict=True))
        found |= {n: total + found[n] for n, total in zip(summed, sums, strict=True)}
    closure = _backward_closure(trace, body, [body.inputs[0], *carries, *sums, *rows], list(found.values()))

    histories = {value: node.outputs[n] for n, value in reversed(op.stacked.items())}
    histories |= {body.inputs[n]: node.inputs[n] for n in sequences}
    fixed = {body.inputs[n]: node.inputs[n] for n in captured}
    histories = {value: histories[value] for value in closure.captured if value not in fixed}
    fixed = {value: fixed[value] for value in closure.captured if value in fixed}
    counts = len(carried) + len(summed), len(fed) + len(histories), op.row_count(node.inputs)
    backward = Loop(closure.closed([*histories, *fixed]), None, *counts, reverse=not op.reverse)
    first = [cotangents[n] if n in cotangents else zeros_for(node.inputs[n]) for n in carried]
    first += [zeros_for(node.inputs[n]) for n in summed]
    iterations = node.outputs[0] if op.test else node.inputs[0]
    inputs = [iterations, *first, *map(cotangents.__getitem__, fed), *histories.values(), *fixed.values()]
    return dict(zip(positions, Node(backward, inputs).outputs[1:], strict=False))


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
