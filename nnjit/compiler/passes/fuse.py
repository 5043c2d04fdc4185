"""Fusion: an element-wise op becomes the epilogue of the kernel that produces its operand."""

from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device
from nnjit.backends.registry import choose, needs_kernel
from nnjit.graph import Graph, Node, Value
from nnjit.ops.elementwise import Map
from nnjit.ops.plumbing import Fused
from nnjit.scalar import Formula


def fuse_epilogues(graph: Graph, settings: Settings) -> Graph:
    """Fuse each element-wise op into the kernel that produces its operand, where that kernel allows it.

    The fused node runs where the element-wise one did, and counts as part of the producer's layer.
    """
    outputs = set(graph.outputs)
    latest_effect = -1

    def is_free_to_move(value: Value) -> bool:
        """Whether its producer can wait until now: nothing else reads it, and no variable has changed since."""
        head = value.node
        is_private = len(graph.consumers[value]) == 1 and value not in outputs
        return is_private and needs_kernel(head) and len(head.outputs) == 1 and head.serial > latest_effect

    def fuse(node: Node, inputs: list[Value]) -> tuple[Value, ...] | None:
        nonlocal latest_effect
        if node.has_effect:
            latest_effect = node.serial
        if not isinstance(node.op, Map) or any(value.spec != node.output.spec for value in inputs):
            return None
        for position, value in enumerate(node.inputs):
            head = inputs[position].node
            if not is_free_to_move(value) or head.device != node.device or isinstance(head.op, Fused):
                continue
            kernel, _ = choose(head, open_device(head.device), settings)
            epilogue = _with_first(node.op.formula, position)
            if kernel and kernel.fuses and kernel.fuses(epilogue):
                others = inputs[:position] + inputs[position + 1 :]
                return Node(Fused(head.op, epilogue), [*head.inputs, *others], head.scope).outputs
        return None

    return graph.rewrite(fuse)


def _with_first(formula: Formula, position: int) -> Formula:
    """The same function with the input at `position` moved to the front."""
    return Formula.trace(
        lambda first, *rest: formula(*rest[:position], first, *rest[position:]), formula.arity, formula.name
    )
