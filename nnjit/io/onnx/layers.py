"""The rules for the ops behind layers: products, windows and normalisation."""

from typing import Any

import numpy as np

from nnjit.graph import Size
from nnjit.io.onnx.builder import Builder, Tensor, where
from nnjit.io.onnx.rules import rule
from nnjit.ops import conv, dense, matrix_product, norm, pool, sparse
from nnjit.ops.layer_norm import LayerNorm
from nnjit.ops.softmax import Softmax
from nnjit.ops.window import Window


@rule(dense.Linear)
def _(builder: Builder, op: dense.Linear, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    if len(x.shape) == 2:
        return builder.add("Gemm", x, weight, *bias, transB=1)
    y = x @ builder.add("Transpose", weight, perm=[1, 0])
    return y + bias[0] if bias else y


@rule(matrix_product.Matmul)
def _(builder: Builder, op: matrix_product.Matmul, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@rule(sparse.SparseLinear)
def _(
    builder: Builder, op: sparse.SparseLinear, values: Tensor, weight: Tensor, indices: Tensor, start: Tensor
) -> Tensor:
    is_entry = (indices >= 0) & (indices < weight.shape[1])
    factors = where(indices == sparse.PADDING, 0, where(is_entry, values, np.nan))
    columns = builder.add("Gather", builder.add("Transpose", weight, perm=[1, 0]), where(is_entry, indices, 0))
    return builder.add("Squeeze", builder.add("Unsqueeze", factors, [-2]) @ columns, [-2]) + start


def _slid(op_type: str, window: Window, x: Tensor, *weights: Tensor, fill: float = 0, **attributes: Any) -> Tensor:
    """A convolution or a pool. Sequences, which nnjit holds as images of one row, get ONNX's 1-D form."""
    is_sequence = window.padded[0] == 1 and x.source.shape == (*x.shape[:2], x.shape[3])
    first = int(is_sequence)
    inputs = [t.reshape((*t.shape[:2], *t.shape[2 + first :])) if len(t.shape) == 4 else t for t in (x, *weights)]
    if window.dilation != (1, 1):
        attributes["dilations"] = window.dilation[first:]
    pads = *window.before[first:], *window.after[first:]
    if any(isinstance(pad, Size) for pad in pads):  # "same" with a stride, on a free axis
        borders = x.builder.lengths((0, 0, *window.before[first:], 0, 0, *window.after[first:]))
        inputs[0], pads = x.builder.add("Pad", inputs[0], borders, fill), (0,) * len(pads)
    y = x.builder.add(
        op_type, *inputs, kernel_shape=window.size[first:], strides=window.stride[first:], pads=pads, **attributes
    )
    leading = x.shape[0], weights[0].shape[0] if weights else x.shape[1]
    return y.with_shape((*leading, *window.output[first:])).reshape((*leading, *window.output))


@rule(conv.Conv2d)
def _(builder: Builder, op: conv.Conv2d, *inputs: Tensor) -> Tensor:
    return _slid("Conv", op.window, *inputs, group=op.groups)


@rule(pool.MaxPool2d)
def _(builder: Builder, op: pool.MaxPool2d, x: Tensor) -> Tensor:
    return _slid("MaxPool", op.window, x, fill=-np.inf)


@rule(pool.AvgPool2d)
def _(builder: Builder, op: pool.AvgPool2d, x: Tensor) -> Tensor:
    return _slid("AveragePool", op.window, x, count_include_pad=1)


@rule(Softmax)
def _(builder: Builder, op: Softmax, x: Tensor) -> Tensor:
    return builder.add("LogSoftmax" if op.log else "Softmax", x, axis=op.axis)


# ONNX's two normalisations hold `eps` as a float32, so in float64 the ops are left to their decompositions.


@rule(norm.BatchNorm)
def _(builder: Builder, op: norm.BatchNorm, x: Tensor, *vectors: Tensor) -> Tensor | None:
    center, offset, variance, weight, bias = vectors
    if x.dtype != np.float32 or offset.array is None or offset.array.any():
        return None
    return builder.add("BatchNormalization", x, weight, bias, center, variance, epsilon=op.eps)


@rule(LayerNorm)
def _(builder: Builder, op: LayerNorm, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | None:
    return builder.add("LayerNormalization", x, weight, bias, epsilon=op.eps) if x.dtype == np.float32 else None
