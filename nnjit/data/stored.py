"""Arrays that lie in a file, as h5py's, Zarr's and netCDF's do, and are read a few rows at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

IN_MEMORY = "__array_interface__", "__array_ufunc__", "__cuda_array_interface__", "__dlpack__", "toarray"
GAP_BYTES, READ_BYTES = 2**16, 2**23  # a gap that is cheaper to read than to skip; the most to read at once


def is_stored(data: Any) -> bool:
    """Whether `data` has the shape, dtype and slices of an array, and no sign of holding its numbers in memory."""
    if type(data) is np.ndarray or not isinstance(getattr(data, "dtype", None), np.dtype):
        return False
    has_rows = bool(getattr(data, "shape", None)) and hasattr(data, "__getitem__")
    return has_rows and not any(hasattr(data, name) for name in IN_MEMORY)


class StoredArray:
    """Gives the rows of `data` by a slice or by their numbers, and asks `data` only for slices."""

    def __init__(self, data: Any, convert: Callable[[Any], np.ndarray]) -> None:
        self._data, self._convert = data, convert
        first = self[:1]
        self.shape, self.ndim, self.dtype = tuple(data.shape), len(data.shape), first.dtype
        self._most_rows = max(1, READ_BYTES // max(first.nbytes, 1))
        chunk = (getattr(data, "chunks", None) or [1])[0]  # each read decompresses a whole one
        self._gap = max(1, GAP_BYTES // max(first.nbytes, 1), chunk if isinstance(chunk, int) else 1)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if isinstance(rows, slice):
            return self._convert(self._data[rows])
        taken, order = np.empty((len(rows), *self.shape[1:]), self.dtype), np.argsort(rows)
        is_far = (np.diff(rows[order]) > self._gap) | (np.diff(rows[order] // self._most_rows) > 0)
        for places in np.split(order, np.flatnonzero(is_far) + 1):
            first, last = int(rows[places[0]]), int(rows[places[-1]])
            taken[places] = self[first : last + 1][rows[places] - first]
        return taken
