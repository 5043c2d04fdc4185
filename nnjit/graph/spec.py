"""The type of a value: its shape and dtype."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from nnjit.errors import ShapeError
from nnjit.graph.conditions import agree, same_shape
from nnjit.graph.size import Size, atom_count, substituted

Layout: TypeAlias = tuple[int, ...]
"""An array's axes in the order in which they lie in memory, outermost first: (0, 2, 3, 1) is channels-last."""

Shape: TypeAlias = tuple[Any, ...]  # of int; while a net is traced, also of Size

Batched = Size  # pickles of release 1 look for it here


@dataclass(frozen=True, init=False)
class Spec:
    """An array's `shape` and `dtype`, and from those its `ndim`, `size` and `nbytes`."""

    shape: Shape
    dtype: np.dtype

    def __init__(self, shape: Iterable[Any] | int, dtype: DTypeLike) -> None:
        object.__setattr__(self, "shape", (shape,) if isinstance(shape, int | Size) else tuple(shape))
        object.__setattr__(self, "dtype", np.dtype(dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Iterable[Any]) -> Spec:
        return Spec(shape, self.dtype)

    def with_batch(self, batch: int) -> Spec:
        return self.with_shape(substituted(length, {"batch": batch}) for length in self.shape)

    def agrees_with(self, other: Spec) -> bool:
        """Whether the two specs may be equal, once their sizes are known."""
        return self.dtype == other.dtype and same_shape(self.shape, other.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


NOTHING = Spec((0,), bool)  # the output of a node that has only an effect


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule, but a symbolic size is never stretched. Of sizes that must be equal, it gives the simplest."""
    rank = max(map(len, shapes), default=0)
    result = []
    for lengths in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        simplest, *others = sorted([length for length in lengths if length != 1], key=atom_count) or [1]
        if not all(agree(simplest, other) for other in others):
            raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(simplest)
    return tuple(result)
