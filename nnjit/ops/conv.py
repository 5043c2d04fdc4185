"""Convolution (strictly, cross-correlation) and its gradients.

The references split channels into groups, and name the axes n (batch), g (group), c (channel), f (filter).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Size, Spec, Value
from nnjit.ops import reduce
from nnjit.ops.checks import require_floats, require_gradient, require_shape
from nnjit.ops.dispatch import array_function
from nnjit.ops.window import PairLike, Window, along_row, as_images, as_sequences, image_size
from nnjit.support.options import whole_length


@dataclass(frozen=True)
class Convolution(Op):
    """The settings that the forward op and its two backward ops share."""

    window: Window
    groups: int

    def weight_spec(self, *inputs: Spec) -> Spec:
        """The spec of the layer's weight, whichever pass this is."""
        return self.infer(*inputs) if isinstance(self, Conv2dWeightGradient) else inputs[1]

    def _grouped(self, array: np.ndarray, axis: int) -> np.ndarray:
        shape = array.shape
        return array.reshape(*shape[:axis], self.groups, shape[axis] // self.groups, *shape[axis + 1 :])


@dataclass(frozen=True)
class Conv2d(Convolution, saved_as="op.conv2d"):
    """(x, weight[, bias]) -> y"""

    def infer(self, x: Spec, weight: Spec, *bias: Spec) -> Spec:
        require_floats(x, weight, *bias)
        self.window.check(x)
        if weight.ndim != 4 or any(isinstance(length, Size) for length in weight.shape):
            raise ShapeError(f"expected a weight (out, in / groups, height, width), but got {weight.shape}")
        channels, filters = x.shape[1], weight.shape[0]
        if isinstance(channels, Size):
            raise ShapeError(f"expected a fixed number of channels, but got {x.shape}")
        if self.groups < 1 or channels % self.groups or filters % self.groups or not filters:
            raise ShapeError(f"groups={self.groups} must divide the {channels} channels and the {filters} filters")
        require_shape(f"for {x.shape} a weight", weight, (filters, channels // self.groups, *self.window.size))
        if bias:
            require_shape("a bias", bias[0], (filters,))
        return x.with_shape((x.shape[0], filters, *self.window.output))

    def reference(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | float = 0) -> np.ndarray:
        padded, filters = self._grouped(self.window.pad(x), 1), self._grouped(weight, 0)
        y = sum(
            np.einsum("ngchw,gfc->ngfhw", padded[..., *cells], filters[..., *tap]) for tap, cells in self.window.taps()
        )
        return np.reshape(y, (len(x), len(weight), *self.window.output)) + np.reshape(bias, (-1, 1, 1))

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        x, weight, *bias = node.inputs
        bias_gradient = [reduce.sum(cotangent, (0, 2, 3)) for _ in bias]
        weight_gradient = Conv2dWeightGradient(self.window, self.groups)(cotangent, x)
        return [Conv2dInputGradient(self.window, self.groups)(cotangent, weight), weight_gradient, *bias_gradient]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return not any(batched[1:])


@dataclass(frozen=True)
class Conv2dInputGradient(Convolution, saved_as="op.conv_transpose2d"):
    """(cotangent, weight[, bias]) -> the gradient of x. It is also the transposed convolution, which has the bias."""

    def infer(self, cotangent: Spec, weight: Spec, *bias: Spec) -> Spec:
        require_floats(cotangent, weight, *bias)
        if cotangent.ndim != 4 or weight.ndim != 4:
            raise ShapeError(f"expected a gradient and a weight of 4 axes, but got {cotangent} and {weight}")
        x = cotangent.with_shape((cotangent.shape[0], weight.shape[1] * self.groups, *self.window.image))
        require_gradient(cotangent, Conv2d(self.window, self.groups).infer(x, weight))
        if bias:
            require_shape("a bias", bias[0], x.shape[1:2])
        return x

    def reference(self, cotangent: np.ndarray, weight: np.ndarray, bias: np.ndarray | float = 0) -> np.ndarray:
        padded = np.zeros((len(cotangent), weight.shape[1] * self.groups, *self.window.padded))
        gradient, cotangent, filters = (self._grouped(padded, 1), self._grouped(cotangent, 1), self._grouped(weight, 0))
        for tap, cells in self.window.taps():
            gradient[..., *cells] += np.einsum("ngfhw,gfc->ngchw", cotangent, filters[..., *tap])
        return padded[..., *self.window.interior] + np.reshape(bias, (-1, 1, 1))

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        dy, weight, *bias = node.inputs
        settings, bias_gradient = (self.window, self.groups), [reduce.sum(cotangent, (0, 2, 3)) for _ in bias]
        return [Conv2d(*settings)(cotangent, weight), Conv2dWeightGradient(*settings)(dy, cotangent), *bias_gradient]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return not any(batched[1:])


@dataclass(frozen=True)
class Conv2dWeightGradient(Convolution):
    """(cotangent, x) -> the gradient of the weight"""

    def infer(self, cotangent: Spec, x: Spec) -> Spec:
        if cotangent.ndim != 4 or x.ndim != 4:
            raise ShapeError(f"expected a gradient and images of 4 axes, but got {cotangent} and {x}")
        weight = x.with_shape((cotangent.shape[1], x.shape[1] // max(self.groups, 1), *self.window.size))
        require_gradient(cotangent, Conv2d(self.window, self.groups).infer(x, weight))
        return weight

    def reference(self, cotangent: np.ndarray, x: np.ndarray) -> np.ndarray:
        weight = np.zeros((cotangent.shape[1], x.shape[1] // self.groups, *self.window.size))
        gradient, cotangent = self._grouped(weight, 0), self._grouped(cotangent, 1)
        padded = self._grouped(self.window.pad(x), 1)
        for tap, cells in self.window.taps():
            gradient[..., *tap] = np.einsum("ngfhw,ngchw->gfc", cotangent, padded[..., *cells])
        return weight

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        dy, x = node.inputs
        settings = self.window, self.groups
        return [Conv2d(*settings)(x, cotangent), Conv2dInputGradient(*settings)(dy, cotangent)]


@array_function("x", "weight", "bias")
def conv2d(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: PairLike = 1,
    padding: PairLike | str = 0,
    dilation: PairLike = 1,
    groups: int = 1,
) -> Value:
    """Slide filters (out, in / groups, height, width) over images (batch, in, height, width).

    `padding` is a number of zeros on each side, "valid" for none, or "same" for as many as make the output
    the input's size divided by the stride.
    """
    if weight.ndim != 4:
        raise ShapeError(f"conv2d expected a weight (out, in / groups, height, width), but got {weight.shape}.")
    window = Window.over(image_size(x.spec), weight.shape[2:], stride, padding, dilation)
    op = Conv2d(window, whole_length("groups", groups))
    return op(x, weight) if bias is None else op(x, weight, bias)


@array_function("x", "weight", "bias")
def conv1d(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: int = 1,
    padding: int | str = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Value:
    """Slide filters (out, in / groups, size) along sequences (batch, in, length). The settings are `conv2d`'s."""
    if weight.ndim != 3 or 0 in weight.shape:
        raise ShapeError(f"conv1d expected a weight (out, in / groups, size), but got {weight.shape}.")
    images, groups = as_images(x), whole_length("groups", groups)
    if weight.shape[1] * groups != x.shape[1] and x.shape[1] % groups == 0:
        expected = weight.shape[0], x.shape[1] // groups, weight.shape[2]
        raise ShapeError(f"conv1d expected for {x.shape} a weight of shape {expected}, but got {weight.shape}.")
    settings = along_row(stride=stride, padding=padding, dilation=dilation)
    return as_sequences(conv2d(images, as_images(weight), bias, groups=groups, **settings))
