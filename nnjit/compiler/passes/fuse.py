"""Fusion: an element-wise op becomes the epilogue of the kernel that produces its operand."""

from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device
from nnjit.backends.registry import choose, needs_kernel, unfused
from nnjit.compiler.passes.merge import MOST_OPERANDS, MOST_TERMS
from nnjit.graph import Graph, Node, Value
from nnjit.ops.elementwise import Map
from nnjit.ops.plumbing import Fused
from nnjit.scalar import Formula, Scalar
from nnjit.scalar.expression import as_expression, as_number
from nnjit.scalar.formula import remembered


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
            if not is_free_to_move(value) or head.device != node.device:
                continue
            kernel, _ = choose(head, open_device(head.device), settings)
            if not (kernel and kernel.fuses):
                continue
            epilogue = _with_first(node.op.formula, position)
            if isinstance(head.op, Fused):
                epilogue = _in_turn(head.op.epilogue, epilogue)
                if epilogue.arity > MOST_OPERANDS or len(epilogue.terms) > MOST_TERMS:
                    continue
            if kernel.fuses(epilogue):
                others = inputs[:position] + inputs[position + 1 :]
                return Node(Fused(unfused(head)[0], epilogue), [*head.inputs, *others], head.scope).outputs
        return None

    return graph.rewrite(fuse)


def _in_turn(first: Formula, then: Formula) -> Formula:
    """`then` of the result of `first`. The other inputs of `first` come before those of `then`."""

    def both(*inputs: Scalar) -> Scalar:
        return then(Scalar(as_number(as_expression(first(*inputs[: first.arity])))), *inputs[first.arity :])

    return Formula.trace(both, first.arity + then.arity - 1, f"{first.name} + {then.name}")


@remembered
def _with_first(formula: Formula, position: int) -> Formula:
    """The same function with the input at `position` moved to the front."""
    return Formula.trace(
        lambda first, *rest: formula(*rest[:position], first, *rest[position:]), formula.arity, formula.name
    )
