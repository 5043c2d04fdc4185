"""Reverse-mode differentiation.

The backward pass is ordinary nodes, added by each op's gradient rule or through its decomposition. So it can be
differentiated in turn.
"""

from collections.abc import Container, Mapping, Sequence

from nnjit.graph import Node, Op, Value, scope
from nnjit.graph.graph import ancestors
from nnjit.ops.control import Control
from nnjit.transforms.control_gradients import distinct, pull_back, zeros_for
from nnjit.transforms.decompose import decomposition, has_decomposition


def gradients(
    outputs: Sequence[Value],
    cotangents: Sequence[Value],
    wrt: Sequence[Value],
    invariant: Container[Value] = frozenset(),
) -> list[Value]:
    """The gradient of sum(output * cotangent) for each value in `wrt`. The batch size must be bound.

    In the body of a loop, `invariant` has the values that are the same in every iteration.
    """
    nodes = ancestors(output.node for output in outputs)
    active = set(wrt)  # the values that change with them
    for node in nodes:
        if isinstance(node.op, Control):
            changing = {n for n, value in enumerate(node.inputs) if value in active}
            active.update(x for x, sources in zip(node.outputs, node.op.sources, strict=True) if sources & changing)
        elif not active.isdisjoint(node.inputs):
            active.update(value for value in node.outputs if value.dtype.kind == "f")

    totals: dict[Value, Value] = {}

    def accumulate(values: Sequence[Value], terms: Sequence[Value | None]) -> None:
        for value, term in zip(values, terms, strict=True):
            if term is not None and value in active:
                totals[value] = totals[value] + term if value in totals else term.current()

    def total(value: Value) -> Value:
        if value in totals:
            return totals[value]
        with scope(*value.node.scope):
            return zeros_for(value)

    def input_cotangents(node: Node) -> Sequence[Value | None]:
        count = len(node.outputs) - node.op.residual_count
        has_rule = type(node.op).gradient is not Op.gradient and totals.keys().isdisjoint(node.outputs[count:])
        if not has_rule and has_decomposition(node.op):
            return _through_decomposition(node, totals, active)
        if not isinstance(node.op, Control):
            cotangent = tuple(map(total, node.outputs[:count]))
            return node.op.gradient(node, cotangent if len(cotangent) > 1 else cotangent[0])
        cotangents = {n: totals[value] for n, value in enumerate(node.outputs) if value in totals}
        reached = sorted({source for n in cotangents for source in node.op.sources[n]})
        terms = pull_back(node, cotangents, [n for n in reached if node.inputs[n] in active], gradients, invariant)
        return list(map(terms.get, range(len(node.inputs))))

    accumulate(outputs, cotangents)
    for node in reversed(nodes):
        if any(value in totals for value in node.outputs) and not active.isdisjoint(node.inputs):
            with scope(*node.scope):
                accumulate(node.inputs, input_cotangents(node))
    return [total(value) for value in wrt]


def _through_decomposition(node: Node, totals: Mapping[Value, Value], active: Container[Value]) -> list[Value | None]:
    """The cotangents of the node's `active` inputs. The node stays, so that its kernel still runs the forward pass."""
    inputs = [distinct(value) if value in active else value for value in node.inputs]
    wanted = [new for new, old in zip(inputs, node.inputs, strict=True) if old in active]
    pairs = zip(decomposition(node)(*inputs), node.outputs, strict=True)
    outputs, cotangents = zip(*((new, totals[old]) for new, old in pairs if old in totals), strict=True)
    found = dict(zip(wanted, gradients(outputs, cotangents, wanted), strict=True))
    return [found.get(value) for value in inputs]
