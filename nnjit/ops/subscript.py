"""`x[key]` for a traced value, by NumPy's rules, as slices, a reshape and at most one lookup."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit import scalar
from nnjit.errors import ShapeError, TraceError
from nnjit.graph import Size, Value, constant
from nnjit.graph.size import Length, has_batch, maximum, minimum, positive_part
from nnjit.graph.spec import Shape, broadcast_shapes
from nnjit.ops.checks import normal_axis
from nnjit.ops.creation import length_value, positions
from nnjit.ops.dispatch import array_function, as_array, as_value, gives_view
from nnjit.ops.elementwise import elementwise
from nnjit.ops.index import Take, checked_indices
from nnjit.ops.shape import expand_dims, moveaxis, reshape, squeeze
from nnjit.ops.slices import Slice


def getitem(x: Value, key: Any) -> Value:
    written = list(key) if isinstance(key, tuple) else [key]
    is_basic = all(
        not _picks(item) or isinstance(item, numbers.Integral | Size) or _is_scalar(item) for item in written
    )
    if not (is_basic and _keeps_an_axis(x, written)):
        return _subscripted(x, written)
    in_numpy = None if any(map(_is_scalar, written)) else lambda array, written: array[written]
    return gives_view(in_numpy)(_subscripted)(x, written)


def _is_scalar(item: Any) -> bool:
    return isinstance(item, Value) and not item.ndim


def _keeps_an_axis(x: Value, written: list[Any]) -> bool:
    return not all(map(_picks, written)) or len(written) < x.ndim


class Subscript(NamedTuple):
    """A key, sorted out by axes."""

    x: Value  # with an axis of length 1 for each None
    slices: dict[int, slice]
    picks: dict[int, Any]  # integers, or arrays of them
    first: int  # where the axes of the picks' own shape go among the others

    @classmethod
    def of(cls, x: Value, key: Any) -> "Subscript":
        written = list(key) if isinstance(key, tuple) else [key]
        items = _one_for_each_axis(x, written)
        x = expand_dims(x, [axis for axis, item in enumerate(items) if item is None])
        slices = {axis: item for axis, item in enumerate(items) if isinstance(item, slice)}
        picks = {axis: _indices(x, axis, item) for axis, item in enumerate(items) if _picks(item)}
        places = [place for place, item in enumerate(written) if _picks(item)]
        # NumPy leaves the indices' axes where they were written if they stand together, and else puts them first.
        return cls(x, slices, picks, min(picks) if places and places[-1] - places[0] < len(places) else 0)


def _subscripted(x: Value, written: list[Any]) -> Value:
    x, slices, picks, first = Subscript.of(x, tuple(written))
    for axis, item in slices.items():
        x = _sliced(x, axis, item)
    if all(isinstance(pick, Size) or (isinstance(pick, np.ndarray) and not pick.ndim) for pick in picks.values()):
        for axis, pick in picks.items():
            x = _picked(x, axis, pick if isinstance(pick, Size) else int(pick))
        return squeeze(x, list(picks))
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
    if isinstance(item, Size):
        return item
    item = item if isinstance(item, Value) else as_array(item, "the index")
    if item.dtype.kind == "b":
        if isinstance(item, Value):
            raise TraceError("A traced mask would make the result's shape depend on the data; use `nnjit.ops.where`.")
        if item.shape != x.shape[axis : axis + 1]:
            raise ShapeError(f"A mask must be as long as its axis, {x.shape[axis]}, but its shape is {item.shape}.")
        item = np.flatnonzero(item)
    return checked_indices(item, x.shape[axis], wraps=True)


def _sliced(x: Value, axis: int, item: slice) -> Value:
    length = x.shape[axis]
    start, step, count = slice_extent(length, item)
    if count == length and start == 0:
        return x
    if any(map(has_batch, (length, start, count))):  # as a lookup, it shows a predictor that the rows mix
        return Take(axis)(x, positions(count) * step + length_value(start))
    return Slice(axis, start, step, count).normalized()(x)


def slice_extent(length: Length, item: slice) -> tuple[Length, int, Length]:
    """The first place that a slice names, its step, and how many it names."""
    bounds = item.start, item.stop, item.step
    if any(isinstance(bound, Value) for bound in bounds):
        raise TraceError("A slice's bounds cannot be traced values; index with `start + nnjit.ops.arange(count)`.")
    step = 1 if item.step is None else item.step
    are_whole = all(bound is None or isinstance(bound, numbers.Integral | Size) for bound in bounds)
    if not (are_whole and isinstance(step, numbers.Integral) and step != 0):
        raise ShapeError(f"A slice needs integer bounds and a step that is not zero, but got {item}.")
    start, stop = (int(bound) if isinstance(bound, numbers.Integral) else bound for bound in bounds[:2])
    first, count = _extent(length, start, stop, int(step))
    return first, int(step), count


def _extent(length: Length, start: Length | None, stop: Length | None, step: int) -> tuple[Length, Length]:
    """The first place of a slice, and how many it has, by Python's rules. An empty one may start anywhere."""
    first, end = (bound if bound is None else _from_front(bound, length) for bound in (start, stop))
    if step > 0:
        first = 0 if first is None else positive_part(first)
        end = length if end is None else minimum(end, length)
        distance = end - first
    else:
        first = length - 1 if first is None else minimum(first, length - 1)
        distance = first - (-1 if end is None else maximum(end, -1))
    count = (distance + abs(step) - 1) // abs(step)
    return first, count if distance == length else positive_part(count)


def _from_front(index: Length, length: Length) -> Length:
    """`index` counted from the front, where a negative one counts from the end."""
    is_negative = minimum(positive_part(-index), 1)
    return index + is_negative * length


def _picked(x: Value, axis: int, index: Length) -> Value:
    """x at one index, along an axis that keeps a length of 1."""
    if has_batch(x.shape[axis]) or has_batch(index):
        return Take(axis, wraps=True)(x, reshape(length_value(index), 1))
    return Slice(axis, _from_front(index, x.shape[axis]), 1, 1)(x)


def _looked_up(x: Value, picks: dict[int, Any], first: int) -> Value:
    """Index several axes at once, as one axis that holds all their combinations, at `first`."""
    index, end = flat_index({axis: as_value(pick) for axis, pick in picks.items()}, x.shape), first + len(picks)
    x = moveaxis(x, list(picks), range(first, end))
    if len(picks) == 1:
        return Take(first, wraps=True)(x, index)
    return Take(first)(reshape(x, (*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])), index)


def flat_index(indices: dict[int, Value], shape: Shape) -> Value:
    """Indices for several axes as one through all of them, which is -1 if any is out of range. A lone one stays."""
    values = list(indices.values())
    if len(values) == 1:
        return values[0]
    if any(index.dtype != np.int64 for index in values):
        raise ShapeError(f"Expected integer indices, but got {[index.spec for index in values]}.")
    try:
        broadcast_shapes(*(index.shape for index in values))
    except ShapeError as error:
        raise ShapeError(f"Indices for several axes must fit each other, but {error}.") from None
    place = constant(0)
    for axis, index in indices.items():
        place = elementwise(_place_within, place, index, length_value(shape[axis]), name="flat index")
    return place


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
