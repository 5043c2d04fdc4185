"""Layers that rescale or regularise their input, and keep its shape."""

import math
from dataclasses import KW_ONLY

import numpy as np
from numpy.typing import ArrayLike

from nnjit import ops
from nnjit.errors import DataError, ShapeError, TraceError
from nnjit.graph import Value, constant
from nnjit.graph.trace import at_users_line, enclosing, iterations
from nnjit.nn.layers.base import Layer, layer, require_float_input, require_rank
from nnjit.nn.modes import Dropping, Normalizing
from nnjit.ops import group_norm
from nnjit.ops.dispatch import as_array
from nnjit.ops.elementwise import elementwise
from nnjit.support.options import fraction, positive, whole_length


@layer
class BatchNorm(Layer):
    """(x - mean) / sqrt(variance + eps) * weight + bias, for each channel on axis 1.

    Training uses the batch's statistics, and moves the running ones `momentum` of the way towards them. The
    running ones are used for inference, while the layer is frozen, and for a batch with one value a channel.
    """

    _: KW_ONLY
    eps: float = 1e-5
    momentum: float = 0.1

    _width_in_pytorch = "num_features"

    def _check_options(self) -> None:
        positive("eps", self.eps), fraction("momentum", self.momentum)

    def forward(self, x: Value) -> Value:
        require_rank(x, 2, math.inf, "(batch, channels, ...)")
        for trace in enclosing():
            if trace.is_read_only:
                reason = "its running statistics could not leave it. Use `LayerNorm` there, or normalise outside."
                raise TraceError(at_users_line(f"`BatchNorm` cannot be used in {trace.owner}, since {reason}"))
        shape = x.shape[1:2]
        weights = self.parameter("weight", shape, 1.0), self.parameter("bias", shape, 0.0)
        running = self.buffer("running_mean", shape, 0.0), self.buffer("running_var", shape, 1.0)
        return Normalizing(float(self.eps), float(self.momentum))(x, *weights, *running)


@layer
class LayerNorm(Layer):
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis."""

    _: KW_ONLY
    eps: float = 1e-5

    _width_in_pytorch = "normalized_shape"

    def _check_options(self) -> None:
        positive("eps", self.eps)

    def forward(self, x: Value) -> Value:
        require_rank(x, 2, math.inf, "(batch, ..., features)")
        weight, bias = self.parameter("weight", x.shape[-1:], 1.0), self.parameter("bias", x.shape[-1:], 0.0)
        return ops.layer_norm(x, weight, bias, eps=self.eps)


@layer
class GroupNorm(Layer):
    """(x - mean) / sqrt(variance + eps) * weight + bias, with a weight and a bias for each channel on axis 1.

    A sample's channels form `num_groups` groups. Each has its own mean and variance, over its channels and all pixels.
    """

    num_groups: int
    _: KW_ONLY
    eps: float = 1e-5

    _width_in_pytorch = "num_channels"

    _order_in_pytorch = "num_groups num_channels eps"

    def _check_options(self) -> None:
        whole_length("num_groups", self.num_groups), positive("eps", self.eps)

    def forward(self, x: Value) -> Value:
        require_rank(x, 2, math.inf, "(batch, channels, ...)")
        require_float_input(x)
        weight, bias = self.parameter("weight", x.shape[1:2], 1.0), self.parameter("bias", x.shape[1:2], 0.0)
        return group_norm.GroupNorm(int(self.num_groups), float(self.eps))(x, weight, bias)


@layer
class RMSNorm(Layer):
    """x / sqrt(mean(x ** 2) + eps) * weight, over the last axis. By default `eps` is the machine epsilon of `x`."""

    _: KW_ONLY
    eps: float | None = None

    _width_in_pytorch = "normalized_shape"

    def _check_options(self) -> None:
        if self.eps is not None:
            positive("eps", self.eps)

    def forward(self, x: Value) -> Value:
        require_rank(x, 2, math.inf, "(batch, ..., features)")
        require_float_input(x)
        weight, eps = self.parameter("weight", x.shape[-1:], 1.0), float(self.eps or np.finfo(x.dtype).eps)
        mean_square = ops.mean(elementwise(lambda x: x * x, x, name="square"), -1, keepdims=True)
        scale = elementwise(lambda mean: 1 / np.sqrt(mean + eps), mean_square, name="inverse root")
        return elementwise(lambda x, scale, weight: x * scale * weight, x, scale, weight, name="rms norm")


@layer
class Dropout(Layer):
    """In training, zeroes each element with probability `p` and divides the others by 1 - p."""

    p: float = 0.5

    def _check_options(self) -> None:
        fraction("p", self.p)

    def forward(self, x: Value) -> Value:
        return Dropping(float(self.p), next(self._tracer().streams))(x, *iterations())


@layer
class Standardize(Layer):
    """(x - mean) / std with fixed statistics, which broadcast against a sample. A std of 0 counts as 1."""

    mean: ArrayLike
    std: ArrayLike

    def _check_options(self) -> None:
        self.mean, self.std = as_array(self.mean, "mean").copy(), as_array(self.std, "std").copy()
        if not (np.isfinite(self.mean).all() and np.isfinite(self.std).all() and (self.std >= 0).all()):
            raise DataError("`mean` and `std` must be finite, and `std` not negative.")

    def forward(self, x: Value) -> Value:
        sample, dtype = x.shape[1:], self._tracer().dtype
        for name, shape in ("mean", np.shape(self.mean)), ("std", np.shape(self.std)):
            padded = (1,) * (x.ndim - len(shape)) + shape
            if len(shape) > x.ndim or any(n not in (1, m) for n, m in zip(padded, (1, *sample), strict=True)):
                hint = " For one value a channel, add axes of length 1 after it." * (len(sample) > 1)
                raise ShapeError(f"`{name}` of shape {shape} does not broadcast to a sample, {sample}.{hint}")
        std = np.where(np.asarray(self.std, dtype) == 0, 1, self.std)
        statistics = constant(self.mean, dtype), constant(std, dtype)
        return elementwise(lambda x, mean, std: (x - mean) / std, x, *statistics, name="standardize")
