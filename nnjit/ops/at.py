"""`x.at[index].set(v)` and `.add(v)`, for any index that `x[index]` takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.errors import DataError, ShapeError, TraceError
from nnjit.graph import Size, Value, constant
from nnjit.graph.conditions import stretches
from nnjit.graph.operators import ARRAY_METHODS
from nnjit.graph.trace import at_users_line
from nnjit.ops.assignment import require_in_range
from nnjit.ops.creation import broadcast_to, length_value, positions
from nnjit.ops.dispatch import as_array, as_value
from nnjit.ops.elementwise import cast
from nnjit.ops.scatter import Scatter
from nnjit.ops.shape import reshape, transpose
from nnjit.ops.slices import stack
from nnjit.ops.subscript import Subscript, flat_index, slice_extent


@dataclass(frozen=True, eq=False)
class At:
    """`x.at`, and then `x.at[index]`."""

    x: Value
    key: Any = Ellipsis

    def __getitem__(self, key: Any) -> "At":
        if self.key is not Ellipsis:
            raise TraceError(at_users_line("`at` takes one index: write `x.at[i, j]` for `x.at[i][j]`."))
        return At(self.x, key)

    def set(self, values: Any) -> Value:
        """A copy of x with x[index] = values. Of the values for one place, the last stays."""
        return self._written(values, adds=False)

    def add(self, values: Any) -> Value:
        """A copy of x with the values added to x[index]. Those for one place add up, as in `np.add.at`."""
        return self._written(values, adds=True)

    def _written(self, values: Any, adds: bool) -> Value:
        """The indices and each slice that leaves something out become one index, through all of their axes."""
        original = as_value(self.x)
        x, slices, picks, first = Subscript.of(original, self.key)
        indices = {axis: as_value(pick) for axis, pick in picks.items()}
        if any(index.dtype.kind != "i" for index in indices.values()):
            raise ShapeError(at_users_line(f"`at` expected integer indices, but got {list(indices.values())}."))
        picked = flat_index(indices, x.shape).shape if indices else ()
        extents = {axis: slice_extent(x.shape[axis], item) for axis, item in slices.items()}
        others = [axis for axis in range(x.ndim) if axis not in picks]
        lengths = [extents[axis][2] if axis in extents else 1 for axis in others]
        values = _fitted(values, x, (*lengths[:first], *picked, *lengths[first:]))

        cut = [axis for axis, extent in extents.items() if extent != (0, 1, x.shape[axis])]
        indices = {axis: reshape(each, (*each.shape, *[1] * len(cut))) for axis, each in indices.items()}
        for after, axis in enumerate(reversed(cut)):
            start, step, count = extents[axis]
            indices[axis] = reshape(positions(count) * step + length_value(start), (count, *[1] * after))
        places = {axis: place + len(picked) * (place >= first) for place, axis in enumerate(others)}
        order = [
            *range(first, first + len(picked)),
            *(places[axis] for axis in sorted(others, key=lambda a: a not in cut)),
        ]
        op = Scatter(tuple(sorted(indices)), adds, wraps=len(indices) == 1)
        index = flat_index(dict(sorted(indices.items())), x.shape) if indices else constant(0)
        return reshape(op(x, index, transpose(values, order)), original.shape)


def _fitted(given: Any, x: Value, shape: tuple[Any, ...]) -> Value:
    """What is to be written, in the dtype of `x` and broadcast to `shape`."""
    if isinstance(given, list | tuple) and any(isinstance(item, Value) for item in given):
        given = stack(given)
    values = as_value(given) if isinstance(given, Value | Size) else as_array(given, "values")
    is_flag = x.dtype.kind == "b" and isinstance(values, np.ndarray) and np.isin(values, (0, 1)).all()
    if not (is_flag or np.can_cast(values.dtype, x.dtype, "same_kind")):
        raise DataError(at_users_line(f"{x!r} cannot take values of {values.dtype}; convert them with `astype`."))
    if isinstance(values, np.ndarray):
        require_in_range(x, values)
        values = constant(values, x.dtype)
    extra = max(values.ndim - len(shape), 0)
    if not stretches(values.shape, (*[1] * extra, *shape)):
        raise ShapeError(
            at_users_line(f"The index names {shape} places, but the values have the shape {values.shape}.")
        )
    values = reshape(cast(values, x.dtype), values.shape[extra:])
    return values if values.shape == shape else broadcast_to(values, shape)


ARRAY_METHODS["at"] = property(At)
