"""The product in float64, over the same tables. Its grid is (tiles, parts of the depth, groups).

A card has few float64 units for its memory, so one stage and plain loads keep up with them.
"""

import numpy as np
from numpy import float64, uint32

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.kernels.gemm.kernel import Schedule, assignment, columns_from
from nnjit.backends.cuda.kernels.gemm.output import NO_ROW, Output
from nnjit.backends.cuda.kernels.gemm.splits import Crew
from nnjit.backends.cuda.kernels.gemm.staging import ENTRY, STEP, Operand, locate
from nnjit.backends.cuda.threads import THREADS, inline
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array

SIDE, ACROSS = 64, 16  # of a tile, and of the square in which its threads stand
OWN = SIDE // ACROSS  # a thread's rows, and its columns, which are `ACROSS` apart
STAGE_SHAPE = (STEP, SIDE + 1)  # the spare column puts the cells of a column in different banks


@inline
def _fill(stage: Array, operand: Operand, origin: uint32, step: uint32) -> None:
    """Neighbouring threads read along the axis that is adjacent in memory."""
    slow, fast = divmod(uint32(cuda.threadIdx.x), ACROSS)
    first, depth = (slow, fast) if operand.along_depth else (fast, slow)
    offset, place = ptx.load2(operand.depth, (step * STEP + depth) * ENTRY)
    entry = np.int32(offset + cuda.blockIdx.z * operand.group_offset), place
    for outer in range(first, first + SIDE, ACROSS):
        index, inside = locate(operand, ptx.load2(operand.outer, (origin + outer) * ENTRY), entry)
        stage[depth, outer] = operand.data[index] if inside else 0.0


@cuda.jit(launch_bounds=(THREADS, 2))
def float64_product(left: Operand, right: Operand, output: Output, schedule: Schedule) -> None:
    """`output.data` has a whole result for each part of the depth, end to end."""
    left_stage, right_stage = cuda.shared.array(STAGE_SHAPE, float64), cuda.shared.array(STAGE_SHAPE, float64)
    own_row, own_column = divmod(uint32(cuda.threadIdx.x), ACROSS)
    sums = cuda.local.array((OWN, OWN), float64)
    for i in range(OWN):
        for j in range(OWN):
            sums[i, j] = 0
    down, across, first, end, _ = assignment(schedule, Crew(0, 1, THREADS))
    for step in range(first, end):
        _fill(left_stage, left, down * SIDE, step)
        _fill(right_stage, right, across * SIDE, step)
        cuda.syncthreads()
        for depth in range(STEP):
            for i in range(OWN):
                for j in range(OWN):
                    sums[i, j] += left_stage[depth, own_row + i * ACROSS] * right_stage[depth, own_column + j * ACROSS]
        cuda.syncthreads()

    part = ptx.onward(output.data, output.data.size // cuda.gridDim.y * cuda.blockIdx.y)
    first_column, last_column = columns_from(output, uint32(across * SIDE + own_column))
    for i in range(OWN):
        start = output.starts[down * SIDE + own_row + i * ACROSS]
        for j in range(OWN):
            column = first_column + j * ACROSS
            if start != NO_ROW and column <= last_column:
                adds_bias = output.bias.size and cuda.blockIdx.y == 0
                part[start + column] = sums[i, j] + output.bias[column] if adds_bias else sums[i, j]
