"""Finding what is the same in every iteration of a loop."""

from collections.abc import Iterable

from nnjit.graph import Input, Node, Value
from nnjit.ops.collective import AllReduce
from nnjit.ops.control import Control
from nnjit.ops.jumps import Slot


def is_movable(node: Node) -> bool:
    """Whether it may run elsewhere, more often or less, with nothing to show for that but time.

    A user's op may not: a test around it may be all that keeps its kernel from a bad input.
    """
    op = node.op
    is_built_in = type(op).__module__.startswith("nnjit.")
    return is_built_in and not (node.has_effect or op.on_host or isinstance(op, Input | Slot | Control | AllReduce))


def invariants(nodes: Iterable[Node], given: Iterable[Value]) -> set[Value]:
    """`given`, and all that movable nodes compute from those and from constants. The nodes are in running order."""
    found = set(given)
    for node in nodes:
        if is_movable(node) and found.issuperset(node.inputs):
            found.update(node.outputs)
    return found
