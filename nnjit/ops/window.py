"""The geometry that convolution and pooling share: a window that slides over a padded image."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Spec, Value
from nnjit.graph.conditions import at_least
from nnjit.graph.size import Length, has_batch, positive_part
from nnjit.ops.shape import reshape
from nnjit.support.options import whole_length

Pair: TypeAlias = tuple[int, int]  # (vertical, horizontal)
Extent: TypeAlias = tuple[Length, Length]  # a pair that may depend on free axes
PairLike: TypeAlias = int | Sequence[int]


def pair(name: str, value: Any, least: int = 1) -> Pair:
    both = value if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2:
        raise ShapeError(f"`{name}` must be an integer or a pair (height, width), but got {value!r}.")
    return whole_length(name, both[0], least), whole_length(name, both[1], least)


def padding_setting(padding: PairLike | str) -> Pair | str:
    if not isinstance(padding, str):
        return pair("padding", padding, least=0)
    if padding not in ("same", "valid"):
        raise ShapeError(f"`padding` must be an integer, a pair, 'same' or 'valid', but got {padding!r}.")
    return "same" if padding == "same" else (0, 0)


def _is_batch_of(x: Spec, axes: int) -> bool:
    return x.ndim == 1 + axes and all(length != 0 and not has_batch(length) for length in x.shape[1:])


def image_size(x: Spec) -> Extent:
    if not _is_batch_of(x, axes=3):
        raise ShapeError(f"expected images of shape (batch, channels, height, width), but got {x.shape}")
    return x.shape[2], x.shape[3]


def as_images(x: Value) -> Value:
    """Sequences (batch, channels, length) as images of one row."""
    if not _is_batch_of(x.spec, axes=2):
        raise ShapeError(f"Expected sequences of shape (batch, channels, length), but got {x.shape}.")
    return reshape(x, (*x.shape[:2], 1, x.shape[2]))


def as_sequences(images: Value) -> Value:
    return reshape(images, (*images.shape[:2], images.shape[3]))


def along_row(**settings: Any) -> dict[str, Any]:
    """Settings for sequences, as the same settings for images of one row."""
    return {name: _for_one_row(name, value) for name, value in settings.items()}


def _for_one_row(name: str, value: Any) -> Any:
    if name == "padding" and isinstance(value, str):
        return value
    least = 0 if name.endswith("padding") else 1
    return least, whole_length(name, value[0] if isinstance(value, tuple | list) and len(value) == 1 else value, least)


@dataclass(frozen=True)
class Window:
    """A window of `size` taps, `dilation` apart, that moves by `stride` over an image of size `image`."""

    image: Extent
    size: Pair
    stride: Pair
    dilation: Pair
    before: Extent  # padding above and to the left
    after: Extent  # padding below and to the right

    @classmethod
    def over(
        cls, image: Extent, size: PairLike, stride: PairLike, padding: PairLike | str, dilation: PairLike
    ) -> Window:
        """The window for a layer's settings.

        With "same" the output is the image divided by the stride, rounded up. An odd cell goes after.
        """
        size, stride, dilation = pair("kernel_size", size), pair("stride", stride), pair("dilation", dilation)
        border = padding_setting(padding)
        if not isinstance(border, str):
            return cls(image, size, stride, dilation, border, border)
        rows, columns = (
            positive_part((taps - 1) * gap - (length - 1) % step)
            for length, taps, step, gap in zip(image, size, stride, dilation, strict=True)
        )
        before = rows // 2, columns // 2
        return cls(image, size, stride, dilation, before, (rows - before[0], columns - before[1]))

    def rounded_up(self) -> Window:
        """The window for `ceil_mode`: it also takes a last step that overhangs, if that starts within the image."""
        bottom, right = (
            max(border, min(border + step - 1, span - 1))
            for border, step, span in zip(self.after, self.stride, self.span, strict=True)
        )
        return replace(self, after=(bottom, right))

    @property
    def padded(self) -> Extent:
        height, width = map(sum, zip(self.before, self.image, self.after, strict=True))
        return height, width

    @property
    def span(self) -> Pair:
        height, width = ((taps - 1) * gap + 1 for taps, gap in zip(self.size, self.dilation, strict=True))
        return height, width

    @property
    def output(self) -> Extent:
        height, width = (
            (length - span) // step + 1 for length, span, step in zip(self.padded, self.span, self.stride, strict=True)
        )
        return height, width

    @property
    def interior(self) -> tuple[slice, slice]:
        """Where the image lies within the padded image."""
        (top, left), (height, width) = self.before, self.image
        return slice(top, top + height), slice(left, left + width)

    def check(self, x: Spec) -> None:
        is_padded = all(at_least(border, 0) for border in (*self.before, *self.after))
        if min(*self.size, *self.stride, *self.dilation) < 1 or not is_padded:
            raise ShapeError(f"{self} is not a valid window")
        if image_size(x) != self.image:
            raise ShapeError(f"expected images of size {self.image}, but got {x.shape}")
        fits = all(map(at_least, self.padded, self.span)) and all(at_least(length, 1) for length in self.image)
        if not fits and self.padded[0] == self.span[0] == 1:
            raise ShapeError(
                f"a window of {self.span[1]} does not fit in sequences of length {self.padded[1]}, padding included"
            )
        if not fits:
            raise ShapeError(
                f"a window of {self.span} does not fit in images of {self.padded}, padding included "
                f"(the input is {x.shape}, read as batch, channels, height, width)"
            )

    def pad(self, x: np.ndarray, fill: float = 0) -> np.ndarray:
        padded = np.full((*x.shape[:-2], *self.padded), fill, x.dtype)
        padded[..., *self.interior] = x
        return padded

    def taps(self) -> Iterator[tuple[Pair, tuple[slice, slice]]]:
        """Each tap, in row-major order, with the cells of the padded image that it passes over."""
        for row, column in np.ndindex(self.size):
            axes = zip((row, column), self.dilation, self.stride, self.output, strict=True)
            down, across = (
                slice(tap * gap, tap * gap + (count - 1) * step + 1, step) for tap, gap, step, count in axes
            )
            yield (row, column), (down, across)
