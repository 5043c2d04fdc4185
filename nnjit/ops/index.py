"""Looking up slices of a table by an array of indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnjit.errors import DataError, ShapeError
from nnjit.graph import Node, Op, Size, Spec, Value, constant
from nnjit.ops.arithmetic import where
from nnjit.ops.checks import normal_axis, require_axes, require_floats
from nnjit.ops.dispatch import array_function, as_array, as_value
from nnjit.ops.shape import reshape


def missing(dtype: np.dtype) -> np.generic:
    """What an index out of range gives: the least plausible value of its dtype."""
    return dtype.type({"f": np.nan, "i": np.iinfo(np.int64).min, "b": False}[dtype.kind])


def _require_indices(indices: Spec) -> None:
    if indices.dtype != np.int64:
        raise ShapeError(f"expected integer indices, but got {indices}")


def _rows(indices: np.ndarray, length: int, wraps: bool) -> np.ndarray:
    """The row that each index names, or `length` for none."""
    rows = np.where(wraps & (indices < 0), indices + length, indices)
    return np.where((rows >= 0) & (rows < length), rows, length)


def if_in_range(indices: Value, lowest: int, length: int, inside: Value, outside: int) -> Value:
    """`inside` where lowest <= indices < length, and `outside` elsewhere."""
    return where((indices >= constant(lowest)) & (indices < constant(length)), inside, outside)


class IndexRange(NamedTuple):
    indices: Value
    lowest: int
    length: int  # one past the highest


class Lookup(Op):
    """An op that reads memory by indices. Its kernels survive a bad one; a model checks them so as to name it."""

    def index_range(self, node: Node) -> IndexRange | None:
        """None for a node that has no indices."""
        raise NotImplementedError

    def complaint(self, found: str, layer: str, lowest: int, length: int) -> str:
        """What a model says of a bad index. `found` is the number, and where it is."""
        allowed = f"an index must be from {lowest} to {length - 1}"
        return f"the index {found}, but layer '{layer}' has {length} entries, so {allowed}"


@dataclass(frozen=True)
class Take(Lookup, saved_as="op.take"):
    """(table, indices) -> the table with `axis` replaced by the slices at `indices`, or by `missing` values."""

    axis: int
    wraps: bool = False  # whether a negative index counts from the end, or is out of range
    padding: int | None = None  # an index whose slice is read like any other, but gets no gradient

    def infer(self, table: Spec, indices: Spec) -> Spec:
        _require_indices(indices)
        require_axes(table, self.axis)
        return table.with_shape((*table.shape[: self.axis], *indices.shape, *table.shape[self.axis + 1 :]))

    def index_range(self, node: Node) -> IndexRange:
        table, indices = node.inputs
        return IndexRange(indices, -1 * table.shape[self.axis] if self.wraps else 0, table.shape[self.axis])

    def reference(self, table: np.ndarray, indices: np.ndarray) -> np.ndarray:
        before, length, after = table.shape[: self.axis], table.shape[self.axis], table.shape[self.axis + 1 :]
        rows, whole = _rows(indices, length, self.wraps).reshape(-1), (slice(None),) * self.axis
        taken = np.full((*before, len(rows), *after), missing(table.dtype))
        taken[*whole, rows < length] = table[*whole, rows[rows < length]]
        return taken.reshape((*before, *indices.shape, *after))

    def gradient(self, node: Node, cotangent: Value) -> list[Value | None]:
        table, indices = node.inputs
        length = table.shape[self.axis]
        if self.padding is not None:
            indices = where(indices == constant(self.padding), constant(length), indices)
        return [TakeGradient(self.axis, self.wraps, length)(cotangent, indices), None]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return self.axis != 0 or not batched[0]


@dataclass(frozen=True)
class TakeGradient(Op):
    """(cotangent, indices) -> the gradient of a table with `length` slices. Repeated indices add up in order."""

    axis: int
    wraps: bool
    length: int

    def infer(self, cotangent: Spec, indices: Spec) -> Spec:
        require_floats(cotangent)
        _require_indices(indices)
        end = self.axis + indices.ndim
        if not 0 <= self.axis <= cotangent.ndim or cotangent.shape[self.axis : end] != indices.shape or self.length < 0:
            raise ShapeError(f"{cotangent} is no result of taking {indices} from {self.length} along axis {self.axis}")
        return cotangent.with_shape((*cotangent.shape[: self.axis], self.length, *cotangent.shape[end:]))

    def reference(self, cotangent: np.ndarray, indices: np.ndarray) -> np.ndarray:
        before, after = cotangent.shape[: self.axis], cotangent.shape[self.axis + indices.ndim :]
        extended = np.zeros((*before, self.length + 1, *after))
        places: Any = (*[slice(None)] * self.axis, _rows(indices, self.length, self.wraps))
        np.add.at(extended, places, cotangent)
        return extended.take(np.arange(self.length), self.axis)

    def gradient(self, node: Node, cotangent: Value) -> list[Value | None]:
        """An index out of range added nothing, so its term gets 0, and not the NaN that `Take` gives."""
        terms, indices = node.inputs
        aligned = reshape(indices, (*indices.shape, *[1] * (terms.ndim - self.axis - indices.ndim)))
        taken = Take(self.axis, self.wraps)(cotangent, indices)
        return [if_in_range(aligned, -self.length if self.wraps else 0, self.length, taken, 0), None]


def checked_indices(indices: Any, length: int | Size, wraps: bool, pads: bool = False) -> Any:
    """Indices in a plain array, as int64 and known to be in range. Traced ones pass through."""
    if isinstance(indices, Value | Size):
        return as_value(indices)
    array = as_array(indices, "indices")
    if array.dtype.kind != "i" and array.size:
        raise DataError(f"`indices` must hold integers, but its dtype is {array.dtype}.")
    if not isinstance(length, Size):
        least = -length if wraps else -1 if pads else 0
        for place in np.argwhere((array < least) | (array >= length))[:1].tolist():
            where = f" at {place}" if place else ""
            raise DataError(
                f"`indices` holds {array[tuple(place)]}{where}, but for a length of {length} an index must be "
                f"from {least} to {length - 1}."
            )
    return array.astype(np.int64, copy=False)


def take(x: Any, indices: Any, axis: int | None = None) -> Any:
    """The slices of `x` at `indices` along `axis`, or its elements in row-major order. -1 is the last.

    Indices in a plain array are checked at once. A traced one that is out of range gives NaN (or the most
    negative integer, or False), and no gradient.
    """
    x = x if isinstance(x, Value) else as_array(x, "x")
    if axis is None:
        x, axis = reshape(x, -1) if isinstance(x, Value) else x.reshape(-1), 0
    axis = normal_axis(axis, x.ndim)
    return _take(x, checked_indices(indices, x.shape[axis], wraps=True), Take(axis, wraps=True))


def embedding(indices: Any, weight: Any) -> Any:
    """The rows of `weight` (count, dim) at `indices`, of any shape.

    Indices in a plain array are checked at once. A traced one that is negative or too large gives a row of NaN.
    """
    return padded_embedding(indices, weight, None)


def padded_embedding(indices: Any, weight: Any, padding: int | None) -> Any:
    """`embedding`, in which the row `padding` gets no gradient."""
    weight = weight if isinstance(weight, Value) else as_array(weight, "weight")
    if weight.ndim != 2:
        raise ShapeError(f"embedding expected a weight of shape (count, dim), but got {weight.shape}.")
    return _take(weight, checked_indices(indices, weight.shape[0], wraps=False), Take(0, padding=padding))


@array_function("table", "indices")
def _take(table: Value, indices: Value, op: Take) -> Value:
    return op(table, indices)
