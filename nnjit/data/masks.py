"""Keeping a boolean mask from turning into floats, which attention would add to its scores as ones and zeros."""

import numpy as np

from nnjit.errors import DataError
from nnjit.graph import Graph, Node, Value
from nnjit.ops.attention import Attention
from nnjit.ops.elementwise import Map
from nnjit.ops.index import Take
from nnjit.ops.reduce import Broadcast
from nnjit.ops.scatter import Scatter
from nnjit.ops.slices import Concatenate, Slice
from nnjit.scalar.expression import Expression


def additive_masks(graph: Graph) -> set[Value]:
    """The floats in `graph` that are only moved, chosen or summed on their way to the scores of attention."""
    masks: set[Value] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Attention) and (mask := node.op.operands(node.inputs).mask) is not None:
            masks.add(mask)
        elif not masks.isdisjoint(node.outputs):
            masks.update(value for value in _passed_on(node) if value.dtype.kind == "f")
        for inner in node.op.graphs:  # its inputs are the last of the node's
            found = additive_masks(inner)
            masks.update(
                ours for ours, theirs in zip(node.inputs[::-1], inner.inputs[::-1], strict=False) if theirs in found
            )
    return masks


def _passed_on(node: Node) -> list[Value]:
    if isinstance(node.op, Map):
        return [node.inputs[position] for position in _terms(node.op.formula.results[0])]
    is_move = node.op.is_view or isinstance(node.op, Broadcast | Concatenate | Scatter | Slice | Take)
    return list(node.inputs) if is_move else []


def _terms(expression: Expression) -> list[int]:
    """The positions of the arguments that it adds up or chooses among."""
    if expression.kind == "input":
        return [expression.value]
    operands = {"add": expression.operands, "where": expression.operands[1:]}.get(expression.kind, ())
    return [position for operand in operands for position in _terms(operand)]


def require_float_mask(name: str, given: np.dtype) -> None:
    if given.kind in "biu":
        raise DataError(
            f"`{name}` is {given}, but the model would convert it to floats, and attention adds a mask of floats to "
            'its scores. For a mask that hides, give that input "bool" in the model\'s `input_dtype`.'
        )
