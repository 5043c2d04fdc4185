"""Common-subexpression elimination, by which two gradients of one loss share a backward pass."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from nnjit.graph import Constant, Graph, Node, Value
from nnjit.graph.graph import remade

SMALL_BYTES = 256  # the largest constant that is compared by its contents


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Equal pure ops on the same values are computed once. Branches, loops and host functions are left alone."""
    known: dict[Hashable, Sequence[Value]] = {}

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = node.op
        if op.graphs or op.on_host or op.impure:
            return remade(node, inputs, lambda *_: None)
        is_small = isinstance(op, Constant) and op.array.nbytes <= SMALL_BYTES
        what = (node.output.spec, op.array.tobytes()) if is_small else op  # type: ignore[attr-defined]
        key = what, node.scope if inputs else None, *map(id, inputs)
        try:
            if key not in known:
                known[key] = Node(op, inputs).outputs
        except TypeError:  # a user's op with an array among its settings
            return Node(op, inputs).outputs
        return known[key]

    return graph.rewrite(rule)
