"""How a portable kernel shares out its work: each thread takes whole elements, and none waits for another.

Indices are 64 bits wide, so no array is too large. Only division is much slower for that, and the compiler
divides in 32 bits whenever both numbers fit.
"""

from typing import Any

import numpy as np

from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS, device_function

BLOCKS_PER_MULTIPROCESSOR = 16  # twice what one can hold, so that none idles while the last blocks finish


def ceil_divide(count: int, size: int) -> int:
    return -(-count // size)


def most_blocks(program: CudaProgram) -> int:
    return 1 if program.settings.one_block else program.device.multiprocessors * BLOCKS_PER_MULTIPROCESSOR


def launch_over(program: CudaProgram, kernel: Kernel, count: int, *args: Any, may_follow: bool = False) -> None:
    """Launch a kernel that loops over `my_share(count)`. `may_follow` is as for `launch_blocks`."""
    if program.device.simulated:  # it starts a Python thread for each of ours, which costs more than the work
        program.launch(kernel, min(count, most_blocks(program)), 1, *args)
    else:
        blocks = min(ceil_divide(count, THREADS), most_blocks(program))
        program.launch_blocks(kernel, blocks, *args, may_follow=may_follow)


@device_function
def split(index: int, length: int) -> tuple[Any, Any]:
    """`divmod`, without the cost of allowing for negative numbers."""
    quotient = np.int64(np.uint64(index) // np.uint64(length))
    return quotient, index - quotient * length


@device_function
def unravel3(index: int, shape: tuple[int, ...]) -> tuple[int, int, int]:
    rest, third = split(index, shape[2])
    first, second = split(rest, shape[1])
    return first, second, third


@device_function
def unravel4(index: int, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    rest, fourth = split(index, shape[3])
    first, second, third = unravel3(rest, shape)
    return first, second, third, fourth
