"""Reverse-mode differentiation. The backward pass is ordinary nodes, added by each op's gradient rule."""

from collections.abc import Sequence

from nnjit.compiler.control_gradients import pull_back, zeros_for
from nnjit.graph import Node, Value, scope
from nnjit.graph.graph import ancestors
from nnjit.ops.control import Control


def gradients(outputs: Sequence[Value], cotangents: Sequence[Value], wrt: Sequence[Value]) -> list[Value]:
    """The gradient of sum(output * cotangent) for each value in `wrt`. The batch size must be bound."""
    nodes = ancestors(output.node for output in outputs)
    active = set(wrt)  # the values that change with them
    for node in nodes:
        if isinstance(node.op, Control):
            changing = {n for n, value in enumerate(node.inputs) if value in active}
            active.update(x for x, sources in zip(node.outputs, node.op.sources, strict=True) if sources & changing)
        elif not active.isdisjoint(node.inputs):
            active.update(value for value in node.outputs if value.dtype.kind == "f")

    totals: dict[Value, Value] = {}

    def accumulate(values: Sequence[Value], shares: Sequence[Value | None]) -> None:
        for value, share in zip(values, shares, strict=True):
            if share is not None and value in active:
                totals[value] = totals[value] + share if value in totals else share

    def total(value: Value) -> Value:
        if value in totals:
            return totals[value]
        with scope(*value.node.scope):
            return zeros_for(value)

    def shares_of(node: Node) -> Sequence[Value | None]:
        if not isinstance(node.op, Control):
            cotangent = tuple(map(total, node.outputs))
            return node.op.gradient(node, cotangent if len(cotangent) > 1 else cotangent[0])
        cotangents = {n: totals[value] for n, value in enumerate(node.outputs) if value in totals}
        reached = sorted({source for n in cotangents for source in node.op.sources[n]})
        shares = pull_back(node, cotangents, [n for n in reached if node.inputs[n] in active], gradients)
        return list(map(shares.get, range(len(node.inputs))))

    accumulate(outputs, cotangents)
    for node in reversed(nodes):
        if any(value in totals for value in node.outputs) and not active.isdisjoint(node.inputs):
            with scope(*node.scope):
                accumulate(node.inputs, shares_of(node))
    return [total(value) for value in wrt]
