"""Layers over vectors of features."""

import math
from dataclasses import KW_ONLY
from functools import partial

import numpy as np

from nnjit import ops
from nnjit.errors import DataError
from nnjit.graph import Value
from nnjit.nn.init import Constant, Initializer, InitializerLike, Normal, Shape, as_initializer, by_fan_in
from nnjit.nn.layers.base import Layer, layer, require_float_input, require_rank
from nnjit.nn.tracer import fixed_length
from nnjit.ops.dispatch import as_array
from nnjit.ops.index import padded_embedding
from nnjit.support.options import flag, whole_length, whole_number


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

    def _weights(self, *shape: int, outputs: int | None = None) -> list[Value]:
        """The bias has an element for each of `outputs`, which by default the first axis counts."""
        shape = tuple(fixed_length("weight", length) for length in shape)
        default = by_fan_in(math.prod(shape[1:]))
        weight = self.parameter("weight", shape, default if self.weight_init is None else self.weight_init)
        if not self.bias:
            return [weight]
        init = default if self.bias_init is None else self.bias_init
        return [weight, self.parameter("bias", (outputs or shape[0],), init)]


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
    """weight[x], for integers x. `weight` is (num_embeddings, dim), and starts from the standard normal.

    Args:
        padding_idx: a row that gets no gradient; -1 is the last. It starts as zeros, unless `weight_init` is an array.
        sparse: whether a training step reads and updates only the rows that its batch uses.
    """

    num_embeddings: int
    dim: int
    _: KW_ONLY
    padding_idx: int | None = None
    sparse: bool = False
    weight_init: InitializerLike | None = None

    _order_in_pytorch = "num_embeddings dim padding_idx"

    def _check_options(self) -> None:
        whole_length("num_embeddings", self.num_embeddings), whole_length("dim", self.dim)
        flag("sparse", self.sparse)
        padding, count = self.padding_idx, self.num_embeddings
        if padding is not None and whole_number("padding_idx", padding, least=-count) >= count:
            raise DataError(f"`padding_idx` must be below `num_embeddings`, {count}, but got {padding}.")

    def forward(self, x: Value) -> Value:
        if x.dtype.kind != "i":
            raise DataError(f'expected integers, but the input is {x.dtype}. Give the model `input_dtype="int64"`.')
        init = as_initializer(Normal() if self.weight_init is None else self.weight_init)
        padding = None if self.padding_idx is None else int(self.padding_idx % self.num_embeddings)
        is_pretrained = isinstance(init, Constant) and np.ndim(init.value) > 0
        if padding is not None and not is_pretrained:
            init = partial(_with_zero_row, init, padding)
        weight = self.parameter("weight", (self.num_embeddings, self.dim), init)
        if self.sparse:
            self._tracer().mark_sparse(weight, axis=0)
        return padded_embedding(x, weight, padding)


def _with_zero_row(init: Initializer, row: int, shape: Shape, random: np.random.Generator) -> np.ndarray:
    weight = as_array(init(shape, random), "the initial value").copy()
    if weight.shape == shape:  # if not, the model names the fault
        weight[row] = 0
    return weight
