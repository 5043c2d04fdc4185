"""Sorting, and finding the largest few. Both are one op, which gives the first k elements of a stable order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Spec, Value
from nnjit.graph.conditions import at_least
from nnjit.graph.size import Length
from nnjit.ops.checks import normal_axis, require_axes, require_numbers
from nnjit.ops.creation import astype, checked_length, length_value, positions
from nnjit.ops.dispatch import array_function
from nnjit.ops.index import TakeGradient
from nnjit.ops.shape import reshape
from nnjit.support.options import flag, unknown

KINDS = "quicksort", "mergesort", "heapsort", "stable"  # NumPy's; a stable sort is a right answer for each


@dataclass(frozen=True)
class TopK(Op, saved_as="op.top_k"):
    """x -> (the `k` largest or smallest elements along `axis` in order, their indices)

    NaN is larger than any number. Of elements that tie, the earlier comes first in either direction.
    """

    axis: int
    k: Length
    largest: bool

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        require_numbers(x)
        require_axes(x, self.axis)
        if not (at_least(self.k, 0) and at_least(x.shape[self.axis], self.k)):
            raise ShapeError(f"cannot pick {self.k} elements along axis {self.axis} of shape {x.shape}")
        shape = (*x.shape[: self.axis], self.k, *x.shape[self.axis + 1 :])
        return x.with_shape(shape), Spec(shape, np.int64)

    def reference(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.largest:
            mirrored = np.flip(x, self.axis).argsort(self.axis, kind="stable")
            order = x.shape[self.axis] - 1 - np.flip(mirrored, self.axis)
        else:
            order = x.argsort(self.axis, kind="stable")
        indices = order.take(np.arange(self.k), self.axis)
        return np.take_along_axis(x, indices, self.axis), indices

    def gradient(self, node: Node, cotangents: tuple[Value, Value]) -> list[Value]:
        [x], indices = node.inputs, node.outputs[1]
        outer, inner = math.prod(x.shape[: self.axis]), math.prod(x.shape[self.axis + 1 :])
        starts = reshape(positions(outer), (outer, 1, 1)) * length_value(x.shape[self.axis])
        places = (starts + reshape(indices, (outer, self.k, inner))) * length_value(inner) + positions(inner)
        scatter = TakeGradient(0, False, x.spec.size)
        return [reshape(scatter(reshape(cotangents[0], places.shape), places), x.shape)]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return self.axis != 0


class Top(NamedTuple):
    values: Any
    indices: Any


def _first(x: Value, k: Length | None, axis: int | None, largest: bool) -> Top:
    x, axis = (reshape(x, -1), 0) if axis is None else (x, normal_axis(axis, x.ndim))
    op = TopK(axis, x.shape[axis] if k is None else k, largest)
    values, indices = op(astype(x, np.int64) if x.dtype.kind == "b" else x)
    return Top(astype(values, x.dtype), indices)


@array_function("x")
def topk(x: Value, k: Length, axis: int = -1, largest: bool = True, sorted: bool = True) -> Top:
    """The `k` largest elements along `axis`, or the smallest, as a named tuple `(values, indices)`.

    They are always sorted, with the earlier of two equals first. NaN is larger than any number.
    """
    flag("sorted", sorted)
    return _first(x, checked_length("k", k), axis, flag("largest", largest))


@array_function("x")
def sort(x: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Value:
    """`x` in ascending order along `axis`, or flattened. NaN comes last, and every `kind` is stable."""
    return _sorted(x, axis, kind, stable).values


@array_function("x")
def argsort(x: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Value:
    """The indices that sort `x` along `axis`, or flattened. NaN comes last, and equal elements keep their order."""
    return _sorted(x, axis, kind, stable).indices


def _sorted(x: Value, axis: int | None, kind: str | None, stable: bool | None) -> Top:
    if kind is not None and kind not in KINDS:
        raise unknown("kind of sort", kind, KINDS)
    if stable is not None:
        flag("stable", stable)
    return _first(x, None, axis, largest=False)
