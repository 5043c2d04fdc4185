"""Matrix products that are one vector wide.

The usual tile would load an element of `a` for every multiplication, and wait for those loads. Here one load brings two
adjacent elements, which serve two multiplications: one for the even columns of `b`, and one for the odd.
"""

from typing import Any

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import VECTOR_UNIT, lanes
from nnjit.backends.cpu.intrinsics import not_unrolled
from nnjit.backends.cpu.kernels.gemm import DEPTH, Product, multiply
from nnjit.backends.cpu.pairs import interleaved, multiply_add_pairs, pairs_added, pairs_parted
from nnjit.backends.cpu.precompile import precompile
from nnjit.backends.cpu.program import CpuProgram, Launch
from nnjit.backends.cpu.simd import lanes_of, load, store
from nnjit.backends.cpu.tile import row_starts, write_tile, zero_tile

ROWS = VECTOR_UNIT.tile_rows[1]


@njit
def multiply_depth_pairs(p: Product, block: np.ndarray) -> None:
    """A pair is two terms of one sum. It takes up to DEPTH terms, and does not accumulate."""
    step = lanes_of(block)
    for n in range(p.repeats):
        a, b, c = p.a[n * p.strides[0] :], p.b[n * p.strides[1] :], p.c[n * p.strides[2] :]
        for k in range(0, len(p.a_depths), 2):
            even, odd = interleaved(load(b, k * p.b_depth_step, p.width), load(b, (k + 1) * p.b_depth_step, p.width))
            store(block, k * step, step, even)
            store(block, (k + 1) * step, step, odd)
        for row in range(0, len(p.a_rows), ROWS):
            tile = zero_tile(block, ROWS, 2)
            a_starts = row_starts(tile, p.a_rows, row)
            for k in range(0, len(p.a_depths), 2):
                columns = load(block, k * step, step), load(block, (k + 1) * step, step)
                tile = multiply_add_pairs(tile, a, a_starts, not_unrolled(k), columns)
            write_tile(pairs_added(tile), c, p.c_rows, row, 0, p.width, False)


@njit
def multiply_row_pairs(p: Product, block: np.ndarray) -> None:
    """A pair is two rows of the result. `a_rows` has only the first of each pair."""
    for n in range(p.repeats):
        a, b, c = p.a[n * p.strides[0] :], p.b[n * p.strides[1] :], p.c[n * p.strides[2] :]
        for pair in range(0, len(p.a_rows), ROWS):
            tile = zero_tile(block, ROWS, 2)
            a_starts = row_starts(tile, p.a_rows, pair)
            for k in range(len(p.a_depths)):
                b_row = load(b, k * p.b_depth_step, p.width)
                tile = multiply_add_pairs(tile, a, a_starts, not_unrolled(p.a_depths[k]), interleaved(b_row, b_row))
            write_tile(pairs_parted(tile), c, p.c_rows, 2 * pair, 0, p.width, p.accumulates)


def _precompile(program: CpuProgram, kernel: Any, p: Product, block: np.ndarray) -> None:
    launches = [(kernel, p, block), (multiply, p, block)]
    precompile(program, (kernel, block.dtype), lambda stage: stage.launch_shards([launches]))


def _is_narrow(p: Product, paired: np.ndarray) -> bool:
    """Whether it is one vector wide, and `paired` are the offsets of an even number of adjacent elements."""
    is_plain = p.width <= lanes(p.c.dtype) and p.b_column_step == 1 and not len(p.bias)
    return is_plain and len(paired) % 2 == 0 and np.array_equal(paired, np.arange(len(paired)))


def product_of_rows(program: CpuProgram, p: Product, block: np.ndarray) -> Launch:
    """The launch for a product whose `a` is a row-major matrix."""
    _precompile(program, multiply_depth_pairs, p, block)
    has_pairs = _is_narrow(p, p.a_depths) and len(p.a_depths) <= DEPTH and not p.accumulates
    return multiply_depth_pairs if has_pairs else multiply, p, block


def product_of_columns(program: CpuProgram, p: Product, block: np.ndarray) -> Launch:
    """The launch for a product whose `a` is the transpose of a row-major matrix."""
    _precompile(program, multiply_row_pairs, p, block)
    if _is_narrow(p, p.a_rows):
        return multiply_row_pairs, p._replace(a_rows=p.a_rows[::2].copy()), block
    return multiply, p, block
