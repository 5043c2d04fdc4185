"""A mode in which every CPU buffer touches an unreadable page, so that a stray read or write kills the process.

A buffer can be flush with only one end of its pages, so a full check takes two runs.
"""

import ctypes
import faulthandler
import math
import mmap
import resource

import numpy as np

from nnjit.backends.cpu import CpuDevice
from nnjit.backends.cpu.program import CpuProgram
from nnjit.compiler.plan import Plan
from nnjit.compiler.store import Storage

SIDES = ["before", "after"]
GUARD = 256 * mmap.PAGESIZE  # wide enough that a stray row or plane does not leap over it

mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Pages(mmap.mmap):
    """Marks memory as guarded."""


def guarded(nbytes, side):
    usable = math.ceil(nbytes / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.ndarray(usable + 2 * GUARD, np.uint8, Pages(-1, usable + 2 * GUARD, mmap.MAP_PRIVATE))
    for start in 0, GUARD + usable:
        assert mprotect(memory.ctypes.data + start, GUARD, 0) == 0
    memory[GUARD : GUARD + usable] = 0xFF  # NaN, for whatever is read before it is written
    start = GUARD if side == "before" else GUARD + usable - nbytes
    return memory[start : start + nbytes]


def owner(array):
    while isinstance(getattr(array, "base", None), np.ndarray | Pages):
        array = array.base
    return array


def install(side):
    """For the rest of this process: variables, values, scratch and tables each get pages of their own."""
    allocate_arenas, launch_shards = Plan._allocate, CpuProgram.launch_shards

    def allocate_apart(plan, variables):
        apart = {value: storage_for(value) for value in plan.memory.offsets}
        return allocate_arenas(plan, variables) | apart

    def storage_for(value):
        return Storage(CpuDevice(), guarded(value.spec.nbytes, side))

    def moved(argument):
        """Tables that a kernel's author made with NumPy are copied behind guards too."""
        if isinstance(argument, tuple):
            return getattr(argument, "_make", tuple)(map(moved, argument))
        if not isinstance(argument, np.ndarray) or isinstance(owner(argument), Pages):
            return argument
        copy = CpuDevice().empty(argument.shape, argument.dtype)
        copy[...] = argument
        return copy

    CpuDevice.allocate = lambda device, nbytes: guarded(nbytes, side)
    Plan._allocate = allocate_apart
    CpuProgram.end_node = lambda program: None  # or a node would get another's larger scratch
    CpuProgram.launch_shards = lambda program, shards: launch_shards(program, [map(moved, each) for each in shards])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
