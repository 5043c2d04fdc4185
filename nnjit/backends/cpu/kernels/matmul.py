"""Stacks of matrix products. Each thread takes whole products, or bands of rows when there are too few."""

import numpy as np

from nnjit.backends import layouts
from nnjit.backends.cpu.kernels.gemm import Product, multiply
from nnjit.backends.cpu.kernels.gemm_shards import cost, new_block
from nnjit.backends.cpu.program import CpuProgram, Launch
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat, matrix_starts, steps
from nnjit.ops.matrix_product import Matmul


@kernel(Matmul, "cpu", layouts=layouts.matrices)
def tiled_matmul(program: CpuProgram, call: Call) -> None:
    (left, right), starts = call.inputs, matrix_starts(call)
    a, b, c = map(flat, (left, right, call.output))
    (height, width), (row_step, depth_step) = call.output.shape[-2:], steps(left)[-2:]
    rows, depths = np.arange(height), np.arange(left.shape[-1]) * depth_step
    b_depth_step, b_column_step = steps(right)[-2:]
    first = Product(a, rows * row_step, depths, b, b_depth_step, b_column_step, c, rows * width, width, c[:0])
    total_cost = len(starts) * cost(first)

    def shard(matrices: slice, band: slice) -> list[Launch]:
        p, block = first.rows(band), new_block(program, c.dtype)
        return [(multiply, p._replace(a=a[i:], b=b[j:], c=c[k:]), block) for i, j, k in starts[matrices].tolist()]

    if len(starts) >= program.shard_count(total_cost):
        program.launch_shards(shard(part, slice(None)) for part in program.split(len(starts), total_cost))
    else:
        program.launch_shards(shard(slice(None), part) for part in program.split(height, total_cost))
