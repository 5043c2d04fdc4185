"""Batches of sequences that differ in length, and a linear layer's backward products over their real steps alone.

Such a batch is an array (batch, steps, features) with a vector of lengths. What lies past a row's length is *padding*,
which may hold anything. A length that is out of range counts as all of the steps.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Op, Spec
from nnjit.graph.conditions import at_least
from nnjit.ops.checks import require_shape
from nnjit.ops.creation import arange
from nnjit.ops.dense import LinearInputGradient, LinearWeightGradient
from nnjit.ops.dispatch import Array


def require_sequences(x: Spec, lengths: Spec | None) -> None:
    if x.ndim != 3 or not all(at_least(length, 1) for length in x.shape):
        raise ShapeError(f"expected sequences (batch, steps, features) with no empty axis, but got {x.shape}")
    if lengths is not None:
        if lengths.dtype != np.int64:
            raise ShapeError(f"expected integer lengths, but got {lengths}")
        require_shape("lengths", lengths, x.shape[:1])


def real_steps(lengths: Array, steps: Any) -> Array:
    """A mask (batch, steps, 1) that is False on the padding."""
    return ((lengths[:, None] > arange(steps)) | (lengths[:, None] < 0))[:, :, None]


def _as_rows(x: Array, lengths: Array) -> Array:
    """A matrix with a row for each step, and zeros for the padding."""
    batch, steps, features = x.shape
    return np.where(real_steps(lengths, steps), x, 0).reshape(batch * steps, features)


@dataclass(frozen=True)
class RaggedInputGradient(Op):
    """(cotangent, weight, lengths) -> cotangent @ weight, with zeros on the padding"""

    def infer(self, cotangent: Spec, weight: Spec, lengths: Spec) -> Spec:
        require_sequences(cotangent, lengths)
        return LinearInputGradient().infer(cotangent, weight)

    def decompose(self, cotangent: Array, weight: Array, lengths: Array) -> Array:
        return (_as_rows(cotangent, lengths) @ weight).reshape(*cotangent.shape[:2], weight.shape[1])

    reference = decompose


@dataclass(frozen=True)
class RaggedWeightGradient(Op):
    """(cotangent, x, lengths) -> cotangent.T @ x, summed over the steps that are not padding"""

    def infer(self, cotangent: Spec, x: Spec, lengths: Spec) -> Spec:
        require_sequences(x, lengths)
        return LinearWeightGradient().infer(cotangent, x)

    def decompose(self, cotangent: Array, x: Array, lengths: Array) -> Array:
        return (_as_rows(x, lengths).T @ _as_rows(cotangent, lengths)).T

    reference = decompose
