"""Taking a *vector* of adjacent elements in one access. It has four *lanes* where the arrays allow, or else one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import inline
from nnjit.backends.device import Array


class Access(NamedTuple):
    """Device functions for a contiguous array of one axis."""

    load: Callable[[Array, Any], tuple]
    store: Callable[[Array, Any, Array], None]


@inline
def _load1(array: Array, index: int) -> tuple[Any]:
    return (array[np.uint64(index)],)


@inline
def _store1(array: Array, index: int, values: Array) -> None:
    array[np.uint64(index)] = values[0]


@inline
def _store4(array: Array, index: int, values: Array) -> None:
    ptx.store4(array, index, (values[0], values[1], values[2], values[3]))


ACCESSES = {1: Access(_load1, _store1), 4: Access(ptx.load4, _store4)}


def lanes_for(program: CudaProgram, *arrays: Array) -> int:
    """For vectors along the last axis of these row-major arrays."""
    are_whole = all(x.dtype == np.float32 and x.address % ptx.VECTOR_BYTES == x.shape[-1] % 4 == 0 for x in arrays)
    return 4 if are_whole and not program.device.simulated else 1
