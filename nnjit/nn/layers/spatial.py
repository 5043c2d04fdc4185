"""Layers that slide a window over sequences (batch, channels, length) or images (batch, channels, height, width)."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import ClassVar

from nnjit import ops
from nnjit.errors import ShapeError
from nnjit.graph import Value
from nnjit.nn.init import InitializerLike
from nnjit.nn.layers.base import Layer, layer, require_float_input, require_rank
from nnjit.nn.layers.dense import Affine
from nnjit.nn.tracer import fixed_length
from nnjit.ops.conv_transpose import check_output_padding
from nnjit.ops.window import PairLike, padding_setting
from nnjit.support.options import flag, whole_length

SHAPES = {1: "(batch, channels, length)", 2: "(batch, channels, height, width)"}


def _per_axis(name: str, value: PairLike, axes: int, least: int = 1) -> tuple[int, ...]:
    each = value if isinstance(value, Sequence) else [value] * axes
    if len(each) != axes:
        raise ShapeError(f"`{name}` must be an integer, or one for each of {axes} axes, but got {value!r}.")
    return tuple(whole_length(name, length, least) for length in each)


def _check_padding(padding: PairLike | str, axes: int) -> None:
    padding_setting(padding) if isinstance(padding, str) else _per_axis("padding", padding, axes, least=0)


class Filtering(Affine):
    """What convolutions and their transposes share."""

    out_channels: int
    kernel_size: PairLike
    stride: PairLike
    dilation: PairLike
    groups: int

    axes: ClassVar[int]
    _width_in_pytorch = "in_channels"

    def _check_options(self) -> None:
        if whole_length("out_channels", self.out_channels) % whole_length("groups", self.groups):
            raise ShapeError(f"groups={self.groups} must divide out_channels={self.out_channels}.")
        for name in "kernel_size", "stride", "dilation":
            _per_axis(name, getattr(self, name), self.axes)
        super()._check_options()

    def _check_input(self, x: Value) -> None:
        require_rank(x, self.axes + 2, self.axes + 2, SHAPES[self.axes])
        require_float_input(x)
        if fixed_length("weight", x.shape[1]) % self.groups:
            raise ShapeError(f"groups={self.groups} must divide the {x.shape[1]} channels of the input {x.shape}.")


@layer
class Convolution(Filtering):
    out_channels: int
    kernel_size: PairLike
    _: KW_ONLY
    stride: PairLike = 1
    padding: PairLike | str = 0
    dilation: PairLike = 1
    groups: int = 1
    bias: bool = True
    weight_init: InitializerLike | None = None
    bias_init: InitializerLike | None = None

    def _check_options(self) -> None:
        super()._check_options()
        _check_padding(self.padding, self.axes)

    def forward(self, x: Value) -> Value:
        self._check_input(x)
        size = _per_axis("kernel_size", self.kernel_size, self.axes)
        weights = self._weights(self.out_channels, x.shape[1] // self.groups, *size)
        convolve = getattr(ops, f"conv{self.axes}d")
        return convolve(
            x, *weights, stride=self.stride, padding=self.padding, dilation=self.dilation, groups=self.groups
        )


class Conv1d(Convolution):
    """`ops.conv1d` with a weight (out_channels, in_channels / groups, kernel_size)."""

    axes = 1


class Conv2d(Convolution):
    """`ops.conv2d` with a weight (out_channels, in_channels / groups, height, width)."""

    axes = 2


@layer
class TransposedConvolution(Filtering):
    out_channels: int
    kernel_size: PairLike
    _: KW_ONLY
    stride: PairLike = 1
    padding: PairLike = 0
    output_padding: PairLike = 0
    dilation: PairLike = 1
    groups: int = 1
    bias: bool = True
    weight_init: InitializerLike | None = None
    bias_init: InitializerLike | None = None

    _order_in_pytorch = "in_channels out_channels kernel_size stride padding output_padding groups bias dilation"

    def _check_options(self) -> None:
        super()._check_options()
        _per_axis("padding", self.padding, self.axes, least=0)
        check_output_padding(
            _per_axis("output_padding", self.output_padding, self.axes, least=0),
            _per_axis("stride", self.stride, self.axes),
            _per_axis("dilation", self.dilation, self.axes),
        )

    def forward(self, x: Value) -> Value:
        self._check_input(x)
        shape = x.shape[1], self.out_channels // self.groups, *_per_axis("kernel_size", self.kernel_size, self.axes)
        weights = self._weights(*shape, outputs=self.out_channels)  # as in PyTorch, the fan-in then counts outputs
        names = "stride", "padding", "output_padding", "dilation", "groups"
        return getattr(ops, f"conv_transpose{self.axes}d")(x, *weights, **{name: getattr(self, name) for name in names})


class ConvTranspose1d(TransposedConvolution):
    """`ops.conv_transpose1d` with a weight (in_channels, out_channels / groups, kernel_size)."""

    axes = 1


class ConvTranspose2d(TransposedConvolution):
    """`ops.conv_transpose2d` with a weight (in_channels, out_channels / groups, height, width)."""

    axes = 2


@layer
class Pooling(Layer):
    kernel_size: PairLike
    _: KW_ONLY
    stride: PairLike | None = None
    padding: PairLike | str = 0

    axes: ClassVar[int]

    def _check_options(self) -> None:
        _per_axis("kernel_size", self.kernel_size, self.axes)
        _per_axis("stride", 1 if self.stride is None else self.stride, self.axes)
        _check_padding(self.padding, self.axes)

    def _pooled(self, kind: str, x: Value, **options: object) -> Value:
        require_rank(x, self.axes + 2, self.axes + 2, SHAPES[self.axes])
        pool = getattr(ops, f"{kind}_pool{self.axes}d")
        return pool(x, self.kernel_size, stride=self.stride, padding=self.padding, **options)


@layer
class MaxPooling(Pooling):
    _: KW_ONLY
    dilation: PairLike = 1
    ceil_mode: bool = False

    _order_in_pytorch = "kernel_size stride padding dilation"

    def _check_options(self) -> None:
        super()._check_options()
        _per_axis("dilation", self.dilation, self.axes), flag("ceil_mode", self.ceil_mode)

    def forward(self, x: Value) -> Value:
        return self._pooled("max", x, dilation=self.dilation, ceil_mode=self.ceil_mode)


@layer
class AvgPooling(Pooling):
    _: KW_ONLY
    ceil_mode: bool = False

    def _check_options(self) -> None:
        super()._check_options()
        flag("ceil_mode", self.ceil_mode)

    def forward(self, x: Value) -> Value:
        return self._pooled("avg", x, ceil_mode=self.ceil_mode)


class MaxPool1d(MaxPooling):
    """The maximum of each window. The stride defaults to the window's size."""

    axes = 1


class MaxPool2d(MaxPooling):
    """The maximum of each window. The stride defaults to the window's size."""

    axes = 2


class AvgPool1d(AvgPooling):
    """The mean of each window, padding counted as zeros. The stride defaults to the window's size."""

    axes = 1


class AvgPool2d(AvgPooling):
    """The mean of each window, padding counted as zeros. The stride defaults to the window's size."""

    axes = 2


class GlobalAvgPool(Layer):
    """The mean of each channel: (batch, channels, ...) to (batch, channels)."""

    def forward(self, x: Value) -> Value:
        require_rank(x, 3, math.inf, "(batch, channels, ...)")
        return ops.mean(x, tuple(range(2, x.ndim)))
