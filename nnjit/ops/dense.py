"""The linear layer's three matrix products. Any axes before the last are rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Spec, Value
from nnjit.graph.conditions import same_shape
from nnjit.ops.checks import require_floats, require_gradient, require_shape
from nnjit.ops.dispatch import array_function
from nnjit.ops.reduce import sum_to


@dataclass(frozen=True)
class Linear(Op, saved_as="op.linear"):
    """(x, weight[, bias]) -> x @ weight.T + bias"""

    def infer(self, x: Spec, weight: Spec, *bias: Spec) -> Spec:
        require_floats(x, weight, *bias)
        if weight.ndim != 2 or not same_shape(x.shape[-1:], weight.shape[1:]) or 0 in weight.shape:
            raise ShapeError(
                f"expected an input (..., in) and a weight (out, in), but got {x.shape} and {weight.shape}"
            )
        if bias:
            require_shape("a bias", bias[0], weight.shape[:1])
        return x.with_shape((*x.shape[:-1], weight.shape[0]))

    def reference(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | float = 0) -> np.ndarray:
        return x @ weight.T + bias

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        x, weight, *bias = node.inputs
        bias_gradient = [sum_to(cotangent, value.shape) for value in bias]
        weight_gradient = LinearWeightGradient()(cotangent, x)
        return [LinearInputGradient()(cotangent, weight), weight_gradient, *bias_gradient]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return not any(batched[1:])


@dataclass(frozen=True)
class LinearInputGradient(Op):
    """(cotangent, weight) -> cotangent @ weight"""

    def infer(self, cotangent: Spec, weight: Spec) -> Spec:
        x = cotangent.with_shape((*cotangent.shape[:-1], *weight.shape[-1:]))
        require_gradient(cotangent, Linear().infer(x, weight))
        return x

    def reference(self, cotangent: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return cotangent @ weight

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        dy, weight = node.inputs
        return [Linear()(cotangent, weight), LinearWeightGradient()(dy, cotangent)]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return not any(batched[1:])


@dataclass(frozen=True)
class LinearWeightGradient(Op):
    """(cotangent, x) -> cotangent.T @ x"""

    def infer(self, cotangent: Spec, x: Spec) -> Spec:
        weight = x.with_shape((*cotangent.shape[-1:], *x.shape[-1:]))
        require_gradient(cotangent, Linear().infer(x, weight))
        return weight

    def reference(self, cotangent: np.ndarray, x: np.ndarray) -> np.ndarray:
        return cotangent.reshape(-1, cotangent.shape[-1]).T @ x.reshape(-1, x.shape[-1])

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        dy, x = node.inputs
        return [Linear()(x, cotangent), LinearInputGradient()(dy, cotangent)]


@array_function("x", "weight", "bias")
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """x @ weight.T + bias, for `x` of shape (..., in), `weight` (out, in) and `bias` (out,)."""
    return Linear()(x, weight) if bias is None else Linear()(x, weight, bias)
