"""A linear layer over lists of (index, value), whose cost follows the lists' length and not the input's width.

The lists lie along the last axis. Any axes before it are rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Spec, Value, constant
from nnjit.graph.conditions import same_shape
from nnjit.ops.checks import require_floats, require_gradient, require_shape
from nnjit.ops.creation import astype, ones_like
from nnjit.ops.dispatch import array_function, as_array
from nnjit.ops.index import IndexRange, Lookup, checked_indices, if_in_range
from nnjit.ops.reduce import sum_to

PADDING = -1


def _columns(weight: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The weight's columns at `indices`, as (..., list, out). The caller masks those that are out of range."""
    return weight.T[np.clip(indices, 0, weight.shape[1] - 1)]


@dataclass(frozen=True)
class SparseLinear(Lookup, saved_as="op.sparse_linear"):
    """(values, weight, indices, start) -> start + the sum over k of values[..., k] * weight[:, indices[..., k]]

    `start` is a bias, or has the output's shape. Padding adds nothing, and any other index out of range gives NaN.
    """

    def infer(self, values: Spec, weight: Spec, indices: Spec, start: Spec) -> Spec:
        require_floats(values, weight, start)
        if indices.dtype != np.int64 or not indices.ndim:
            raise ShapeError(f"expected lists of integer indices, but got {indices}")
        if weight.ndim != 2 or 0 in weight.shape:
            raise ShapeError(f"expected a weight (out, in), but got {weight.shape}")
        require_shape("a value for each index, so values", values, indices.shape)
        output = values.with_shape((*indices.shape[:-1], weight.shape[0]))
        if not (start.shape == output.shape[-1:] or same_shape(start.shape, output.shape)):
            raise ShapeError(f"expected a bias or a previous output of shape {output.shape}, but got {start.shape}")
        return output

    def index_range(self, node: Node) -> IndexRange:
        return IndexRange(node.inputs[2], PADDING, node.inputs[1].shape[1])

    def reference(self, values: np.ndarray, weight: np.ndarray, indices: np.ndarray, start: np.ndarray) -> np.ndarray:
        factors = np.where((indices < PADDING) | (indices >= weight.shape[1]), np.nan, values)
        terms = factors[..., None] * _columns(weight, indices)
        return start + terms.sum(-2, where=indices[..., None] != PADDING)

    def gradient(self, node: Node, cotangent: Value) -> list[Value | None]:
        values, weight, indices, start = node.inputs
        dweight = SparseLinearWeightGradient(weight.shape[1])(cotangent, values, indices)
        return [SparseLinearValueGradient()(cotangent, weight, indices), dweight, None, sum_to(cotangent, start.shape)]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return not batched[1]


@dataclass(frozen=True)
class SparseLinearValueGradient(Op):
    """(cotangent, weight, indices) -> cotangent @ weight at the indices, and 0 at those out of range"""

    def infer(self, cotangent: Spec, weight: Spec, indices: Spec) -> Spec:
        values = cotangent.with_shape(indices.shape)
        require_gradient(cotangent, SparseLinear().infer(values, weight, indices, cotangent))
        return values

    def reference(self, cotangent: np.ndarray, weight: np.ndarray, indices: np.ndarray) -> np.ndarray:
        products = (cotangent[..., None, :] * _columns(weight, indices)).sum(-1)
        return np.where((indices >= 0) & (indices < weight.shape[1]), products, 0)

    def gradient(self, node: Node, cotangent: Value) -> list[Value | None]:
        dy, weight, indices = node.inputs
        dweight = SparseLinearWeightGradient(weight.shape[1])(dy, cotangent, indices)
        return [_product_in_range(cotangent, weight, indices), dweight, None]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return not batched[1]


@dataclass(frozen=True)
class SparseLinearWeightGradient(Op):
    """(cotangent, values, indices) -> the gradient of the weight. Each column adds up its terms in their order."""

    in_features: int

    def infer(self, cotangent: Spec, values: Spec, indices: Spec) -> Spec:
        weight = cotangent.with_shape((*cotangent.shape[-1:], self.in_features))
        require_gradient(cotangent, SparseLinear().infer(values, weight, indices, cotangent))
        return weight

    def reference(self, cotangent: np.ndarray, values: np.ndarray, indices: np.ndarray) -> np.ndarray:
        counts = (indices >= 0) & (indices < self.in_features)
        columns = np.zeros((self.in_features, cotangent.shape[-1]))
        np.add.at(columns, indices[counts], (values[..., None] * cotangent[..., None, :])[counts])
        return columns.T

    def gradient(self, node: Node, cotangent: Value) -> list[Value | None]:
        dy, values, indices = node.inputs
        return [
            _product_in_range(values, cotangent, indices),
            SparseLinearValueGradient()(dy, cotangent, indices),
            None,
        ]


def _product_in_range(values: Value, weight: Value, indices: Value) -> Value:
    """`SparseLinear` with no bias, in which an index out of range adds nothing, as in the backward ops."""
    return _sparse_linear(if_in_range(indices, 0, weight.shape[1], indices, PADDING), values, weight, None)


def sparse_linear(indices: Any, values: Any, weight: Any, start: Any = None) -> Any:
    """start + x @ weight.T, where each row of x is zero but for `values` at `indices`.

    Both are (..., list length). An index of -1 pads a list, repeated indices add up, and None for `values` means
    ones. `start` is a bias (out,) or an earlier output. Indices in a plain array are checked at once. A traced one
    that is out of range gives a row of NaN.
    """
    weight = weight if isinstance(weight, Value) else as_array(weight, "weight")
    if weight.ndim != 2:
        raise ShapeError(f"sparse_linear expected a weight of shape (out, in), but got {weight.shape}.")
    return _sparse_linear(checked_indices(indices, weight.shape[1], wraps=False, pads=True), values, weight, start)


@array_function("indices", "values", "weight", "start")
def _sparse_linear(indices: Value, values: Value | None, weight: Value, start: Value | None) -> Value:
    if values is None:
        values = ones_like(indices, weight.dtype)
    elif values.dtype.kind != "f":
        values = astype(values, weight.dtype)
    start = constant(np.zeros(weight.shape[0]), weight.dtype) if start is None else start
    return SparseLinear()(values, weight, indices, start)
