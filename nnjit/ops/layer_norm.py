"""Layer normalisation over the last axis.

`LayerNorm.decompose` is all that its gradient, both devices and ONNX need. The gradient rule and the backward op are
there for speed: with their kernels, each pass reads a row once.

The mean is subtracted twice. The second pass removes what rounding left out of the first, so the result is accurate
even where a row's values differ only in their last digits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Spec, Value, constant
from nnjit.graph.size import has_batch, is_free
from nnjit.ops import reduce
from nnjit.ops.checks import require_floats, require_gradient, require_shape
from nnjit.ops.dispatch import Array, array_function
from nnjit.support.options import non_negative


@dataclass(frozen=True)
class LayerNorm(Op, saved_as="op.layer_norm"):
    """(x, weight, bias) -> (x - mean) / sqrt(variance + eps) * weight + bias"""

    eps: float

    def infer(self, x: Spec, weight: Spec, bias: Spec) -> Spec:
        return _per_feature(x, weight=weight, bias=bias)

    def decompose(self, x: Array, weight: Array, bias: Array) -> Array:
        return _standardized(x, self.eps)[0] * weight + bias

    reference = decompose

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return True

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        x, weight, bias = node.inputs
        dweight = reduce.sum_to(layer_norm(x, eps=self.eps) * cotangent, weight.shape)
        return [LayerNormInputGradient(self.eps)(cotangent, x, weight), dweight, reduce.sum_to(cotangent, bias.shape)]


@dataclass(frozen=True)
class LayerNormInputGradient(Op):
    """(cotangent, x, weight) -> the gradient of x"""

    eps: float

    def infer(self, cotangent: Spec, x: Spec, weight: Spec) -> Spec:
        require_gradient(cotangent, x)
        return _per_feature(x, weight=weight)

    def decompose(self, cotangent: Array, x: Array, weight: Array) -> Array:
        (normal, std), scaled = _standardized(x, self.eps), cotangent * weight
        return (scaled - _row_mean(scaled) - normal * _row_mean(scaled * normal)) / std

    reference = decompose

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return True


def _per_feature(x: Spec, **vectors: Spec) -> Spec:
    """Check that each vector is as long as the last axis of `x`, and give `x`."""
    if not x.shape or has_batch(x.shape[-1]):
        raise ShapeError(f"expected an input of shape (..., features), but got {x.shape}")
    require_floats(x, *vectors.values())
    for name, vector in vectors.items():
        require_shape(f"for {x.shape} a {name}", vector, x.shape[-1:])
    return x


def _standardized(x: Array, eps: float) -> tuple[Array, Array]:
    """`x` with each row at a mean of 0 and a variance near 1, and the standard deviation that it was divided by."""
    distance = x - _row_mean(x)
    distance = distance - _row_mean(distance)
    std = np.sqrt(_row_mean(distance * distance) + eps)
    return distance / std, std


def _row_mean(x: Array) -> Array:
    """The mean along the last axis, which keeps a length of 1. It is 0 for an empty row."""
    return x.mean(-1, keepdims=True) if x.shape[-1] != 0 else x.sum(-1, keepdims=True)


@array_function("x", "weight", "bias")
def layer_norm(x: Value, weight: Value | None = None, bias: Value | None = None, *, eps: float = 1e-5) -> Value:
    """(x - mean) / sqrt(variance + eps) * weight + bias, with the mean and biased variance of the last axis."""
    features = [length for length in x.shape[-1:] if not has_batch(length)]  # else the op refuses x

    def filled(number: int) -> Value:
        if any(map(is_free, features)):
            return reduce.broadcast_to(constant(number, x.dtype), x.shape[-1:])
        return constant(np.full(features, number), x.dtype)

    weight, bias = filled(1) if weight is None else weight, filled(0) if bias is None else bias
    return LayerNorm(non_negative("eps", eps))(x, weight, bias)
