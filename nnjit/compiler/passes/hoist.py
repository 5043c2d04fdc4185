"""Hoisting: what a loop would compute alike in every iteration is computed once, ahead of it."""

from nnjit.compiler.cost import flops
from nnjit.graph import Graph, Node
from nnjit.graph.trace import tracing
from nnjit.ops.jumps import End, Enter
from nnjit.transforms.blocks import loops, owner
from nnjit.transforms.invariants import is_movable


def hoist_invariants(graph: Graph) -> Graph:
    if not loops(graph):
        return graph
    with tracing():
        return graph.image(graph.replay(lambda node, inputs: None, hoisted_order(graph)))


def hoisted_order(graph: Graph) -> list[Node]:
    """The nodes of a flat graph, with each that reads nothing that a loop changes moved ahead of that loop."""
    order = list(graph.nodes)
    for first, last in loops(graph):
        start, stop = order.index(first), order.index(last)
        inside = order[start:stop]
        written = {owner(value) for node in inside for value in node.overwritten.values()}
        ahead: list[Node] = []
        staying: dict[Node, None] = {}
        blocks: list[bool] = []  # around the node: whether each repeats
        for node in inside:
            if isinstance(node.op, Enter):
                blocks.append(node.op.repeats)
            elif isinstance(node.op, End):
                blocks.pop()
            changes = any(x.node in staying or owner(x) in written for x in (*node.inputs, *node.outputs))
            # A product is too dear to take out of a branch that might never run.
            if is_movable(node) and not changes and (all(blocks) or not flops(node)):
                ahead.append(node)
            else:
                staying[node] = None
        order[start:stop] = [*ahead, *staying]
    return order
