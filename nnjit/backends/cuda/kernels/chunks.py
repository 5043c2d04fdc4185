"""One launch over many arrays: they are cut into chunks, and a table tells each block where its chunk lies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnjit.backends.cuda.array import DeviceArray, Memory
from nnjit.backends.cuda.kernels.grid import ceil_divide
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS

# Enough to fill any card. It is fixed so that a sum over chunks rounds alike on all of them.
TARGET_CHUNKS = 2048


@dataclass(eq=False)
class TableMemory(Memory):
    keeps_alive: object  # the table's own memory, and all that its addresses point into


def chunk_length(groups: Sequence[Sequence[DeviceArray]]) -> int:
    return THREADS * max(1, ceil_divide(sum(group[0].size for group in groups), THREADS * TARGET_CHUNKS))


def chunk_table(program: CudaProgram, groups: Sequence[Sequence[DeviceArray]]) -> DeviceArray:
    """A row for each block: its chunk's length, then the chunk's address in each array of its group.

    The arrays of a group have no gaps, and lie alike.
    """
    length = chunk_length(groups)
    rows = [
        [min(length, group[0].size - start), *(array.address + start * array.itemsize for array in group)]
        for group in groups
        for start in range(0, group[0].size, length)
    ]
    return address_table(program, np.array(rows, np.int64).reshape(len(rows), 1 + len(groups[0])), groups)


def address_table(program: CudaProgram, addresses: np.ndarray, arrays: object) -> DeviceArray:
    """A constant that keeps alive the `arrays` that its addresses point into."""
    table = program.constant(addresses)
    memory = table.owner
    return replace(table, owner=TableMemory(memory.address, memory.device_index, memory.stream, (memory, arrays)))
