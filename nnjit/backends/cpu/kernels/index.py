"""Lookups. A table is seen as (outer, rows, inner), and what is taken from it as (outer, indices, inner)."""

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.kernels.copy import clear
from nnjit.backends.cpu.program import CpuProgram, streaming
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import around_axes, flat
from nnjit.ops.index import Take, TakeGradient, missing

Range = tuple[int, int]


@njit
def gather(table: np.ndarray, indices: np.ndarray, wrap: int, part: Range, taken: np.ndarray, fill: np.ndarray) -> None:
    """Copy the table's rows at `indices` into `taken`. `wrap` is added to a negative index."""
    for outer in range(len(taken)):
        for place in range(*part):
            row, target = indices[place] + wrap * (indices[place] < 0), taken[outer, place]
            if 0 <= row < table.shape[1]:
                source = table[outer, row]
                for i in range(len(target)):
                    target[i] = source[i]
            else:
                for i in range(len(target)):
                    target[i] = fill[0]


@njit
def scatter_add(table: np.ndarray, indices: np.ndarray, wrap: int, part: Range, taken: np.ndarray) -> None:
    """Sum into the table's rows in `part`. No other thread writes them, so the order of the terms is fixed."""
    for outer in range(len(table)):
        for row in range(*part):
            clear(table[outer, row])
        for place in range(len(indices)):
            row = indices[place] + wrap * (indices[place] < 0)
            if part[0] <= row < part[1]:
                source, target = taken[outer, place], table[outer, row]
                for i in range(len(target)):
                    target[i] += source[i]


def _parts(program: CpuProgram, output: np.ndarray, cost: float) -> list[tuple[slice, Range]]:
    """Each thread's share of the output's first two axes."""
    if len(output) > 1:
        return [(outer, (0, output.shape[1])) for outer in program.split(len(output), cost)]
    return [(slice(None), (part.start, part.stop)) for part in program.split(output.shape[1], cost)]


@kernel(Take, "cpu")
def take_slices(program: CpuProgram, call: Call) -> None:
    op, (table, indices) = call.op, call.inputs
    table, taken = around_axes(table, op.axis, 1), around_axes(call.output, op.axis, indices.ndim)
    fill = program.constant(np.array([missing(table.dtype)]))
    program.launch_shards(
        [(gather, table[outer], flat(indices), op.wraps * table.shape[1], part, taken[outer], fill)]
        for outer, part in _parts(program, taken, streaming(taken, taken))
    )


@kernel(TakeGradient, "cpu")
def add_slices(program: CpuProgram, call: Call) -> None:
    op, (cotangent, indices) = call.op, call.inputs
    table, taken = around_axes(call.output, op.axis, 1), around_axes(cotangent, op.axis, indices.ndim)
    program.launch_shards(
        [(scatter_add, table[outer], flat(indices), op.wraps * op.length, part, taken[outer])]
        for outer, part in _parts(program, table, streaming(table, taken, taken))
    )
