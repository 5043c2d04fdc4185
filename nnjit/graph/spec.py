"""The type of a value: its shape and dtype."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from nnjit.errors import ShapeError

Layout: TypeAlias = tuple[int, ...]
"""An array's axes in the order in which they lie in memory, outermost first: (0, 2, 3, 1) is channels-last."""


@dataclass(frozen=True)
class Batched:
    """A length that is a multiple of the batch size, which is not known until a plan is made."""

    multiple: int = 1

    def __mul__(self, other: int | Batched) -> Batched:
        if isinstance(other, Batched):
            raise ShapeError("An array with the batch on two of its axes cannot be reshaped.")
        return Batched(self.multiple * other)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "batch" if self.multiple == 1 else f"{self.multiple}*batch"


BATCH = Batched()

Shape: TypeAlias = tuple[Any, ...]  # of int; while a net is traced, also of Batched


@dataclass(frozen=True, init=False)
class Spec:
    """An array's `shape` and `dtype`, and from those its `ndim`, `size` and `nbytes`."""

    shape: Shape
    dtype: np.dtype

    def __init__(self, shape: Iterable[Any] | int, dtype: DTypeLike) -> None:
        object.__setattr__(self, "shape", (shape,) if isinstance(shape, int) else tuple(shape))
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
        return self.with_shape(n.multiple * batch if isinstance(n, Batched) else n for n in self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


NOTHING = Spec((0,), bool)  # the output of a node that has only an effect


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule, for lengths that may be `Batched`."""
    rank = max(map(len, shapes), default=0)
    result = []
    for lengths in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = set(lengths) - {1}
        if len(distinct) > 1:
            raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)
