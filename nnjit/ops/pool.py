"""Pooling by the maximum and by the mean, and their gradients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Spec, Value, constant
from nnjit.graph.conditions import at_least
from nnjit.graph.size import least
from nnjit.ops import reduce
from nnjit.ops.arithmetic import where
from nnjit.ops.checks import require_floats, require_gradient
from nnjit.ops.creation import length_value, positions
from nnjit.ops.dispatch import array_function
from nnjit.ops.index import Take
from nnjit.ops.shape import reshape
from nnjit.ops.window import PairLike, Window, along_row, as_images, as_sequences, image_size
from nnjit.support.options import flag


@dataclass(frozen=True)
class Pooling(Op):
    """The base of the pools and their backward ops. Every window has a tap on the image."""

    window: Window

    def _pooled(self, x: Spec) -> Spec:
        window = self.window
        require_floats(x)
        window.check(x)
        if window.dilation != (1, 1) and not isinstance(self, MaxPool2d | MaxPool2dGradient):
            raise ShapeError(f"the window of a mean cannot be dilated, but got {window.dilation}")
        for axis, (span, gap) in enumerate(zip(window.span, window.dilation, strict=True)):
            if not at_least(span, 2 * window.before[axis]):
                raise ShapeError(f"padding {window.before} is more than half of the window {window.span}")
            if not at_least(span - 1, window.after[axis]):
                raise ShapeError(f"padding {window.after} could hold the whole window {window.span}")
            if window.before[axis] != 0 and span > 1 and not at_least(window.image[axis], gap):
                raise ShapeError(f"with padding, a dilation of {gap} could step over all of the input {x.shape}")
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


def _window(
    x: Value, size: PairLike, stride: PairLike | None, padding: PairLike | str, dilation: PairLike, ceil_mode: bool
) -> Window:
    window = Window.over(image_size(x.spec), size, size if stride is None else stride, padding, dilation)
    return window.rounded_up() if flag("ceil_mode", ceil_mode) and padding != "same" else window


def _along_rows(pool: Callable[..., Value], x: Value, ceil_mode: bool, **settings: Any) -> Value:
    if settings["stride"] is None:
        del settings["stride"]
    settings = along_row(**settings)
    return as_sequences(pool(as_images(x), ceil_mode=ceil_mode, **settings))


def _without_overhang(means: Value, window: Window) -> Value:
    """Correct the means of windows that reach past the padding: the cells out there do not count, even as zeros."""
    for axis, (taps, step) in enumerate(zip(window.size, window.stride, strict=True)):
        length, count = window.image[axis] + 2 * window.before[axis], window.output[axis]
        if least(length - (count - 1) * step - taps) < 0:
            covered = np.minimum(length_value(length) - positions(count) * step, taps).astype(means.dtype)
            means = means * reshape(taps / covered, (count, 1) if axis == 0 else (count,))
    return means


@array_function("x")
def max_pool2d(
    x: Value,
    kernel_size: PairLike,
    *,
    stride: PairLike | None = None,
    padding: PairLike | str = 0,
    dilation: PairLike = 1,
    ceil_mode: bool = False,
) -> Value:
    """The maximum of each window of images (batch, channels, height, width). The stride defaults to its size.

    With `ceil_mode` the output's size is rounded up, so the last window may overhang the image and its padding.
    """
    return MaxPool2d(_window(x, kernel_size, stride, padding, dilation, ceil_mode))(x)


@array_function("x")
def avg_pool2d(
    x: Value,
    kernel_size: PairLike,
    *,
    stride: PairLike | None = None,
    padding: PairLike | str = 0,
    ceil_mode: bool = False,
) -> Value:
    """The mean of each window of images, in which padding counts as zeros. The stride defaults to its size.

    With `ceil_mode` the output's size is rounded up. The part of a window that overhangs the padding does not count.
    """
    window = _window(x, kernel_size, stride, padding, 1, ceil_mode)
    means = AvgPool2d(window)(x)
    return _without_overhang(means, window) if ceil_mode and padding != "same" else means


@array_function("x")
def max_pool1d(
    x: Value,
    kernel_size: int,
    *,
    stride: int | None = None,
    padding: int | str = 0,
    dilation: int = 1,
    ceil_mode: bool = False,
) -> Value:
    """`max_pool2d` for sequences (batch, channels, length)."""
    return _along_rows(
        max_pool2d, x, ceil_mode, kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation
    )


@array_function("x")
def avg_pool1d(
    x: Value, kernel_size: int, *, stride: int | None = None, padding: int | str = 0, ceil_mode: bool = False
) -> Value:
    """`avg_pool2d` for sequences (batch, channels, length)."""
    return _along_rows(avg_pool2d, x, ceil_mode, kernel_size=kernel_size, stride=stride, padding=padding)
