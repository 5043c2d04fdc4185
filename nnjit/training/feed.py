"""Running a task over a data set with no Python between the batches.

The plan fetches its own batch and logs its own results. The host writes which rows the next turns are to take, lets
the plan run for about 100 ms, and reads the log; between those bursts it sees Ctrl-C and shows progress.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from nnjit.backends.device import Array
from nnjit.backends.devices import open_device
from nnjit.backends.layouts import natural
from nnjit.compiler.engine import NativeEngine
from nnjit.compiler.place import Location
from nnjit.compiler.shelf import Shelf
from nnjit.graph import Graph, Node, Spec, Value, Ref, constant, scope
from nnjit.interruptions import fork_delayed
from nnjit.nn.network import row_of
from nnjit.nn.objective import SIZES, Statistics
from nnjit.ops.elementwise import update
from nnjit.ops.feed import Record, TakeBatch
from nnjit.training.columns import Column, Form
from nnjit.training.examples import Examples
from nnjit.training.state import State
from nnjit.training.tasks import Task

BURST_SECONDS, MOST_TURNS = 0.1, 4096
SMALL_BYTES = 8 * 2**20  # of a column that is cheaper to copy than to plan for, and of the rows of one burst
COPIED_ELEMENTS = 2**22  # at a time, so that a column is never converted whole


class Holding(NamedTuple):
    """How a column gets to the device.

    borrowed: on the CPU, whole and as it stands.
    copied: whole, into a small buffer that stays with the plans.
    indirect: on a GPU, whole, behind a pointer, so that any other data of its form shares the plans. It is
        copied there unless it lies there, and is let go afterwards.
    streamed: a burst's rows at a time.
    """

    way: Literal["borrowed", "copied", "indirect", "streamed"]
    form: Form
    capacity: int = 1  # in rows, where the plans depend on it
    address: int = 0

    @classmethod
    def of(cls, column: Column, device: str, room: int, is_small: bool) -> Holding:
        """`is_small` is about the whole data set: once one column ties a plan to this data, a copy saves nothing."""
        array, form, rows = column.array, column.form, len(column)
        if form.gpu:
            return cls("indirect", form)
        is_readable = array.dtype == form.row.dtype and array.flags.c_contiguous and array.flags.aligned
        if device == "cpu" and is_readable and not is_small:
            return cls("borrowed", form, rows, array.ctypes.data)
        if rows * form.row.nbytes <= min(SMALL_BYTES, room):
            return cls("copied", form, 1 << (rows - 1).bit_length())  # so that a growing data set keeps its plans
        return cls("indirect" if rows * form.row.nbytes <= room else "streamed", form)


@contextmanager
def feeding(state: State, shelf: Shelf, examples: Examples[Column]) -> Iterator[Feed]:
    gpu: Any = open_device(state.entry) if state.entry.startswith("cuda") else None
    room = gpu.free_bytes() // (1 + len(examples.flat)) if gpu else SMALL_BYTES
    is_small = all(len(column) * column.row.nbytes <= SMALL_BYTES for column in examples.flat)
    holdings = examples.map(lambda column: Holding.of(column, state.entry, room, is_small))
    feed = shelf.take(holdings, lambda: Feed(state, holdings))
    feed.load(examples.flat)
    yield feed
    feed.unload()
    shelf.put_back(holdings, feed)


class Feed:
    """A data set on the device, and the plans that run over it."""

    def __init__(self, state: State, holdings: Examples[Holding]) -> None:
        self.state, self.holdings = state, holdings
        self.columns: list[Column] = []
        self.resident: dict[int, Ref] = {}  # by the column's position
        self._uploaded: list[Array] = []
        self._loops = Shelf(kinds=6)
        for position, holding in enumerate(holdings.flat):
            spec = holding.form.arriving.with_shape((holding.capacity, *holding.form.row.shape))
            if holding.way != "streamed":
                self.resident[position] = self.variable(spec) if holding.way == "copied" else Ref("data", spec)
            if holding.way == "indirect":
                self._native.borrow(self.resident[position], state.entry, self._gpu.indirect(spec.nbytes))

    @property
    def _native(self) -> NativeEngine:
        assert isinstance(self.state.engine, NativeEngine)
        return self.state.engine

    @property
    def _gpu(self) -> Any:
        return open_device(self.state.entry)

    def variable(self, spec: Spec) -> Ref:
        variable = Ref("data", spec)
        self.state.engine.create(variable, Location(self.state.entry, natural(spec.ndim)), None)
        return variable

    def load(self, columns: list[Column]) -> None:
        self.columns = columns
        for position, variable in self.resident.items():
            column, way = columns[position], self.holdings.flat[position].way
            if way == "borrowed":
                self._native.borrow(variable, "cpu", _unowned(column.array))
            elif way == "indirect":
                array = column.array if column.gpu else self._upload(column)
                self._gpu.redirect(self._native.storage[variable].memory, array)
            else:
                for rows in column.chunks(COPIED_ELEMENTS):
                    self.state.engine.write(variable, column.take(rows), rows.start)

    def unload(self) -> None:
        self.columns, self._uploaded = [], []

    def _upload(self, column: Column) -> Array:
        array = self._gpu.empty((len(column), *column.row.shape), column.row.dtype)
        for rows in column.chunks(COPIED_ELEMENTS):
            self._gpu.write(array[rows], column.take(rows))
        self._uploaded.append(array)
        return array

    def run(
        self,
        task_for: Callable[[int], Task],
        order: np.ndarray,
        batch_size: int,
        most_turns: int = MOST_TURNS,
        burst: Callable[[int], AbstractContextManager[int]] = nullcontext,
    ) -> Iterator[Statistics]:
        """The results of each burst, over the rows in `order`.

        `task_for(batch size)` may change between bursts. Each runs within `burst(turns)`, which may give fewer.
        """
        done = 0
        while done < len(order):
            batch = min(batch_size, len(order) - done)
            key = task_for(batch), batch
            loop = self._loops.take(key, partial(Loop, self, *key))
            with burst(min(loop.pace, most_turns, (len(order) - done) // batch)) as turns:
                results = loop.run(self.columns, order[done : done + turns * batch].reshape(turns, batch))
            self._loops.put_back(key, loop)
            done += turns * batch
            yield results


def _unowned(array: np.ndarray) -> np.ndarray:
    """The same memory by its bare address, so that a feed on the shelf keeps no data set alive.

    The address is part of the feed's key: it runs again only over a live array that lies there.
    """
    memory = (ctypes.c_uint8 * array.nbytes).from_address(array.ctypes.data)
    return np.ctypeslib.as_array(memory).view(array.dtype)


class Loop:
    """The plan of one task and batch size over a feed."""

    def __init__(self, feed: Feed, task: Task, batch: int) -> None:
        state, holdings = feed.state, feed.holdings.flat
        streamed = {n: holding.form.row for n, holding in enumerate(holdings) if holding.way == "streamed"}
        # A row costs its number, what is streamed of it, and at worst a metric's copy of its output and target.
        row_bytes = 8 + sum(row.nbytes for row in (*streamed.values(), *2 * list(map(row_of, state.network.outputs))))
        self.engine, self.pace = state.engine, 1  # the turns that fill a burst
        self.turns = turns = max(1, min(MOST_TURNS, SMALL_BYTES // (batch * row_bytes)))
        self.turn, self.taken = feed.variable(Spec((), np.int64)), task.rows_taken(feed.holdings, batch)
        self.tables = {rows: feed.variable(Spec((turns, len(rows)), np.int64)) for rows in dict.fromkeys(self.taken)}
        self.windows = {
            n: feed.variable(row.with_shape((turns * len(self.taken[n]), *row.shape))) for n, row in streamed.items()
        }

        def fetch(position: int) -> Value:
            rows = self.taken[position]
            if position in self.windows:
                in_order = constant(np.arange(turns * len(rows)).reshape(turns, len(rows)))
                return TakeBatch()(self.windows[position](), in_order, turn)
            return holdings[position].form.adapt(TakeBatch()(feed.resident[position](), self.tables[rows](), turn))

        with scope("data", state.entry):
            turn = self.turn()
            values = feed.holdings.filled([fetch(position) for position in range(len(holdings))])
        results, effects = task.work(state, values)
        self.logs = {key: feed.variable(value.spec.with_shape((turns, *value.shape))) for key, value in results.items()}
        with scope("data", state.entry):
            records = [Node(Record(), [self.logs[key](), turn, value]) for key, value in results.items()]
            next_turn = update(lambda turn: turn + 1, [], [turn], name="next turn")
        self.plan = self.engine.plan(Graph([], [], [*effects, *records, next_turn]))

    def run(self, columns: list[Column], batches: np.ndarray) -> Statistics:
        started, (turns, batch) = time.perf_counter(), batches.shape
        self.engine.write(self.turn, np.asarray(0))
        numbers = {rows: batches[:, rows.start : rows.stop] for rows in self.tables}
        for rows, table in self.tables.items():
            self.engine.write(table, numbers[rows], 0)
        for position, window in self.windows.items():
            self.engine.write(window, columns[position].take(numbers[self.taken[position]].reshape(-1)), 0)
        with fork_delayed():
            self.plan.repeat(turns)
        logs = {key: self.engine.read(log, turns) for key, log in self.logs.items()}
        self.pace = max(1, min(self.turns, int(turns * BURST_SECONDS / max(time.perf_counter() - started, 1e-6))))
        return {key: log.reshape(-1, *log.shape[2:]) for key, log in logs.items()} | {SIZES: np.full(turns, batch)}
