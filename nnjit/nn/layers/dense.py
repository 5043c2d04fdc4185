"""Layers over vectors of features."""

import math
from dataclasses import KW_ONLY

from nnjit import ops
from nnjit.errors import DataError
from nnjit.graph import Value
from nnjit.nn.init import InitializerLike, Normal, as_initializer, by_fan_in
from nnjit.nn.layers.base import Layer, layer, require_float_input, require_rank
from nnjit.nn.tracer import fixed_length
from nnjit.support.options import flag, whole_length


class Affine(Layer):
    """A layer with a weight (out, ...) and perhaps a bias (out,)."""

    bias: bool
    weight_init: InitializerLike | None
    bias_init: InitializerLike | None

    def _check_options(self) -> None:
        flag("bias", self.bias)
        for init in self.weight_init, self.bias_init:
            if init is not None:
                as_initializer(init)

    def _weights(self, *shape: int) -> list[Value]:
        shape = tuple(fixed_length("weight", length) for length in shape)
        default = by_fan_in(math.prod(shape[1:]))
        weight = self.parameter("weight", shape, default if self.weight_init is None else self.weight_init)
        if not self.bias:
            return [weight]
        return [weight, self.parameter("bias", shape[:1], default if self.bias_init is None else self.bias_init)]


@layer
class Linear(Affine):
    """x @ weight.T + bias over the last axis. `weight` is (out_features, in_features)."""

    out_features: int
    _: KW_ONLY
    bias: bool = True
    weight_init: InitializerLike | None = None
    bias_init: InitializerLike | None = None

    _width_in_pytorch = "in_features"

    def _check_options(self) -> None:
        whole_length("out_features", self.out_features)
        super()._check_options()

    def forward(self, x: Value) -> Value:
        require_rank(x, 2, math.inf, "(batch, ..., features)")
        require_float_input(x)
        return ops.linear(x, *self._weights(self.out_features, x.shape[-1]))


@layer
class Bias(Layer):
    """x + bias, with one bias for each element of the last axis."""

    _: KW_ONLY
    bias_init: InitializerLike = 0.0

    _width_in_pytorch = "features"

    def forward(self, x: Value) -> Value:
        require_rank(x, 2, math.inf, "(batch, ..., features)")
        return x + self.parameter("bias", x.shape[-1:], self.bias_init)


@layer
class Embedding(Layer):
    """weight[x], for integers x. `weight` is (num_embeddings, dim), and starts from the standard normal."""

    num_embeddings: int
    dim: int
    _: KW_ONLY
    weight_init: InitializerLike | None = None

    def _check_options(self) -> None:
        whole_length("num_embeddings", self.num_embeddings), whole_length("dim", self.dim)

    def forward(self, x: Value) -> Value:
        if x.dtype.kind != "i":
            raise DataError(f'expected integers, but the input is {x.dtype}. Give the model `input_dtype="int64"`.')
        init = Normal() if self.weight_init is None else self.weight_init
        return ops.embedding(x, self.parameter("weight", (self.num_embeddings, self.dim), init))
