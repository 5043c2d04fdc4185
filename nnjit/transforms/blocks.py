"""What the passes after `flatten` must know of blocks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

from nnjit.graph import Graph, Node, Value
from nnjit.ops.jumps import End, Enter, Jump, Leave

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


def running_order(nodes: Sequence[Node], is_true: Callable[[Value], bool]) -> Iterator[Node]:
    """The nodes as the jumps among them lead through them, without those jumps.

    The caller runs each node before it asks for the next, so that `is_true` can read a predicate.
    """
    starts, ends, entered = {}, {}, []  # by the place of a jump, that of its block's start; by that, of its end
    for place, node in enumerate(nodes):
        entered += [place] * isinstance(node.op, Enter)
        if isinstance(node.op, Jump):
            starts[place] = entered[-1]
        if isinstance(node.op, End):
            ends[entered.pop()] = place
    repeating = {ends[place] for place in ends if nodes[place].op == Enter(repeats=True)}
    place = 0
    while place < len(nodes):
        node = nodes[place]
        if place not in starts:
            yield node
        elif place in repeating:
            place = starts[place]
        elif isinstance(node.op, Leave) and is_true(node.inputs[0]) == node.op.when:
            place = ends[starts[place]]
        place += 1


def outlive_loops(graph: Graph, last_use: Mapping[Value, Node]) -> dict[Value, Node]:
    """`last_use`, extended to a loop's end for each value from before the loop: its next iteration needs it again."""
    extended = dict(last_use)
    for first, last in loops(graph):
        for value, node in extended.items():
            if value.node.serial < first.serial < node.serial < last.serial:
                extended[value] = last
    return extended
