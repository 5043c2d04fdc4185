"""The matrix product, `@`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Size, Spec, Value
from nnjit.graph.conditions import agree
from nnjit.graph.size import is_free
from nnjit.graph.spec import broadcast_shapes
from nnjit.ops import reduce
from nnjit.ops.checks import require_floats
from nnjit.ops.creation import astype, promoted
from nnjit.ops.dense import linear
from nnjit.ops.dispatch import array_function
from nnjit.ops.shape import expand_dims, squeeze, swapaxes


@dataclass(frozen=True)
class Matmul(Op, saved_as="op.matmul"):
    """(a, b) -> a @ b, for stacks of matrices whose leading axes broadcast"""

    def infer(self, a: Spec, b: Spec) -> Spec:
        require_floats(a, b)
        if min(a.ndim, b.ndim) < 2 or not agree(a.shape[-1], b.shape[-2]):
            raise ShapeError(f"expected shapes (..., m, k) and (..., k, n), but got {a.shape} and {b.shape}")
        return a.with_shape((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a @ b

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        a, b = node.inputs
        da, db = self(cotangent, swapaxes(b, -1, -2)), self(swapaxes(a, -1, -2), cotangent)
        return [reduce.sum_to(da, a.shape), reduce.sum_to(db, b.shape)]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return True


@array_function("a", "b")
def matmul(a: Value, b: Value) -> Value:
    """a @ b, as in NumPy: leading axes broadcast, and a vector is a row on the left and a column on the right."""
    if not (a.ndim and b.ndim) or not agree(a.shape[-1], b.shape[-min(b.ndim, 2)]):
        raise ShapeError(f"matmul expected shapes (..., m, k) and (..., k, n), but got {a.shape} and {b.shape}.")
    a, b = promoted(a, b)
    is_fixed = all(not isinstance(length, Size) and length for length in (*a.shape, *b.shape))
    if a.dtype.kind == "f" and {a.ndim, b.ndim} == {1, 2} and is_fixed:
        return linear(a, swapaxes(b, 0, 1)) if a.ndim == 1 else linear(b, a)
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    if a.dtype.kind != "f":
        return astype(reduce.sum(expand_dims(a, -1) * expand_dims(b, -3), -2), a.dtype)
    # With one matrix on the right, all of the left's rows make a single product, which has the fastest kernels.
    is_one_matrix = b.ndim == 2 and not any(length == 0 or is_free(length) for length in b.shape)
    return linear(a, swapaxes(b, 0, 1)) if is_one_matrix else Matmul()(a, b)
