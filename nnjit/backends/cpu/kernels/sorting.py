"""The first k elements of each row in a stable order, by sorting integer keys that are ordered as the elements are.

Candidates collect in a buffer. When it is full they are sorted, the best k stay, and from then on only an element that
beats the k-th gets in. So a small k takes about one pass over the row, and a full sort fills the buffer once.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends import layouts
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import select
from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import as_matrix
from nnjit.ops.sorting import TopK

DIGIT_BITS = 8
BUCKETS = 2**DIGIT_BITS
MOST_FOR_INSERTION = 48  # keys; beyond that, passes over the buckets cost less than moving keys
NANOSECONDS_TO_SCAN, NANOSECONDS_TO_SORT = 1, 20  # an element


class Buffer(NamedTuple):
    """Keys with their indices in the row, and as much room again for a radix sort to move them to."""

    keys: np.ndarray
    indices: np.ndarray
    spare_keys: np.ndarray
    spare_indices: np.ndarray
    starts: np.ndarray  # of each bucket


@njit
def _insertion_sort(keys: np.ndarray, indices: np.ndarray, count: int) -> None:
    for end in range(1, count):
        key, index, place = keys[end], indices[end], end
        while place and keys[place - 1] > key:
            keys[place], indices[place] = keys[place - 1], indices[place - 1]
            place -= 1
        keys[place], indices[place] = key, index


@njit
def _digit(key: int, least: int, shift: int) -> Any:
    return (np.uint64(key) - np.uint64(least)) >> np.uint64(shift) & np.uint64(BUCKETS - 1)


@njit
def _radix_sort(buffer: Buffer, count: int) -> None:
    """By each digit of key - least in turn, from the lowest up to the highest that any key has."""
    keys, indices, new_keys, new_indices, starts = buffer
    least = most = keys[0]
    for i in range(count):
        least, most = min(least, keys[i]), max(most, keys[i])
    shift = 0
    while shift < 64 and (np.uint64(most) - np.uint64(least)) >> np.uint64(shift):
        for bucket in range(BUCKETS):
            starts[bucket] = 0
        for i in range(count):
            starts[_digit(keys[i], least, shift)] += 1
        total = 0
        for bucket in range(BUCKETS):
            starts[bucket], total = total, total + starts[bucket]
        for i in range(count):
            digit = _digit(keys[i], least, shift)
            place = np.uint64(starts[digit])
            starts[digit] += 1
            new_keys[place], new_indices[place] = keys[i], indices[i]
        keys, indices, new_keys, new_indices = new_keys, new_indices, keys, indices
        shift += DIGIT_BITS
    if shift // DIGIT_BITS % 2:
        for i in range(count):
            new_keys[i], new_indices[i] = keys[i], indices[i]


@functools.cache
def _first_of_rows(dtype: np.dtype) -> Any:
    """The kernel, which sees the elements as integers with the same bits."""
    is_float, magnitude_bits = dtype.kind == "f", 2 ** (8 * dtype.itemsize - 1) - 1
    infinity = int(np.array(np.inf, dtype).view(f"i{dtype.itemsize}")) if is_float else 0

    @njit
    def key_of(bits: int) -> Any:
        """Both zeros have one key, and all NaNs the largest."""
        if not is_float:
            return np.int64(bits)
        magnitude = np.int64(bits) & magnitude_bits
        return select(magnitude > infinity, infinity + 1, select(bits < 0, -magnitude, magnitude))

    @njit
    def first_of_rows(x: np.ndarray, values: np.ndarray, indices: np.ndarray, largest: bool, buffer: Buffer) -> None:
        length, k, inversion = x.shape[1], values.shape[1], -1 if largest else 0
        for row in range(len(x)):
            elements, index, count, limit = x[row], 0, 0, 0
            while index < length:
                is_open = count == 0
                while index < length and count < len(buffer.keys):
                    key = key_of(elements[np.uint64(index)]) ^ inversion
                    if is_open or key < limit:
                        buffer.keys[count], buffer.indices[count] = key, index
                        count += 1
                    index += 1
                if count <= MOST_FOR_INSERTION:
                    _insertion_sort(buffer.keys, buffer.indices, count)
                else:
                    _radix_sort(buffer, count)
                count, limit = k, buffer.keys[k - 1]
            for place in range(k):
                values[row, place], indices[row, place] = elements[buffer.indices[place]], buffer.indices[place]

    return first_of_rows


@kernel(TopK, "cpu", layouts=layouts.axis_last)
def buffered_top_k(program: CpuProgram, call: Call) -> None:
    x, values, indices = map(as_matrix, call.stored)
    (count, length), first_of_rows = x.shape, _first_of_rows(x.dtype)
    x, values = (array.view(f"i{x.itemsize}") for array in (x, values))
    room = min(length, 2 * call.op.k if 2 * call.op.k <= MOST_FOR_INSERTION else max(2 * call.op.k, BUCKETS))

    def buffer() -> Buffer:
        return Buffer(*(program.scratch((size,), indices.dtype) for size in (room, room, room, room, BUCKETS)))

    program.launch_shards(
        [(first_of_rows, x[rows], values[rows], indices[rows], call.op.largest, buffer())]
        for rows in program.split(count, count * (NANOSECONDS_TO_SCAN * length + NANOSECONDS_TO_SORT * room))
    )
