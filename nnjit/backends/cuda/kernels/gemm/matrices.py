"""Matrices that are tables of where their elements lie. `Operand` says how the kernel reads them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnjit.backends.cuda.kernels.gemm.staging import QUAD, STEP, Operand
from nnjit.backends.device import Array, Program
from nnjit.backends.strides import steps
from nnjit.ops.window import Pair

NOWHERE = -(2**30)  # a place that stays outside the image, whatever other place is added to it
MOST_PIXELS = 2**26  # in a padded image, so that no real place is as far out as that


class Axis(NamedTuple):
    """For each index, an offset in elements and a position in the image."""

    offsets: np.ndarray
    ys: np.ndarray
    xs: np.ndarray
    lengths: np.ndarray  # of its sections

    @classmethod
    def over(cls, array: Array, *indices: ArrayLike) -> Axis:
        """Every combination of the indices given for each axis of `array`, with the last varying fastest."""
        offsets = np.ravel(sum(index * step for index, step in zip(_grid(*indices), steps(array), strict=True)))
        return cls(offsets, np.zeros_like(offsets), np.zeros_like(offsets), np.array([len(offsets)]))

    @classmethod
    def over_images(cls, images: Array, batch: ArrayLike, ys: ArrayLike, xs: ArrayLike, channels: ArrayLike) -> Axis:
        """As `over`, for (batch, height, width, channels), where `ys` and `xs` may stray outside the image."""
        _, y, x, _ = _grid(batch, ys, xs, channels)
        return cls.over(images, batch, ys, xs, channels)._replace(ys=y.ravel(), xs=x.ravel())

    @classmethod
    def runs(cls, starts: ArrayLike, length: int, step: int) -> Axis:
        """A section from each of `starts`, with so many indices `step` apart."""
        offsets = np.add.outer(starts, np.arange(length) * step)
        zeros = np.zeros(offsets.size, np.int64)
        return cls(offsets.reshape(-1), zeros, zeros, np.full(len(offsets), length))

    @classmethod
    def joining(cls, sections: Iterable[Axis]) -> Axis:
        return cls(*map(np.concatenate, zip(*sections, strict=True)))

    def comes_in_quads(self) -> bool:
        """Whether each four indices are four adjacent, aligned elements of one pixel."""
        if np.any(self.lengths % QUAD):
            return False
        offsets, ys, xs = (values.reshape(-1, QUAD) for values in (self.offsets, self.ys, self.xs))
        adjacent = offsets == offsets[:, :1] // QUAD * QUAD + np.arange(QUAD)
        return bool(np.all(adjacent & (ys == ys[:, :1]) & (xs == xs[:, :1])))

    def adjacency(self) -> float:
        """The share of indices whose element directly follows that of the one before."""
        return np.count_nonzero(np.diff(self.offsets) == 1) / max(len(self.offsets), 1)

    def padded(self, values: np.ndarray, multiple: int, filler: ArrayLike, spare: int = 0) -> np.ndarray:
        """`values`, one for each index, with each section filled out to a multiple and `spare` more at the end."""
        gaps = -self.lengths % multiple
        gaps[-1] += spare
        return np.insert(values, np.repeat(np.cumsum(self.lengths), gaps), filler, axis=0)

    def table(self, x_bits: int, multiple: int, spare: int = 0) -> np.ndarray:
        entries = np.stack([self.offsets, self.ys * 2**x_bits + self.xs], axis=1).astype(np.int32)
        return self.padded(entries, multiple, (0, NOWHERE), spare).reshape(-1)


class Matrix(NamedTuple):
    """`matrix[i, k] = array.flat[outer.offsets[i] + depth.offsets[k]]`, or 0 at a position outside the image."""

    array: Array  # contiguous
    outer: Axis
    depth: Axis
    group_offset: int  # from one group's matrix to the next
    image: Pair = (1, 1)

    def transposed(self) -> Matrix:
        return self._replace(outer=self.depth, depth=self.outer)

    def access(self) -> tuple[bool, bool]:
        """The best way to read it: whether along the depth axis, and whether in quads."""
        if is_aligned(self.array, self.group_offset):
            for along, across in (self.depth, self.outer), (self.outer, self.depth):
                if along.comes_in_quads() and not np.any(across.offsets % QUAD):
                    return along is self.depth, True
        return bool(self.depth.adjacency() > self.outer.adjacency()), False

    def operand(self, program: Program, side: int, depth: int = STEP) -> Operand:
        """Put the tables on the device, filled out to whole tiles, and each section to a multiple of `depth`."""
        height, width = self.image
        farthest = sum(int(np.abs(axis.xs).max(initial=0)) for axis in (self.outer, self.depth))
        x_bits = max(width, farthest).bit_length() + 1
        along_depth, in_quads = self.access()
        return Operand(
            data=self.array.reshape(-1),
            outer=program.constant(self.outer.table(x_bits, side)),
            depth=program.constant(self.depth.table(x_bits, depth, spare=STEP)),  # the kernel looks a step ahead
            group_offset=np.int32(self.group_offset),
            last_place=np.int32((height - 1) * 2**x_bits + width - 1),
            sign_bits=np.int32(-(2**31) + 2 ** (x_bits - 1)),
            along_depth=along_depth,
            in_quads=in_quads,
        )


class Product(NamedTuple):
    """`left @ right.T` for each group, where each section of the rows sums over its own section of the depth."""

    left: Matrix
    right: Matrix
    starts: np.ndarray  # the offset of each row in the output
    groups: int

    @property
    def columns(self) -> int:
        """The number of columns in one group."""
        return len(self.right.outer.offsets)


def covering(length: Any, piece: int) -> Any:
    """How many pieces it takes to cover a length, or each of an array of lengths."""
    return -(-length // piece)


def is_aligned(array: Array, spacing: int) -> bool:
    """Whether a quad can start at every multiple of `spacing` elements."""
    return array.address % (QUAD * array.itemsize) == spacing % QUAD == 0


def _grid(*indices: ArrayLike) -> tuple[np.ndarray, ...]:
    return np.meshgrid(*(np.asarray(index, np.int64) for index in indices), indexing="ij", copy=False)
