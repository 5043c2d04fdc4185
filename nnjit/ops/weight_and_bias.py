"""The gradients of a layer's weight and of its bias as one op, since both are sums over the same cotangent."""

from dataclasses import dataclass
from typing import Any

from nnjit.graph import Op, Spec
from nnjit.ops.conv import Conv2dWeightGradient
from nnjit.ops.dense import LinearWeightGradient
from nnjit.ops.reduce import Reduce


@dataclass(frozen=True)
class WeightAndBiasGradients(Op):
    """(cotangent, x) -> (product(cotangent, x), the sum of the cotangent for each output feature)"""

    product: LinearWeightGradient | Conv2dWeightGradient

    @property
    def name(self) -> str:
        return f"{self.product.name} + bias"

    def bias_gradient(self, ndim: int) -> Reduce:
        """For a cotangent with so many axes."""
        return Reduce("sum", (0, 2, 3) if isinstance(self.product, Conv2dWeightGradient) else tuple(range(ndim - 1)))

    def infer(self, cotangent: Spec, x: Spec) -> tuple[Spec, Spec]:
        weight = self.product.infer(cotangent, x)
        return weight, weight.with_shape(weight.shape[:1])

    def reference(self, cotangent: Any, x: Any) -> tuple[Any, Any]:
        return self.product.reference(cotangent, x), self.bias_gradient(cotangent.ndim).reference(cotangent)

    def decompose(self, cotangent: Any, x: Any) -> tuple[Any, Any]:
        return self.product(cotangent, x), self.bias_gradient(cotangent.ndim)(cotangent)
