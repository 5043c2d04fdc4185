"""Batch normalisation.

It keeps a mean in two parts: a `center`, and the small `offset` that rounding left out
of it. `x - center - offset` is then exact even where the values differ only in their last digits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Size, Spec, Value, constant
from nnjit.ops import reduce
from nnjit.ops.checks import require_floats, require_gradient, require_shape
from nnjit.ops.collective import Shard
from nnjit.ops.creation import length_value
from nnjit.ops.dispatch import Array, array_function
from nnjit.ops.elementwise import elementwise
from nnjit.ops.layer_norm import layer_norm as layer_norm  # pickles of release 1 look for it here
from nnjit.ops.plumbing import Unchanged
from nnjit.support.options import non_negative


def _per_channel(x: Spec, **vectors: Spec) -> Spec:
    """Check that each vector has an element for each channel of `x`, and give the spec of such a vector."""
    if x.ndim < 2 or isinstance(x.shape[1], Size):
        raise ShapeError(f"expected an input of shape (batch, channels, ...), but got {x.shape}")
    require_floats(x, *vectors.values())
    for name, vector in vectors.items():
        require_shape(f"for {x.shape} a {name.replace('_', ' ')}", vector, x.shape[1:2])
    return x.with_shape(x.shape[1:2])


def _rows(x: np.ndarray) -> np.ndarray:
    """`x` with the channels last, so that vectors broadcast along them."""
    return np.moveaxis(x, 1, -1)


def _total(rows: np.ndarray) -> np.ndarray:
    return rows.sum(tuple(range(rows.ndim - 1)))


def by_channel(vector: Array, x: Array) -> Array:
    """`vector` in the shape that broadcasts along the channels of `x`."""
    return vector.reshape((*vector.shape, *[1] * (x.ndim - 2)))


def _other_axes(x: Value) -> list[int]:
    """Every axis of `x` but the channels."""
    return [axis for axis in range(x.ndim) if axis != 1]


@dataclass(frozen=True)
class Spread(Op, saved_as="op.spread"):
    """(x, center) -> (offset, variance) of each channel, where `center` is near the mean and `offset` is the rest."""

    def infer(self, x: Spec, center: Spec) -> tuple[Spec, Spec]:
        vector = _per_channel(x, center=center)
        if 0 in x.shape:
            raise ShapeError(f"there is nothing to reduce in shape {x.shape}")
        return vector, vector

    def reference(self, x: np.ndarray, center: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distance, count = _rows(x) - center, x.size // len(center)
        offset = _total(distance) / count
        return offset, np.maximum(_total(distance**2) / count - offset**2, 0)

    def decompose(self, x: Value, center: Value) -> tuple[Value, Value]:
        distance = x - by_channel(center, x)
        offset = reduce.mean(distance, _other_axes(x))
        return offset, reduce.mean(distance * (distance - by_channel(offset, x)), _other_axes(x))


@dataclass(frozen=True)
class Moments(Op):
    """x -> (center, offset, variance): the mean of each channel, and the `Spread` about it."""

    def infer(self, x: Spec) -> tuple[Spec, Spec, Spec]:
        center = _per_channel(x)
        return center, *Spread().infer(x, center)

    def reference(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        center = _total(_rows(x)) / (x.size // x.shape[1])
        return center, *Spread().reference(x, center)

    def decompose(self, x: Value) -> tuple[Value, ...]:
        center = reduce.mean(x, _other_axes(x))
        return center, *Spread()(x, center)


@dataclass(frozen=True)
class Pooled(Unchanged):
    """Marks a variance as that of the whole batch, of which the array to normalise is `shard`."""

    shard: Shard
    is_view = True


@dataclass(frozen=True)
class Normalization(Op):
    """The base of batch norm's forward and backward ops."""

    eps: float

    def _std(self, variance: Any) -> Any:
        return np.sqrt(variance + self.eps)


@dataclass(frozen=True)
class BatchNorm(Normalization, saved_as="op.batch_norm"):
    """(x, center, offset, variance, weight, bias) -> (x - center - offset) * weight / sqrt(variance + eps) + bias"""

    def infer(self, x: Spec, center: Spec, offset: Spec, variance: Spec, weight: Spec, bias: Spec) -> Spec:
        _per_channel(x, mean=center, variance=variance, weight=weight, bias=bias, offset=offset)
        return x

    def reference(self, x: np.ndarray, *vectors: np.ndarray) -> np.ndarray:
        center, offset, variance, weight, bias = vectors
        return np.moveaxis((_rows(x) - center - offset) * (weight / self._std(variance)) + bias, -1, 1)

    def decompose(self, x: Value, *vectors: Value) -> Value:
        center, offset, variance, weight, bias = (by_channel(vector, x) for vector in vectors)
        return (x - center - offset) * (weight / self._std(variance)) + bias

    def gradient(self, node: Node, cotangent: Value) -> list[Value | None]:
        """Where the statistics are those of x, their part of this node's gradient is folded into that of x.

        That is exact at every order: the backward ops take the statistics as inputs, and the cotangents that they
        give them reach x through `Spread`.
        """
        x, center, offset, variance, weight, _ = node.inputs
        dweight, dbias = BatchNormWeightGradients(self.eps)(cotangent, x, center, offset, variance)
        spread = variance.node
        if isinstance(spread.op, Pooled):
            # The op divides by the rows that it sees, so it is given their share of the whole batch's sums.
            share = constant(spread.op.shard.share, x.dtype)
            sums = [total * share for total in spread.op.shard.summed(dweight, dbias)]
            dx = BatchNormInputGradient(self.eps)(cotangent, x, center, offset, variance, weight, *sums)
            return [dx, None, None, None, dweight, dbias]
        if isinstance(spread.op, Spread) and offset.node is spread and set(spread.inputs) == {x, center}:
            dx = BatchNormInputGradient(self.eps)(cotangent, x, center, offset, variance, weight, dweight, dbias)
            return [dx, None, None, None, dweight, dbias]
        zeros = constant(np.zeros(center.shape), x.dtype)
        dx = self(cotangent, zeros, zeros, variance, weight, zeros)
        padded = variance + constant(self.eps, x.dtype)
        dmean = elementwise(lambda g, w, v: -g * w / np.sqrt(v), dbias, weight, padded, name="mean gradient")
        dvariance = elementwise(lambda g, w, v: -0.5 * g * w / v, dweight, weight, padded, name="variance gradient")
        return [dx, dmean, dmean, dvariance, dweight, dbias]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return True


@dataclass(frozen=True)
class BatchNormWeightGradients(Normalization):
    """(cotangent, x, center, offset, variance) -> the gradients of the weight and the bias"""

    def infer(self, cotangent: Spec, x: Spec, center: Spec, offset: Spec, variance: Spec) -> tuple[Spec, Spec]:
        require_gradient(cotangent, x)
        vector = _per_channel(x, mean=center, offset=offset, variance=variance)
        return vector, vector

    def reference(self, cotangent: np.ndarray, x: np.ndarray, *vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        center, offset, variance = vectors
        return _total(_rows(cotangent) * (_rows(x) - center - offset)) / self._std(variance), _total(_rows(cotangent))

    def decompose(
        self, cotangent: Value, x: Value, center: Value, offset: Value, variance: Value
    ) -> tuple[Value, Value]:
        distance, axes = x - by_channel(center, x) - by_channel(offset, x), _other_axes(x)
        return reduce.sum(cotangent * distance, axes) / self._std(variance), reduce.sum(cotangent, axes)


@dataclass(frozen=True)
class BatchNormInputGradient(Normalization):
    """(cotangent, x, center, offset, variance, weight, dweight, dbias) -> the gradient of x, in training"""

    def infer(self, cotangent: Spec, x: Spec, *vectors: Spec) -> Spec:
        require_gradient(cotangent, x)
        center, offset, variance, weight, dweight, dbias = vectors
        _per_channel(x, mean=center, offset=offset, variance=variance)
        _per_channel(x, weight=weight, weight_gradient=dweight, bias_gradient=dbias)
        return x

    def reference(self, cotangent: np.ndarray, x: np.ndarray, *vectors: np.ndarray) -> np.ndarray:
        center, offset, variance, weight, dweight, dbias = vectors
        std, count = self._std(variance), x.size // max(len(center), 1)
        explained = (_rows(x) - center - offset) * (dweight / (std * count)) + dbias / count
        return np.moveaxis((_rows(cotangent) - explained) * (weight / std), -1, 1)

    def decompose(self, cotangent: Value, x: Value, *vectors: Value) -> Value:
        center, offset, variance, weight, dweight, dbias = (by_channel(vector, x) for vector in vectors)
        std, count = self._std(variance), length_value(math.prod(x.shape[axis] for axis in _other_axes(x)) or 1)
        explained = (x - center - offset) * (dweight / (std * count)) + dbias / count
        return (cotangent - explained) * (weight / std)


def _filled(x: Value, number: float) -> Value:
    """A vector that holds `number` for each channel. If `x` has no channel axis, the op's shape rule refuses it."""
    lengths = [length for length in x.shape[1:2] if not isinstance(length, Size)]
    return constant(np.full(lengths, number), x.dtype)


def _batch_norm(x: Value, statistics: list[Value], weight: Value | None, bias: Value | None, eps: float) -> Value:
    weight, bias = _filled(x, 1) if weight is None else weight, _filled(x, 0) if bias is None else bias
    return BatchNorm(non_negative("eps", eps))(x, *statistics, weight, bias)


@array_function("x", "running_mean", "running_var", "weight", "bias")
def batch_norm(
    x: Value,
    running_mean: Value,
    running_var: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    *,
    eps: float = 1e-5,
) -> Value:
    """(x - running_mean) / sqrt(running_var + eps) * weight + bias, for `x` of shape (batch, channels, ...)."""
    return _batch_norm(x, [running_mean, _filled(x, 0), running_var], weight, bias, eps)


def batch_norm_training(
    x: Value, weight: Value | None, bias: Value | None, eps: float, shard: Shard | None = None
) -> tuple[Value, Value, Value]:
    """Normalise by the batch's own statistics. Gives (y, mean, biased variance)."""
    mean = reduce.mean(x, _other_axes(x))
    offset, variance = Spread()(x, mean)
    if shard:
        mean, offset, variance = _pooled(shard, mean, offset, variance)
    return _batch_norm(x, [mean, offset, variance], weight, bias, eps), mean, variance


def _pooled(shard: Shard, *own: Value) -> tuple[Value, Value, Value]:
    """The whole batch's center, offset and variance, from each rank's.

    A sum of squares would lose the variance to rounding. So each rank fills its own row of a table, and gets them all.
    """
    dtype = own[0].dtype
    own_row = constant(np.eye(shard.ranks.size)[shard.ranks.rank, :, np.newaxis], dtype)
    centers, offsets, variances = shard.summed(*(own_row * vector for vector in own))
    shares = constant(shard.shares[:, np.newaxis], dtype)
    center = reduce.sum(shares * centers, 0)
    offsets = centers - center + offsets
    offset = reduce.sum(shares * offsets, 0)
    spreads = elementwise(lambda v, o, mean: v + (o - mean) ** 2, variances, offsets, offset, name="pool")
    return center, offset, Pooled(shard)(reduce.sum(shares * spreads, 0))
