"""Checking what a model is called on inside a trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnjit import ops
from nnjit.data.arrays import host_array
from nnjit.data.columns import Column
from nnjit.data.examples import checked_sample
from nnjit.data.masks import additive_masks, require_float_mask
from nnjit.errors import DataError, ShapeError
from nnjit.graph import Spec, Value, constant
from nnjit.graph.trace import at_users_line
from nnjit.nn.constraints import convertible
from nnjit.nn.network import Network, row_of
from nnjit.ops.dispatch import as_value
from nnjit.ops.elementwise import cast


def listed_inputs(network: Network, given: Sequence[Any]) -> list[Any]:
    """One item for each input of the net. Several may also come as one list, as `predict` takes them."""
    count = len(network.graph.inputs)
    if network.lists_inputs and len(given) == 1 and isinstance(given[0], list | tuple):
        given = given[0]
    if len(given) != count:
        raise DataError(at_users_line(f"The net has {count} input{'s' * (count > 1)}, but it was given {len(given)}."))
    return list(given)


def traced_inputs(network: Network, given: Sequence[Any]) -> list[Value]:
    """A batch for each input, in the net's dtypes. A plain array becomes a constant."""
    names = [f"x[{position}]" if network.lists_inputs else "x" for position in range(len(given))]
    values = list(map(_as_batch, given, map(row_of, network.graph.inputs), names))
    masks = additive_masks(network.graph)
    for value, name, data in zip(network.graph.inputs, names, given, strict=True):
        if value in masks:
            require_float_mask(name, (data if isinstance(data, Value) else host_array(data, name)).dtype)
    if len(rows := {value.shape[0] for value in values}) > 1 or 0 in rows:
        shapes = " and ".join(str(value.shape) for value in values)
        raise ShapeError(
            at_users_line(f"A model needs as many rows in each input, and at least one, but got {shapes}.")
        )
    return values


def _as_batch(given: Any, sample: Spec, name: str) -> Value:
    if isinstance(given, Value):
        sample = checked_sample(name, given.shape, sample)
        if given.dtype.kind not in {"f": "bif", "i": "bi", "b": "b"}[sample.dtype.kind]:
            raise DataError(at_users_line(f"`{name}` must be {sample.dtype}, but it is {given.dtype}; use `astype`."))
        value = as_value(given)
    else:
        column = Column(name, host_array(given, name), sample)
        column.row = sample = checked_sample(name, column.array.shape, sample)
        column.check(convertible(sample, column.array.dtype).constraint)
        value = constant(column.array, sample.dtype)
    value = cast(value, sample.dtype)
    return value if value.shape[1:] == sample.shape else ops.reshape(value, (value.shape[0], *sample.shape))
