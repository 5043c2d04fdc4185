"""The linear layer's passes, each as one matrix product. Weights lie as (in, out)."""

import numpy as np

from nnjit.backends.cpu.kernels.copy import launch_copy
from nnjit.backends.cpu.kernels.gemm import Product
from nnjit.backends.cpu.kernels.gemm_shards import launch_products, with_prepared_weight
from nnjit.backends.cpu.precompile import precompile, precompile_variants
from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.layouts import OUTPUTS_LAST, ROW_MAJOR, fixed
from nnjit.backends.registry import Call, any_formula, kernel
from nnjit.backends.strides import as_matrix, flat, steps
from nnjit.ops.dense import Linear, LinearInputGradient, LinearWeightGradient

FAR_STEP = 1024  # between the terms of a transposed operand, from which they compete for a few sets of the cache
MANY_COLUMNS, MANY_TERMS = 512, 8  # enough to repay a copy of that operand


def matrix_product(a: np.ndarray, b: np.ndarray, c: np.ndarray, *bias: np.ndarray) -> Product:
    """c = a @ b + bias, where `a` and `b` may each be transposed, and `c` is flat."""
    (height, depth), (row_step, depth_step), width = a.shape, steps(a), b.shape[1]
    b_steps: tuple[int, int] = (width, 1) if b.flags.c_contiguous else (1, len(b))
    rows, depths = np.arange(height), np.arange(depth) * depth_step
    return Product(
        flat(a), rows * row_step, depths, flat(b), *b_steps, c, rows * width, width, bias[0] if bias else c[:0]
    )


def _row_major(program: CpuProgram, matrix: np.ndarray) -> np.ndarray:
    copy = program.scratch(matrix.shape, matrix.dtype)
    launch_copy(program, matrix, copy)
    return copy


def as_left_operand(program: CpuProgram, transposed: np.ndarray, columns: int) -> np.ndarray:
    """A transposed matrix or, where that pays for a product with so many columns, a row-major copy."""
    dtype, (height, depth) = transposed.dtype, transposed.shape
    precompile(program, (_row_major, dtype), lambda stage: _row_major(stage, np.empty((2, 2), dtype).T))
    pays = height >= FAR_STEP and columns >= MANY_COLUMNS and depth >= MANY_TERMS
    return _row_major(program, transposed) if pays else transposed


@kernel(Linear, "cpu", layouts=fixed(ROW_MAJOR, OUTPUTS_LAST), fuses=any_formula)
def tiled_linear(program: CpuProgram, call: Call) -> None:
    x, weight, *bias = call.inputs
    precompile_variants(program, call)
    product = matrix_product(as_matrix(x), weight.T, flat(call.output), *bias)
    launch_products(program, call, [with_prepared_weight(program, product, weight.T)])


@kernel(LinearInputGradient, "cpu", layouts=fixed(ROW_MAJOR, OUTPUTS_LAST), fuses=any_formula)
def tiled_linear_input_gradient(program: CpuProgram, call: Call) -> None:
    cotangent, weight = call.inputs
    precompile_variants(program, call)
    launch_products(program, call, [matrix_product(as_matrix(cotangent), weight, flat(call.output))])


@kernel(LinearWeightGradient, "cpu", layouts=fixed(output=OUTPUTS_LAST))
def tiled_linear_weight_gradient(program: CpuProgram, call: Call) -> None:
    cotangent, x = map(as_matrix, call.inputs)
    precompile_variants(program, call)
    a = as_left_operand(program, x.T, cotangent.shape[1])
    launch_products(program, call, [matrix_product(a, cotangent, flat(call.output))])
