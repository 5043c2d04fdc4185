"""A bias's gradient, in the launch of the weight's: a spare row of tiles adds up the columns of the right operand.

Its blocks and crews share out the depth as the product's do. They read the operand as it lies, so nothing is rounded.
"""

from typing import NamedTuple

from numpy import float32, uint32

from nnjit.backends.cuda.kernels.gemm.splits import Crew, Tree, add_blocks, add_crews, clear
from nnjit.backends.cuda.kernels.gemm.staging import QUAD, STEP, ZERO
from nnjit.backends.cuda.kernels.team import ALL_LANES, WARP
from nnjit.backends.cuda.threads import inline
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array

HALF_WARP, HALF_STEP = WARP // 2, STEP // 2


class ColumnSums(NamedTuple):
    terms: Array  # (depth, the columns of all groups)
    totals: Array  # empty if none are wanted


@inline
def sum_columns(
    wanted: ColumnSums, crew: Crew, tree: Tree, first_column: uint32, last_column: uint32, steps: range
) -> None:
    """A warp takes 16 columns, and each half of it takes half of each step."""
    warp, lane = divmod(uint32(cuda.threadIdx.x), WARP)
    half, column = lane // HALF_WARP, first_column + warp * HALF_WARP + lane % HALF_WARP
    sums = cuda.local.array(QUAD, float32)
    clear(sums)
    for step in steps:
        for i in range(HALF_STEP):
            row = step * STEP + half * HALF_STEP + i
            sums[i % QUAD] += wanted.terms[row, column] if row < len(wanted.terms) and column <= last_column else ZERO
    add_crews(crew, sums)
    if add_blocks(crew, tree, sums) and crew.rank == 0:
        total = (sums[0] + sums[1]) + (sums[2] + sums[3])
        total += cuda.shfl_xor_sync(ALL_LANES, total, HALF_WARP)
        if half == 0 and column <= last_column:
            wanted.totals[column] = total
