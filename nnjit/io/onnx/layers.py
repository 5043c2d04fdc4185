"""The rules for the ops behind layers: products, windows and normalisation."""

from typing import Any

import numpy as np

from nnjit.graph import Size
from nnjit.io.onnx.builder import Builder, Tensor, where
from nnjit.io.onnx.rules import rule
from nnjit.ops import conv, dense, matrix_product, norm, pool, resize, sparse
from nnjit.ops.group_norm import GroupNorm
from nnjit.ops.layer_norm import LayerNorm
from nnjit.ops.softmax import Softmax
from nnjit.ops.window import Window

RESIZE_MODES: dict[str, dict[str, Any]] = {
    "nearest": {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    "linear": {"mode": "linear", "coordinate_transformation_mode": "half_pixel"},
    "linear_corners": {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
}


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


def _in_own_rank(window: Window, x: Tensor, *weights: Tensor) -> tuple[int, list[Tensor]]:
    """The first axis of the window that counts, and the inputs.

    Sequences, which nnjit holds as images of one row, get ONNX's 1-D form.
    """
    first = int(window.padded[0] == 1 and x.source.shape == (*x.shape[:2], x.shape[3]))
    return first, [t.reshape((*t.shape[:2], *t.shape[2 + first :])) if len(t.shape) == 4 else t for t in (x, *weights)]


def _slid(op_type: str, window: Window, x: Tensor, *weights: Tensor, fill: float = 0, **attributes: Any) -> Tensor:
    """A convolution or a pool."""
    first, inputs = _in_own_rank(window, x, *weights)
    if window.dilation != (1, 1):
        attributes["dilations"] = window.dilation[first:]
    pads = *window.before[first:], *window.after[first:]
    # "same" with a stride makes a free axis's padding vary, and ONNX Runtime's pools take less of it than their taps.
    limits = [np.inf] * len(pads) if weights else window.size[first:] * 2
    if any(isinstance(pad, Size) or pad >= limit for pad, limit in zip(pads, limits, strict=True)):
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


@rule(conv.Conv2dInputGradient)
def _(builder: Builder, op: conv.Conv2dInputGradient, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    window, leading = op.window, (x.shape[0], weight.shape[1] * op.groups)
    first, inputs = _in_own_rank(window, x, weight)
    axes = zip(window.padded, window.span, window.stride, strict=True)
    unreached = [(length - span) % step for length, span, step in axes][first:]
    pads = *window.before[first:], *window.after[first:]
    settings: dict[str, Any] = {"strides": window.stride[first:], "dilations": window.dilation[first:]}
    y = builder.add("ConvTranspose", *inputs, *bias, group=op.groups, pads=pads, output_padding=unreached, **settings)
    return y.with_shape((*leading, *window.image[first:])).reshape((*leading, *window.image))


@rule(pool.MaxPool2d)
def _(builder: Builder, op: pool.MaxPool2d, x: Tensor) -> Tensor:
    return _slid("MaxPool", op.window, x, fill=-np.inf)


@rule(pool.AvgPool2d)
def _(builder: Builder, op: pool.AvgPool2d, x: Tensor) -> Tensor:
    return _slid("AveragePool", op.window, x, count_include_pad=1)


@rule(resize.Resize)
def _(builder: Builder, op: resize.Resize, x: Tensor) -> Tensor | None:
    """Runtimes round fractional positions each in their own way, so those are left to the decomposition."""
    if x.dtype != np.float32:
        return None
    if op.mode == "area":
        if any(isinstance(n, Size) or isinstance(m, Size) or n % m for n, m in zip(op.image, op.size, strict=True)):
            return None
        bins = [n // m for n, m in zip(op.image, op.size, strict=True)]
        return builder.add("AveragePool", x, kernel_shape=bins, strides=bins)
    if any(factor % 1 or m != n * int(factor) for n, m, factor in zip(op.image, op.size, op.scale, strict=True)):
        return None
    unused_region, scales = builder.constant([], np.float32), builder.constant([1, 1, *op.scale], np.float32)
    return builder.add("Resize", x, unused_region, scales, **RESIZE_MODES[op.mode])


@rule(Softmax)
def _(builder: Builder, op: Softmax, x: Tensor) -> Tensor:
    return builder.add("LogSoftmax" if op.log else "Softmax", x, axis=op.axis)


# ONNX's normalisations hold `eps` as a float32, so in float64 the ops are left to their decompositions.


@rule(norm.BatchNorm)
def _(builder: Builder, op: norm.BatchNorm, x: Tensor, *vectors: Tensor) -> Tensor | None:
    center, offset, variance, weight, bias = vectors
    if x.dtype != np.float32 or offset.array is None or offset.array.any():
        return None
    return builder.add("BatchNormalization", x, weight, bias, center, variance, epsilon=op.eps)


@rule(LayerNorm)
def _(builder: Builder, op: LayerNorm, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | None:
    return builder.add("LayerNormalization", x, weight, bias, epsilon=op.eps) if x.dtype == np.float32 else None


@rule(GroupNorm)
def _(builder: Builder, op: GroupNorm, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | None:
    """Each group as one channel of an instance norm. Before opset 21, ONNX's group norm has one weight a group."""
    if x.dtype != np.float32:
        return None
    grouped = builder.add("Reshape", x, [0, op.groups, -1])
    ones, zeros = (builder.constant(np.full(op.groups, number), x.dtype) for number in (1, 0))
    normal = builder.add("InstanceNormalization", grouped, ones, zeros, epsilon=op.eps)
    by_channel = (*weight.shape, *[1] * (len(x.shape) - 2))
    normal = builder.add("Reshape", normal, builder.lengths(x.shape))
    return normal * weight.reshape(by_channel) + bias.reshape(by_channel)
