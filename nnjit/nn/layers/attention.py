"""Attention, and the transformer's block. Sequences are (batch, length, features)."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, NoReturn

import numpy as np

from nnjit import ops
from nnjit.errors import ShapeError, TraceError
from nnjit.graph import Value, constant
from nnjit.graph.conditions import same_shape
from nnjit.graph.node import Alias
from nnjit.graph.spec import Shape
from nnjit.graph.trace import at_users_line
from nnjit.nn.init import GlorotUniform, InitializerLike
from nnjit.nn.layers.base import SequenceLayer, layer, require_float_input, require_rank
from nnjit.nn.layers.dense import Affine, Linear
from nnjit.nn.layers.normalization import Dropout, LayerNorm
from nnjit.nn.module import as_module
from nnjit.nn.tracer import fixed_length
from nnjit.ops.dispatch import as_array
from nnjit.ops.sdpa import additive_mask
from nnjit.support.options import flag, fraction, unknown, whole_length

ACTIVATIONS = {"relu": ops.relu, "gelu": ops.gelu}


@layer
class Projection(Affine):
    """A linear layer back to the width of its owner's input, which is known only in `forward`."""

    bias: bool = True
    weight_init: InitializerLike | None = None
    bias_init: InitializerLike | None = None

    def forward(self, x: Value, width: int) -> Value:
        return ops.linear(x, *self._weights(width, x.shape[-1]))

    def __repr__(self) -> str:
        return "Linear" if self.bias else "Linear(bias=False)"


class Attended(Alias):
    """What `MultiheadAttention` gives. PyTorch's layer gives a pair, and here its `[0]` would be the first sample."""

    def __getitem__(self, index: Any) -> Value:
        return self._refuse_as_pair() if isinstance(index, int) else super().__getitem__(index)

    def _refuse_as_pair(self) -> NoReturn:
        advice = "Use it whole, with no `[0]` and no unpacking."
        raise TraceError(at_users_line(f"MultiheadAttention gives its output alone, without the weights. {advice}"))

    __iter__ = _refuse_as_pair


@layer
class MultiheadAttention(SequenceLayer):
    """Attention with `num_heads` heads, between learnt projections. It gives the output alone, in the query's shape.

    With `causal`, query i sees only the keys up to i. `dropout` applies to the attention weights, in training.
    """

    num_heads: int
    _: KW_ONLY
    dropout: float = 0
    bias: bool = True
    causal: bool = False

    _width_in_pytorch = "embed_dim"
    _order_in_pytorch = "embed_dim num_heads dropout bias"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.out_proj = Projection(self.bias, bias_init=0.0)

    def _check_options(self) -> None:
        whole_length("num_heads", self.num_heads), fraction("dropout", self.dropout)
        flag("bias", self.bias), flag("causal", self.causal)

    def forward(  # type: ignore[override]
        self,
        query: Value,
        key: Value | None = None,
        value: Value | None = None,
        *,
        key_padding_mask: Any = None,
        attn_mask: Any = None,
    ) -> Value:
        """The key is by default the query, and the value the key.

        In a mask True hides, and floats are added to the scores. `key_padding_mask` is (batch, keys). `attn_mask` is
        (queries, keys), alone or after (batch,), (batch * num_heads,) or (batch or 1, num_heads or 1).
        """
        key = query if key is None else key
        value = key if value is None else value
        for x in query, key, value:
            require_rank(x, 3, 3, "(batch, length, features)")
            require_float_input(x)
        if not (same_shape(key.shape[:2], value.shape[:2]) and same_shape(query.shape[:1], key.shape[:1])):
            shapes = f"{query.shape}, {key.shape} and {value.shape}"
            raise ShapeError(f"expected one batch, and a value for each key, but got {shapes}.")
        width = fixed_length("in_proj_weight", query.shape[2])
        if width % self.num_heads:
            raise ShapeError(f"{self.num_heads} heads cannot share {width} features equally.")
        split = self.num_heads, width // self.num_heads
        q, k, v = (x.reshape(*x.shape[:2], *split).swapaxes(1, 2) for x in self._projected(query, key, value, width))
        mask = self._mask(query, key, key_padding_mask, attn_mask)
        dropout = self.dropout if self.dropout and self.training else 0
        attended = ops.scaled_dot_product_attention(q, k, v, mask, dropout, self.causal)
        return Attended(self.out_proj(attended.swapaxes(1, 2).reshape(query.shape), width))

    def _projected(self, query: Value, key: Value, value: Value, width: int) -> list[Value]:
        thirds = [slice(start, start + width) for start in range(0, 3 * width, width)]
        is_packed = key.shape[2] == value.shape[2] == width
        if is_packed:
            packed = self.parameter("in_proj_weight", (3 * width, width), GlorotUniform())
            weights = [packed[third] for third in thirds]
        else:
            inputs = {"q_proj_weight": query, "k_proj_weight": key, "v_proj_weight": value}
            weights = [self.parameter(name, (width, x.shape[2]), GlorotUniform()) for name, x in inputs.items()]
        bias = self.parameter("in_proj_bias", (3 * width,), 0.0) if self.bias else None
        if query is key is value:
            projected = ops.linear(query, packed, bias)
            return [projected[..., third] for third in thirds]
        parts = zip((query, key, value), weights, thirds, strict=True)
        return [ops.linear(x, weight, None if bias is None else bias[third]) for x, weight, third in parts]

    def _mask(self, query: Value, key: Value, key_padding_mask: Any, attn_mask: Any) -> Value | None:
        """Both masks as one, to add to scores of (batch, heads, queries, keys)."""
        (batch, queries, _), keys, heads = query.shape, key.shape[1], self.num_heads
        masks = []
        if key_padding_mask is not None:
            shapes: dict[Shape, Shape] = {(batch, keys): (batch, 1, 1, keys)}
            masks.append(_aligned("key_padding_mask", key_padding_mask, shapes, query.dtype))
        if attn_mask is not None:
            leading: dict[Shape, Shape] = {(): (), (batch,): (batch, 1), (batch * heads,): (batch, heads)}
            leading |= {(rows, count): (rows, count) for rows in (1, batch) for count in (1, heads)}
            shapes = {(*given, queries, keys): (*wanted, queries, keys) for given, wanted in leading.items()}
            masks.append(_aligned("attn_mask", attn_mask, shapes, query.dtype))
        return sum(masks[1:], masks[0]) if masks else None


def _aligned(name: str, mask: Any, shapes: dict[Shape, Shape], dtype: np.dtype) -> Value:
    """A mask as floats, reshaped by `shapes`, which maps each shape that it may have to one that fits the scores."""
    mask = mask if isinstance(mask, Value) else constant(as_array(mask, name))
    for given, wanted in shapes.items():
        if same_shape(mask.shape, given):
            return additive_mask(mask, dtype, true_hides=True).reshape(wanted)
    raise ShapeError(f"expected `{name}` of shape {' or '.join(map(str, shapes))}, but got {mask.shape}.")


@layer
class TransformerEncoderLayer(SequenceLayer):
    """Self-attention and then a two-layer net, each with dropout, a residual link and a layer norm.

    The norm comes after each sum or, with `norm_first`, before each part. `activation` is "relu", "gelu", a layer or a
    function of `nnjit.ops`. With `causal` and `norm_first`, it is a block of GPT.
    """

    nhead: int
    _: KW_ONLY
    dim_feedforward: int = 2048
    dropout: float = 0.1
    activation: str | Callable[..., Any] = "relu"
    norm_first: bool = False
    causal: bool = False

    _width_in_pytorch = "d_model"
    _order_in_pytorch = "d_model nhead dim_feedforward dropout activation"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.self_attn = MultiheadAttention(self.nhead, dropout=self.dropout, causal=self.causal)
        self.linear1, self.linear2 = Linear(self.dim_feedforward), Projection()
        self.norm1, self.norm2 = LayerNorm(), LayerNorm()

    def _check_options(self) -> None:
        whole_length("nhead", self.nhead), whole_length("dim_feedforward", self.dim_feedforward)
        flag("norm_first", self.norm_first), self._activation()

    def _activation(self) -> Callable[..., Value]:
        if not isinstance(self.activation, str):
            return as_module(self.activation)
        if self.activation not in ACTIVATIONS:
            raise unknown("activation", self.activation, ACTIVATIONS)
        return ACTIVATIONS[self.activation]

    def forward(self, x: Value, *, key_padding_mask: Any = None) -> Value:  # type: ignore[override]
        """`key_padding_mask` is (batch, length), and True where a position is padding."""
        require_rank(x, 3, 3, "(batch, length, features)")
        require_float_input(x)
        drop = Dropout(self.dropout)

        def attend(x: Value) -> Value:
            return drop(self.self_attn(x, key_padding_mask=key_padding_mask))

        def feed_forward(x: Value) -> Value:
            return drop(self.linear2(drop(self._activation()(self.linear1(x))), x.shape[2]))

        for part, norm in (attend, self.norm1), (feed_forward, self.norm2):
            x = x + part(norm(x)) if self.norm_first else norm(x + part(x))
        return x
