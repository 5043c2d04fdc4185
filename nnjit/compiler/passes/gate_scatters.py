"""`v.assign(v.at[i].set(x))` at the cost of what it writes.

An assignment keeps a variable's old contents if the call has diverged, and so passes over all of it. Where the new
contents are the old ones with some slices written, it is enough to move the indices out of range.
"""

from collections.abc import Sequence

import numpy as np

from nnjit.graph import Graph, Node, Value
from nnjit.graph.trace import tracing
from nnjit.ops.control import Control
from nnjit.ops.elementwise import Map, Update
from nnjit.ops.scatter import Scatter
from nnjit.scalar import Formula, where

GATED_ASSIGN = Formula.trace(lambda healthy, new, old: where(healthy, new, old), 3, "assign")
GATED_INDEX = Formula.trace(lambda healthy, index: where(healthy, index, np.iinfo(np.int64).min), 2, "gate")


def gate_scatters(graph: Graph) -> Graph:
    """If the flag is clear, other readers of the new contents see the old ones. Such a call gives no results."""
    assignments = {node: scatters for node in graph.nodes if (scatters := _scatters_assigned_by(node, graph))}
    if not assignments:
        return graph
    flags = {scatter: node.inputs[0] for node, scatters in assignments.items() for scatter in scatters}
    new: dict[Value, Value] = {}

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node in assignments:
            return inputs[1:2]
        if node in flags:
            x, indices, slices = inputs
            return [node.op(x, Map(GATED_INDEX, indices.dtype)(new[flags[node]], indices), slices)]
        return None

    with tracing():
        return graph.image(graph.replay(rule, sorted(graph.nodes, key=lambda node: bool(node.inputs)), new))


def _scatters_assigned_by(node: Node, graph: Graph) -> list[Node]:
    """The scatters that lead from a variable's old contents to its new ones, if they may write at once.

    For that the flag must be known before them, and nothing between them and the assignment may raise an exception.
    """
    if not (isinstance(node.op, Update) and node.op.formula == GATED_ASSIGN and len(node.inputs) == 3):
        return []
    (flag, new, old), scatters = node.inputs, []
    while new is not old and isinstance(new.node.op, Scatter):
        scatters.append(new.node)
        new = new.node.inputs[0]
    if new is not old or not scatters or (flag.node.inputs and flag.node.serial > scatters[-1].serial):
        return []
    between = (each.op for each in graph.nodes if scatters[-1].serial < each.serial < node.serial)
    return [] if any(op.on_host or isinstance(op, Control) for op in between) else scatters
