"""How much work a node is, counted from its shapes."""

import math

from nnjit.backends.device import Work
from nnjit.backends.registry import unfused
from nnjit.graph import Node, Value
from nnjit.ops import attention, conv, dense, index, matrix_product, ragged, recurrent, scatter, slices, sparse
from nnjit.ops.weight_and_bias import WeightAndBiasGradients


def work_of(node: Node) -> Work:
    widest = max((value.dtype for value in node.outputs), key=lambda dtype: dtype.itemsize)
    return Work(flops(node), _bytes_moved(node), widest)


def flops(node: Node) -> int:
    """The multiplications and additions in an op's matrix products or convolution, and 0 if it has none."""
    op, values = unfused(node)[0], [*node.inputs[:2], *node.outputs]
    if isinstance(op, WeightAndBiasGradients):
        op, values = op.product, values[:3]
    match op:
        case dense.Linear() | conv.Conv2d():
            _, weight, output = values
        case dense.LinearInputGradient() | conv.Conv2dInputGradient() | ragged.RaggedInputGradient():
            output, weight, _ = values
        case dense.LinearWeightGradient() | conv.Conv2dWeightGradient() | ragged.RaggedWeightGradient():
            output, _, weight = values
        case matrix_product.Matmul():
            rows_depth_columns = math.isqrt(math.prod(math.prod(value.shape[-2:]) for value in values))
            return 2 * rows_depth_columns * math.prod(values[2].shape[:-2])
        case attention.Attention():
            return _attention_flops(*node.inputs[:3])
        case attention.AttentionGradient():
            return 5 * _attention_flops(*node.inputs[1:4]) // 2
        case recurrent.Recurrent():  # as if nothing were padding
            x, weight_ih, weight_hh = node.inputs[:3]
            return 2 * math.prod(x.shape[:2]) * (weight_ih.spec.size + weight_hh.spec.size)
        case recurrent.RecurrentGradient():
            weight_hh, dy = node.inputs[:2]
            return 2 * math.prod(dy.shape[:2]) * weight_hh.spec.size
        case _:
            return 0
    # In each pass of a layer, every element of its output meets one row of its weight.
    return 2 * output.spec.size * math.prod(weight.shape[1:])


def _attention_flops(query: Value, key: Value, value: Value) -> int:
    """With every key seen."""
    return 2 * math.prod(query.shape[:3]) * key.shape[2] * (key.shape[3] + value.shape[3])


def _bytes_moved(node: Node) -> int:
    written = sum(value.spec.nbytes for value in node.outputs)
    match node.op:
        case index.Take() | slices.Slice():  # these read only what they pick
            return 2 * written
        case scatter.ScatterInPlace():
            return 2 * node.inputs[2].spec.nbytes
        case sparse.SparseLinear():
            return written * (1 + node.inputs[0].shape[-1])
    return written + sum(value.spec.nbytes for value in node.inputs)
