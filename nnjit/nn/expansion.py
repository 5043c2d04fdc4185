"""Replaying a traced net in a mode, on a model's weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from nnjit.graph import Graph, Node, Ref, Size, Value, placeholder, scope
from nnjit.graph.closure import Closure
from nnjit.graph.graph import remade, with_op_at
from nnjit.graph.size import Sizes, bound, symbols_in
from nnjit.graph.trace import tracing
from nnjit.nn.modes import Mode, ModeDependent
from nnjit.ops.control import Cond, Loop
from nnjit.ops.grad import Grad
from nnjit.ops.random import Draw
from nnjit.ops.regions import Region, add_cond, add_loop, region
from nnjit.runtime.gradients import loss_gradients, or_zeros
from nnjit.transforms.control_gradients import distinct


def expanded(graph: Graph, inputs: Sequence[Value], mode: Mode, weights: Mapping[str, Value] = {}) -> list[Value]:
    """The outputs of `graph` for `inputs`, at their sizes, in one mode, and with its gradients taken.

    A weight that `weights` lacks stays a plain read of the graph's own `Ref`.
    """
    return _expanded(graph, inputs, mode, graph.sizes_for(inputs), weights)


def _expanded(
    graph: Graph, inputs: Sequence[Value], mode: Mode, sizes: Sizes, weights: Mapping[str, Value] = {}
) -> list[Value]:
    given = {value.node: [argument] for value, argument in zip(graph.inputs, inputs, strict=True)}
    new = graph.replay(lambda node, operands: given.get(node) or _expand(mode, sizes, weights, node, operands))
    return [new[value] for value in graph.outputs]


def _expand(
    mode: Mode, sizes: Sizes, weights: Mapping[str, Value], node: Node, operands: list[Value]
) -> Sequence[Value]:
    node = with_op_at(node, sizes)
    op, free = node.op, {name: size for name, size in sizes.items() if name != "batch"}
    with scope(mode.prefix + node.scope.layer):
        if isinstance(op, Ref) and op.path in weights:
            return [weights[op.path]]
        if isinstance(op, ModeDependent):
            return op.expand(mode, [bound(value.spec, free) for value in node.inputs], *operands)
        if isinstance(op, Draw):
            return [mode.drawing(op, bound(node.inputs[0].spec, free))(*operands)]
        if isinstance(op, Grad) and _is_bound(op.function, sizes):
            return _gradient(op, operands, mode, sizes)
        if any(isinstance(inner.op, ModeDependent | Grad) for own in op.graphs for inner in own.all_nodes()):
            return _retraced(node, operands, mode, sizes)
        return remade(node, operands, partial(_expand, mode, sizes, weights))


def with_batch(graph: Graph, batch: int) -> Graph:
    """A graph for inference at one batch size, with any gradients in it taken."""
    with tracing() as trace:
        inputs = [placeholder(value.spec.with_batch(batch)) for value in graph.inputs]
        return Graph(inputs, expanded(graph, inputs, Mode()), trace.effects)


def _is_bound(graph: Graph, sizes: Sizes) -> bool:
    return not any(isinstance(sizes[name], Size) for node in graph.all_nodes() for name in symbols_in(node.op))


def _gradient(op: Grad, operands: list[Value], mode: Mode, sizes: Sizes) -> list[Value]:
    arguments = list(map(distinct, operands[: op.arguments]))
    [result] = _expanded(op.function, [*arguments, *operands[op.arguments :]], mode, sizes)
    return [result, *or_zeros(loss_gradients(result.current(), arguments), arguments)]


def _retraced(node: Node, operands: list[Value], mode: Mode, sizes: Sizes) -> Sequence[Value]:
    """An op whose graphs are traced anew, so that they can use the model's state, and assign its buffers."""
    op = node.op
    specs = op.parameters([value.spec for value in operands])

    def replayed(graph: Graph, count: int, captured: Sequence[Value], owner: str, **traits: bool) -> Region:
        with region(owner, **traits) as trace:
            parameters = list(map(placeholder, specs[:count]))
            outputs = [value.current() for value in _expanded(graph, [*parameters, *captured], mode, sizes)]
        return Region(trace, parameters, outputs)

    if isinstance(op, Cond):
        branches = (replayed(graph, 0, operands[1:], "a `cond`", is_conditional=True) for graph in op.graphs)
        return [operands[0], *add_cond(operands[0], *branches)]
    if isinstance(op, Loop):
        (limit, state, sequences, captured), owner = op.split(operands), f"a `{op.name}`"
        count = len(operands) - len(captured)
        body = replayed(op.body, count, captured, owner, is_conditional=bool(op.test))
        test = replayed(op.test, count, captured, owner, is_conditional=True, is_read_only=True) if op.test else None
        return add_loop(limit, state, sequences, body, test, op.rows, op.reverse)
    with tracing(str(node)) as trace:
        trace.is_read_only, parameters = True, list(map(placeholder, specs))
        closure = Closure.of(trace, parameters, _expanded(op.graphs[0], parameters, mode, sizes))
    return Node(op.with_graphs(closure.closed(closure.captured)), [*operands, *closure.captured]).outputs
