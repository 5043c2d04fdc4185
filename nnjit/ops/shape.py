"""Ops that give the same elements another shape. They cost no copy where the layout allows."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Size, Spec, Value
from nnjit.graph.conditions import agree, at_least
from nnjit.graph.size import Length, Sizes, bound, is_free
from nnjit.graph.spec import Shape
from nnjit.ops.checks import Axes, listed_axes, normal_axis
from nnjit.ops.dispatch import array_function, gives_view
from nnjit.support.options import whole_length


@dataclass(frozen=True)
class Reshape(Op, saved_as="op.reshape"):
    shape: tuple[Length, ...]
    is_view = True

    def infer(self, x: Spec) -> Spec:
        shape = _without_wildcard(self.shape, x.size)
        if not (all(at_least(length, 0) for length in shape) and agree(math.prod(shape), x.size)):
            raise ShapeError(f"cannot reshape {x.shape} to {self.shape}")
        return x.with_shape(shape)

    def at(self, sizes: Sizes) -> Op:
        op = bound(self, sizes)
        if op.shape.count(-1) > self.shape.count(-1):  # it would pass for the wildcard
            raise ShapeError(f"The shape {self.shape} has a negative length: {op.shape}.")
        return op

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        return [reshape(cotangent, node.inputs[0].shape)]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return True


@dataclass(frozen=True)
class Transpose(Op, saved_as="op.transpose"):
    axes: tuple[int, ...]
    is_view = True

    def infer(self, x: Spec) -> Spec:
        if sorted(self.axes) != list(range(x.ndim)):
            raise ShapeError(f"axes {self.axes} are no permutation of those of {x.shape}")
        return x.with_shape(x.shape[axis] for axis in self.axes)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.axes)

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        return [transpose(cotangent, np.argsort(self.axes).tolist())]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return self.axes[0] == 0


@gives_view(np.reshape)
@array_function("x")
def reshape(x: Value, shape: Sequence[Any] | int) -> Value:
    """The same elements in row-major order. One length may be -1, for whatever is left."""
    given = (shape,) if isinstance(shape, numbers.Integral | Size) else tuple(shape)  # type: ignore[arg-type]
    if given == x.shape:
        return x
    lengths = [n if isinstance(n, Size) else whole_length("shape", n, least=-1) for n in given]
    symbolic = [length for length in lengths if isinstance(length, Size)]
    if len(symbolic) != 1 or is_free(symbolic[0]):
        return Reshape(tuple(lengths))(x)
    # With the batch alone in the -1, the op is the same for every batch size.
    settled = _without_wildcard(tuple(lengths), x.spec.size)
    if sum(isinstance(length, Size) for length in settled) > 1 or 0 in settled:
        return Reshape(tuple(lengths))(x)
    if math.prod(settled) != x.spec.size:
        raise ShapeError(f"Cannot reshape {x.shape} to {given}.")
    return Reshape(tuple(-1 if isinstance(length, Size) else length for length in settled))(x)


def _without_wildcard(shape: Shape, size: Length) -> Shape:
    """`shape`, with a single -1 replaced by what is left of `size`."""
    known = math.prod(length for length in shape if length != -1)
    if shape.count(-1) != 1 or known == 0:
        return shape
    return tuple(size // known if length == -1 else length for length in shape)


@gives_view(lambda x: x.reshape(len(x), -1))
@array_function("x")
def flatten(x: Value) -> Value:
    """Each sample as one row: (N, ...) to (N, features)."""
    if x.ndim == 0:
        raise ShapeError("flatten expected a batch, but got a scalar.")
    return reshape(x, (x.shape[0], math.prod(x.shape[1:])))


@gives_view(np.transpose)
@array_function("x")
def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    """Permute the axes; by default, reverse them."""
    order = range(x.ndim)[::-1] if axes is None else axes
    return Transpose(tuple(normal_axis(axis, x.ndim) for axis in order))(x)


@gives_view(np.swapaxes)
@array_function("x")
def swapaxes(x: Value, axis1: int, axis2: int) -> Value:
    """Exchange two axes."""
    first, second = normal_axis(axis1, x.ndim), normal_axis(axis2, x.ndim)
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


@gives_view(np.moveaxis)
@array_function("x")
def moveaxis(x: Value, source: Axes, destination: Axes) -> Value:
    """Move axes to new places. The others keep their order."""
    moved, places = listed_axes("moveaxis", source, x.ndim), listed_axes("moveaxis", destination, x.ndim)
    if len(moved) != len(places):
        raise ShapeError(f"moveaxis expected a destination for each of {source!r}, but got {destination!r}.")
    arriving, staying = dict(zip(places, moved, strict=True)), (axis for axis in range(x.ndim) if axis not in moved)
    return transpose(x, [arriving[place] if place in arriving else next(staying) for place in range(x.ndim)])


@gives_view(np.expand_dims)
@array_function("x")
def expand_dims(x: Value, axis: int | Sequence[int]) -> Value:
    """Add axes of length 1, at these places in the result."""
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    added, lengths = listed_axes("expand_dims", axis if isinstance(axis, Sequence) else [axis], rank), iter(x.shape)
    return reshape(x, [1 if place in added else next(lengths) for place in range(rank)])


@gives_view(np.squeeze)
@array_function("x")
def squeeze(x: Value, axis: Axes = None) -> Value:
    """Remove axes of length 1: these, or all of them. A symbolic size never counts as one."""
    units = [place for place, length in enumerate(x.shape) if length == 1]
    removed = units if axis is None else listed_axes("squeeze", axis, x.ndim)
    if not set(removed) <= set(units):
        raise ShapeError(f"squeeze removes only axes of length 1, but got axis={axis!r} for shape {x.shape}.")
    return reshape(x, [length for place, length in enumerate(x.shape) if place not in removed])
