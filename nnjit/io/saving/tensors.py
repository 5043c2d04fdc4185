"""The safetensors layout, where its library falls short: it copies all that it writes, and reads no bfloat16."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnjit.errors import FormatError

LENGTH_BYTES = 8  # a file starts with the length of its header
DTYPES = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8,)}.items()
    for size in sizes
}


def file_parts(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> list[memoryview]:
    """The header and then each array's own bytes, which end to end are the file."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    codes, parts, end = {dtype: code for code, dtype in DTYPES.items()}, [], 0
    for name in sorted(arrays, key=lambda name: (-arrays[name].itemsize, name)):  # so that each is aligned
        array, dtype = arrays[name], arrays[name].dtype.newbyteorder("<")
        if dtype not in codes:
            raise FormatError(f"it has an array of {array.dtype}, which a file cannot hold")
        header[name] = {"dtype": codes[dtype], "shape": array.shape, "data_offsets": [end, end := end + array.nbytes]}
        parts.append(np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    return [memoryview(len(text).to_bytes(LENGTH_BYTES, "little") + text), *parts]


def decoded(name: str, dtype: str, shape: list[int], data: bytes) -> np.ndarray:
    """A tensor as an array. The floats that NumPy lacks are widened, which is exact."""
    if dtype in DTYPES:
        array = np.frombuffer(data, DTYPES[dtype])
    elif dtype == "BF16":
        array = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    elif dtype == "F8_E5M2":
        array = (np.frombuffer(data, np.uint8).astype(np.uint16) << 8).view(np.float16)
    elif dtype == "F8_E4M3":  # as a float16 whose exponent is 8 too low, but for its one NaN
        bits = np.frombuffer(data, np.uint8).astype(np.uint16)
        array = np.where(bits & 0x7F == 0x7F, np.nan, ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16) * 256)
    else:
        raise FormatError(f"its '{name}' is of the type {dtype}, which nnjit cannot read")
    return array.reshape(shape)
