"""Scaled dot-product attention.

The decomposition makes the whole (queries, keys) matrix of weights. A kernel need not: the backward op takes only what
the forward one did, and computes the weights again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Spec, Value
from nnjit.graph.conditions import agree, at_least, same_shape, stretches
from nnjit.ops import reduce
from nnjit.ops.checks import require_floats, require_gradient, require_shape
from nnjit.ops.creation import length_value, positions
from nnjit.ops.dispatch import Array
from nnjit.ops.elementwise import elementwise
from nnjit.ops.stop_gradient import StopGradient

Item = TypeVar("Item")

SEEDS = 2**32


def dropout_bits(seed: Any, key: Any) -> Any:
    """32 random bits for one weight, from its query's seed and its key's position. Kernels compile this very function.

    The steps are those that finish MurmurHash3. It divides, since `>>` in a scalar function works on floats.
    """
    z = (seed + key * 0x9E3779B9) & 0xFFFFFFFF
    z = ((z ^ z // 2**16) * 0x85EBCA6B) & 0xFFFFFFFF
    z = ((z ^ z // 2**13) * 0xC2B2AE35) & 0xFFFFFFFF
    return z ^ z // 2**16


class Operands(NamedTuple, Generic[Item]):
    query: Item  # (batch, heads, queries, features)
    key: Item  # (batch, key heads, keys, features); each of its heads serves a run of the query's
    value: Item  # (batch, key heads, keys, value features)
    mask: Item | None  # added to the scores. It has their four axes, of which the first three may have a length of 1.
    key_length: Item | None  # (batch,) or (1,): how many keys are read. Out of range, it gives NaN.
    seeds: Item | None  # (batch, heads, queries), for dropout


@dataclass(frozen=True)
class Attending(Op):
    """The settings of attention and of its backward op. The last three say which of the optional `Operands` follow."""

    scale: float
    causal: bool
    has_mask: bool = False
    has_key_length: bool = False
    dropout: float = 0.0

    def operands(self, inputs: Sequence[Item]) -> Operands[Item]:
        are_given, optional = (self.has_mask, self.has_key_length, self.dropout > 0), iter(inputs[3:])
        if len(inputs) != 3 + sum(are_given):
            raise ShapeError(f"expected {3 + sum(are_given)} operands, but got {len(inputs)}")
        return Operands(*inputs[:3], *(next(optional) if is_given else None for is_given in are_given))

    @property
    def threshold(self) -> int:
        """A weight is dropped if its random bits are below this."""
        return round(self.dropout * SEEDS)

    @property
    def kept_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    def _output(self, inputs: Sequence[Spec]) -> Spec:
        query, key, value, mask, key_length, seeds = self.operands(inputs)
        require_floats(query, key, value, *filter(None, [mask]))
        if not (0 <= self.dropout <= 1 and math.isfinite(self.scale)):
            raise ShapeError(f"expected a probability and a finite scale, but got {self.dropout} and {self.scale}")
        if not (
            query.ndim == key.ndim == value.ndim == 4
            and same_shape(key.shape[:3], value.shape[:3])
            and same_shape(query.shape[::3], key.shape[::3])
            and _divides(key.shape[1], query.shape[1])
        ):
            raise ShapeError(
                "expected a query (batch, heads, L, E), a key (batch, heads, S, E) and a value (batch, heads, S, Ev), "
                f"but got {query.shape}, {key.shape} and {value.shape}"
            )
        if not all(at_least(length, 1) for length in (*key.shape[2:], value.shape[3])):
            raise ShapeError(f"expected at least one key and one feature, but got {key.shape} and {value.shape}")
        scores = (*query.shape[:3], key.shape[2])
        if mask and not (mask.ndim == 4 and stretches(mask.shape, scores) and agree(mask.shape[3], scores[3])):
            raise ShapeError(f"expected a mask that broadcasts to {scores}, but got {mask.shape}")
        if key_length and not (key_length.ndim == 1 and stretches(key_length.shape, scores[:1])):
            raise ShapeError(f"expected one key length, or one for each of {scores[0]}, but got {key_length.shape}")
        if seeds:
            require_shape("seeds", seeds, scores[:3])
        if any(spec.dtype != np.int64 for spec in (key_length, seeds) if spec):
            raise ShapeError("expected key lengths and seeds that are integers")
        return query.with_shape((*query.shape[:3], value.shape[3]))

    def _weights(self, x: Operands[Array]) -> Array:
        """softmax(scale * query @ key.T + mask) over the keys that a query may see, and zeros if there are none."""
        queries, keys = _positions(x.query, 2)[:, None], _positions(x.key, 2)
        scores = x.query @ _seen(x.key, x).swapaxes(2, 3) * self.scale
        scores = scores if x.mask is None else scores + x.mask
        if x.key_length is not None:
            length = x.key_length.reshape(-1, 1, 1, 1)
            is_seen = keys <= queries + (length - x.query.shape[2]) if self.causal else keys < length
            is_in_range = (length >= 0) & (length <= _length(x.key, 2))
            scores = np.where(is_in_range, np.where(is_seen, scores, -np.inf), np.nan)
        elif self.causal:
            scores = np.where(keys <= queries, scores, -np.inf)
        top = _constant_of(scores).max(3, keepdims=True)
        powers = np.exp(scores - np.where(top == -np.inf, 0.0, top))
        total = powers.sum(3, keepdims=True)
        return powers / np.where(total == 0, 1.0, total)

    def _dropped(self, weights: Array, x: Operands[Array]) -> Array:
        if x.seeds is None:
            return weights
        places = x.seeds[..., None], _positions(x.key, 2)
        bits = elementwise(dropout_bits, *places) if isinstance(weights, Value) else dropout_bits(*places)
        return weights * (bits >= self.threshold) * self.kept_scale

    def _backward(self, cotangent: Array, x: Operands[Array]) -> tuple[Array, Array]:
        """The weights, and the gradient of the scores."""
        weights = self._weights(x)
        dweights = self._dropped(cotangent @ _seen(x.value, x).swapaxes(2, 3), x)
        return weights, weights * (dweights - (weights * dweights).sum(3, keepdims=True))


@dataclass(frozen=True)
class Attention(Attending, saved_as="op.attention"):
    """(*operands) -> softmax(scale * query @ key.T + mask) @ value

    If it is causal, query i sees the keys up to i. Given a key length, the last query sees up to the last key read.
    """

    def infer(self, *inputs: Spec) -> Spec:
        return self._output(inputs)

    def decompose(self, *inputs: Array) -> Array:
        x = self.operands(inputs)
        return self._dropped(self._weights(x), x) @ _seen(x.value, x)

    reference = decompose

    def gradient(self, node: Node, cotangent: Value) -> list[Value | None]:
        x, backward = self.operands(node.inputs), AttentionGradient(**vars(self))
        gradients = list(backward(cotangent, *node.inputs))
        if x.mask is not None:  # it is computed only for a mask that is learnt
            gradients.append(reduce.sum_to(self._backward(cotangent, x)[1], x.mask.shape))
        return [*gradients, *[None] * (len(node.inputs) - len(gradients))]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return True


@dataclass(frozen=True)
class AttentionGradient(Attending):
    """(cotangent, *operands) -> the gradients of the query, the key and the value"""

    def infer(self, cotangent: Spec, *inputs: Spec) -> Sequence[Spec]:
        require_gradient(cotangent, self._output(inputs))
        return inputs[:3]

    def decompose(self, cotangent: Array, *inputs: Array) -> tuple[Array, Array, Array]:
        x = self.operands(inputs)
        weights, dscores = self._backward(cotangent, x)
        dkey = dscores.swapaxes(2, 3) @ x.query * self.scale
        dvalue = self._dropped(weights, x).swapaxes(2, 3) @ cotangent
        return dscores @ _seen(x.key, x) * self.scale, _summed_by_key_head(dkey, x), _summed_by_key_head(dvalue, x)

    reference = decompose


def _divides(part: Any, whole: Any) -> bool:
    return agree(part, whole) or (
        isinstance(part, int) and isinstance(whole, int) and 0 < part < whole and not whole % part
    )


def _constant_of(x: Array) -> Array:
    return StopGradient()(x) if isinstance(x, Value) else x


def _positions(x: Array, axis: int) -> Array:
    return positions(x.shape[axis]) if isinstance(x, Value) else np.arange(x.shape[axis])


def _length(x: Array, axis: int) -> Array:
    return length_value(x.shape[axis]) if isinstance(x, Value) else x.shape[axis]


def _seen(rows: Array, x: Operands[Array]) -> Array:
    """The keys or the values, for each of the query's heads, with zeros for those that are not read."""
    if x.key_length is not None:
        rows = np.where(_positions(rows, 2)[:, None] < x.key_length.reshape(-1, 1, 1, 1), rows, 0.0)
    heads, key_heads = x.query.shape[1], rows.shape[1]
    return rows if agree(heads, key_heads) else rows[:, np.arange(heads) // (heads // key_heads)]


def _summed_by_key_head(gradient: Array, x: Operands[Array]) -> Array:
    (batch, heads, *rest), key_heads = gradient.shape, x.key.shape[1]
    return gradient if agree(heads, key_heads) else gradient.reshape(batch, key_heads, heads // key_heads, *rest).sum(2)
