"""`x[key]` for a traced value, by NumPy's rules, as slices, a reshape and at most one lookup."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit import scalar
from nnjit.errors import ShapeError, TraceError
from nnjit.graph import Batched, Value, constant
from nnjit.graph.spec import broadcast_shapes
from nnjit.ops.checks import normal_axis
from nnjit.ops.creation import length_value, positions
from nnjit.ops.dispatch import array_function, as_array
from nnjit.ops.elementwise import elementwise
from nnjit.ops.index import Take, checked_indices
from nnjit.ops.shape import expand_dims, moveaxis, reshape, squeeze
from nnjit.ops.slices import Slice


def getitem(x: Value, key: Any) -> Value:
    written = list(key) if isinstance(key, tuple) else [key]
    items = _one_for_each_axis(x, written)
    x = expand_dims(x, [axis for axis, item in enumerate(items) if item is None])
    picks = {}
    for axis, item in enumerate(items):
        if isinstance(item, slice):
            x = _sliced(x, axis, item)
        elif item is not None:
            picks[axis] = _indices(x, axis, item)
    if all(isinstance(pick, np.ndarray) and not pick.ndim for pick in picks.values()):
        for axis, pick in picks.items():
            length = x.shape[axis]
            is_known = not isinstance(length, Batched)
            x = Slice(axis, int(pick) % length, 1, 1)(x) if is_known else Take(axis, True)(x, constant([pick]))
        return squeeze(x, list(picks))
    places = [place for place, item in enumerate(written) if _picks(item)]
    # NumPy leaves the indices' axes where they were written if they stand together, and else puts them first.
    first = min(picks) if places[-1] - places[0] < len(places) else 0
    return _looked_up(x, picks, first)


def _picks(item: Any) -> bool:
    return not (item is None or item is Ellipsis or isinstance(item, slice))


def _one_for_each_axis(x: Value, written: list[Any]) -> list[Any]:
    """The key without its ellipsis. A None stands for the axis that it adds."""
    ellipses = [place for place, item in enumerate(written) if item is Ellipsis]
    given = sum(item is not None and item is not Ellipsis for item in written)
    if len(ellipses) > 1:
        raise ShapeError("An index can have only one ellipsis (...).")
    if given > x.ndim:
        raise ShapeError(f"An array of shape {x.shape} takes at most {x.ndim} indices, but got {given}.")
    place = ellipses[0] if ellipses else len(written)
    return [*written[:place], *[slice(None)] * (x.ndim - given), *written[place + 1 :]]


def _indices(x: Value, axis: int, item: Any) -> Any:
    item = item if isinstance(item, Value) else as_array(item, "the index")
    if item.dtype.kind == "b":
        if isinstance(item, Value):
            raise TraceError("A traced mask would make the result's shape depend on the data; use `nnjit.ops.where`.")
        if item.shape != x.shape[axis : axis + 1]:
            raise ShapeError(f"A mask must be as long as its axis, {x.shape[axis]}, but its shape is {item.shape}.")
        item = np.flatnonzero(item)
    return checked_indices(item, x.shape[axis], wraps=True)


def _sliced(x: Value, axis: int, item: slice) -> Value:
    length, bounds = x.shape[axis], (item.start, item.stop, item.step)
    if any(isinstance(bound, Value) for bound in bounds):
        raise TraceError("A slice's bounds cannot be traced values; index with `start + nnjit.ops.arange(count)`.")
    if isinstance(length, Batched):
        return _batch_sliced(x, axis, item)
    if item.step == 0 or not all(bound is None or isinstance(bound, numbers.Integral) for bound in bounds):
        raise ShapeError(f"A slice needs integer bounds and a step that is not zero, but got {item}.")
    kept = range(length)[item]
    if kept == range(length):
        return x
    return Slice(axis, kept.start if kept else 0, kept.step if len(kept) > 1 else 1, len(kept))(x)


def _batch_sliced(x: Value, axis: int, item: slice) -> Value:
    """Slice the batch axis. Only a reversal or a run of whole batches keeps a multiple of the batch size."""
    length = x.shape[axis]
    if item == slice(None, None, -1):
        return Take(axis, wraps=True)(x, -1 - positions(length))
    start, stop = item.start or Batched(0), length if item.stop is None else item.stop
    are_batches = isinstance(start, Batched) and isinstance(stop, Batched)
    if not (are_batches and item.step in (None, 1) and 0 <= start.multiple < stop.multiple <= length.multiple):
        raise ShapeError(
            f"Cannot take {item} along axis {axis} of {x.shape}: the batch size is not known while a net is traced. "
            "To slice each sample, skip the batch axis, as in x[:, 1:]."
        )
    count = Batched(stop.multiple - start.multiple)
    if count == length:
        return x
    return Take(axis)(x, positions(count) + length_value(start) if start.multiple else positions(count))


def _looked_up(x: Value, picks: dict[int, Any], first: int) -> Value:
    """Index several axes at once, as one axis that holds all their combinations, at `first`."""
    indices = [pick if isinstance(pick, Value) else constant(pick) for pick in picks.values()]
    lengths, end = [x.shape[axis] for axis in picks], first + len(picks)
    x = moveaxis(x, list(picks), range(first, end))
    if len(indices) == 1:
        return Take(first, wraps=True)(x, *indices)
    if any(index.dtype != np.int64 for index in indices):
        raise ShapeError(f"Expected integer indices, but got {[index.spec for index in indices]}.")
    try:
        broadcast_shapes(*(index.shape for index in indices))
    except ShapeError as error:
        raise ShapeError(f"Indices for several axes must fit each other, but {error}.") from None
    place = constant(0)
    for index, length in zip(indices, lengths, strict=True):
        place = elementwise(_place_within, place, index, length_value(length), name="flat index")
    return Take(first)(reshape(x, (*x.shape[:first], math.prod(lengths), *x.shape[end:])), place)


def _place_within(outer: Any, index: Any, length: Any) -> Any:
    """The flat index outer * length + index, or -1 if either is out of range and so would name another element."""
    index = scalar.where(index < 0, index + length, index)
    return scalar.where((outer >= 0) & (index >= 0) & (index < length), outer * length + index, -1)


def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Any:
    """For each line of `x` along `axis`, its elements at the matching line of `indices`. Checks are as in `take`."""
    x = x if isinstance(x, Value) else as_array(x, "x")
    axis = normal_axis(axis, x.ndim)
    return _take_along_axis(x, checked_indices(indices, x.shape[axis], wraps=True), axis)


@array_function("x", "indices")
def _take_along_axis(x: Value, indices: Value, axis: int) -> Value:
    if indices.ndim != x.ndim:
        raise ShapeError(f"take_along_axis expected indices with the axes of {x.shape}, but got {indices.shape}.")
    others: Sequence[Value] = [reshape(positions(n), (n, *[1] * (x.ndim - 1 - at))) for at, n in enumerate(x.shape)]
    return _looked_up(x, dict(enumerate(others)) | {axis: indices}, 0)
