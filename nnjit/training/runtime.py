"""Running a model's tasks on data that has been checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from nnjit.backends import host_memory
from nnjit.backends.device import Array
from nnjit.compiler.engine import Engine
from nnjit.compiler.pool import ObjectPool
from nnjit.data.columns import Column, Form
from nnjit.data.examples import Examples
from nnjit.graph import Value
from nnjit.nn.objective import SIZES, Objective, Statistics, joined
from nnjit.runtime.executor import Executor, Traced
from nnjit.runtime.variables import Buffer, Variable
from nnjit.training import tasks
from nnjit.training.prepared import PreparedNet, is_worth_preparing
from nnjit.training.state import State
from nnjit.training.tasks import NewBuffer, Setup, Task, WeightGradient
from nnjit.training.weights import checked_gradients

ACTIVATION_BYTES = {"cpu": 4 * 2**20, "cuda": 128 * 2**20}  # the most for the largest layer's output in a default batch
MOST_FEEDS = 8


@dataclass(frozen=True, eq=False)
class BatchKind:
    """The forms of a batch's columns. There is one object for each, which is much quicker to hash than they are."""

    forms: Examples[Form]
    inference_batch: int  # the most rows to run at once, unless the caller says


class Runtime:
    """A model's state, and the plans and data sets that are ready to run on it.

    Attributes:
        new_buffers: what the latest backward pass would have left in the buffers, for `apply_gradients`.
    """

    def __init__(self, state: State) -> None:
        engine, self.state = state.engine, state
        self._prepared = prepared = PreparedNet(state) if is_worth_preparing(state) else None
        self._prepared_inference = Task(PreparedNet.infer, prepared)

        def engine_for(traced: Traced) -> Engine:
            return prepared.engine if prepared and prepared in traced.owners else engine

        self.executor = Executor(engine_for, partial(_divergence, state.step), 0, state.home)
        self.feeds = ObjectPool(MOST_FEEDS)
        self._latest_training: Task | None = None  # making one costs a tenth of a small `train_step`
        self._setups: dict[frozenset[str], Setup] = {}
        self.new_buffers: dict[str, np.ndarray] = {}
        self._take_in_changes()
        # Each lasts as long as a plan or a screen has it.
        self._kinds = WeakValueDictionary[Examples[Form], BatchKind]()

    def task(self, function: Any, *options: Any) -> Task:
        """The task for a function that changes no weight."""
        return Task(function, self.setup, options)

    def prediction(self, is_to_run: bool = True) -> Task:
        """The task of `predict`: `inference`, or the same on weights that have been folded and packed."""
        return self._prepared_inference if self._prepared and self._prepared.is_ready(is_to_run) else self.inference

    def training_task(self, function: Any, *options: Any) -> Task:
        updater, task = self.state.updater, self._latest_training
        self.new_buffers, revision = {}, updater.revision()
        if not (task and task.revision == revision and task.function is function and task.options == options):
            updater.require_trainable()
            task = self._latest_training = Task(function, self.setup, options, revision)
        return task

    def freeze(self, frozen: frozenset[str]) -> None:
        self.state.updater.freeze(frozen)
        self._take_in_changes()

    def aim_at(self, objective: Objective | None) -> None:
        self.state.objective, self._setups = objective, {}
        self._take_in_changes()
        self.forget()

    def _take_in_changes(self) -> None:
        state, frozen = self.state, self.state.updater.frozen
        self.setup = self._setups.setdefault(frozen, Setup(state, frozen, state.objective))
        self.inference = self.task(tasks.infer, tuple(range(state.network.output_count)))
        self._latest_training = None

    def forget(self) -> None:
        """Drop every plan."""
        self.executor.forget()
        self._latest_training = None
        self.feeds = ObjectPool(MOST_FEEDS)

    def kind_of(self, examples: Examples[Column]) -> BatchKind:
        forms = examples.map(lambda column: column.form)
        return self._kinds.get(forms) or self._kinds.setdefault(forms, BatchKind(forms, self._inference_batch(forms)))

    def _inference_batch(self, forms: Examples[Form]) -> int:
        network, room = self.state.network, ACTIVATION_BYTES["cuda" if self.state.entry.startswith("cuda") else "cpu"]
        widest = network.widest_row_at(network.sizes_of([form.row.shape for form in forms.inputs]))
        return min(4096, 1 << max((room // max(widest, 1)).bit_length() - 1, 0))

    def trace(self, task: Task, forms: Examples[Form], batch: int) -> Traced:
        """Trace a task for a batch that the caller passes in."""

        def work(*inputs: Value) -> dict[Any, Value]:
            return task.trace(forms.filled(list(map(Form.adapt, forms.flat, inputs))))

        parts = zip(forms.flat, task.rows_taken(forms, batch), strict=True)
        specs = [form.arriving.with_shape((len(rows), *form.row.shape)) for form, rows in parts]
        return self.executor.trace(work, specs, shard=task.shard)

    def prepare(self, task: Task, kind: BatchKind, batch: int) -> None:
        self.executor.prepare((task, kind, batch), lambda: self.trace(task, kind.forms, batch))

    def run_arrays(
        self, task: Task, kind: BatchKind, arrays: Sequence[Array], targets: Sequence[Array] | None = None
    ) -> dict[Any, np.ndarray]:
        batch = task.shard.batch if task.shard else len(arrays[0])
        return self.executor.run((task, kind, batch), lambda: self.trace(task, kind.forms, batch), arrays, targets)

    def run(self, task: Task, examples: Examples[Column]) -> dict[Any, np.ndarray]:
        return self._run_part(task, self.kind_of(examples), examples, slice(None))

    def _run_part(self, task: Task, kind: BatchKind, examples: Examples[Column], rows: slice) -> dict[Any, np.ndarray]:
        return self.run_arrays(task, kind, [column.take(rows) for column in examples.flat])

    def batches(self, rows: int, size: int) -> Iterator[slice]:
        return (slice(start, min(start + size, rows)) for start in range(0, rows, size))

    def run_by_rows(self, task: Task, examples: Examples[Column], batch_size: int | None) -> dict[int, np.ndarray]:
        """Run a task a batch at a time, and join its results, which have a row for each row of the batch."""
        rows, kind = examples.rows, self.kind_of(examples)
        if rows <= (size := batch_size or kind.inference_batch):
            return self._run_part(task, kind, examples, slice(None))
        whole: dict[int, np.ndarray] = {}
        for part in self.batches(rows, size):
            for position, array in self._run_part(task, kind, examples, part).items():
                if position not in whole:
                    host_memory.require(rows * array[:1].nbytes, "The result")
                    whole[position] = np.empty((rows, *array.shape[1:]), array.dtype)
                whole[position][part] = array
        return whole

    def evaluate(self, examples: Examples[Column]) -> Statistics:
        task, kind = self.task(tasks.evaluate), self.kind_of(examples)
        parts = self.batches(examples.rows, kind.inference_batch)
        return joined([self._run_part(task, kind, examples, part) | sized(part.stop - part.start) for part in parts])

    def gradients(self, task: Task, examples: Examples[Column]) -> tuple[dict[Any, np.ndarray], dict[str, np.ndarray]]:
        """Run a task that differentiates. Returns all its results, and the weights' gradients by name."""
        results = self.run(task, examples)
        if new_buffers := {key.name: array for key, array in results.items() if isinstance(key, NewBuffer)}:
            self.new_buffers = new_buffers
        by_weight = {key.name: array for key, array in results.items() if isinstance(key, WeightGradient)}
        return results | sized(examples.rows), by_weight

    def apply_gradients(self, given: Mapping[str, Any]) -> None:
        state, updater = self.state, self.state.updater
        updater.require_trainable()
        arrays = checked_gradients(state.network, updater.trainable, given)
        arrays |= {name: array for name, array in self.new_buffers.items() if name not in updater.frozen}

        def update(*values: Value) -> None:
            by_name = dict(zip(arrays, values, strict=True))
            for name in arrays:
                if isinstance(buffer := state.weights[name], Buffer):
                    buffer.propose(by_name.pop(name))
            updater.update(by_name)

        trace = partial(self.executor.trace, update, [state.weights[name].spec for name in arrays])
        key, self.new_buffers = ("apply_gradients", updater.revision(), *arrays), {}
        self.executor.run(key, trace, list(arrays.values()))


def sized(rows: int) -> Statistics:
    return {SIZES: np.array([rows])}


def _divergence(step: Variable) -> str:
    return (
        f"The loss, a gradient or the update is not finite at step {int(step.numpy()) + 1}. That update was not made, "
        "so the model is as it was before it. Try a lower learning rate, `clip_norm=` in the optimizer, or "
        "standardised inputs."
    )
