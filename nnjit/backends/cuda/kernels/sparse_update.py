"""Updating the rows of a table that a gradient has entries for. The threads of a run's first entry do all its work."""

import math
from typing import Any

from nnjit.backends import layouts
from nnjit.backends.cuda.kernels.grid import launch_over, split
from nnjit.backends.cuda.kernels.index import sorted_keys
from nnjit.backends.cuda.kernels.scalar import code_of, constants, generated, numbered
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import device_function, my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat
from nnjit.ops.sparse_update import RowNorms, SortEntries, UpdateRows
from nnjit.scalar.emit import Code

LANES = 32  # the most threads that share the norm of one row


@cuda.jit
def entries_by_keys(
    keys: Array, sources: Array, factors: Array, sorted_rows: Array, sorted_sources: Array, sorted_factors: Array
) -> None:
    for entry in my_share(keys.size):
        row, place = split(keys[entry], keys.size)
        sorted_rows[entry], sorted_sources[entry], sorted_factors[entry] = row, sources[place], factors[place]


@kernel(SortEntries, "cuda")
def portable_sort_entries(program: CudaProgram, call: Call) -> None:
    rows, sources, factors = call.inputs
    keys = sorted_keys(program, rows, call.op.length, wraps=False)
    launch_over(program, entries_by_keys, keys.size, keys, sources, factors, *call.outputs)


@device_function
def starts_run(rows: Array, entry: int, length: int) -> bool:
    return 0 <= rows[entry] < length and (entry == 0 or rows[entry] != rows[entry - 1])


@device_function
def sum_run(rows: Array, sources: Array, factors: Array, terms: Array, first: int, column: int) -> Any:
    total = terms.dtype.type(0)
    for entry in range(first, rows.size):
        if rows[entry] != rows[first]:
            break
        if 0 <= sources[entry] < terms.shape[0]:
            total += factors[entry] * terms[sources[entry], column]
    return total


@cuda.jit
def squares_of_runs(rows: Array, sources: Array, factors: Array, terms: Array, length: int, squares: Array) -> None:
    """`squares` has a column for each lane."""
    for element in my_share(squares.size):
        entry, lane = split(element, squares.shape[1])
        total = squares.dtype.type(0)
        if starts_run(rows, entry, length):
            for column in range(lane, terms.shape[1], squares.shape[1]):
                gradient = sum_run(rows, sources, factors, terms, entry, column)
                total += gradient * gradient
        squares[entry, lane] = total


@cuda.jit
def roots_of_sums(squares: Array, norms: Array) -> None:
    for entry in my_share(norms.size):
        total = norms.dtype.type(0)
        for lane in range(squares.shape[1]):
            total += squares[entry, lane]
        norms[entry] = math.sqrt(total)


@kernel(RowNorms, "cuda")
def portable_row_norms(program: CudaProgram, call: Call) -> None:
    terms, norms = call.inputs[-1], call.output
    squares = program.scratch((norms.size, min(terms.shape[1], LANES)), norms.dtype)
    launch_over(program, squares_of_runs, squares.size, *call.inputs, call.op.length, squares)
    launch_over(program, roots_of_sums, norms.size, squares, norms)


def _update_source(code: Code, shared: int) -> str:
    """The formula's inputs are the scalars, the gradient and then the tables."""
    scalars, tables = range(shared), range(shared + 1, shared + 1 + len(code.results))
    parameters = [
        *numbered("scalar{}", scalars),
        *numbered("table{}", tables),
        *numbered("c{}", range(len(code.constants))),
    ]
    lines = [
        f"def update_runs(rows, sources, factors, terms, length, {', '.join(parameters)}):",
        *(f"    x{n} = number(scalar{n}[0])" for n in scalars),
        "    for element in my_share(rows.size * terms.shape[1]):",
        "        entry, column = split(element, terms.shape[1])",
        "        if starts_run(rows, entry, length):",
        "            at = rows[entry] * terms.shape[1] + column",
        f"            x{shared} = sum_run(rows, sources, factors, terms, entry, column)",
        *(f"            x{n} = table{n}[at]" for n in tables),
        *(f"            {line}" for line in code.lines),
        *(f"            table{n}[at] = {result}" for n, result in zip(tables, code.results, strict=True)),
    ]
    return "\n".join(lines)


@kernel(UpdateRows, "cuda", layouts=layouts.rows_in_place)
def portable_update_rows(program: CudaProgram, call: Call) -> None:
    op, code = call.op, code_of(call.op.formula)
    scalars, gradient, tables = op.split(call.inputs)
    rows, terms, length = gradient[0], gradient[-1], tables[0].shape[op.axis]
    helpers = {"my_share": my_share, "split": split, "starts_run": starts_run, "sum_run": sum_run}
    update = generated(_update_source(code, len(scalars)), terms.dtype, **helpers)
    arguments = *gradient, length, *map(flat, (*scalars, *tables)), *constants(code, terms.dtype)
    launch_over(program, update, rows.size * terms.shape[1], *arguments)
