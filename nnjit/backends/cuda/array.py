"""Strided views of GPU memory. Making one is plain arithmetic: it never calls the driver."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from nnjit.errors import ShapeError


@dataclass(eq=False)
class Memory:
    """A stretch of a GPU's memory, which lasts as long as this object."""

    address: int
    device_index: int
    stream: int | None  # where work on it is queued


@dataclass(eq=False)
class IndirectMemory(Memory):
    """A stand-in for whatever memory `pointer` names when a kernel runs, so a recorded program can get new data.

    Its own address is 0. Only a kernel that follows the pointer can read it.
    """

    pointer: DeviceArray  # its address and its number of elements, as int64


def contiguous_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class DeviceArray:
    """The part of NumPy's interface that needs no access to the elements. Every method returns a view."""

    owner: Memory
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def contiguous(self) -> bool:
        """Whether the elements lie in C order with no gaps."""
        axes = zip(self.shape, self.strides, contiguous_strides(self.shape, self.itemsize), strict=True)
        return self.size == 0 or all(stride == packed for length, stride, packed in axes if length != 1)

    @property
    def T(self) -> DeviceArray:
        return self.transpose()

    def transpose(self, *axes: Any) -> DeviceArray:
        order = normalize_axis_tuple(_integers(axes), self.ndim) if axes else range(self.ndim)[::-1]
        if len(order) != self.ndim:
            raise ShapeError(f"transpose needs an order for all {self.ndim} axes, but got {tuple(order)}.")
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in order),
            strides=tuple(self.strides[axis] for axis in order),
        )

    def reshape(self, *lengths: Any) -> DeviceArray:
        """As NumPy's, but it raises `ShapeError` where NumPy would copy."""
        shape = _integers(lengths)
        if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
            shape = tuple(self.size // known if length == -1 else length for length in shape)
        if math.prod(shape) != self.size or min(shape, default=0) < 0:
            raise ShapeError(f"Cannot reshape {self.shape} to {_integers(lengths)}: the sizes differ.")
        if self.contiguous:
            return replace(self, shape=shape, strides=contiguous_strides(shape, self.itemsize))
        # From the innermost axis outward, cut each new axis from a run of evenly spaced elements.
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]
        run, step = axes.pop()
        strides = []
        for length in reversed(shape):
            while run % length:
                outer_length, outer_stride = axes.pop()
                if run == 1:
                    step = outer_stride
                elif outer_stride != run * step:
                    raise ShapeError(f"Cannot reshape {self} to {shape} without copying it.")
                run *= outer_length
            strides.append(step)
            run, step = run // length, step * length
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def view(self, dtype: DTypeLike) -> DeviceArray:
        """The same bytes as another type. One of another size changes the length of the last axis."""
        dtype = np.dtype(dtype)
        if dtype.itemsize == self.itemsize:
            return replace(self, dtype=dtype)
        packed = self.ndim > 0 and (self.strides[-1] == self.itemsize or self.shape[-1] == 1 or not self.size)
        if not packed or self.shape[-1] * self.itemsize % dtype.itemsize:
            raise ShapeError(f"Cannot view {self} as {dtype}: its last axis must hold whole, adjacent elements.")
        shape = (*self.shape[:-1], self.shape[-1] * self.itemsize // dtype.itemsize)
        return replace(self, shape=shape, strides=(*self.strides[:-1], dtype.itemsize), dtype=dtype)

    def __getitem__(self, key: Any) -> DeviceArray:
        """Basic indexing. An integer for every axis gives a view with no axes, not a number."""
        address, shape, strides = self.address, [], []
        axes = zip(self.shape, self.strides, strict=True)
        for item in _spell_out(key, self.ndim):
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            length, stride = next(axes)
            if isinstance(item, slice):
                picked = range(length)[item]
                address += picked.start * stride if picked else 0
                shape.append(len(picked))
                strides.append(stride * picked.step)
            elif -length <= (position := operator.index(item)) < length:
                address += position % length * stride
            else:
                raise IndexError(f"Index {position} is out of bounds for an axis of length {length}.")
        return replace(self, address=address, shape=tuple(shape), strides=tuple(strides))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("An array with no axes has no length.")
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError("This array is on a GPU. Copy it to the host with its device's `read`.")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "strides": None if self.contiguous else self.strides,
            "typestr": self.dtype.str,
            "data": (self.address if self.size else 0, False),
            "stream": self.owner.stream,
        }

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, strides={self.strides}, dtype={self.dtype})"


def _integers(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """NumPy takes both `reshape(2, 3)` and `reshape((2, 3))`."""
    if len(arguments) == 1 and np.iterable(arguments[0]):
        arguments = tuple(arguments[0])
    return tuple(map(operator.index, arguments))


def _spell_out(key: Any, ndim: int) -> list[Any]:
    """An index with a slice or an integer for every axis, and no ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    missing = ndim - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"{key} is not an index for an array with {ndim} axes.")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * missing
    return items
