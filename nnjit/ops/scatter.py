"""Writing slices of an array by indices: the op behind `x.at[index]`, and its form that works in place."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Spec, Value, constant
from nnjit.graph.conditions import same_shape
from nnjit.graph.spec import Shape
from nnjit.ops.checks import require_axes
from nnjit.ops.creation import broadcast_to, positions, zeros_like
from nnjit.ops.index import IndexRange, Lookup, Take
from nnjit.ops.shape import expand_dims, moveaxis, reshape


@dataclass(frozen=True)
class Scattering(Lookup):
    """(x, indices, slices) -> x, with each of the slices put at its index, or added there.

    An index counts through `axes` as one row-major axis. `slices` has the indices' shape, and then the other axes of
    x. They are written in order, so of those with one index the last stays. An index out of range writes nothing.
    """

    axes: tuple[int, ...]
    adds: bool
    wraps: bool  # whether a negative index counts from the end, or is out of range

    def length(self, shape: Shape) -> int:
        """How many places there are to write at."""
        return math.prod(shape[axis] for axis in self.axes)

    def slice_shape(self, shape: Shape) -> Shape:
        return tuple(length for axis, length in enumerate(shape) if axis not in self.axes)

    def infer(self, x: Spec, indices: Spec, slices: Spec) -> Spec:
        require_axes(x, *self.axes)
        expected = (*indices.shape, *self.slice_shape(x.shape))
        if indices.dtype != np.int64 or slices.dtype != x.dtype or not same_shape(slices.shape, expected):
            raise ShapeError(f"expected integer indices and {x.with_shape(expected)}, but got {indices} and {slices}")
        if self.adds and x.dtype.kind == "b":
            raise ShapeError("expected numbers to add, but got booleans")
        return x

    def index_range(self, node: Node) -> IndexRange:
        length = self.length(node.inputs[0].shape)
        return IndexRange(node.inputs[1], -1 * length if self.wraps else 0, length)

    def reference(self, x: np.ndarray, indices: np.ndarray, slices: np.ndarray) -> np.ndarray:
        front, length, rest = range(len(self.axes)), self.length(x.shape), self.slice_shape(x.shape)
        moved = np.moveaxis(x, self.axes, front)
        table = moved.reshape(length, *rest).copy()
        for index, new in zip(indices.reshape(-1).tolist(), slices.reshape(indices.size, *rest), strict=True):
            if -length * self.wraps <= index < length:
                table[index : index + 1 or None] = table[index : index + 1 or None] + new if self.adds else new
        return np.moveaxis(table.reshape(moved.shape), front, self.axes)


@dataclass(frozen=True)
class Scatter(Scattering, saved_as="op.scatter"):
    def gradient(self, node: Node, cotangent: Value) -> list[Value | None]:
        _, indices, slices = node.inputs
        length, rest = self.length(cotangent.shape), self.slice_shape(cotangent.shape)
        table = reshape(moveaxis(cotangent, self.axes, range(len(self.axes))), (length, *rest))
        counts = expand_dims(self.counts(indices, length), range(indices.ndim, slices.ndim))
        dslices = np.where(counts, Take(0, self.wraps)(table, indices), 0.0)
        return [cotangent if self.adds else self(cotangent, indices, zeros_like(slices)), None, dslices]  # type: ignore[list-item]

    def counts(self, indices: Value, length: int) -> Value:
        """For each index, whether its slice reaches the result."""
        order = reshape(positions(indices.spec.size), indices.shape)
        last = replace(self, axes=(0,), adds=False)(broadcast_to(constant(-1), (length,)), indices, order)
        found = Take(0, self.wraps)(last, indices)  # negative where an index is out of range
        return found >= 0 if self.adds else found == order


@dataclass(frozen=True)
class ScatterInPlace(Scattering):
    """What the compiler makes of a `Scatter`, once it has seen to it that nothing needs x afterwards."""

    def overwrites(self, input_count: int) -> dict[int, int]:
        return {0: 0}
