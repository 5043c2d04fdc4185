"""Recording kernel calls as the table that `runner` runs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from nnjit.backends.cpu.assistant import compile_with_help
from nnjit.backends.cpu.compile import bind, bind_loaded, raise_failure
from nnjit.backends.cpu.relocation import Relocation, record_relocations
from nnjit.backends.cpu.runner import (
    BUDGET,
    JUMP,
    JUMP_IF,
    JUMP_UNLESS,
    POOL,
    RAISED,
    ROW,
    STOP,
    native,
    run_stages,
)
from nnjit.backends.device import Device, Program, Settings
from nnjit.backends.prepared import PreparedWeight
from nnjit.ops.jumps import Enter, Jump, Leave

Launch: TypeAlias = tuple[Any, ...]  # a kernel, then its arguments
Form: TypeAlias = Callable[["CpuProgram", np.ndarray, np.ndarray], None]  # records how a weight fills an array

SMALLEST_SHARD = 6000  # nanoseconds; less gains nothing over the handover and the cache misses
BYTES_PER_NANOSECOND = 16  # a rough rate for a kernel that streams through memory
CACHED_BYTES = 128 * 1024  # how much output to write before returning to it
MOST_ROWS = 2**20  # table rows that a loop runs between two checks for Ctrl-C

compiled_variants: set[Hashable] = set()


def streaming(*arrays: np.ndarray) -> float:
    """The cost, for `split`, of passing over these arrays once."""
    return sum(array.nbytes for array in arrays) / BYTES_PER_NANOSECOND


def chunks(part: slice, length: int) -> list[slice]:
    """`part` in pieces of at most `length`."""
    return [slice(start, min(start + length, part.stop)) for start in range(part.start, part.stop, length)]


def even_parts(length: int, most: int, multiple: int = 1) -> list[slice]:
    """`range(length)` in at most so many parts, and at least one, cut at multiples."""
    units = -(-length // multiple)
    count = max(1, min(most, units))
    cuts = [min(length, units * index // count * multiple) for index in range(count + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(cuts)]


def _owners(nested: Any) -> Iterator[object]:
    """The kernels, and the arrays that own the memory of the arguments."""
    for item in nested:
        if isinstance(item, tuple | list):
            yield from _owners(item)
        elif not isinstance(item, int | float | np.generic):
            yield item.base if isinstance(getattr(item, "base", None), np.ndarray) else item


def _is_table(owner: object) -> bool:
    """Whether it is a table that a kernel made for this program, and not device memory, which is plain bytes."""
    return isinstance(owner, np.ndarray) and owner.dtype != np.uint8


class CpuProgram(Program):
    def __init__(self, device: Device, settings: Settings) -> None:
        super().__init__(device, settings)
        self._stages: list[list[list[Launch]]] = []  # these keep the arrays alive
        self._cursor = np.zeros(5, np.int64).data  # a memoryview is quicker to index
        self._other_rows: dict[int, list[int]] = {}  # jumps and stops, by their places in the table
        self._predicates: dict[int, np.ndarray] = {}  # by the place of the jump
        self._blocks: list[tuple[int | None, list[list[int]]]] = []  # where each starts over, and its jumps out
        self._python: dict[int, Callable[[], None]] = {}  # by the place of the stop
        self._last_target = 0  # the last place that a jump may lead to, where a new stage must start
        self._prepared: list[PreparedWeight] = []
        self.variants: dict[Hashable, list[Launch]] = {}  # to compile but not to run; see `precompile`

    def launch(self, kernel: Any, *arguments: Any) -> None:
        """Record a call of an `@njit` kernel. Arguments are arrays, scalars, and tuples of arguments."""
        self.launch_shards([[(kernel, *arguments)]])

    def launch_shards(self, shards: Iterable[Iterable[Launch]]) -> None:
        """Record sequences of calls that may run at the same time as each other."""
        stage = [list(shard) for shard in shards]
        if len(stage) == 1 and self._stages and len(self._stages[-1]) == 1 and len(self._stages) > self._last_target:
            self._stages[-1][0] += stage[0]  # one row is quicker to run than two
        else:
            self._stages.append(stage)

    def can_prepare(self, weight: np.ndarray) -> bool:
        return weight.ctypes.data in self._weight_addresses

    @cached_property
    def _weight_addresses(self) -> set[int]:
        return {memory.ctypes.data for memory in self.steady_weights}

    def in_form(self, form: Form, weight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """An array that `form` fills from a weight: at each run, or if that `can_prepare` only after each change."""
        if not self.can_prepare(weight):
            form(self, weight, array := self.scratch(shape, weight.dtype))
            return array

        def make() -> PreparedWeight:
            array = self.device.empty(shape, weight.dtype)
            program = CpuProgram(self.device, replace(self.settings, prepared=None))  # or that would hold itself
            form(program, weight, array)
            program.finish()
            return PreparedWeight(array, program)

        assert self.settings.prepared
        key = form, weight.ctypes.data, weight.shape, weight.strides
        self._prepared.append(self.settings.prepared.get(key, make))
        return self._prepared[-1].array

    def call_python(self, function: Callable[[], None]) -> None:
        """Record a return to Python, which calls `function` and then resumes the program."""
        self._python[len(self._stages)] = function
        self._add_row(0, STOP)

    def jump(self, op: Jump, *predicate: np.ndarray) -> None:
        """Record the start of a block, a way out of it, or its end."""
        if isinstance(op, Enter):
            self._blocks.append((len(self._stages) if op.repeats else None, []))
        elif isinstance(op, Leave):
            self._predicates[len(self._stages)] = predicate[0]
            self._blocks[-1][1].append(self._add_row(predicate[0].ctypes.data, JUMP_IF if op.when else JUMP_UNLESS))
        else:
            start, ways_out = self._blocks.pop()
            if start is not None:
                self._add_row(0, JUMP, start)
            for row in ways_out:
                row[2] = len(self._stages)
        self._last_target = len(self._stages)

    def _add_row(self, address: int, kind: int, target: int = 0) -> list[int]:
        row = self._other_rows[len(self._stages)] = [address, kind, target]
        self._stages.append([])
        return row

    def shard_count(self, nanoseconds: float) -> int:
        return max(1, min(self.settings.threads, int(nanoseconds / SMALLEST_SHARD)))

    def split(self, length: int, nanoseconds: float, multiple: int = 1) -> list[slice]:
        """Even parts of `range(length)`, cut at multiples: one a thread, if the work is worth sharing.

        The parts depend only on the arguments and the thread count, so results repeat bit for bit.
        """
        return even_parts(length, self.shard_count(nanoseconds), multiple)

    @property
    def launches(self) -> list[Launch]:
        return [launch for stage in self._stages for shard in stage for launch in shard]

    def finish(self) -> None:
        if self._other_rows:
            self._add_row(0, STOP)
        bound = iter(self._bound_launches())
        words: list[int] = []
        shard_starts = []
        for shard in itertools.chain.from_iterable(self._stages):
            shard_starts.append(len(words))
            for entry, record in itertools.islice(bound, len(shard)):
                words += (entry, 8 * (2 + len(record)), *record)
            words.append(0)
        self._calls = np.array(words, np.int64)
        self._shards = self._calls.ctypes.data + 8 * np.array(shard_starts, np.int64)
        counts = np.array([len(stage) for stage in self._stages], np.int64)
        table = np.column_stack([self._shards.ctypes.data + 8 * (counts.cumsum() - counts), counts, 0 * counts])
        for place, row in self._other_rows.items():
            table[place] = row
        self.table = table
        self._rows, self.nbytes = len(table), self.nbytes + self._calls.nbytes
        self._helpers = int(counts.max(initial=1)) - 1
        self._run = native(run_stages, POOL.state, table, self._cursor.obj)
        # Whether or not this shape needs them, so that a larger one compiles nothing.
        POOL.grow(self.settings.threads - 1)

    def _bound_launches(self) -> list[tuple[int, list[int]]]:
        """The entry and the record of each launch, and after them those of the variants."""
        launches = [*self.launches, *itertools.chain.from_iterable(self.variants.values())]
        found = [bind_loaded(*launch) for launch in launches]
        if self.settings.threads > 1 and None in found:
            runner = run_stages, POOL.state, np.empty((0, 3), np.int64), self._cursor.obj
            compile_with_help([runner, *(launch for launch, bound in zip(launches, found, strict=True) if not bound)])
        bound = [each or bind(*launch) for launch, each in zip(launches, found, strict=True)]
        compiled_variants.update(self.variants)
        self.variants = {}
        return bound

    def relocations(self) -> Iterator[Relocation]:
        """Every address in the tables of a finished program that has not been stripped."""
        for place in range(self._rows):
            if (target := self._predicates.get(place) if place in self._other_rows else self._shards) is not None:
                yield Relocation(self.table, place * self.table.shape[1], target)
        word = 0
        for number, shard in enumerate(itertools.chain.from_iterable(self._stages)):
            yield Relocation(self._shards, number, self._calls)
            for _, *arguments in shard:
                yield from record_relocations(self._calls, word + 2, tuple(arguments))
                word += int(self._calls[word + 1]) // 8
            word += 1

    def strip(self) -> None:
        """Drop the recorded launches, which are many small views, and keep only the memory behind them alive."""
        self._kept_alive: dict[int, Any] = {id(each): each for each in _owners(self._stages)}
        self.nbytes += sum(each.nbytes for each in self._kept_alive.values() if _is_table(each))
        self._stages = []

    def run(self, repeats: int = 1) -> None:
        if self._helpers > POOL.helpers:  # after a fork
            POOL.grow(self._helpers)
        for weight in self._prepared:
            weight.update()
        if self._other_rows:
            for _ in range(repeats):
                self._run_in_chunks()
            return
        cursor = self._cursor
        cursor[ROW], cursor[BUDGET] = 0, repeats * self._rows
        self._run()
        if cursor[RAISED]:
            raise_failure(cursor[RAISED])

    def _run_in_chunks(self) -> None:
        """Run in chunks of iterations. Between them Python handles signals and makes the recorded Python calls."""
        cursor, last = self._cursor, self._rows - 1
        cursor[ROW], cursor[BUDGET] = 0, MOST_ROWS
        while cursor[ROW] != last:
            self._run()
            if cursor[RAISED]:
                raise_failure(cursor[RAISED])
            if function := self._python.get(cursor[ROW]):
                function()
                cursor[ROW] += 1
