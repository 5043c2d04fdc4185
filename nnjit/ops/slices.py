"""Cutting arrays along an axis, and joining them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Batched, Node, Op, Spec, Value, constant
from nnjit.ops.checks import normal_axis, require_axes, require_floats
from nnjit.ops.creation import promoted
from nnjit.ops.dispatch import Eager, as_array
from nnjit.ops.shape import expand_dims


def _with_length(x: Spec, axis: int, length: int | Batched) -> Spec:
    return x.with_shape((*x.shape[:axis], length, *x.shape[axis + 1 :]))


@dataclass(frozen=True)
class Slicing(Op):
    """The settings of a slice and of its backward op: evenly spaced places along an axis."""

    axis: int
    start: int
    step: int

    def _check(self, count: int | Batched, length: int | Batched) -> None:
        if isinstance(count, Batched) or isinstance(length, Batched):
            raise ShapeError(f"axis {self.axis} is the batch, whose length is not known yet")
        ends = self.start, self.start + (count - 1) * self.step
        if not self.step or min(count, length) < 0 or (count and not 0 <= min(ends) <= max(ends) < length):
            raise ShapeError(f"{count} places from {self.start} in steps of {self.step} do not lie within {length}")

    def _key(self, count: int) -> tuple[Any, ...]:
        return (*[slice(None)] * self.axis, self.start + self.step * np.arange(count))

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return self.axis != 0


@dataclass(frozen=True)
class Slice(Slicing, saved_as="op.slice"):
    count: int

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

    length: int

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
        for other in others:
            if other.ndim != first.ndim or _with_length(other, self.axis, 0) != _with_length(first, self.axis, 0):
                raise ShapeError(
                    f"expected arrays that differ only along axis {self.axis}, but got {first} and {other}"
                )
        lengths = [spec.shape[self.axis] for spec in (first, *others)]
        batches = [length.multiple for length in lengths if isinstance(length, Batched)]
        if 0 < len(batches) < len(lengths):
            raise ShapeError(f"lengths {lengths} do not add up to a multiple of the batch size")
        return _with_length(first, self.axis, Batched(sum(batches)) if batches else sum(lengths))

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays, self.axis)

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        counts = [value.shape[self.axis] for value in node.inputs]
        starts = itertools.accumulate(counts, initial=0)
        return [Slice(self.axis, start, 1, count)(cotangent) for start, count in zip(starts, counts, strict=False)]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return self.axis != 0


def _joined(name: str, join: Callable[..., Value], arrays: Sequence[Any]) -> Any:
    """Apply `join` to a list of arrays or values: in the graph if any is traced, and else at once."""
    given = [x if isinstance(x, Value) else as_array(x, f"arrays[{n}]") for n, x in enumerate(arrays)]
    if not given:
        raise ShapeError(f"{name} needs at least one array.")
    if any(isinstance(x, Value) for x in given):
        return join(*(x if isinstance(x, Value) else constant(x) for x in given))
    return Eager.run(join, *given)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays end to end along an axis that they have."""
    return _joined("concatenate", lambda *xs: Concatenate(normal_axis(axis, xs[0].ndim))(*promoted(*xs)), arrays)


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays of one shape along a new axis."""

    def join(*values: Value) -> Value:
        if len({value.shape for value in values}) > 1:
            raise ShapeError(f"stack expected arrays of one shape, but got {[value.shape for value in values]}.")
        return concatenate([expand_dims(value, axis) for value in values], axis)

    return _joined("stack", join, arrays)
