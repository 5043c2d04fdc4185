"""How a kernel's threads find their work, and how its blocks learn which of them is the last to end."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array

THREADS = 256  # in a block

device_function: Callable[[Callable[..., Any]], Any] = cuda.jit(device=True)
inline: Callable[[Callable[..., Any]], Any] = cuda.jit(device=True, forceinline=True)


@device_function
def my_thread() -> int:
    """This thread's number in its grid."""
    return cuda.grid(1)


@device_function
def my_share(count: int) -> range:
    """This thread's indices. Neighbouring threads get neighbouring ones, so their accesses coalesce."""
    return range(cuda.grid(1), count, cuda.gridsize(1))


@device_function
def is_last_block(arrivals: Array, which: int, blocks: int) -> bool:
    """Whether the rest of `blocks` have been here. If so, this one now sees what they wrote. All threads must call."""
    cuda.syncthreads()
    is_last = False
    if cuda.threadIdx.x == cuda.threadIdx.y == 0:
        cuda.threadfence()
        is_last = cuda.atomic.inc(arrivals, which, np.uint32(blocks - 1)) == blocks - 1  # which wraps round to 0
        cuda.threadfence()
    return cuda.syncthreads_or(np.int32(is_last)) != 0
