"""The portable linear layer: all three passes are one matrix product, with a thread for each result."""

from numpy import uint64

from nnjit.backends.cuda.kernels.grid import launch_over, split, unravel3
from nnjit.backends.cuda.kernels.reduce import summed_in_parts
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.layouts import OUTPUTS_LAST, ROW_MAJOR, fixed
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import as_matrix, flat, steps
from nnjit.ops.dense import Linear, LinearInputGradient, LinearWeightGradient
from nnjit.ops.window import Pair


@cuda.jit
def multiply(a: Array, a_steps: Pair, b: Array, b_steps: Pair, depth: int, bias: Array, sums: Array) -> None:
    """sums.sum(0) = a @ b + bias. The factors come flat, with their steps, so a transpose compiles nothing.

    Where the columns of `b` lie apart, each starts at a term of its own, so that in shared memory they use all banks.
    """
    for index in my_share(sums.size):
        part, row, column = unravel3(index, sums.shape)
        total, first = sums.dtype.type(0), split(column, depth)[1] if b_steps[1] > 1 and depth else 0
        for turn in range(part, depth, sums.shape[0]):
            term = first + turn - depth * (first + turn >= depth)
            total += (
                a[uint64(row * a_steps[0] + term * a_steps[1])] * b[uint64(term * b_steps[0] + column * b_steps[1])]
            )
        if part == 0 and bias.size:
            total += bias[column]
        sums.flat[index] = total


def _product(program: CudaProgram, output: Array, a: Array, b: Array, bias: Array | None = None) -> None:
    depth, bias = len(b), flat(output)[:0] if bias is None else bias
    with summed_in_parts(program, output, depth) as sums:
        launch_over(program, multiply, sums.size, flat(a), steps(a), flat(b), steps(b), depth, bias, sums)


@kernel(Linear, "cuda", layouts=fixed(ROW_MAJOR, OUTPUTS_LAST))
def portable_linear(program: CudaProgram, call: Call) -> None:
    x, weight, *bias = call.inputs
    _product(program, as_matrix(call.output), as_matrix(x), weight.T, *bias)


@kernel(LinearInputGradient, "cuda", layouts=fixed(ROW_MAJOR, OUTPUTS_LAST))
def portable_linear_input_gradient(program: CudaProgram, call: Call) -> None:
    cotangent, weight = call.inputs
    _product(program, as_matrix(call.output), as_matrix(cotangent), weight)


@kernel(LinearWeightGradient, "cuda", layouts=fixed(output=OUTPUTS_LAST))
def portable_linear_weight_gradient(program: CudaProgram, call: Call) -> None:
    cotangent, x = call.inputs
    _product(program, call.output.T, as_matrix(x).T, as_matrix(cotangent))
