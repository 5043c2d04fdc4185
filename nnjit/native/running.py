"""Running a plan from compiled code: a caller's rows go in, the stages run, and the results come out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import word_at
from nnjit.backends.cpu.relocation import Relocation
from nnjit.graph import Value
from nnjit.native.faults import Fault, fail
from nnjit.native.frozen import Frozen
from nnjit.native.memory import copy_numbers
from nnjit.native.operands import BOOL, INT64, KINDS, Operand, convert, float_at
from nnjit.native.stages import Stages, run_to_the_end, stages_of

ADDRESS, COUNT, KIND, ITEMSIZE = range(4)  # the columns of a table of inputs or outputs; COUNT is of one row
LOWEST, LENGTH = 2, 3  # and with ADDRESS and COUNT, those of the table of lookups


class Row(NamedTuple):
    """How a sample's inputs, or its outputs, lie end to end."""

    kind: int
    count: int  # type: ignore[assignment]

    @classmethod
    def of(cls, values: Sequence[Value]) -> Row:
        dtypes = [value.dtype for value in values]
        dtype = np.result_type(*([each for each in dtypes if each.kind == "f"] or dtypes))
        return cls(KINDS[dtype], sum(value.spec.with_batch(1).size for value in values))


class Runner(NamedTuple):
    """A plan for `rows` samples."""

    rows: int
    inputs: np.ndarray
    outputs: np.ndarray
    lookups: np.ndarray
    stages: Stages


def new_runner(frozen: Frozen, rows: int, specialize: bool = False) -> tuple[Runner, list[Relocation]]:
    """A runner, and the relocations of its tables. Its copies may share `frozen.shared` and `POOLS`."""
    plan, ranges = frozen.plan(rows, specialize)
    (inputs, results), count = plan.ends, len(frozen.graph.outputs)
    stages, relocations = stages_of(plan)

    def table(arrays: Sequence[np.ndarray], columns: Iterable[tuple[Any, ...]]) -> np.ndarray:
        words = np.array([(x.ctypes.data, *own) for x, own in zip(arrays, columns, strict=True)], np.int64)
        relocations.extend(Relocation(words, 4 * row + ADDRESS, x) for row, x in enumerate(arrays))
        return words.reshape(-1, 4)

    def ends(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return table(arrays, ((x.size // rows, KINDS[x.dtype], x.itemsize) for x in arrays))

    lookups = table(results[count:], ((x.size, *own[1:]) for x, own in zip(results[count:], ranges, strict=True)))
    return Runner(rows, ends(inputs), ends(results[:count]), lookups, stages), relocations


@njit
def fits(given: Operand, row: Row, argument: int, is_input: bool, fault: np.ndarray) -> bool:
    if given.count != row.count:
        return fail(fault, Fault.SIZE, argument, row.count, given.count)
    if given.kind != row.kind and not (is_input and row.kind == INT64 and given.kind >= BOOL):
        return fail(fault, Fault.DTYPE, argument, row.kind, given.kind)
    return True


@njit
def fill_inputs(inputs: np.ndarray, rows: int, x: Operand, first_row: int, argument: int, fault: np.ndarray) -> bool:
    """Fill some of a runner's inputs. Rows past the end of `x` repeat its last, so that padding has no bad index."""
    for row in range(rows):
        source, position = x.address + min(first_row + row, x.rows - 1) * x.row_step, 0
        for n in range(len(inputs)):
            count, kind, itemsize = inputs[n, COUNT], inputs[n, KIND], inputs[n, ITEMSIZE]
            target = inputs[n, ADDRESS] + row * count * itemsize
            if kind == x.kind and x.step == itemsize:
                copy_numbers(target, source + position * x.step, count * itemsize)
            else:
                for i in range(count):
                    element = source + (position + i) * x.step
                    convert(target + i * itemsize, kind, element, x.kind)
                    if kind >= BOOL and float_at(target + i * itemsize, kind) != float_at(element, x.kind):
                        return fail(fault, Fault.VALUE, argument, position + i, kind)
            position += count
    return True


@njit
def run(runner: Runner, out: Operand, first_row: int, fault: np.ndarray) -> bool:
    """Run the plan and copy out its results. Returns False on a fault.

    Kernels survive a bad index, so indices are checked after the run, when the computed ones are known too.
    """
    if not run_to_the_end(runner.stages, fault):
        return False
    for n in range(len(runner.lookups)):
        lowest, length = runner.lookups[n, LOWEST], runner.lookups[n, LENGTH]
        for i in range(runner.lookups[n, COUNT]):
            index = word_at(runner.lookups[n, ADDRESS] + 8 * i)
            if not lowest <= index < length:
                return fail(fault, Fault.INDEX, index, lowest, length)
    for row in range(min(runner.rows, out.rows - first_row)):
        target = out.address + (first_row + row) * out.row_step
        for n in range(len(runner.outputs)):
            count, kind, itemsize = runner.outputs[n, COUNT], runner.outputs[n, KIND], runner.outputs[n, ITEMSIZE]
            source = runner.outputs[n, ADDRESS] + row * count * itemsize
            if kind == out.kind and out.step == itemsize:
                copy_numbers(target, source, count * itemsize)
            else:
                for i in range(count):
                    convert(target + i * out.step, out.kind, source + i * itemsize, kind)
            target += count * out.step
    return True
