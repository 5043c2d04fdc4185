"""One array of a data set, and the check of its values. It is never changed, and never converted as a whole."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from nnjit import ops
from nnjit.backends.device import Array, Settings
from nnjit.backends.devices import canonical
from nnjit.compiler import new_engine
from nnjit.compiler.engine import Runnable
from nnjit.compiler.pool import ObjectPool
from nnjit.data.arrays import Names, downloaded
from nnjit.data.stored import StoredArray
from nnjit.errors import DataError
from nnjit.graph import Graph, Spec, Value, placeholder, scope
from nnjit.nn.constraints import Constraint
from nnjit.ops.elementwise import cast, indicator

HOST_CHUNK, GPU_CHUNK = 2**17, 2**19  # elements to check at a time

_fault_counters = ObjectPool(kinds=16)  # each holds two chunks


class Form(NamedTuple):
    """All that a plan needs to know of a column."""

    row: Spec  # as the net or the loss takes it
    arriving: Spec  # as it reaches the plan: a GPU array keeps its dtype until then
    gpu: str | None

    def adapt(self, batch: Value) -> Value:
        if self.gpu is None:
            return batch
        with scope(device=self.gpu):  # reading it there first makes the input arrive on that GPU
            return cast(ops.transpose(batch, range(batch.ndim)), self.row.dtype)


@dataclass
class Column:
    name: str
    array: Array
    row: Spec
    names: Names | None = None
    constraint: Constraint | None = None  # what it was checked for

    def __len__(self) -> int:
        return len(self.array)

    @property
    def gpu(self) -> str | None:
        return (
            None
            if isinstance(self.array, np.ndarray | StoredArray)
            else canonical(f"cuda:{self.array.owner.device_index}")
        )

    @property
    def form(self) -> Form:
        gpu = self.gpu
        return Form(self.row, Spec(self.row.shape, self.array.dtype) if gpu else self.row, gpu)

    def take(self, rows: slice | np.ndarray) -> Array:
        """These rows, in the net's shape and kind of dtype. Floats keep their width, since the device converts them."""
        part = self.array[rows]
        if isinstance(part, np.ndarray) and part.dtype.kind != self.row.dtype.kind:
            part = part.astype(self.row.dtype)
        return part.reshape(len(part), *self.row.shape)

    def on_host(self, rows: slice | np.ndarray) -> np.ndarray:
        """As `take`, but always a NumPy array."""
        if not self.gpu:
            return self.take(rows)
        pieces = [rows] if isinstance(rows, slice) else [slice(row, row + 1) for row in rows]
        part = np.concatenate([downloaded(self.array[piece]) for piece in pieces])
        return Column(self.name, part, self.row).take(slice(None))

    def chunks(self, elements: int = HOST_CHUNK) -> Iterator[slice]:
        rows = max(1, elements // max(1, math.prod(self.row.shape)))
        return (slice(start, start + rows) for start in range(0, len(self), rows))

    def check(self, constraint: Constraint | None) -> None:
        """Raise a `DataError` that names the first value that does not meet `constraint`."""
        self.constraint = constraint
        if constraint is None:
            return
        for rows in self._suspects_on_gpu(constraint) if self.gpu else self.chunks():
            given = values = downloaded(self.array[rows])
            if given.dtype != self.row.dtype:
                with np.errstate(over="ignore"):  # what overflows must count as infinite
                    values = given.astype(self.row.dtype if self.row.dtype.kind == "f" else np.float64)
            holds = constraint.holds(values)
            if not holds.all():
                row, *place = np.argwhere(~holds)[0].tolist()
                value = given[row, *place]
                excess = f" in {self.row.dtype}" * bool(np.isfinite(value) and np.isinf(values[row, *place]))
                raise DataError(
                    f"`{self.name}` has the value {value} in row {rows.start + row}{self._within_row(place)}, "
                    f"but {constraint.wording}{excess}."
                )

    def _within_row(self, place: list[int]) -> str:
        if len(place) == 1:
            return f", column {self.names[place[0]]!r}" if self.names else f", column {place[0]}"
        return f" at {tuple(place)}" if place else ""

    def _suspects_on_gpu(self, constraint: Constraint) -> Iterator[slice]:
        """The chunks with a fault, found without bringing the others to the host."""
        dtype = self.row.dtype if self.row.dtype.kind == "f" else np.dtype(np.float64)
        for rows in self.chunks(GPU_CHUNK):
            part = self.array[rows].reshape(-1)
            key = str(self.gpu), Spec(part.shape, part.dtype), constraint, dtype
            count_faults = _fault_counters.take(key, partial(_fault_counter, *key))
            [faults] = count_faults(part)
            _fault_counters.put_back(key, count_faults)
            if faults:
                yield rows


def _fault_counter(gpu: str, spec: Spec, constraint: Constraint, dtype: np.dtype) -> Runnable:
    """A plan that counts the elements that do not meet `constraint` once they are of `dtype`."""
    values = placeholder(spec)
    faults = indicator(lambda x: ~constraint.holds(x), dtype, values)
    return new_engine(gpu, Settings()).plan(Graph([values], [ops.sum(faults)]))
