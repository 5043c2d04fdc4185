"""Keeping a boolean mask from turning into floats, which attention would add to its scores as ones and zeros."""

from collections.abc import Iterator

import numpy as np

from nnjit.errors import DataError
from nnjit.graph import Graph, Value
from nnjit.ops.attention import Attention
from nnjit.ops.creation import FIRST
from nnjit.ops.elementwise import ADD, IDENTITY, Map
from nnjit.ops.reduce import Broadcast
from nnjit.ops.slices import Slice


def additive_masks(graph: Graph) -> set[Value]:
    """The values of `graph` that are added, as they are, to the scores of attention."""
    masks = (node.op.operands(node.inputs).mask for node in graph.nodes if isinstance(node.op, Attention))
    return {term for mask in masks if mask is not None for term in _terms(mask)}


def _terms(value: Value) -> Iterator[Value]:
    yield value
    op, inputs = value.node.op, value.node.inputs
    formula = op.formula if isinstance(op, Map) else None
    if op.is_view or isinstance(op, Broadcast | Slice) or formula in (FIRST, IDENTITY, ADD):
        for operand in inputs if formula == ADD else inputs[:1]:
            yield from _terms(operand) if operand.dtype.kind == "f" else ()


def require_float_mask(name: str, given: np.dtype) -> None:
    if given.kind in "biu":
        raise DataError(
            f"`{name}` is {given}, but the model would convert it to floats, and attention adds a mask of floats to "
            'its scores. For a mask that hides, give that input "bool" in the model\'s `input_dtype`.'
        )
