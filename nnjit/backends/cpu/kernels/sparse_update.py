"""Updating the rows of a table that a gradient has entries for.

A row's gradient is summed where it is needed, once for its norm and once for its update. The terms are in the cache,
so that is quicker than to store it.
"""

from typing import Any

import numpy as np

from nnjit.backends import layouts
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import prefetch
from nnjit.backends.cpu.kernels.copy import clear
from nnjit.backends.cpu.kernels.formula import constants_of, jitted_loop
from nnjit.backends.cpu.kernels.sparse import add_weighted_rows
from nnjit.backends.cpu.program import BYTES_PER_NANOSECOND, CpuProgram, chunks, streaming
from nnjit.backends.registry import Call, kernel
from nnjit.ops.sparse_update import RowNorms, SortEntries, UpdateRows
from nnjit.scalar.emit import Code, emit

Gradient = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
Range = tuple[int, int]

DIGIT_BITS = 11  # at most, so that the counts and the ends of the buckets stay in the cache
PARTS_A_THREAD = 8
LINE_BYTES = 64
BLOCK = 64  # elements of a row
BYTES_AHEAD = 2048  # how far the prefetching leads in each table


@njit
def make_keys(rows: np.ndarray, length: int, place_bits: int, keys: np.ndarray) -> None:
    """A key holds an entry's row, and below that its place."""
    for place in range(len(rows)):
        keys[place] = (rows[place] if 0 <= rows[place] < length else length) << place_bits | place


@njit
def sort_by_digit(keys: np.ndarray, shift: int, counts: np.ndarray, output: np.ndarray) -> None:
    """One pass of a radix sort. `counts` has an element for each value of a digit."""
    mask, total = len(counts) - 1, 0
    clear(counts)
    for place in range(len(keys)):
        counts[np.uint64(keys[place] >> shift & mask)] += 1
    for digit in range(len(counts)):
        counts[digit], total = total, total + counts[digit]
    for place in range(len(keys)):
        bucket = np.uint64(keys[place] >> shift & mask)
        output[np.uint64(counts[bucket])] = keys[place]
        counts[bucket] += 1


@njit
def entries_by_keys(
    keys: np.ndarray, place_bits: int, sources: np.ndarray, factors: np.ndarray, output: tuple[np.ndarray, ...]
) -> None:
    for k in range(len(keys)):
        place = np.uint64(keys[k] & (1 << place_bits) - 1)
        output[0][k], output[1][k], output[2][k] = keys[k] >> place_bits, sources[place], factors[place]


@kernel(SortEntries, "cpu")
def radix_sort(program: CpuProgram, call: Call) -> None:
    (rows, sources, factors), length = call.inputs, call.op.length
    place_bits, row_bits = len(rows).bit_length(), max(length.bit_length(), 1)
    passes = -(-row_bits // DIGIT_BITS)
    digit_bits = -(-row_bits // passes)
    (keys, spare), counts = program.scratch((2, len(rows)), np.int64), program.scratch((1 << digit_bits,), np.int64)
    program.launch(make_keys, rows, length, place_bits, keys)
    for shift in range(place_bits, place_bits + row_bits, digit_bits):
        program.launch(sort_by_digit, keys, shift, counts, spare)
        keys, spare = spare, keys
    program.launch_shards(
        [(entries_by_keys, keys[part], place_bits, sources, factors, tuple(array[part] for array in call.outputs))]
        for part in program.split(len(rows), streaming(*call.inputs, *call.outputs))
    )


@njit
def end_of_run(rows: np.ndarray, entry: int) -> int:
    """The first later entry with another row, or else the number of entries."""
    end = min(entry + 1, len(rows))
    while end < len(rows) and rows[end] == rows[entry]:
        end += 1
    return end


@njit
def first_run(rows: np.ndarray, part: Range) -> int:
    """The first entry from the start of `part` on that begins a run."""
    return end_of_run(rows, part[0] - 1) if part[0] else 0


@njit
def sum_run(gradient: Gradient, start: int, end: int, total: np.ndarray) -> tuple[Any, np.ndarray]:
    """The sum, as a factor and a vector. In a large table most rows have one entry, which needs no copy."""
    _, sources, factors, terms = gradient
    if end == start + 1 and 0 <= sources[start] < len(terms):
        return factors[start], terms[sources[start]]
    clear(total)
    add_weighted_rows(terms, sources[start:end], factors[start:end], total, total)
    return factors.dtype.type(1), total


@njit(sums=True)
def norm_of(factor: Any, vector: np.ndarray) -> Any:
    squares = vector.dtype.type(0)
    for i in range(len(vector)):
        squares += (factor * vector[i]) ** 2
    return np.sqrt(squares)


@njit
def norms_of_runs(gradient: Gradient, part: Range, total: np.ndarray, length: int, norms: np.ndarray) -> None:
    rows, start = gradient[0], first_run(gradient[0], part)
    clear(norms[part[0] : part[1]])
    while start < part[1]:
        end = end_of_run(rows, start)
        if 0 <= rows[start] < length:
            factor, vector = sum_run(gradient, start, end, total)
            norms[start] = norm_of(factor, vector)
        start = end


def _launch_over_runs(program: CpuProgram, loop: Any, gradient: Gradient, passes: int, *arguments: Any) -> None:
    """Each part of the entries takes the runs that start in it.

    The parts are dealt out in turn, since frequent rows tend to lie together, and padding lies at the end.
    """
    count, terms = len(gradient[0]), gradient[-1]
    threads = program.shard_count(passes * count * terms.shape[1] * terms.itemsize / BYTES_PER_NANOSECOND)
    parts = chunks(slice(0, count), max(-(-count // (threads * PARTS_A_THREAD)) if threads > 1 else count, 1))
    totals = program.scratch((threads, -(-terms.shape[1] // LINE_BYTES) * LINE_BYTES), terms.dtype)
    program.launch_shards(
        [(loop, gradient, (part.start, part.stop), total[: terms.shape[1]], *arguments) for part in parts[n::threads]]
        for n, total in enumerate(totals)
    )


@kernel(RowNorms, "cpu")
def row_norms(program: CpuProgram, call: Call) -> None:
    rows, sources, factors, terms = call.inputs
    _launch_over_runs(program, norms_of_runs, (rows, sources, factors, terms), 1, call.op.length, call.output)


# A later row is prefetched a block at a time: all at once, the requests would hold up the arithmetic.
TEMPLATE = """
def update_runs(gradient, part, total, runs_ahead, constants, {arrays}):
    {setup}
    rows, width = gradient[0], len(total)
    start = ahead = first_run(rows, part)
    for _ in range(runs_ahead):
        ahead = end_of_run(rows, ahead)
    while start < part[1]:
        end = end_of_run(rows, start)
        if 0 <= rows[start] < len({first_table}):
            factor, vector = sum_run(gradient, start, end, total)
            later = rows[min(ahead, len(rows) - 1)] * width
            for column in range(0, width, {block}):
                count = min({block}, width - column)
                for offset in range(0, {block}, {line}):
                    if offset < count:
                        {prefetches}
                summed = vector[column:]; {block_setup}
                for i in range(count):
                    {body}
        start, ahead = end, end_of_run(rows, ahead)
"""


def _update_source(code: Code, shared: int, dtype: np.dtype) -> str:
    """The formula's inputs are the scalars, the gradient and then the tables."""
    scalars, tables = range(shared), range(shared + 1, shared + 1 + len(code.results))
    setup = [f"c{n} = constants[{n}]" for n in range(len(code.constants))]
    setup += [f"x{n} = number(array{n}[0])" for n in scalars]
    body = [f"x{shared} = factor * summed[i]", *(f"x{n} = block{n}[i]" for n in tables), *code.lines]
    body += [f"block{n}[i] = {result}" for n, result in zip(tables, code.results, strict=True)]
    return TEMPLATE.format(
        arrays=", ".join(f"array{n}" for n in (*scalars, *tables)),
        first_table=f"array{tables[0]}",
        setup="; ".join(setup),
        block=BLOCK,
        line=LINE_BYTES // dtype.itemsize,
        prefetches="; ".join(f"prefetch(array{n}, later + column + offset)" for n in tables),
        block_setup="; ".join(f"block{n} = array{n}[rows[start]][column:]" for n in tables),
        body="; ".join(body),
    )


@kernel(UpdateRows, "cpu", layouts=layouts.rows_in_place)
def update_rows(program: CpuProgram, call: Call) -> None:
    scalars, gradient, tables = call.op.split(call.stored[: len(call.inputs)])
    code, dtype = emit(call.op.formula), tables[0].dtype
    source, constants = _update_source(code, len(scalars), dtype), constants_of(code, dtype)
    loop = jitted_loop(source, "update_runs", dtype, end_of_run, first_run, sum_run, prefetch)
    arrays = *(scalar.reshape(1) for scalar in scalars), *tables
    runs_ahead = min(-(-BYTES_AHEAD // max(tables[0][0].nbytes, 1)), 16)
    _launch_over_runs(program, loop, tuple(gradient), 1 + 2 * len(tables), runs_ahead, constants, *arrays)
