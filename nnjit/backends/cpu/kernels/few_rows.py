"""A linear layer on one row, or on very few: too few for packing the weights to pay, or to fill a tile's height.

The weights are read where they lie. A *strip* of the output stays in registers while the terms pass. Every tile
has the same number of registers, so a narrow strip is summed in several interleaved parts.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import lanes
from nnjit.backends.cpu.kernels.elementwise import epilogue, launch_epilogue
from nnjit.backends.cpu.pipeline import KernelCompiler
from nnjit.backends.cpu.precompile import precompile_variants
from nnjit.backends.cpu.program import CpuProgram, streaming
from nnjit.backends.cpu.row import add_terms, store_row, total
from nnjit.backends.cpu.simd import lanes_of
from nnjit.backends.cpu.tile import add_row, zero_tile
from nnjit.backends.device import Settings
from nnjit.backends.layouts import OUTPUTS_LAST, ROW_MAJOR, fixed
from nnjit.backends.registry import Call, Unprofitable, any_formula, kernel
from nnjit.backends.strides import as_matrix
from nnjit.graph import Spec
from nnjit.ops.dense import Linear

MOST_ROWS = 3
REGISTERS = 8  # enough sums in flight to keep two multiply-add units busy
CORE_CACHE_BYTES = 2**20
DEPTH = 256  # terms at a time: their weights stay in cache for the next row, and rounding errors stay small


def _strip_multiplier(vectors: int) -> Callable[..., None]:
    parts = REGISTERS // vectors

    @njit(pipeline_class=KernelCompiler)  # unless it is first optimised alone, a call takes 7 ns longer
    def multiply_strip(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, y: np.ndarray, at: tuple) -> None:
        row, k, end, column, width = at
        depth, step = x.shape[1], y.shape[1]
        is_first, partial_sums = k == 0, zero_tile(y, parts, vectors)
        while k + parts <= end:
            partial_sums = add_terms(partial_sums, x, row * depth + k, weight, k * step + column, step, width)
            k += parts
        sums = total(partial_sums)
        while k < end:
            sums = add_terms(sums, x, row * depth + k, weight, k * step + column, step, width)
            k += 1
        if not is_first:
            sums = add_row(sums, y, row * step + column, width)
        elif len(bias):
            sums = add_row(sums, bias, column, width)
        store_row(sums, y, row * step + column, width)

    return multiply_strip


_eight_vectors, _two_vectors, _one_vector = map(_strip_multiplier, (8, 2, 1))


@njit(sums=True)
def _dot(a: np.ndarray, b: np.ndarray) -> Any:
    product = a.dtype.type(0)
    for i in range(len(a)):
        product += a[i] * b[i, 0]
    return product


@njit
def multiply_rows(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, y: np.ndarray, start: int, stop: int) -> None:
    """y = x @ weight + bias, in the columns from `start` to `stop`. An empty bias means none."""
    lanes = lanes_of(y)
    if y.shape[1] == 1 and x.shape[1] <= DEPTH * lanes:  # a strip would use one lane, so the lanes share the terms
        for row in range(len(x)):
            y[row, 0] = _dot(x[row], weight)
            if len(bias):
                y[row, 0] += bias[0]
        return
    for k in range(0, x.shape[1], DEPTH):
        end = min(k + DEPTH, x.shape[1])
        for row in range(len(x)):
            column = start
            while column + 8 * lanes <= stop:
                _eight_vectors(x, weight, bias, y, (row, k, end, column, 8 * lanes))
                column += 8 * lanes
            while column + 2 * lanes <= stop:
                _two_vectors(x, weight, bias, y, (row, k, end, column, 2 * lanes))
                column += 2 * lanes
            while column < stop:
                _one_vector(x, weight, bias, y, (row, k, end, column, stop - column))
                column += lanes


def _has_many_rows(op: Linear, specs: Sequence[Spec], device: Any, settings: Settings) -> str | None:
    rows = math.prod(specs[0].with_batch(MOST_ROWS + 1).shape[:-1])
    return Unprofitable(f"it is for at most {MOST_ROWS} rows") if rows > MOST_ROWS else None


@kernel(Linear, "cpu", layouts=fixed(ROW_MAJOR, OUTPUTS_LAST), declines=_has_many_rows, fuses=any_formula, tuned=True)
def few_rows_linear(program: CpuProgram, call: Call) -> None:
    x, weight, *bias = call.inputs
    x, y = as_matrix(x), as_matrix(call.output)
    precompile_variants(program, call)
    # Weights that outgrow one core's cache come slowly, and shared out they may stay in those of several.
    cost = streaming(weight) / (1 if program.read_only_bytes > CORE_CACHE_BYTES else 4)
    parts = program.split(len(weight), cost, REGISTERS * lanes(y.dtype))
    shards = [[(multiply_rows, x, weight.T, bias[0] if bias else y[0, :0], y, part.start, part.stop)] for part in parts]
    if len(shards) > 1:
        program.launch_shards(shards)
        launch_epilogue(program, call)
    else:
        program.launch_shards([[*shards[0], *epilogue(call, slice(None))]])
