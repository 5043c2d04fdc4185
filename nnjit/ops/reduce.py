"""Reductions, and broadcasting, which is the gradient of a sum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Spec, Value, constant
from nnjit.graph.conditions import at_least, same_shape
from nnjit.graph.size import Length
from nnjit.graph.spec import broadcast_shapes
from nnjit.graph.trace import net_floats
from nnjit.ops.checks import Axes, listed_axes, normal_axis, require_axes, require_floats
from nnjit.ops.dispatch import array_function
from nnjit.ops.shape import reshape

Kind = Literal["sum", "mean", "max", "min", "argmax"]


@dataclass(frozen=True)
class Reduce(Op, saved_as="op.reduce"):
    """Combine the elements along `axes`. "argmax" takes one axis, and gives the first NaN or maximum."""

    kind: Kind
    axes: tuple[int, ...]  # ascending

    @property
    def name(self) -> str:
        return self.kind

    def infer(self, x: Spec) -> Spec:
        require_axes(x, *self.axes)
        if self.kind not in get_args(Kind) or (self.kind == "argmax" and len(self.axes) != 1):
            raise ShapeError(f"there is no reduction {self.kind!r} over axes {self.axes}")
        if self.kind == "mean" or x.dtype != np.int64:
            require_floats(x)
        if self.kind != "sum" and not all(at_least(x.shape[axis], 1) for axis in self.axes):
            raise ShapeError(f"there is nothing to reduce in shape {x.shape}")
        shape = [length for axis, length in enumerate(x.shape) if axis not in self.axes]
        return Spec(shape, np.int64 if self.kind == "argmax" else x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return getattr(x, self.kind)(self.axes[0] if self.kind == "argmax" else self.axes)

    def identity(self, dtype: np.dtype) -> np.generic:
        """The identity element of a sum, a maximum or a minimum."""
        least, most = (-np.inf, np.inf) if dtype.kind == "f" else (-(2**63), 2**63 - 1)
        return dtype.type({"sum": 0, "max": least, "min": most}[self.kind])

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        [x] = node.inputs
        if self.kind in ("max", "min"):  # elements that tie share the gradient evenly
            winners = (x == _with_unit_axes(node.output, x, self.axes)).astype(x.dtype)
            return [winners * _with_unit_axes(cotangent / sum(winners, self.axes), x, self.axes)]
        if self.kind == "mean":
            # A value, not a literal: a count of 1 would simplify to another formula, and so compile anew.
            cotangent = cotangent / constant(math.prod(x.shape[axis] for axis in self.axes), x.dtype)
        return [broadcast_to(_with_unit_axes(cotangent, x, self.axes), x.shape)]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return 0 not in self.axes


@dataclass(frozen=True)
class Broadcast(Op, saved_as="op.broadcast"):
    shape: tuple[Length, ...]

    def infer(self, x: Spec) -> Spec:
        is_valid = all(at_least(length, 0) for length in self.shape)
        if not (is_valid and same_shape(broadcast_shapes(x.shape, self.shape), self.shape)):
            raise ShapeError(f"cannot broadcast {x.shape} to {self.shape}")
        return x.with_shape(self.shape)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.shape)

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        return [sum_to(cotangent, node.inputs[0].shape)]


@dataclass(frozen=True)
class SquaredNorm(Op):
    """The sum of the squares of all elements of all inputs. It is finite only if each of them is.

    The last `checked` inputs are only checked for that: they add 0, or NaN.
    """

    checked: int = 0

    def scales(self, input_count: int) -> list[int]:
        """What each input is multiplied by before it is squared."""
        return [1] * (input_count - self.checked) + [0] * self.checked

    def infer(self, *arrays: Spec) -> Spec:
        require_floats(*arrays)
        if not 0 <= self.checked <= len(arrays):
            raise ShapeError(f"cannot check {self.checked} of {len(arrays)} arrays")
        return arrays[0].with_shape(())

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return np.sum([np.square(scale * x).sum() for scale, x in zip(self.scales(len(arrays)), arrays, strict=True)])

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        return [2 * scale * cotangent * x for scale, x in zip(self.scales(len(node.inputs)), node.inputs, strict=True)]


def broadcast_to(x: Value, shape: tuple[int, ...]) -> Value:
    return x if x.shape == shape else Broadcast(shape)(x)


def sum_to(x: Value, shape: tuple[int, ...]) -> Value:
    """Sum over the axes that broadcasting an array of `shape` to `x` would add or stretch."""
    added = x.ndim - len(shape)
    axes = [axis for axis in range(x.ndim) if axis < added or shape[axis - added] != x.shape[axis]]
    return reshape(Reduce("sum", tuple(axes))(x), shape) if axes else x


def _with_unit_axes(reduced: Value, x: Value, axes: tuple[int, ...]) -> Value:
    return reshape(reduced, [1 if axis in axes else length for axis, length in enumerate(x.shape)])


def _reduce(kind: Kind, x: Value, axis: Axes, keepdims: bool) -> Value:
    axes = tuple(sorted(listed_axes(kind, axis, x.ndim)))
    if x.dtype.kind == "f" or kind != "mean":
        reduced = Reduce(kind, axes)(x if x.dtype.kind == "f" else x.astype(np.int64))
    else:
        reduced = Reduce(kind, axes)(x.astype(np.float64)).astype(net_floats())
    return _with_unit_axes(reduced, x, axes) if keepdims else reduced


@array_function("x")
def sum(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The sum along `axis`, or of everything. Booleans are counted."""
    return _reduce("sum", x, axis, keepdims)


@array_function("x")
def mean(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The mean along `axis`, or of everything. That of integers or booleans is a float."""
    return _reduce("mean", x, axis, keepdims)


@array_function("x")
def max(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The largest element along `axis`, or of all; NaN if there is one. Ties share the gradient evenly."""
    return _reduce("max", x, axis, keepdims).astype(x.dtype)


@array_function("x")
def min(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The smallest element along `axis`, or of all; NaN if there is one. Ties share the gradient evenly."""
    return _reduce("min", x, axis, keepdims).astype(x.dtype)


@array_function("x")
def argmax(x: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """The index of the first NaN or maximum along `axis`, or in the flattened array."""
    if axis is None:
        return reshape(argmax(reshape(x, -1), 0), [1] * x.ndim if keepdims else [])
    return _reduce("argmax", x, normal_axis(axis, x.ndim), keepdims)


@array_function("x")
def argmin(x: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """The index of the first NaN or minimum along `axis`, or in the flattened array."""
    return argmax(-x if x.dtype.kind == "f" else -1 - x, axis, keepdims=keepdims)  # the least integer has no negative
