"""Running sums. Floats are added in float64, so that a long sum of float32 keeps its digits."""

import numpy as np

from nnjit.backends import layouts
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.kernels.elementwise import CACHE_LINE
from nnjit.backends.cpu.program import CpuProgram, streaming
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import around_axes
from nnjit.ops.cumulative import Cumsum


@njit
def running_sums(x: np.ndarray, sums: np.ndarray, reverse: bool, first_column: int, totals: np.ndarray) -> None:
    """Along the middle of three axes, for as many columns as there are `totals`."""
    outer, length, inner = x.shape
    first, step = (length - 1, -1) if reverse else (0, 1)
    for i in range(outer):
        if inner == 1:
            total = totals.dtype.type(0)
            for j in range(length):
                place = np.uint64(first + j * step)
                total += x[i, place, 0]
                sums[i, place, 0] = total
            continue
        for k in range(len(totals)):
            totals[k] = 0
        for j in range(length):
            terms, row = x[i, first + j * step][first_column:], sums[i, first + j * step][first_column:]
            for k in range(len(totals)):
                totals[k] += terms[k]
                row[k] = totals[k]


@kernel(Cumsum, "cpu", layouts=layouts.like_first)
def sequential_cumsum(program: CpuProgram, call: Call) -> None:
    x, sums = (around_axes(array, call.layouts[0].index(call.op.axis), 1) for array in call.stored)
    (outer, _, inner), cost = x.shape, streaming(x, sums)
    if outer > 1:
        parts = [(rows, slice(0, inner)) for rows in program.split(outer, cost)]
    else:
        parts = [(slice(None), columns) for columns in program.split(inner, cost, CACHE_LINE)]

    def totals(columns: slice) -> np.ndarray:
        return program.scratch((columns.stop - columns.start,), np.dtype(f"{x.dtype.kind}8"))

    program.launch_shards(
        [(running_sums, x[rows], sums[rows], call.op.reverse, columns.start, totals(columns))]
        for rows, columns in parts
    )
