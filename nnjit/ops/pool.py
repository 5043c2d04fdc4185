"""Pooling by the maximum and by the mean, and their gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Spec, Value, constant
from nnjit.graph.conditions import at_least
from nnjit.ops import reduce
from nnjit.ops.arithmetic import where
from nnjit.ops.checks import require_floats, require_gradient
from nnjit.ops.dispatch import array_function
from nnjit.ops.index import Take
from nnjit.ops.shape import reshape
from nnjit.ops.window import PairLike, Window, along_row, as_images, as_sequences, image_size


@dataclass(frozen=True)
class Pooling(Op):
    """The base of the pools and their backward ops. Every window covers some of the image, and none is dilated."""

    window: Window

    def _pooled(self, x: Spec) -> Spec:
        window = self.window
        require_floats(x)
        window.check(x)
        if window.dilation != (1, 1):
            raise ShapeError(f"a pooling window cannot be dilated, but got {window.dilation}")
        for borders in window.after, window.before:
            if not all(at_least(size, 2 * border) for border, size in zip(borders, window.size, strict=True)):
                raise ShapeError(f"padding {borders} is more than half of the window {window.size}")
        return x.with_shape((*x.shape[:2], *window.output))

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return True


@dataclass(frozen=True)
class MaxPool2d(Pooling, saved_as="op.max_pool2d"):
    """x -> the largest cell of each window, or NaN if it holds one."""

    def infer(self, x: Spec) -> Spec:
        return self._pooled(x)

    def reference(self, x: np.ndarray) -> np.ndarray:
        padded = self.window.pad(x, -np.inf)
        return np.max([padded[..., *cells] for _, cells in self.window.taps()], axis=0)

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        return [MaxPool2dGradient(self.window)(cotangent, *node.inputs)]


@dataclass(frozen=True)
class MaxPool2dGradient(Pooling):
    """(cotangent, x) -> the gradient of x.

    Each window's cotangent goes to its first NaN or maximum, never to padding.
    """

    def infer(self, cotangent: Spec, x: Spec) -> Spec:
        require_gradient(cotangent, self._pooled(x))
        return x

    def reference(self, cotangent: np.ndarray, x: np.ndarray) -> np.ndarray:
        largest = MaxPool2d(self.window).reference(x)
        padded, inside = self.window.pad(x), self.window.pad(np.ones(self.window.image, bool))
        gradient, unclaimed = np.zeros_like(padded), np.ones(largest.shape, bool)
        for _, cells in self.window.taps():
            cell = padded[..., *cells]
            wins = unclaimed & inside[cells] & ((cell == largest) | np.isnan(cell))
            gradient[..., *cells] += np.where(wins, cotangent, 0)
            unclaimed &= ~wins
        return gradient[..., *self.window.interior]

    def gradient(self, node: Node, cotangent: Value) -> list[Value | None]:
        """Each window reads the cotangent at its winner. A small change of x changes no winner."""
        x, cells = node.inputs[1], constant(self._cells())
        of_x, of_cotangent = (
            Take(2)(reshape(each, (*x.shape[:2], math.prod(x.shape[2:]))), cells) for each in (x, cotangent)
        )
        winners, taps = reduce.argmax(of_x, -1, keepdims=True), constant(np.arange(cells.shape[-1]))
        return [reduce.sum(where(winners == taps, of_cotangent, 0), -1), None]

    def _cells(self) -> np.ndarray:
        """(height, width, taps): the cells of the flattened image under each window.

        A tap on padding repeats the window's first cell, which leaves the first maximum in the same cell.
        """
        count = math.prod(self.window.image)
        numbered = self.window.pad(np.arange(count).reshape(self.window.image), fill=count)
        cells = np.stack([numbered[under] for _, under in self.window.taps()], axis=-1)
        return np.where(cells == count, cells.min(-1, keepdims=True), cells)


@dataclass(frozen=True)
class AvgPool2d(Pooling, saved_as="op.avg_pool2d"):
    """x -> the mean of each window, in which padding counts as zeros."""

    def infer(self, x: Spec) -> Spec:
        return self._pooled(x)

    def reference(self, x: np.ndarray) -> np.ndarray:
        padded = self.window.pad(x)
        return np.mean([padded[..., *cells] for _, cells in self.window.taps()], axis=0)

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        return [AvgPool2dGradient(self.window)(cotangent)]


@dataclass(frozen=True)
class AvgPool2dGradient(Pooling):
    """cotangent -> the gradient of x"""

    def infer(self, cotangent: Spec) -> Spec:
        x = cotangent.with_shape((*cotangent.shape[:2], *self.window.image))
        require_gradient(cotangent, self._pooled(x))
        return x

    def reference(self, cotangent: np.ndarray) -> np.ndarray:
        gradient = np.zeros((*cotangent.shape[:2], *self.window.padded))
        for _, cells in self.window.taps():
            gradient[..., *cells] += cotangent
        return gradient[..., *self.window.interior] / math.prod(self.window.size)

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        return [AvgPool2d(self.window)(cotangent)]


def _pool2d(op: type[Pooling], x: Value, size: PairLike, stride: PairLike | None, padding: PairLike | str) -> Value:
    return op(Window.over(image_size(x.spec), size, size if stride is None else stride, padding, 1))(x)


def _pool1d(op: type[Pooling], x: Value, size: int, stride: int | None, padding: int | str) -> Value:
    steps = None if stride is None else along_row("stride", stride)
    return as_sequences(_pool2d(op, as_images(x), along_row("kernel_size", size), steps, along_row("padding", padding)))


@array_function("x")
def max_pool2d(
    x: Value, kernel_size: PairLike, *, stride: PairLike | None = None, padding: PairLike | str = 0
) -> Value:
    """The maximum of each window of images (batch, channels, height, width). The stride defaults to its size."""
    return _pool2d(MaxPool2d, x, kernel_size, stride, padding)


@array_function("x")
def avg_pool2d(
    x: Value, kernel_size: PairLike, *, stride: PairLike | None = None, padding: PairLike | str = 0
) -> Value:
    """The mean of each window of images, in which padding counts as zeros. The stride defaults to its size."""
    return _pool2d(AvgPool2d, x, kernel_size, stride, padding)


@array_function("x")
def max_pool1d(x: Value, kernel_size: int, *, stride: int | None = None, padding: int | str = 0) -> Value:
    """`max_pool2d` for sequences (batch, channels, length)."""
    return _pool1d(MaxPool2d, x, kernel_size, stride, padding)


@array_function("x")
def avg_pool1d(x: Value, kernel_size: int, *, stride: int | None = None, padding: int | str = 0) -> Value:
    """`avg_pool2d` for sequences (batch, channels, length)."""
    return _pool1d(AvgPool2d, x, kernel_size, stride, padding)
