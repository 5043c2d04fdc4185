"""Batch-norm folding: the weights of the layer before a batch norm take over its scaling and shifting."""

import numpy as np

from nnjit import ops
from nnjit.graph import Constant, Graph, Node, Ref, Value
from nnjit.ops.control import Control
from nnjit.ops.conv import Conv2d
from nnjit.ops.dense import Linear
from nnjit.ops.norm import BatchNorm
from nnjit.ops.shape import Reshape


def independent_of_inputs(graph: Graph) -> set[Value]:
    """The values that follow from variables and constants alone, by no branch, loop or host function."""
    found: set[Value] = set()
    for node in graph.nodes:
        is_plain = not (node.op.on_host or isinstance(node.op, Control))
        if isinstance(node.op, Ref | Constant) or (is_plain and node.inputs and found.issuperset(node.inputs)):
            found.update(node.outputs)
    return found


def fold_batch_norms(graph: Graph) -> Graph:
    """Fold each inference batch norm into the layer before it.

    The new weights are nodes over the old ones, so the pass pays where those are computed once for many runs.
    """
    settled, outputs = independent_of_inputs(graph), set(graph.outputs)

    def layer_before(x: Value) -> Node | None:
        """The layer that makes `x`'s channels, if nothing else reads its output."""
        head = x.node
        if len(graph.consumers[x]) > 1 or x in outputs:
            return None
        if isinstance(head.op, Reshape) and head.inputs[0].shape[:2] == x.shape[:2]:  # as after a 1-D convolution
            return layer_before(head.inputs[0])
        is_affine = isinstance(head.op, Conv2d) or (isinstance(head.op, Linear) and x.ndim == 2)
        return head if is_affine and settled.issuperset(head.inputs[1:]) else None

    def fold(node: Node, inputs: list[Value]) -> list[Value] | None:
        if not (isinstance(node.op, BatchNorm) and settled.issuperset(node.inputs[1:])):
            return None
        if layer_before(node.inputs[0]) is None:
            return None
        y, center, offset, variance, gain, shift = inputs
        while isinstance(y.node.op, Reshape):
            [y] = y.node.inputs
        x, weight, *bias = y.node.inputs
        scale = gain / np.sqrt(variance + node.op.eps)
        distance = (bias[0] - center if bias else -center) - offset
        scaled = weight * ops.reshape(scale, (-1, *[1] * (weight.ndim - 1)))
        folded = Node(y.node.op, [x, scaled, distance * scale + shift], y.node.scope).output
        return [ops.reshape(folded, node.output.shape)]

    return graph.rewrite(fold)
