"""Reductions. Long sums are added a block at a time, so rounding errors grow with the blocks, not the terms."""

import functools
import operator
from typing import Any

import numpy as np

from nnjit.backends import layouts
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import larger, smaller
from nnjit.backends.cpu.kernels.elementwise import CACHE_LINE, shares
from nnjit.backends.cpu.program import CpuProgram, streaming
from nnjit.backends.cpu.simd import filled, lanes_of, load, store
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat, reduction_view
from nnjit.ops.reduce import Reduce, SquaredNorm

BLOCK = 2048  # of adjacent terms
ROW_BLOCK = 32  # of rows, in a sum of columns
ROWS_A_PARTIAL = 4096


@njit(sums=True)
def sum_axis(x: np.ndarray, sums: np.ndarray, columns: tuple[int, int], divisor: int) -> None:
    """sums[i, k] = the sum over j of x[i, j, k] / divisor, for k in the range `columns`."""
    outer, length, inner = x.shape
    for i in range(outer):
        terms, row = x[i], sums[i]
        if inner == 1:
            total = 0.0
            for start in range(0, length, BLOCK):
                block, partial = terms[start:], x.dtype.type(0)
                for j in range(min(BLOCK, length - start)):
                    partial += block[j, 0]
                total += partial
            row[0] = total / divisor
            continue
        for start in range(0, max(length, 1), ROW_BLOCK):
            for k in range(columns[0], columns[1], lanes_of(x)):
                count, partials = columns[1] - k, filled(x, 0)
                for j in range(start, min(start + ROW_BLOCK, length)):
                    partials = partials + load(terms, j * inner + k, count)
                store(row, k, count, partials + load(row, k, count) if start else partials)
        if divisor != 1:
            for k in range(columns[0], columns[1]):
                row[k] /= divisor


@functools.cache
def _combine_axis(kind: str) -> Any:
    """The kernel for reductions that round nothing, and so can be taken in any order."""
    combine: Any = {"sum": operator.add, "max": larger, "min": smaller}[kind]

    @njit
    def combine_axis(x: np.ndarray, results: np.ndarray, identity: np.ndarray) -> None:
        outer, length, inner = x.shape
        for i in range(outer):
            terms, row = x[i], results[i]
            if inner == 1:
                result = identity[0]
                for j in range(length):
                    result = combine(result, terms[j, 0])
                row[0] = result
                continue
            for k in range(inner):
                row[k] = identity[0]
            for j in range(length):
                for k in range(inner):
                    row[k] = combine(row[k], terms[j, k])

    return combine_axis


@njit
def argmax_axis(x: np.ndarray, winners: np.ndarray) -> None:
    for i in range(x.shape[0]):
        for k in range(x.shape[2]):
            winner, best = 0, x[i, 0, k]
            for j in range(1, x.shape[1]):
                if best != best:  # the first NaN wins
                    break
                if not x[i, j, k] <= best:
                    winner, best = j, x[i, j, k]
            winners[i, k] = winner


@njit(sums=True)
def sum_squares(x: np.ndarray, result: np.ndarray) -> None:
    total = 0.0
    for start in range(0, len(x), BLOCK):
        block, partial = x[start:], x.dtype.type(0)
        for j in range(min(BLOCK, len(x) - start)):
            partial += block[j] * block[j]
        total += partial
    result[0] = total


@njit
def check_finite(x: np.ndarray, result: np.ndarray) -> None:
    is_finite = True
    for value in x:
        is_finite &= np.isfinite(value)
    result[0] = 0 if is_finite else np.nan


def launch_sum(program: CpuProgram, x: np.ndarray, sums: np.ndarray, divisor: int = 1) -> None:
    """Sum the middle of three axes."""
    (outer, length, inner), cost = x.shape, streaming(x)
    if outer > 1:
        parts = program.split(outer, cost)
        program.launch_shards([(sum_axis, x[part], sums[part], (0, inner), divisor)] for part in parts)
    elif inner >= length or (length <= ROWS_A_PARTIAL and program.shard_count(cost) == 1):
        parts = program.split(inner, cost, CACHE_LINE)
        program.launch_shards([(sum_axis, x, sums, (part.start, part.stop), divisor)] for part in parts)
    else:
        count = max(program.shard_count(cost), min(length // ROWS_A_PARTIAL, ROWS_A_PARTIAL))
        partials = program.scratch((count, inner), x.dtype)
        launches = [
            (sum_axis, rows, partials[index : index + 1], (0, inner), 1)
            for index, rows in enumerate(np.array_split(x, count, axis=1))
        ]
        program.launch_shards(launches[part] for part in program.split(count, cost))
        program.launch(sum_axis, partials[np.newaxis], sums, (0, inner), divisor)


@kernel(Reduce, "cpu", layouts=layouts.reducing)
def blocked_reduce(program: CpuProgram, call: Call) -> None:
    x, output = reduction_view(call)
    if call.op.kind == "argmax":
        parts = program.split(len(x), x.size)
        program.launch_shards([(argmax_axis, x[part], output[part])] for part in parts)
    elif call.op.kind in ("max", "min") or x.dtype.kind != "f":
        combine_axis, identity = _combine_axis(call.op.kind), program.constant(np.array([call.op.identity(x.dtype)]))
        parts = program.split(len(x), streaming(x))
        program.launch_shards([(combine_axis, x[part], output[part], identity)] for part in parts)
    else:
        launch_sum(program, x, output, x.shape[1] if call.op.kind == "mean" else 1)


@kernel(SquaredNorm, "cpu", layouts=layouts.any_input)
def blocked_squared_norm(program: CpuProgram, call: Call) -> None:
    arrays = [flat(array) for array in call.inputs]
    shards = shares(program, [len(array) for array in arrays], streaming(*arrays))
    partials = program.scratch((sum(map(len, shards)), 1), call.output.dtype)
    results = iter(partials)
    kernels = [sum_squares if scale else check_finite for scale in call.op.scales(len(arrays))]
    program.launch_shards([(kernels[n], arrays[n][part], next(results)) for n, part in shard] for shard in shards)
    launch_sum(program, partials[np.newaxis], call.output.reshape(1, 1))
