"""A user's data as an array of real numbers: on the host, on a GPU or in a file."""

from functools import partial
from typing import Any, TypeAlias

import numpy as np

from nnjit.backends.device import Array
from nnjit.backends.devices import open_device
from nnjit.data.stored import StoredArray, is_stored
from nnjit.errors import DataError
from nnjit.support.arrays import detached, plain_array

Names: TypeAlias = tuple[str, ...]  # of a data frame's columns


def host_array(data: Any, name: str) -> np.ndarray:
    """`data` as a NumPy array, in any real dtype, order and alignment."""
    if type(data) is not np.ndarray and hasattr(detached(data), "__cuda_array_interface__"):
        gpu: Any = open_device("cuda")
        data = gpu.read(gpu.adopt(detached(data)))
    data = plain_array(data, name)
    if data.dtype.kind not in "biuf":
        kind = {"c": "complex numbers", "U": "text", "S": "text", "T": "text", "O": "Python objects"}.get(
            data.dtype.kind
        )
        raise DataError(f"`{name}` must hold real numbers, but it holds {kind or 'other things'} (dtype {data.dtype}).")
    return data


def any_array(data: Any, name: str, gpu: str) -> Array:
    """As `host_array`, but an array in a file stays there, and so does one that kernels on `gpu` can read as it is."""
    if type(data) is not np.ndarray and gpu.startswith("cuda") and hasattr(detached(data), "__cuda_array_interface__"):
        device: Any = open_device(gpu)
        array = device.adopt(detached(data))
        is_readable = array.dtype.kind in "biu" or array.dtype in (np.float32, np.float64)
        if is_readable and array.contiguous:
            return array
    return StoredArray(data, partial(host_array, name=name)) if is_stored(data) else host_array(data, name)


def downloaded(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else open_device(f"cuda:{array.owner.device_index}").read(array)


def column_names(data: Any) -> Names | None:
    """The column names of a data frame, or None for anything else."""
    columns = None if type(data) is np.ndarray else getattr(data, "columns", None)
    return None if columns is None else tuple(map(str, getattr(data, "column_names", columns)))
