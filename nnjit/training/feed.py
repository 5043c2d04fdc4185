"""Running a task over a data set with no Python between the batches.

The plan fetches its own batch and logs its own results. The host writes which rows the next steps are to take, lets
the plan run for about 100 ms, and reads the log; between those chunks it sees Ctrl-C and shows progress.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from nnjit.backends.device import Array
from nnjit.backends.devices import open_device
from nnjit.backends.layouts import natural
from nnjit.compiler.passes.place import Location
from nnjit.compiler.pool import ObjectPool
from nnjit.compiler.store import STORE
from nnjit.data.columns import Column, Form
from nnjit.data.examples import Examples
from nnjit.errors import DivergenceError
from nnjit.graph import Ref, Spec, Value, constant, scope
from nnjit.graph.state import frame_for
from nnjit.nn.objective import SIZES, Statistics
from nnjit.ops.feed import Record, TakeBatch
from nnjit.runtime.call import current_call
from nnjit.runtime.executor import COUNTER
from nnjit.runtime.variables import Variable
from nnjit.training.tasks import Task
from nnjit.training.trainer import Trainer
from nnjit.training.windows import GpuWindow, HostWindow

CHUNK_SECONDS, MOST_STEPS = 0.1, 4096
SMALL_BYTES = 8 * 2**20  # the largest column that is cheaper to copy than to plan for, and the most for a chunk's rows
COPIED_ELEMENTS = 2**22  # at a time, so that a column is never converted whole


class Chunk(NamedTuple):
    """The statistics of a chunk of steps. If one diverged, only the first `steps` count."""

    statistics: Statistics
    steps: int
    divergence: str | None


def completed(chunks: Iterable[Chunk]) -> Iterator[Statistics]:
    """The statistics of the steps that were made. After those, a divergence is raised."""
    for statistics, steps, divergence in chunks:
        if steps:
            run = len(statistics[SIZES])
            yield {key: log[: len(log) // run * steps] for key, log in statistics.items()}
        if divergence:
            raise DivergenceError(divergence)


class Holding(NamedTuple):
    """How a column gets to the device.

    borrowed: on the CPU, whole and as it stands.
    copied: whole, into a small buffer that stays with the plans.
    indirect: on a GPU, whole, behind a pointer, so that any other data of its form shares the plans. It is
        copied there unless it lies there, and is let go afterwards.
    streamed: a chunk's rows at a time. A GPU gets those of the next chunk while it runs this one.
    """

    way: Literal["borrowed", "copied", "indirect", "streamed"]
    form: Form
    capacity: int = 1  # in rows, where the plans depend on it
    address: int = 0

    @classmethod
    def of(cls, column: Column, device: str, room: int, is_small: bool) -> Holding:
        """Choose how to hold a column.

        `is_small` is about the whole data set: once one column ties a plan to this data, a copy saves nothing.
        """
        array, form, rows = column.array, column.form, len(column)
        if form.gpu:
            return cls("indirect", form)
        is_plain = isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned
        if device == "cpu" and is_plain and array.dtype == form.row.dtype and not is_small:
            return cls("borrowed", form, rows, array.ctypes.data)
        if rows * form.row.nbytes <= min(SMALL_BYTES, room):
            return cls("copied", form, 1 << (rows - 1).bit_length())  # so that a growing data set keeps its plans
        return cls("indirect" if rows * form.row.nbytes <= room else "streamed", form)


@contextmanager
def feeding(trainer: Trainer, examples: Examples[Column]) -> Iterator[Feed]:
    gpu: Any = open_device(trainer.entry) if trainer.entry.startswith("cuda") else None
    room = gpu.free_bytes() // (1 + len(examples.flat)) if gpu else SMALL_BYTES
    is_small = all(len(column) * column.row.nbytes <= SMALL_BYTES for column in examples.flat)
    holdings = examples.map(lambda column: Holding.of(column, trainer.entry, room, is_small))
    key = trainer.entry, holdings
    feed = trainer.feeds.take(key, lambda: Feed(trainer, holdings))
    feed.load(examples.flat)
    yield feed
    feed.unload()
    trainer.feeds.put_back(key, feed)


class Feed:
    """A data set on the device, and the plans that run over it."""

    def __init__(self, trainer: Trainer, holdings: Examples[Holding]) -> None:
        self.executor, self.device, self.logged_bytes = trainer.executor, trainer.entry, trainer.logged_bytes
        self.holdings = holdings
        self.columns: list[Column] = []
        self.resident: dict[int, Ref] = {}  # by the column's position
        self._uploaded: list[Array] = []
        self._buffers: list[Variable] = []
        self._loops = ObjectPool(kinds=6)
        for position, holding in enumerate(holdings.flat):
            spec = holding.form.arriving.with_shape((holding.capacity, *holding.form.row.shape))
            if holding.way != "streamed":
                self.resident[position] = self._buffer(spec) if holding.way == "copied" else Ref("data", spec)
            if holding.way == "indirect":
                STORE.borrow(self.resident[position], self.device, self._gpu.indirect(spec.nbytes))

    @property
    def _gpu(self) -> Any:
        return open_device(self.device)

    def variable(self, spec: Spec) -> Variable:
        return Variable._new("data", spec, Location(self.device, natural(spec.ndim)), None)

    def _buffer(self, spec: Spec) -> Ref:
        self._buffers.append(self.variable(spec))
        return self._buffers[-1]._ref

    def load(self, columns: list[Column]) -> None:
        self.columns = columns
        for position, variable in self.resident.items():
            column, way = columns[position], self.holdings.flat[position].way
            if way == "borrowed":
                STORE.borrow(variable, "cpu", _unowned(column.array))
            elif way == "indirect":
                array = column.array if column.gpu else self._upload(column)
                self._gpu.redirect(STORE.storage[variable].memory, array)
            else:
                for rows in column.chunks(COPIED_ELEMENTS):
                    STORE.write(variable, column.take(rows), rows.start)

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
        period: int | None = None,
        agreeing: Callable[[int], AbstractContextManager[int]] = nullcontext,
    ) -> Iterator[Chunk]:
        """Run steps over the rows in `order`, in chunks. One ends after every `period` steps, if not sooner.

        `task_for(batch size)` may change between chunks. Each runs within `agreeing(steps)`, which may give fewer.
        """

        def steps_from(row: int, batch: int, pace: int) -> int:
            until_period = period - row // batch_size % period if period else MOST_STEPS
            return min(pace, until_period, (len(order) - row) // batch)

        def batches(row: int, steps: int, batch: int) -> np.ndarray:
            return order[row : row + steps * batch].reshape(steps, batch)

        done, ready = 0, dict[StepLoop, int]()  # the loop that already holds the next steps' rows, and of how many
        while done < len(order):
            batch = min(batch_size, len(order) - done)
            key = task_for(batch), batch
            loop = self._loops.take(key, partial(StepLoop, self, *key))
            with agreeing(steps_from(done, batch, ready.get(loop) or loop.pace)) as steps:
                end = done + steps * batch
                ahead = steps_from(end, batch, loop.pace) if loop.reads_ahead else 0
                chunk = loop.run(self.columns, batches(done, steps, batch), loop in ready, batches(end, ahead, batch))
            self._loops.put_back(key, loop)
            done, ready = end, {loop: loop.steps_ahead} if loop.steps_ahead else {}
            yield chunk


def _unowned(array: np.ndarray) -> np.ndarray:
    """The same memory by its bare address, so that a feed in the pool keeps no data set alive.

    The address is part of the feed's key: it runs again only over a live array that lies there.
    """
    memory = (ctypes.c_uint8 * array.nbytes).from_address(array.ctypes.data)
    return np.ctypeslib.as_array(memory).view(array.dtype)


class StepLoop:
    """The plan of one task and batch size over a feed."""

    def __init__(self, feed: Feed, task: Task, batch: int) -> None:
        streamed = {n: holding.form.row for n, holding in enumerate(feed.holdings.flat) if holding.way == "streamed"}
        row_bytes = 8 + sum(row.nbytes for row in streamed.values()) + feed.logged_bytes  # 8 for its number
        self.executor, self.pace = feed.executor, 1  # the steps that fill a chunk
        self.capacity = steps = max(1, min(MOST_STEPS, SMALL_BYTES // (batch * row_bytes)))
        self.step, self.taken = feed.variable(COUNTER), task.rows_taken(feed.holdings, batch)
        self.tables = {rows: feed.variable(Spec((steps, len(rows)), np.int64)) for rows in dict.fromkeys(self.taken)}
        self.reads_ahead = bool(streamed) and feed.device != "cpu"
        specs = {n: row.with_shape((steps * len(self.taken[n]), *row.shape)) for n, row in streamed.items()}
        self.windows: dict[int, Any] = {
            n: GpuWindow(spec, feed.device) if self.reads_ahead else HostWindow(feed.variable(spec))
            for n, spec in specs.items()
        }
        self.steps_ahead = 0  # whose rows the last run read ahead
        self.logs: dict[Any, Variable] = {}
        traced = self.executor.trace(partial(self._one_step, feed, task), [], task.owner, task.shard)
        self.plan, self._can_diverge = self.executor.plan(traced), traced.can_diverge

    def _one_step(self, feed: Feed, task: Task) -> None:
        with scope("data", feed.device):
            batch = feed.holdings.filled([self._fetch(feed, position) for position in range(len(self.taken))])
        results, call = task.trace(batch), current_call("`fit`")
        call.settle_the_rest()  # which may yet find that this step has diverged
        with scope("data", feed.device):
            for key, value in results.items():
                log = self.logs[key] = feed.variable(value.spec.with_shape((self.capacity, *value.shape)))
                frame_for(log).write(log, Record()(log, self.step, value))
            call.overwrite(lambda step: [step + 1], [], [self.step], name="next step")

    def _fetch(self, feed: Feed, position: int) -> Value:
        rows = self.taken[position]
        if position in self.windows:
            in_order = constant(np.arange(self.capacity * len(rows)).reshape(self.capacity, len(rows)))
            return TakeBatch()(self.windows[position].value(), in_order, self.step)
        return feed.holdings.flat[position].form.adapt(
            TakeBatch()(feed.resident[position](), self.tables[rows], self.step)
        )

    def run(self, columns: list[Column], batches: np.ndarray, were_read: bool, following: np.ndarray) -> Chunk:
        """Run a step for each of the `batches` of row numbers, and meanwhile read the `following` ones ahead.

        `were_read` says that the last run read these ahead.
        """

        def rows_of(position: int, batches: np.ndarray) -> np.ndarray:
            taken = self.taken[position]
            return columns[position].take(batches[:, taken.start : taken.stop].reshape(-1))

        def read_ahead() -> None:
            self.steps_ahead = 0
            with suppress(Exception):  # these steps have been made; the next run reads those rows again, and raises
                for position, window in self.windows.items() if len(following) else ():
                    window.fill_ahead(rows_of(position, following))
                self.steps_ahead = len(following)

        started, (steps, batch) = time.perf_counter(), batches.shape
        STORE.write(self.step._ref, 0)
        for rows, table in self.tables.items():
            STORE.write(table._ref, batches[:, rows.start : rows.stop], 0)
        for position, window in self.windows.items():
            if were_read:
                window.advance()
            else:
                window.fill(rows_of(position, batches))
        divergence = self.executor.repeat(self.plan, steps, self._can_diverge, read_ahead)
        logs = {key: STORE.read(log._ref, steps) for key, log in self.logs.items()}
        self.pace = max(1, min(self.capacity, int(steps * CHUNK_SECONDS / max(time.perf_counter() - started, 1e-6))))
        statistics = {key: log.reshape(-1, *log.shape[2:]) for key, log in logs.items()}
        made = int(self.step.numpy()) if divergence else steps
        return Chunk(statistics | {SIZES: np.full(steps, batch)}, made, divergence)
