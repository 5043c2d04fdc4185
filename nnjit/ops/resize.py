"""Resizing images: interpolation, and adaptive average pooling.

Along each axis in turn, an output cell is a weighted sum of a few input cells, its *taps*. The modes differ only in the
taps, which are NumPy arrays where the lengths are known and traced values where they are free.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Size, Spec, Value
from nnjit.graph.conditions import at_least
from nnjit.graph.size import Length
from nnjit.ops.checks import require_floats, require_gradient
from nnjit.ops.creation import arange, length_value
from nnjit.ops.dispatch import Array, as_value
from nnjit.ops.window import Extent, image_size

Mode = Literal["nearest", "linear", "linear_corners", "area"]
LARGEST_SCALE = 2.0**20  # and its inverse is the smallest


class Taps(NamedTuple):
    """Output cell i is the sum over k of `weights[i, k] * x[cells[i, k]]`. A tap whose weight is 0 does not count."""

    cells: Array
    weights: Array


def _number(length: Length) -> Any:
    return length_value(length) if isinstance(length, Size) else np.int64(length)


def _nearest(places: Array, length: Any, size: Any, scale: float) -> Taps:
    """PyTorch rounds the position to float32, and ignores a fraction that leaves the length the same or doubles it."""
    if float(scale).is_integer():
        cells = places // int(scale)
    else:
        cells = (places.astype(np.float32) * np.float32(1 / scale)).astype(np.int64)
        cells = np.where(size == length, places, np.where(size == 2 * length, places // 2, cells))
    return Taps(np.minimum(cells, length - 1), np.ones_like(cells))


def _between(positions: Array, length: Any) -> Taps:
    """The cells on either side of each position, weighted by how near they are."""
    positions = np.minimum(np.maximum(positions, 0), (length - 1).astype(np.float64))
    cells = positions.astype(np.int64) + np.arange(2)
    return Taps(np.minimum(cells, length - 1), 1 - abs(cells.astype(np.float64) - positions))


def _bins(places: Array, length: Any, size: Any, most: Length) -> Taps:
    """Bin i reaches from i * length / size to (i + 1) * length / size, both rounded outwards."""
    starts, ends = places * length // size, ((places + 1) * length + size - 1) // size
    cells = starts + arange(most)
    return Taps(np.minimum(cells, length - 1), (cells < ends).astype(np.float64) / (ends - starts).astype(np.float64))


@dataclass(frozen=True)
class Resizing(Op):
    """The settings that the forward and backward ops share."""

    image: Extent
    size: Extent  # of the output
    mode: Mode
    scale: tuple[float, float] = (1.0, 1.0)  # output cells to an input cell, for "nearest" and "linear"

    def taps(self, axis: int) -> Taps:
        """The taps along the height (0) or the width (1)."""
        length, size, scale = _number(self.image[axis]), _number(self.size[axis]), self.scale[axis]
        places = arange(self.size[axis])[:, np.newaxis]
        if self.mode == "nearest":
            return _nearest(places, length, size, scale)
        if self.mode == "area":
            return _bins(places, length, size, most=(self.image[axis] - 1) // self.size[axis] + 2)
        if self.mode == "linear_corners":
            positions = (places * (length - 1)).astype(np.float64) / np.maximum(size - 1, 1).astype(np.float64)
        else:
            places = places.astype(np.float64)
            positions = np.where(size == length, places, (places + 0.5) / scale - 0.5)
        return _between(positions, length)

    def _resized(self, x: Spec) -> Spec:
        require_floats(x)
        if self.mode not in get_args(Mode) or not all(1 / LARGEST_SCALE <= n <= LARGEST_SCALE for n in self.scale):
            raise ShapeError(f"there is no resizing {self.mode!r} by a factor of {self.scale}")
        if image_size(x) != self.image:
            raise ShapeError(f"expected images of size {self.image}, but got {x.shape}")
        y = x.with_shape((*x.shape[:2], *self.size))
        if not all(at_least(length, 1) for length in (*self.image, *self.size)):
            raise ShapeError(f"resizing would leave nothing of {x.shape}, which becomes {y.shape}")
        image_size(y)
        return y

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return True


def _along(axis: int, weights: Array) -> Array:
    """Weights (size, taps) in the shape that broadcasts against images whose `axis` has become those two."""
    return weights[:, :, np.newaxis] if axis == 0 else weights


@dataclass(frozen=True)
class Resize(Resizing, saved_as="op.resize"):
    """x -> images of `size`"""

    def infer(self, x: Spec) -> Spec:
        return self._resized(x)

    def decompose(self, x: Array) -> Array:
        for axis in 0, 1:
            cells, weights = self.taps(axis)
            weights = _along(axis, weights).astype(x.dtype)
            if isinstance(x, Value):
                weights = as_value(weights)
            x = (np.where(weights > 0, np.take(x, cells, 2 + axis), 0) * weights).sum(3 + axis)
        return x

    reference = decompose

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        return [ResizeGradient(self.image, self.size, self.mode, self.scale)(cotangent)]


@dataclass(frozen=True)
class ResizeGradient(Resizing):
    """cotangent -> the gradient of x"""

    def infer(self, cotangent: Spec) -> Spec:
        x = cotangent.with_shape((*cotangent.shape[:2], *self.image))
        require_gradient(cotangent, self._resized(x))
        return x

    def reference(self, cotangent: np.ndarray) -> np.ndarray:
        for axis in 0, 1:
            cells, weights = self.taps(axis)
            weights, shape = _along(axis, weights), cotangent.shape
            terms = np.where(weights > 0, np.expand_dims(cotangent, 3 + axis), 0) * weights
            cotangent = np.zeros((*shape[: 2 + axis], self.image[axis], *shape[3 + axis :]))
            places: Any = (*[slice(None)] * (2 + axis), cells)
            np.add.at(cotangent, places, terms)
        return cotangent

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        return [Resize(self.image, self.size, self.mode, self.scale)(cotangent)]
