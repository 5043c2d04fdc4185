"""The linear layer's passes at `precision="bf16"`.

Both factors are rounded, and each two terms of the sum become one pair. What is left is a product of half the depth.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit.backends.cpu import host
from nnjit.backends.cpu.bf16 import multiply_add_bf16, pairs_of_lanes, pairs_of_neighbours
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import lanes
from nnjit.backends.cpu.kernels.dense import as_left_operand, matrix_product
from nnjit.backends.cpu.kernels.gemm import Product, multiplier
from nnjit.backends.cpu.kernels.gemm_shards import launch_products, precompile_form
from nnjit.backends.cpu.kernels.panels import Panels, packed_shape, panel_width, place_of
from nnjit.backends.cpu.precompile import precompile_variants
from nnjit.backends.cpu.program import CpuProgram, Launch, streaming
from nnjit.backends.cpu.simd import lanes_of, load, store
from nnjit.backends.cpu.tile import transpose_square
from nnjit.backends.device import Settings
from nnjit.backends.layouts import OUTPUTS_LAST, ROW_MAJOR, fixed
from nnjit.backends.registry import Call, Unprofitable, any_formula, kernel
from nnjit.backends.strides import as_matrix, flat
from nnjit.graph import Op, Spec
from nnjit.ops.dense import Linear, LinearInputGradient, LinearWeightGradient

SHORTEST_SIDE = 32


@njit
def pack_row_pairs(matrix: np.ndarray, pair_step: int, depth: int, width: int, panels: Panels, vectors: int) -> None:
    """`pack_rows`, with each row made from two. `matrix` ends where its last row does, which may lack a partner."""
    lanes = lanes_of(matrix)
    for k in range(depth):
        upper, lower = k * pair_step, k * pair_step + pair_step // 2
        lower_width = width * (lower < len(matrix))
        for vector in range(vectors):
            at = vector * lanes
            pairs = pairs_of_lanes(
                load(matrix, upper + at, max(width - at, 0)), load(matrix, lower + at, max(lower_width - at, 0))
            )
            store(panels.array, place_of(panels, k, vector), lanes, pairs)


@njit
def _pairs_at(array: np.ndarray, start: int, count: int) -> Any:
    """A vector of the pairs of so many elements."""
    lanes = lanes_of(array)
    return pairs_of_neighbours(load(array, start, count), load(array, start + lanes, max(count - lanes, 0)))


@njit
def pack_column_pairs(
    matrix: np.ndarray, column_step: int, depth: int, width: int, panels: Panels, vectors: int
) -> None:
    """The same where the columns are contiguous. Each square is paired into its place, and then transposed there.

    The last square may reach past `depth` into the next panel, which is filled later. A whole block has room for it.
    """
    lanes, terms = lanes_of(matrix), (len(matrix) - 1) % column_step + 1
    for vector in range(vectors):
        for k in range(0, depth, lanes):
            square = place_of(panels, k, vector), panels.depth_step
            for row in range(lanes):
                n = vector * lanes + row
                pairs = _pairs_at(matrix, n * column_step + 2 * k, (terms - 2 * k) * (n < width))
                store(panels.array, square[0] + row * square[1], lanes, pairs)
            transpose_square(panels.array, square, panels.array, square, (lanes, lanes))


multiply_pairs = multiplier(multiply_add_bf16, pack_row_pairs, pack_column_pairs, terms=2)


@njit
def pair_columns(matrix: np.ndarray, target: np.ndarray) -> None:
    width, pairs = matrix.shape[1], target.shape[1]
    for row in range(len(matrix)):
        for pair in range(0, pairs, lanes_of(matrix)):
            store(target, row * pairs + pair, pairs - pair, _pairs_at(matrix, row * width + 2 * pair, width - 2 * pair))


def _pair_rows(program: CpuProgram, matrix: np.ndarray, target: np.ndarray) -> None:
    """Fill `target`, which is (panels, pairs of rows, whole vectors), from a row-major matrix."""
    (count, depth, each), width = target.shape, matrix.shape[1]

    def launch(part: slice) -> Launch:
        panel_step = depth * each if count > 1 else panel_width(target.dtype)
        panels, vectors = (
            Panels(flat(target)[part.start * each :], panel_step, each),
            count * each // lanes(target.dtype),
        )
        return pack_row_pairs, flat(matrix[2 * part.start :]), 2 * width, part.stop - part.start, width, panels, vectors

    program.launch_shards([launch(part)] for part in program.split(depth, 1.5 * streaming(matrix)))


def _in_pairs(program: CpuProgram, matrix: np.ndarray) -> np.ndarray:
    """A matrix, which may be transposed, with pairs along its rows. A transposed one may gain rows."""
    height, depth, dtype = len(matrix), -(-matrix.shape[1] // 2), matrix.dtype
    if matrix.flags.c_contiguous:
        pairs, parts = program.scratch((height, depth), dtype), program.split(height, 1.5 * streaming(matrix))
        program.launch_shards([(pair_columns, matrix[part], pairs[part])] for part in parts)
        return pairs
    _pair_rows(program, matrix.T, pairs := program.scratch((1, depth, height + -height % lanes(dtype)), dtype))
    return pairs[0].T


def _product(program: CpuProgram, call: Call, a: np.ndarray, b: np.ndarray, *bias: np.ndarray) -> Product:
    """output = a @ b + bias, where `a` and `b` may each be transposed."""
    precompile_variants(program, call)
    pairs = _in_pairs(program, a)
    if isinstance(call.op, LinearWeightGradient):
        pairs = as_left_operand(program, pairs, b.shape[1])
    product = matrix_product(pairs, b, flat(call.output), *bias).rows(slice(0, len(a)))
    return product._replace(b_depth_step=2 * product.b_depth_step)


def _declines(op: Op, specs: Sequence[Spec], device: Any, settings: Settings) -> str | None:
    if settings.precision != "bf16" or specs[0].dtype != np.float32:
        return 'it is for float32 at precision="bf16"'
    if not host.HAS_BF16:
        return "this processor has no instruction for bfloat16"
    first, second = (spec.with_batch(SHORTEST_SIDE) for spec in specs[:2])
    sides = first.size // max(first.shape[-1], 1), first.shape[-1], second.shape[0 if isinstance(op, Linear) else -1]
    return (
        Unprofitable(f"it needs each side of the product to be {SHORTEST_SIDE}") if min(sides) < SHORTEST_SIDE else None
    )


@kernel(Linear, "cpu", layouts=fixed(ROW_MAJOR, OUTPUTS_LAST), declines=_declines, fuses=any_formula, tuned=True)
def bf16_linear(program: CpuProgram, call: Call) -> None:
    x, weight, *bias = call.inputs
    product = _product(program, call, as_matrix(x), weight.T, *bias)
    precompile_form(program, _pair_rows, weight.T)
    if program.can_prepare(weight):
        product = product.by_packed(program.in_form(_pair_rows, weight.T, packed_shape(weight.T[::2])))
    launch_products(program, call, [product], multiply_pairs)


@kernel(
    LinearInputGradient,
    "cpu",
    layouts=fixed(ROW_MAJOR, OUTPUTS_LAST),
    declines=_declines,
    fuses=any_formula,
    tuned=True,
)
def bf16_linear_input_gradient(program: CpuProgram, call: Call) -> None:
    cotangent, weight = call.inputs
    launch_products(program, call, [_product(program, call, as_matrix(cotangent), weight)], multiply_pairs)


@kernel(LinearWeightGradient, "cpu", layouts=fixed(output=OUTPUTS_LAST), declines=_declines, tuned=True)
def bf16_linear_weight_gradient(program: CpuProgram, call: Call) -> None:
    cotangent, x = map(as_matrix, call.inputs)
    launch_products(program, call, [_product(program, call, x.T, cotangent)], multiply_pairs)
