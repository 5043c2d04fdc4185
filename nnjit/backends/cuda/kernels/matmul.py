"""Stacks of matrix products, with a thread for each result."""

from nnjit.backends import layouts
from nnjit.backends.cuda.kernels.grid import launch_over, unravel4
from nnjit.backends.cuda.kernels.reduce import summed_in_parts
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat, matrix_starts, steps
from nnjit.ops.matrix_product import Matmul
from nnjit.ops.window import Pair


@cuda.jit
def multiply_stacks(a: Array, a_steps: Pair, b: Array, b_steps: Pair, starts: Array, depth: int, sums: Array) -> None:
    """sums.sum(0) = a @ b. The factors come flat, and `starts` says where each of their matrices lies."""
    for index in my_share(sums.size):
        part, matrix, row, column = unravel4(index, sums.shape)
        a_start, b_start = starts[matrix, 0] + row * a_steps[0], starts[matrix, 1] + column * b_steps[1]
        total = sums.dtype.type(0)
        for term in range(part, depth, sums.shape[0]):
            total += a[a_start + term * a_steps[1]] * b[b_start + term * b_steps[0]]
        sums[part, matrix, row, column] = total


@kernel(Matmul, "cuda", layouts=layouts.matrices)
def portable_matmul(program: CudaProgram, call: Call) -> None:
    (a, b), starts = call.inputs, program.constant(matrix_starts(call))
    factors, depth = (flat(a), steps(a)[-2:], flat(b), steps(b)[-2:]), a.shape[-1]
    with summed_in_parts(program, call.output.reshape(-1, *call.output.shape[-2:]), depth) as sums:
        launch_over(program, multiply_stacks, sums.size, *factors, starts, depth, sums)
