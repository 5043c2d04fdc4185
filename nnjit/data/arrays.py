"""From whatever users hold their numbers in to an array, with no copy where none is needed."""

from typing import Any, TypeAlias

import numpy as np
from numpy.ma import MaskedArray

from nnjit.backends.device import Array
from nnjit.backends.devices import open_device
from nnjit.errors import DataError, TraceError

Names: TypeAlias = tuple[str, ...]  # of a data frame's columns
NARROW_FLOATS = "bfloat16", "float8"  # NumPy has none of these of its own, and float32 holds them exactly


def host_array(data: Any, name: str) -> np.ndarray:
    """`data` as a NumPy array, in any real dtype, order and alignment."""
    if type(data) is not np.ndarray:
        data = _converted(data, name)
    if data.dtype.kind not in "biuf":
        if data.dtype.name.startswith(NARROW_FLOATS):
            return data.astype(np.float32)
        kind = {"c": "complex numbers", "U": "text", "S": "text", "T": "text", "O": "Python objects"}.get(
            data.dtype.kind
        )
        raise DataError(f"`{name}` must hold real numbers, but it holds {kind or 'other things'} (dtype {data.dtype}).")
    return data


def any_array(data: Any, name: str, gpu: str) -> Array:
    """As `host_array`, but one that kernels on the device `gpu` can read as it stands stays there."""
    if type(data) is not np.ndarray and gpu.startswith("cuda") and hasattr(_detached(data), "__cuda_array_interface__"):
        device: Any = open_device(gpu)
        array = device.adopt(_detached(data))
        is_readable = array.dtype.kind in "biu" or array.dtype in (np.float32, np.float64)
        if is_readable and array.contiguous:
            return array
    return host_array(data, name)


def downloaded(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else open_device(f"cuda:{array.owner.device_index}").read(array)


def column_names(data: Any) -> Names | None:
    """The column names of a data frame, or None for anything else."""
    columns = None if type(data) is np.ndarray else getattr(data, "columns", None)
    return None if columns is None else tuple(map(str, getattr(data, "column_names", columns)))


def _detached(data: Any) -> Any:
    """A PyTorch tensor in a form that NumPy can read: detached, and widened if NumPy lacks its dtype."""
    if hasattr(data, "requires_grad") and hasattr(data, "detach"):
        is_narrow = str(data.dtype).rpartition(".")[2].startswith(NARROW_FLOATS)
        return data.detach().float() if is_narrow else data.detach()
    return data


def _converted(data: Any, name: str) -> np.ndarray:
    if isinstance(data, MaskedArray):
        raise DataError(f"`{name}` is a masked array, whose mask would be ignored; fill it first.")
    if hasattr(data, "toarray"):
        raise DataError(f"`{name}` is a sparse matrix; pass `{name}.toarray()`, or an iterable of dense batches.")
    data = _detached(data)
    if hasattr(data, "__cuda_array_interface__"):
        gpu: Any = open_device("cuda")
        return gpu.read(gpu.adopt(data))
    if hasattr(data, "iloc"):
        return _from_pandas(data, name)
    try:
        return np.asarray(data)
    except ValueError as error:
        raise DataError(f"`{name}` is not a rectangular array: {error}") from None
    except TraceError:
        raise
    except TypeError as error:  # a sparse tensor, or one on a device that NumPy cannot read
        raise DataError(f"`{name}` cannot be read as an array: {error}") from None


def _from_pandas(data: Any, name: str) -> np.ndarray:
    dtypes = list(data.dtypes.items()) if data.ndim == 2 else [(data.name, data.dtype)]
    for column, dtype in dtypes:
        if dtype.kind not in "biuf":
            raise DataError(f"`{name}` must hold real numbers, but its column {column!r} is of type {dtype}.")
    array = data.to_numpy()
    return data.to_numpy(np.float64, na_value=np.nan) if array.dtype == object else array
