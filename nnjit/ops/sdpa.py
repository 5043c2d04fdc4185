"""`scaled_dot_product_attention`: PyTorch's arguments, brought to the four axes and the one kind of mask of the op."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from nnjit.errors import DataError, ShapeError
from nnjit.graph import Size, Value, constant
from nnjit.graph.conditions import agree, at_least, same_shape, stretches
from nnjit.graph.spec import Shape, broadcast_shapes
from nnjit.ops.attention import SEEDS, Attention
from nnjit.ops.creation import astype, broadcast_to, promoted
from nnjit.ops.dispatch import array_function
from nnjit.ops.sampling import random_integers
from nnjit.ops.shape import reshape
from nnjit.support.options import flag, fraction, real_number


def additive_mask(mask: Value, dtype: np.dtype, *, true_hides: bool) -> Value:
    """A mask of booleans or floats, as what is added to the scores."""
    if mask.dtype.kind == "i":
        raise DataError(f"A mask must hold booleans or floats, but this one is {mask.dtype}. Compare it: `mask != 0`.")
    if mask.dtype.kind == "f":
        return astype(mask, dtype)
    hidden, seen = constant(-np.inf, dtype), constant(0, dtype)
    return np.where(mask, hidden, seen) if true_hides else np.where(mask, seen, hidden)  # type: ignore[return-value]


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key_length: Any = None,
) -> Any:
    """softmax(scale * query @ key.T + mask) @ value, for a query (..., L, E), key (..., S, E) and value (..., S, Ev).

    A query that may see no key gives zeros.

    Args:
        attn_mask: broadcasts to (..., L, S). Floats are added to the scores, and among booleans True attends.
        dropout_p: the probability that a weight is dropped. It applies in every call, whatever the mode.
        is_causal: whether query i sees only the keys up to i. It may be combined with a mask.
        scale: by default 1 / sqrt(E).
        enable_gqa: whether the key and the value may have fewer heads, on axis -3, each shared by a run of the query's.
        key_length: how many keys are read: one integer, or one for each row of the first axis. With `is_causal`, the
            last query then sees up to the last of them. A traced length below 0 or above S gives NaN.
    """
    if not (key_length is None or isinstance(key_length, Value | Size)) and np.ndim(key) > 1:
        lengths, most = np.asarray(key_length), np.shape(key)[-2]
        if lengths.dtype.kind in "iu" and not (
            at_least(int(lengths.min(initial=0)), 0) and at_least(most, int(lengths.max(initial=0)))
        ):
            raise DataError(f"`key_length` must be from 0 to the number of keys, {most}, but got {key_length!r}.")
    settings = fraction("dropout_p", dropout_p), flag("is_causal", is_causal), flag("enable_gqa", enable_gqa)
    return _attention(query, key, value, attn_mask, key_length, scale, *settings)


@array_function("query", "key", "value", "attn_mask", "key_length")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None,
    key_length: Value | None,
    scale: float | None,
    dropout: float,
    causal: bool,
    grouped: bool,
) -> Value:
    query, key, value = promoted(query, key, value)
    leading = _leading_shape(query, key, value, grouped)
    (queries, features), keys = query.shape[-2:], key.shape[-2]
    *batch, heads = (*leading, 1) if len(leading) == 1 and not grouped else leading or (1,)

    def with_four_axes(x: Value, heads: Any, is_stretched: bool = True) -> Value:
        """`x` as (batch, heads, ...). Unless it `is_stretched`, it keeps a batch of 1 and any lengths of 1 after it."""
        x = reshape(x, (*[1] * (len(leading) + 2 - x.ndim), *x.shape))
        x = reshape(x, (*x.shape[:-2], *[1] * (len(batch) + 3 - x.ndim), *x.shape[-2:]))
        own = batch if is_stretched or any(length != 1 for length in x.shape[:-3]) else x.shape[:-3]
        tail = (heads if is_stretched else x.shape[-3], *x.shape[-2:])
        return reshape(x if x.shape == (*own, *tail) else broadcast_to(x, (*own, *tail)), (math.prod(own), *tail))

    is_multi_query = len(leading) > 1 and all(x.shape[-3:-2] in ((), (1,)) for x in (key, value))
    key_heads = key.shape[-3] if grouped else 1 if is_multi_query and isinstance(heads, int) and heads else heads
    operands = [with_four_axes(query, heads), with_four_axes(key, key_heads), with_four_axes(value, key_heads)]
    if attn_mask is not None:
        if not stretches(attn_mask.shape, scores := (*leading, queries, keys)):
            raise ShapeError(f"`attn_mask` must broadcast to the scores, {scores}, but its shape is {attn_mask.shape}.")
        mask = additive_mask(attn_mask, query.dtype, true_hides=False)
        mask = mask if same_shape(mask.shape[-1:], (keys,)) else broadcast_to(mask, (*mask.shape[:-1], keys))
        operands.append(with_four_axes(mask, heads, is_stretched=False))
    if key_length is not None:
        if key_length.dtype.kind != "i" or not stretches(key_length.shape, tuple(batch[:1])):
            raise ShapeError(
                f"`key_length` must be an integer, or one for each row of the batch of {query.shape}, but got "
                f"{key_length.spec}."
            )
        lengths = reshape(key_length, (-1, *[1] * (len(batch) - 1)))
        operands.append(reshape(broadcast_to(lengths, batch) if lengths.ndim > 1 else lengths, -1))
    if dropout:
        operands.append(_seeds(operands[0].shape[:3]))
    if scale is None and isinstance(features, Size):
        operands[0], scale = operands[0] / np.sqrt(features), 1
    scale = real_number("scale", 1 / math.sqrt(max(features, 1)) if scale is None else scale)
    output = Attention(scale, causal, attn_mask is not None, key_length is not None, dropout)(*operands)
    return reshape(output, (*leading, queries, value.shape[-1]))


def _seeds(shape: Shape) -> Value:
    seeds = random_integers(shape, SEEDS)
    return seeds if isinstance(seeds, Value) else constant(seeds)


def _leading_shape(query: Value, key: Value, value: Value, grouped: bool) -> Shape:
    """The output's shape before its last two axes."""
    own = 3 if grouped else 2  # how many axes do not broadcast
    has_axes = min(query.ndim, key.ndim, value.ndim) >= own
    if has_axes and same_shape(key.shape[-own:-1], value.shape[-own:-1]) and agree(query.shape[-1], key.shape[-1]):
        with suppress(ShapeError):
            return (*broadcast_shapes(*(x.shape[:-own] for x in (query, key, value))), *query.shape[-own:-2])
    hint = " For fewer heads of keys than of queries, pass `enable_gqa=True`." * (
        query.shape[-3:-2] != key.shape[-3:-2]
    )
    raise ShapeError(
        "Attention expected a query (..., L, E), a key (..., S, E) and a value (..., S, Ev), but got "
        f"{query.shape}, {key.shape} and {value.shape}.{hint * (not grouped)}"
    )
