"""From whatever users hold their numbers in to a NumPy array, with no copy where none is needed."""

from typing import Any

import numpy as np

from nnjit.errors import DataError, TraceError

NARROW_FLOATS = "bfloat16", "float8"  # NumPy has none of these of its own, and float32 holds them exactly
FULL_FLOATS = np.dtypes.Float32DType, np.dtypes.Float64DType  # quicker to rule out than a name is to make
NUMBERS = {bool, int, float}


def plain_array(data: Any, name: str) -> np.ndarray:
    """`data` as an array, in its own dtype if NumPy has that. What is missing is NaN, or is refused."""
    if type(data) is not np.ndarray:
        data = _converted(data, name)
    return data.astype(np.float32) if data.dtype.kind not in "biu" and _is_narrow(data.dtype) else data


def detached(data: Any) -> Any:
    """A PyTorch tensor in a form that NumPy can read: detached, and widened if NumPy lacks its dtype."""
    if hasattr(data, "requires_grad") and hasattr(data, "detach"):
        return data.detach().float() if _is_narrow(data.dtype) else data.detach()
    return data


def readable(data: Any, name: str) -> Any:
    """`data` with its tensors detached, in lists too. A masked value is refused, since NumPy would drop the mask."""
    if isinstance(data, list | tuple):
        return data if NUMBERS.issuperset(map(type, data)) else [readable(item, name) for item in data]
    if isinstance(data, np.ndarray) and hasattr(data, "mask") and np.any(data.mask):
        raise DataError(f"`{name}` is a masked array, or holds one, with values missing; fill them first.")
    return detached(data)


def _is_narrow(dtype: Any) -> bool:
    return not isinstance(dtype, FULL_FLOATS) and str(dtype).rpartition(".")[2].startswith(NARROW_FLOATS)


def _converted(data: Any, name: str) -> np.ndarray:
    if hasattr(data, "toarray"):
        raise DataError(f"`{name}` is a sparse matrix; pass `{name}.toarray()`, or an iterable of dense batches.")
    if hasattr(data, "iloc"):
        return _from_pandas(data, name)
    data = readable(data, name)
    try:
        array = np.asanyarray(data)
    except ValueError as error:
        raise DataError(f"`{name}` is not a rectangular array: {error}") from None
    except TraceError:
        raise
    except TypeError as error:  # a sparse tensor, or one on a device that NumPy cannot read
        raise DataError(f"`{name}` cannot be read as an array: {error}") from None
    return np.asarray(readable(array, name))  # a netCDF variable gives a masked one


def _from_pandas(data: Any, name: str) -> np.ndarray:
    dtypes = list(data.dtypes.items()) if data.ndim == 2 else [(data.name, data.dtype)]
    for column, dtype in dtypes:
        if dtype.kind not in "biuf":
            raise DataError(f"`{name}` must hold real numbers, but its column {column!r} is of type {dtype}.")
    array = data.to_numpy()
    return data.to_numpy(np.float64, na_value=np.nan) if array.dtype == object else array
