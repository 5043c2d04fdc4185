"""Canonical links: finding the logits behind a net's final softmax or sigmoid.

From logits a cross-entropy is exact at any size, and the activation's Jacobian is never applied.
"""

from nnjit.graph import Op, Value
from nnjit.nn.modes import Dropping
from nnjit.ops.activation import SIGMOID
from nnjit.ops.elementwise import Map
from nnjit.ops.shape import Transpose
from nnjit.ops.softmax import Softmax

RESCALING = {"input", "constant", "add", "subtract", "multiply", "divide", "negative"}


def before_sigmoid(output: Value) -> Value | None:
    op, inputs = output.node.op, output.node.inputs
    if op.is_view:
        logits = before_sigmoid(inputs[0])
        return None if logits is None else op(logits)
    return inputs[0] if isinstance(op, Map) and op.formula == SIGMOID else None


def before_softmax(output: Value) -> Value | None:
    """The logits, if `output` is their softmax along what is now the last axis."""
    found = _softmax_under_views(output)
    return found[0] if found and found[1] == output.ndim - 1 else None


def _softmax_under_views(value: Value) -> tuple[Value, int] | None:
    op, inputs = value.node.op, value.node.inputs
    if isinstance(op, Softmax) and not op.log:
        return inputs[0], op.axis
    found = _softmax_under_views(inputs[0]) if op.is_view else None
    if found is None:
        return None
    logits, axis = found
    if isinstance(op, Transpose):
        return op(logits), op.axes.index(axis)
    keeps_rows = axis == logits.ndim - 1 and value.shape[-1] == logits.shape[-1]
    return (op(logits), value.ndim - 1) if keeps_rows else None


def final_activation(output: Value) -> Op | None:
    """The activation that `output` comes from, if it comes from one. Mere rescaling is none."""
    op = output.node.op
    if op.is_view or isinstance(op, Dropping):
        return final_activation(output.node.inputs[0])
    if isinstance(op, Map) and op.formula.arity == 1:
        is_rescaling = all(term.kind in RESCALING for term in op.formula.terms)
        return final_activation(output.node.inputs[0]) if is_rescaling else op
    return op if isinstance(op, Softmax) else None
