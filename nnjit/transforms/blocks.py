"""What the passes after `flatten` must know of blocks."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TypeVar

from nnjit.graph import Constant, Graph, Node, Ref, Value
from nnjit.ops.jumps import End, Enter
from nnjit.ops.plumbing import Relayout, Transfer

Key = TypeVar("Key", bound=Hashable)


class Copies(dict[Key, Value]):
    """Copies that later nodes may share. One that was made in a block is forgotten at its end: it may not have run."""

    def __init__(self) -> None:
        self._counts: list[int] = []

    def reach(self, node: Node) -> None:
        if isinstance(node.op, Enter):
            self._counts.append(len(self))
        elif isinstance(node.op, End):
            for _ in range(len(self) - self._counts.pop()):
                self.popitem()


def viewed(value: Value) -> Value:
    """The value whose memory this one is a view of, or else itself."""
    return viewed(value.node.inputs[0]) if value.node.op.is_view else value


def overwritten(value: Value) -> Value:
    """The value whose memory this one took over, through any number of updates in place, or else itself."""
    while value in value.node.overwritten:
        value = value.node.overwritten[value]
    return value


def owner(value: Value) -> Value:
    """The first value in the memory that this one lies in."""
    while (earlier := overwritten(viewed(value))) is not value:
        value = earlier
    return value


def loops(graph: Graph) -> list[tuple[Node, Node]]:
    """The first and last node of each block that repeats. An inner one comes before those around it."""
    entered, found = [], []
    for node in graph.nodes:
        if isinstance(node.op, Enter):
            entered.append((node, node.op.repeats))
        elif isinstance(node.op, End):
            first, repeats = entered.pop()
            found += [(first, node)] * repeats
    return found


def hoisted_order(graph: Graph) -> list[Node]:
    """The nodes, with each copy of something that a loop never changes moved ahead of that loop."""
    order = list(graph.nodes)
    for first, last in loops(graph):
        start, stop = order.index(first), order.index(last)
        inside = order[start:stop]
        changing = {value for node in inside for value in node.overwritten.values()}
        ahead: list[Node] = []
        staying: list[Node] = []
        for node in inside:
            is_copy = node.op.is_view or isinstance(node.op, Transfer | Relayout | Constant | Ref)
            moves = is_copy and changing.isdisjoint(node.inputs)
            (ahead if moves else staying).append(node)
            changing.update(() if moves else node.outputs)
        order[start:stop] = ahead + staying
    return order


def outlive_loops(graph: Graph, last_use: Mapping[Value, Node]) -> dict[Value, Node]:
    """`last_use`, extended to a loop's end for each value from before the loop: its next iteration needs it again."""
    extended = dict(last_use)
    for first, last in loops(graph):
        for value, node in extended.items():
            if value.node.serial < first.serial < node.serial < last.serial:
                extended[value] = last
    return extended
