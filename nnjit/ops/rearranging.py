"""Functions that only move and copy elements. They are slices, lookups, broadcasts and concatenations."""

import itertools
from typing import Any

import numpy as np

from nnjit.errors import DataError, ShapeError, TraceError
from nnjit.graph import Size, Value, constant
from nnjit.graph.conditions import agree, at_least
from nnjit.graph.size import Length, maximum
from nnjit.graph.trace import at_users_line
from nnjit.ops.checks import Axes, listed_axes, normal_axis
from nnjit.ops.creation import arange, astype, broadcast_to, checked_offset, checked_shape, positions
from nnjit.ops.dispatch import Eager, array_function, as_array, constant_beside, gives_view
from nnjit.ops.index import take
from nnjit.ops.shape import expand_dims, reshape
from nnjit.ops.slices import concatenate
from nnjit.support.options import unknown, whole_length

PAD_MODES = "constant", "edge", "reflect", "symmetric", "wrap"


def _along(x: Value, axis: int, item: Any) -> Value:
    return x[(*[slice(None)] * axis, item)]


def _replaced(shape: tuple[Length, ...], axis: int, *lengths: Length) -> tuple[Length, ...]:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def _is_listed(setting: Any) -> bool:
    return isinstance(setting, tuple | list | range) or (isinstance(setting, np.ndarray) and setting.ndim > 0)


def _unboxed(setting: Any) -> Any:
    """An array without axes, such as the result of an `nj.function`, as a number."""
    return setting.item() if isinstance(setting, np.ndarray | np.generic) and not setting.ndim else setting


def _refuse_traced(name: str, setting: Any) -> None:
    if isinstance(setting, Value):
        raise TraceError(at_users_line(f"`{name}` cannot be traced, since a shape would depend on the data."))


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    """Cut `x` along `axis` into so many equal parts, or before each of a list of indices.

    These are NumPy's arguments. PyTorch's `split` takes the parts' lengths, and this is its `tensor_split`.
    """
    _refuse_traced("indices_or_sections", indices_or_sections)
    if not isinstance(x, Value):
        return list(Eager.run(lambda x: split(x, indices_or_sections, axis), as_array(x, "x")))
    axis = normal_axis(axis, x.ndim)
    if _is_listed(cuts := _unboxed(indices_or_sections)):
        return [_along(x, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]
    count, length = whole_length("indices_or_sections", cuts), x.shape[axis]
    each = length // count
    if not agree(each * count, length):
        raise ShapeError(f"split cannot cut a length of {length} into {count} equal parts. List the places to cut.")
    if isinstance(length, Size):  # slices would have lengths that are equal, but not as expressions
        parts = reshape(x, _replaced(x.shape, axis, count, each))
        return [_along(parts, axis, part) for part in range(count)]
    return split(x, [part * each for part in range(1, count)], axis)


@gives_view(np.flip)
@array_function("x")
def flip(x: Value, axis: Axes = None) -> Value:
    """Reverse the order of the elements along `axis`, or along every axis."""
    for each in listed_axes("flip", axis, x.ndim):
        x = _along(x, each, slice(None, None, -1))
    return x


def roll(x: Any, shift: Any, axis: Axes = None) -> Any:
    """Move the elements `shift` places along `axis`, or in the flattened array. Those that leave re-enter at the start.

    Both may be sequences. A shift may be traced.
    """
    shifts, axes = (list(each) if _is_listed(each) else [each] for each in (shift, axis))  # type: ignore[arg-type]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll expected a shift for each of the axes {axis!r}, but got {shift!r}.")
    shifts, axes = shifts * (len(axes) if len(shifts) == 1 else 1), axes * (len(shifts) if len(axes) == 1 else 1)
    for each, along in zip(shifts, axes, strict=True) if shifts else [(0, None)]:
        x = _roll(x, checked_offset("shift", _unboxed(each)), along)
    return x


@array_function("x")
def _roll(x: Value, shift: Length | Value, axis: int | None) -> Value:
    if axis is None:
        return reshape(_roll(reshape(x, -1), shift, 0), x.shape)
    axis = normal_axis(axis, x.ndim)
    length = x.shape[axis]
    if not (isinstance(shift, int) and isinstance(length, int)):
        return take(x, (positions(length) - shift) % length, axis)
    cut = -shift % max(length, 1)
    return concatenate(split(x, [cut], axis)[::-1], axis) if cut else x.copy()


@array_function("x")
def repeat(x: Value, repeats: Any, axis: int | None = None) -> Value:
    """Each element `repeats` times in a row along `axis`, or in the flattened array. Each may have its own count.

    This is PyTorch's `repeat_interleave`. Its `repeat` is `tile`.
    """
    _refuse_traced("repeats", repeats)
    x = reshape(x, -1) if axis is None or not x.ndim else x
    axis = 0 if axis is None else normal_axis(axis, x.ndim)
    counts = checked_shape(_unboxed(repeats), "repeats")
    if len(counts) == 1:
        return _repeated(x, axis, counts[0], new_axis=axis + 1).copy()
    if len(counts) != x.shape[axis] or any(isinstance(count, Size) for count in counts):
        raise ShapeError(f"repeat expected one count, or {x.shape[axis]} integers, but got {repeats!r}.")
    return take(x, np.repeat(np.arange(len(counts)), np.array(counts, np.int64)), axis)


def tile(x: Any, reps: Any) -> Any:
    """Copies of the whole of `x` side by side, `reps` of them along each of the last axes."""
    _refuse_traced("reps", reps)
    counts = checked_shape(_unboxed(reps), "reps")
    return _tile(_traced_if_symbolic(x, counts), counts)


@array_function("x")
def _tile(x: Value, counts: tuple[Length, ...]) -> Value:
    x = expand_dims(x, range(max(len(counts) - x.ndim, 0)))
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _repeated(x, axis, count, new_axis=axis)
    return x.copy()


def _traced_if_symbolic(x: Any, lengths: tuple[Any, ...]) -> Any:
    """`x`, as a constant of the graph if it is a plain array and a length is symbolic or traced."""
    if isinstance(x, Value) or not any(isinstance(length, Size | Value) for length in lengths):
        return x
    return constant_beside(as_array(x, "x"), lengths)


def _repeated(x: Value, axis: int, count: Length, new_axis: int) -> Value:
    """Broadcast along a new axis just before or after `axis`, and merge the two."""
    if count == 1:
        return x
    expanded = expand_dims(x, new_axis)
    copies = broadcast_to(expanded, _replaced(expanded.shape, new_axis, count))
    return reshape(copies, _replaced(x.shape, axis, x.shape[axis] * count))


def pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = None) -> Any:
    """`x` with elements added before and after along each axis, as `numpy.pad`.

    Args:
        pad_width: `(before, after)` for each axis, first axis first; or one such pair or one number for all axes; or a
            dict of those by axis.
        mode: "constant", "edge", "reflect", "symmetric" or "wrap".
        constant_values: for "constant", numbers in any of the forms of `pad_width` but a dict. The default is 0.
    """
    if mode not in PAD_MODES:
        raise unknown("mode of padding", mode, PAD_MODES)
    if mode != "constant" and constant_values is not None:
        raise DataError(f"`constant_values` is for the mode 'constant', but the mode is {mode!r}.")
    x = x if isinstance(x, Value) else as_array(x, "x")
    _refuse_traced("pad_width", pad_width)
    if isinstance(pad_width, dict):
        named = dict(zip(listed_axes("pad", list(pad_width), x.ndim), pad_width.values(), strict=True))
        pad_width = [_pairs("pad_width", named.get(axis, 0), 1)[0] for axis in range(x.ndim)]
    widths = [checked_shape(pair, "pad_width") for pair in _pairs("pad_width", pad_width, x.ndim)]
    fills = _pairs("constant_values", 0 if constant_values is None else constant_values, x.ndim)
    return _pad(_traced_if_symbolic(x, tuple(itertools.chain(*widths, *fills))), widths, mode, fills)


def _pairs(name: str, setting: Any, ndim: int) -> list[tuple[Any, ...]]:
    """`setting`, broadcast to a pair for each axis."""
    rows = setting if _is_listed(setting) and all(map(_is_listed, setting)) else [setting]
    pairs = [tuple(row) if _is_listed(row) else (_unboxed(row),) for row in rows]
    if len(pairs) not in (1, ndim) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ShapeError(
            f"`{name}` must be a number, a pair (before, after), or such a pair for each of the {ndim} axes from first "
            f"to last, but got {setting!r}."
        )
    return [(pair[0], pair[-1]) for pair in pairs] * (ndim if len(pairs) == 1 else 1)


@array_function("x")
def _pad(x: Value, widths: list[tuple[Length, ...]], mode: str, fills: list[tuple[Any, ...]]) -> Value:
    for axis, (ends, values) in enumerate(zip(widths, fills, strict=True)):
        if ends == (0, 0):
            continue
        if mode == "constant":
            shapes = [_replaced(x.shape, axis, width) for width in ends]
            before, after = (broadcast_to(_fill(v, x.dtype), shape) for v, shape in zip(values, shapes, strict=True))
            x = concatenate([before] * (ends[0] != 0) + [x] + [after] * (ends[1] != 0), axis)
        elif at_least(length := x.shape[axis], 1):
            x = take(x, _folded(arange(length + sum(ends)) - ends[0], length, mode), axis)
        else:
            raise ShapeError(f"The mode {mode!r} cannot extend axis {axis} of shape {x.shape}, which is empty.")
    return x.copy()


def _fill(value: Any, dtype: np.dtype) -> Value:
    if isinstance(value, Value) and not value.ndim:
        return astype(value, dtype)
    value = _unboxed(value)
    if not isinstance(value, int | float) or (dtype.kind == "i" and not -(2**63) <= value < 2**63):
        raise DataError(f"`constant_values` must hold numbers that {dtype} can hold, but got {value!r}.")
    return constant(value, dtype)


def _folded(places: Any, length: Length, mode: str) -> Any:
    """The index that each place of an axis copies, for places before 0 and from `length` on too."""
    if mode == "edge":
        return np.minimum(np.maximum(places, 0), length - 1)
    if mode == "wrap":
        return places % length
    period = 2 * length if mode == "symmetric" else maximum(2 * length - 2, 1)
    places = places % period
    return np.minimum(places, period - (mode == "symmetric") - places)
