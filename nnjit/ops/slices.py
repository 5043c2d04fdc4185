"""Cutting arrays along an axis, and joining them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Spec, Value
from nnjit.graph.conditions import at_least, same_shape
from nnjit.graph.size import Length, Sizes, bound
from nnjit.ops.checks import normal_axis, require_axes, require_floats
from nnjit.ops.creation import promoted
from nnjit.ops.dispatch import apply_to_all
from nnjit.ops.shape import expand_dims


def _with_length(x: Spec, axis: int, length: Length) -> Spec:
    return x.with_shape((*x.shape[:axis], length, *x.shape[axis + 1 :]))


@dataclass(frozen=True)
class Slicing(Op):
    """The settings of a slice and of its backward op: evenly spaced places along an axis."""

    axis: int
    start: Length
    step: int

    def _check(self, count: Length, length: Length) -> None:
        # Only `x[key]` makes a symbolic count, from bounds that it has clipped.
        ends = (self.start, self.start + (count - 1) * self.step) if isinstance(count, int) and count else ()
        is_within = all(at_least(end, 0) and at_least(length - 1, end) for end in ends)
        if not (self.step and at_least(count, 0) and at_least(length, 0) and is_within):
            places = f"{count} places from {self.start} in steps of {self.step} do"
            raise ShapeError(
                f"{f'index {self.start} does' if count == 1 else places} not lie within a length of {length}"
            )

    def _key(self, count: int) -> tuple[Any, ...]:
        return (*[slice(None)] * self.axis, self.start + self.step * np.arange(count))

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return self.axis != 0


@dataclass(frozen=True)
class Slice(Slicing, saved_as="op.slice"):
    count: Length

    def at(self, sizes: Sizes) -> Op:
        op = bound(self, sizes)
        return op if op is self else op.normalized()

    def normalized(self) -> "Slice":
        """The canonical form: an empty slice starts at 0, and one of at most one element has a step of 1."""
        return replace(self, start=0 if self.count == 0 else self.start, step=1) if self.count in (0, 1) else self

    def infer(self, x: Spec) -> Spec:
        require_axes(x, self.axis)
        self._check(self.count, x.shape[self.axis])
        return _with_length(x, self.axis, self.count)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x[self._key(self.count)]

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        return [SliceGradient(self.axis, self.start, self.step, node.inputs[0].shape[self.axis])(cotangent)]


@dataclass(frozen=True)
class SliceGradient(Slicing):
    """cotangent -> zeros of `length` along the axis, with cotangent at the places"""

    length: Length

    def infer(self, cotangent: Spec) -> Spec:
        require_floats(cotangent)
        require_axes(cotangent, self.axis)
        self._check(cotangent.shape[self.axis], self.length)
        return _with_length(cotangent, self.axis, self.length)

    def reference(self, cotangent: np.ndarray) -> np.ndarray:
        gradient = np.zeros(self.infer(Spec(cotangent.shape, cotangent.dtype)).shape)
        gradient[self._key(cotangent.shape[self.axis])] = cotangent
        return gradient

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        return [Slice(self.axis, self.start, self.step, node.inputs[0].shape[self.axis])(cotangent)]


@dataclass(frozen=True)
class Concatenate(Op, saved_as="op.concatenate"):
    axis: int

    def infer(self, first: Spec, *others: Spec) -> Spec:
        require_axes(first, self.axis)
        across = _with_length(first, self.axis, 0)
        for other in others:
            if other.ndim != first.ndim or not _with_length(other, self.axis, 0).agrees_with(across):
                raise ShapeError(
                    f"expected arrays that differ only along axis {self.axis}, but got {first} and {other}"
                )
        return _with_length(first, self.axis, sum(spec.shape[self.axis] for spec in (first, *others)))

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays, self.axis)

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        counts = [value.shape[self.axis] for value in node.inputs]
        starts = itertools.accumulate(counts, initial=0)
        return [Slice(self.axis, start, 1, count)(cotangent) for start, count in zip(starts, counts, strict=False)]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return self.axis != 0


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays end to end along an axis that they have."""
    return apply_to_all("concatenate", lambda *xs: Concatenate(normal_axis(axis, xs[0].ndim))(*promoted(*xs)), arrays)


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays of one shape along a new axis."""

    def join(*values: Value) -> Value:
        if not all(same_shape(value.shape, values[0].shape) for value in values):
            raise ShapeError(f"stack expected arrays of one shape, but got {[value.shape for value in values]}.")
        return concatenate([expand_dims(value, axis) for value in values], axis)

    return apply_to_all("stack", join, arrays)
