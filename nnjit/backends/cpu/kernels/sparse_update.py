"""Updating the rows of a table that a gradient has entries for.

A row's gradient is summed where it is needed, once for its norm and once for its update. The terms are in the cache,
so that is quicker than to store it.
"""

import functools
from typing import Any

import numpy as np

from nnjit.backends import layouts
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.kernels.copy import clear
from nnjit.backends.cpu.kernels.index import prefetch_row
from nnjit.backends.cpu.kernels.sparse import add_weighted_rows
from nnjit.backends.cpu.maths import library
from nnjit.backends.cpu.program import BYTES_PER_NANOSECOND, CpuProgram, chunks
from nnjit.backends.device import ALIGNMENT
from nnjit.backends.registry import Call, kernel
from nnjit.ops.sparse_update import RowNorms, SortEntries, UpdateRows
from nnjit.scalar.emit import Code, emit

Entries = tuple[np.ndarray, np.ndarray, np.ndarray]
Gradient = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
Range = tuple[int, int]

DIGIT_BITS = 11  # at most, so that the counts and the ends of the buckets stay in the cache
PARTS_A_THREAD = 8
ENTRIES_AHEAD = 8  # how far the prefetching leads


@njit
def radix_sort(
    entries: Entries, length: int, bits: tuple[int, int, int], keys: np.ndarray, counts: np.ndarray, output: Entries
) -> None:
    """A key is an entry's row and then its place. `bits` has the widths of a row, a place and a digit."""
    (rows, sources, factors), (row_bits, place_bits, digit_bits) = entries, bits
    current, spare, mask = keys[0], keys[1], (1 << digit_bits) - 1
    for place in range(len(rows)):
        current[place] = (rows[place] if 0 <= rows[place] < length else length) << place_bits | place
    for shift in range(place_bits, place_bits + row_bits, digit_bits):
        clear(counts)
        for place in range(len(rows)):
            counts[np.uint64(current[place] >> shift & mask)] += 1
        total = 0
        for digit in range(len(counts)):
            counts[digit], total = total, total + counts[digit]
        for place in range(len(rows)):
            bucket = np.uint64(current[place] >> shift & mask)
            spare[np.uint64(counts[bucket])] = current[place]
            counts[bucket] += 1
        current, spare = spare, current
    for k in range(len(rows)):
        origin = np.uint64(current[k] & (1 << place_bits) - 1)
        output[0][k], output[1][k], output[2][k] = current[k] >> place_bits, sources[origin], factors[origin]


@kernel(SortEntries, "cpu")
def sort_entries(program: CpuProgram, call: Call) -> None:
    count, row_bits = len(call.inputs[0]), max(call.op.length.bit_length(), 1)
    passes = -(-row_bits // DIGIT_BITS)
    digit_bits = -(-row_bits // passes)
    keys, counts = program.scratch((2, count), np.int64), program.scratch((1 << digit_bits,), np.int64)
    bits = row_bits, count.bit_length(), digit_bits
    program.launch(radix_sort, tuple(call.inputs), call.op.length, bits, keys, counts, tuple(call.outputs))


@njit
def starts_run(rows: np.ndarray, entry: int, length: int) -> bool:
    return 0 <= rows[entry] < length and (entry == 0 or rows[entry] != rows[entry - 1])


@njit
def sum_run(gradient: Gradient, first: int, total: np.ndarray) -> None:
    rows, sources, factors, terms = gradient
    stop = first + 1
    while stop < len(rows) and rows[stop] == rows[first]:
        stop += 1
    clear(total)
    add_weighted_rows(terms, sources[first:stop], factors[first:stop], total, total)


@njit(sums=True)
def norm_of(vector: np.ndarray) -> Any:
    squares = vector.dtype.type(0)
    for i in range(len(vector)):
        squares += vector[i] * vector[i]
    return np.sqrt(squares)


@njit
def norms_of_runs(gradient: Gradient, part: Range, total: np.ndarray, length: int, norms: np.ndarray) -> None:
    for entry in range(*part):
        norms[entry] = 0
        if starts_run(gradient[0], entry, length):
            sum_run(gradient, entry, total)
            norms[entry] = norm_of(total)


def _launch_over_runs(program: CpuProgram, loop: Any, gradient: Gradient, passes: int, *arguments: Any) -> None:
    """Each part of the entries takes the runs that start in it.

    The parts are dealt out in turn, since frequent rows tend to lie together, and padding lies at the end.
    """
    count, terms = len(gradient[0]), gradient[-1]
    threads = program.shard_count(passes * count * terms.shape[1] * terms.itemsize / BYTES_PER_NANOSECOND)
    parts = chunks(slice(0, count), max(-(-count // (threads * PARTS_A_THREAD)) if threads > 1 else count, 1))
    totals = program.scratch((threads, -(-terms.shape[1] // ALIGNMENT) * ALIGNMENT), terms.dtype)
    program.launch_shards(
        [(loop, gradient, (part.start, part.stop), total[: terms.shape[1]], *arguments) for part in parts[n::threads]]
        for n, total in enumerate(totals)
    )


@kernel(RowNorms, "cpu")
def row_norms(program: CpuProgram, call: Call) -> None:
    rows, sources, factors, terms = call.inputs
    _launch_over_runs(program, norms_of_runs, (rows, sources, factors, terms), 1, call.op.length, call.output)


TEMPLATE = """
def update_runs(gradient, part, total, constants, {arrays}):
    rows, length = gradient[0], len({first_table})
    {setup}
    for entry in range(*part):
        ahead = entry + ENTRIES_AHEAD
        if ahead < len(rows) and starts_run(rows, ahead, length):
            {prefetches}
        if starts_run(rows, entry, length):
            sum_run(gradient, entry, total)
            {row_setup}
            for i in range(len(total)):
                {body}
"""


def _update_source(code: Code, shared: int) -> str:
    """The formula's inputs are the scalars, the gradient and then the tables."""
    scalars, tables = range(shared), range(shared + 1, shared + 1 + len(code.results))
    setup = [f"c{n} = constants[{n}]" for n in range(len(code.constants))]
    setup += [f"x{n} = number(array{n}[0])" for n in scalars]
    body = [f"x{shared} = total[i]", *(f"x{n} = row{n}[i]" for n in tables), *code.lines]
    body += [f"row{n}[i] = {result}" for n, result in zip(tables, code.results, strict=True)]
    return TEMPLATE.format(
        arrays=", ".join(f"array{n}" for n in (*scalars, *tables)),
        first_table=f"array{tables[0]}",
        setup="; ".join(setup),
        prefetches="; ".join(f"prefetch_row(array{n}, rows[ahead])" for n in tables),
        row_setup="; ".join(f"row{n} = array{n}[rows[entry]]" for n in tables),
        body="; ".join(body),
    )


@functools.cache
def _jitted(source: str, dtype: np.dtype) -> Any:
    helpers = {"starts_run": starts_run, "sum_run": sum_run, "prefetch_row": prefetch_row}
    namespace: dict[str, Any] = library(dtype) | helpers | {"__name__": __name__, "ENTRIES_AHEAD": ENTRIES_AHEAD}
    exec(source, namespace)
    loop = njit(namespace["update_runs"])
    loop.skips_overlap_checks = True
    return loop


@kernel(UpdateRows, "cpu", layouts=layouts.rows_in_place)
def update_rows(program: CpuProgram, call: Call) -> None:
    scalars, gradient, tables = call.op.split(call.stored[: len(call.inputs)])
    code, dtype = emit(call.op.formula), tables[0].dtype
    with np.errstate(over="ignore"):
        constants = np.array(code.constants, dtype)
    loop = _jitted(_update_source(code, len(scalars)), dtype)
    arrays = *(scalar.reshape(1) for scalar in scalars), *tables
    _launch_over_runs(program, loop, tuple(gradient), 1 + 2 * len(tables), constants, *arrays)
