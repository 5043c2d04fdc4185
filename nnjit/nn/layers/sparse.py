"""A linear layer for inputs that are mostly zero, or that change only a little."""

import math
from dataclasses import KW_ONLY
from typing import Any

from nnjit import ops
from nnjit.errors import DataError, ShapeError
from nnjit.graph import Value
from nnjit.nn.init import InitializerLike
from nnjit.nn.layers.base import layer, require_rank
from nnjit.nn.layers.dense import Affine
from nnjit.support.options import flag, whole_length


@layer
class DiffLinear(Affine):
    """`Linear`, with the same weights, that also takes its input as a list of entries or of changes.

    Lists are (batch, ..., list length). An index of -1 pads one, and repeated indices add up. They need
    `in_features`, unless the layer has had a full input earlier in `forward`.

    Args:
        sparse: whether a training step reads and updates only the weights of the inputs that its lists name. Such a
            layer cannot be trained on a full input.
    """

    out_features: int
    _: KW_ONLY
    in_features: int | None = None
    bias: bool = True
    weight_init: InitializerLike | None = None
    bias_init: InitializerLike | None = None

    _is_sparse = False  # no field, since the option has the name of a method

    def __init__(
        self,
        out_features: int,
        *,
        in_features: int | None = None,
        sparse: bool = False,
        bias: bool = True,
        weight_init: InitializerLike | None = None,
        bias_init: InitializerLike | None = None,
        device: str | None = None,
    ) -> None:
        self.out_features, self.in_features, self._is_sparse = out_features, in_features, flag("sparse", sparse)
        self.bias, self.weight_init, self.bias_init, self.device = bias, weight_init, bias_init, device
        self.__post_init__()

    def _check_options(self) -> None:
        whole_length("out_features", self.out_features)
        if self.in_features is not None:
            whole_length("in_features", self.in_features)
        super()._check_options()

    def forward(self, x: Value) -> Value:
        require_rank(x, 2, math.inf, "(batch, ..., features)")
        if self.in_features not in (None, x.shape[-1]):
            raise ShapeError(f"expected {self.in_features} features, but the input has the shape {x.shape}.")
        return ops.linear(x, *self._weights(self.out_features, x.shape[-1]))

    def sparse(self, indices: Value, values: Value | None = None) -> Value:
        """The output for an input that is zero but for `values` at `indices`. None means ones."""
        return self._tracer().call(self, self._from_lists, indices, values, None)

    def update(self, previous: Value, indices: Value, deltas: Value) -> Value:
        """The output after x[indices] += deltas, from the `previous` output for x."""
        return self._tracer().call(self, self._from_lists, indices, deltas, previous)

    def _from_lists(self, indices: Value, values: Value | None, previous: Value | None) -> Value:
        if isinstance(indices, Value) and indices.dtype.kind != "i":
            raise DataError(
                f"expected integer indices, but they are {indices.dtype}. Say so in the model's `input_dtype`, "
                'such as ["int64", "float32"].'
            )
        weight, *bias = self._weights(self.out_features, self._width())
        return ops.sparse_linear(indices, values, weight, *(bias if previous is None else [previous]))

    def _weights(self, *shape: int, outputs: int | None = None) -> list[Value]:
        weights = super()._weights(*shape, outputs=outputs)
        if self._is_sparse:
            self._tracer().mark_sparse(weights[0], axis=1)
        return weights

    @classmethod
    def _call_with(cls, options: dict[str, Any]) -> str:
        is_sparse = options.get("sparse") or options.get("_is_sparse")
        return super()._call_with(options).removesuffix(")") + ", sparse=True" * bool(is_sparse) + ")"

    def _width(self) -> int:
        if self.in_features is not None:
            return self.in_features
        if shape := self._tracer().known_shape(self, "weight"):
            return shape[1]
        raise ShapeError(
            f"lists do not say how wide the input is: write `DiffLinear({self.out_features}, in_features=...)`."
        )
