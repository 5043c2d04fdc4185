"""Group normalisation: each sample's channels are standardised in groups.

Sums run over the pixels first and over a group's channels second, so images may stay channels-last. As in layer
normalisation, the mean is subtracted twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Size, Spec, Value
from nnjit.graph.conditions import at_least
from nnjit.ops.checks import require_floats, require_gradient, require_shape
from nnjit.ops.dispatch import Array
from nnjit.ops.norm import by_channel


@dataclass(frozen=True)
class Grouping(Op):
    """The settings that the forward and backward ops share. Inputs are (batch, channels, ...)."""

    groups: int
    eps: float

    def _check(self, x: Spec, **vectors: Spec) -> None:
        if x.ndim < 2 or isinstance(x.shape[1], Size) or not all(at_least(length, 1) for length in x.shape[1:]):
            raise ShapeError(f"expected an input of shape (batch, channels, ...), but got {x.shape}")
        if self.groups < 1 or x.shape[1] % self.groups:
            raise ShapeError(f"num_groups={self.groups} must divide the {x.shape[1]} channels of the input {x.shape}")
        require_floats(x, *vectors.values())
        for name, vector in vectors.items():
            require_shape(f"for {x.shape} a {name}", vector, x.shape[1:2])

    def _mean(self, x: Array) -> Array:
        """The mean of each sample's groups, as an array that broadcasts against `x`."""
        samples, channels, *pixels = x.shape
        means = x.mean(tuple(range(2, x.ndim))) if pixels else x
        means = means.reshape((samples, self.groups, channels // self.groups))
        means = np.broadcast_to(means.mean(2, keepdims=True), means.shape)
        return means.reshape((samples, channels, *[1] * len(pixels)))

    def _standardized(self, x: Array) -> tuple[Array, Array]:
        """`x` with each group at a mean of 0 and a variance near 1, and the standard deviation it was divided by."""
        distance = x - self._mean(x)
        distance = distance - self._mean(distance)
        std = np.sqrt(self._mean(distance * distance) + self.eps)
        return distance / std, std


@dataclass(frozen=True)
class GroupNorm(Grouping, saved_as="op.group_norm"):
    """(x, weight, bias) -> (x - mean) / sqrt(variance + eps) * weight + bias"""

    def infer(self, x: Spec, weight: Spec, bias: Spec) -> Spec:
        self._check(x, weight=weight, bias=bias)
        return x

    def decompose(self, x: Array, weight: Array, bias: Array) -> Array:
        return self._standardized(x)[0] * by_channel(weight, x) + by_channel(bias, x)

    reference = decompose

    def gradient(self, node: Node, cotangent: Value) -> Sequence[Value]:
        x, weight, _ = node.inputs
        return GroupNormGradients(self.groups, self.eps)(cotangent, x, weight)

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return True


@dataclass(frozen=True)
class GroupNormGradients(Grouping):
    """(cotangent, x, weight) -> the gradients of x, the weight and the bias. All three come from the same two sums."""

    def infer(self, cotangent: Spec, x: Spec, weight: Spec) -> tuple[Spec, Spec, Spec]:
        require_gradient(cotangent, x)
        self._check(x, weight=weight)
        return x, weight, weight

    def decompose(self, cotangent: Array, x: Array, weight: Array) -> tuple[Array, Array, Array]:
        (normal, std), scaled = self._standardized(x), cotangent * by_channel(weight, x)
        dx = (scaled - self._mean(scaled) - normal * self._mean(scaled * normal)) / std
        others = 0, *range(2, x.ndim)
        return dx, (cotangent * normal).sum(others), cotangent.sum(others)

    reference = decompose
