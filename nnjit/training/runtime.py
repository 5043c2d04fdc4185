"""A model on its devices: its state, its optimizer's, and its plans. It takes data that has been checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nnjit.backends import host_memory
from nnjit.compiler.shelf import Shelf
from nnjit.errors import DataError
from nnjit.graph import Graph, placeholder
from nnjit.interruptions import fork_delayed
from nnjit.nn.objective import SIZES, Objective, Statistics, joined
from nnjit.nn.optim import Optimizer
from nnjit.options import listed
from nnjit.training.columns import Column
from nnjit.training.examples import Examples
from nnjit.training.plans import run_once
from nnjit.training.state import State
from nnjit.training.tasks import Activate, Observed, Score, Task, Train, WeightGradient
from nnjit.training.updater import Updater

ACTIVATION_BYTES = {"cpu": 4 * 2**20, "cuda": 128 * 2**20}  # of the largest layer's output in a default batch


class Runtime:
    def __init__(self, state: State, optimizer: Optimizer) -> None:
        self.state, self.updater = state, Updater(state, optimizer)
        self.shelf = Shelf(kinds=16)
        self.observed: dict[Observed, np.ndarray] = {}  # by the last backward pass, for `apply_gradients`
        fitting = ACTIVATION_BYTES["cuda" if state.entry.startswith("cuda") else "cpu"] // max(
            state.network.widest_row, 1
        )
        self.inference_batch = min(4096, 1 << max(fitting.bit_length() - 1, 0))

    def run(self, task: Task, examples: Examples[Column], rows: slice = slice(None)) -> dict[Any, np.ndarray]:
        return run_once(self.state, self.shelf, task, examples, rows)

    def _batches(self, rows: int, batch_size: int | None) -> Iterator[slice]:
        size = batch_size or self.inference_batch
        return (slice(start, min(start + size, rows)) for start in range(0, rows, size))

    def activate(self, task: Activate, examples: Examples[Column], batch_size: int | None) -> dict[int, np.ndarray]:
        rows = examples.rows
        if rows <= (batch_size or self.inference_batch):
            return self.run(task, examples)
        whole: dict[int, np.ndarray] = {}
        for part in self._batches(rows, batch_size):
            for position, array in self.run(task, examples, part).items():
                if position not in whole:
                    host_memory.require(rows * array[:1].nbytes, "The result")
                    whole[position] = np.empty((rows, *array.shape[1:]), array.dtype)
                whole[position][part] = array
        return whole

    def score(self, objective: Objective, examples: Examples[Column]) -> Statistics:
        parts = self._batches(examples.rows, None)
        return joined([self.run(Score(objective), examples, part) | _sized(part.stop - part.start) for part in parts])

    def training_task(self, objective: Objective) -> Train:
        self._require_trainable()
        self.observed = {}
        return Train(objective, self.updater, self.updater.prepare())

    def train(self, objective: Objective, examples: Examples[Column]) -> Statistics:
        with fork_delayed():
            statistics = self.run(self.training_task(objective), examples)
        self.updater.check_health()
        return statistics | _sized(examples.rows)

    def gradients(self, task: Task, examples: Examples[Column]) -> tuple[dict[Any, np.ndarray], dict[str, np.ndarray]]:
        """All the task's results, and the weights' gradients among them."""
        results = self.run(task, examples)
        if observed := {key: array for key, array in results.items() if isinstance(key, Observed)}:
            self.observed = observed
        by_weight = {key.name: array for key, array in results.items() if isinstance(key, WeightGradient)}
        return results | _sized(examples.rows), by_weight

    def apply_gradients(self, given: Mapping[str, Any]) -> None:
        self._require_trainable()
        state, arrays = self.state, self._checked_gradients(given)
        observed = {key: array for key, array in self.observed.items() if key.average.variable.path not in state.frozen}

        def prepare() -> Any:
            gradients = {name: placeholder(state.network.weights[name].spec) for name in arrays}
            statistics = [(key.average, placeholder(key.average.variable.spec)) for key in observed]
            inputs = [*gradients.values(), *(value for _, value in statistics)]
            return state.engine.plan(Graph(inputs, [], self.updater.effects(gradients, statistics)))

        key = (self.updater, self.updater.prepare(), *observed)
        plan = self.shelf.take(key, prepare)
        with fork_delayed():
            plan(*arrays.values(), *observed.values())
        self.shelf.put_back(key, plan)
        self.observed = {}
        self.updater.check_health()

    def _checked_gradients(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        state = self.state
        if not isinstance(given, Mapping):
            raise DataError(
                f"Expected a dict of gradients by name, as from `backward`, but got a {type(given).__name__}."
            )
        if unexpected := [name for name in given if name not in state.network.parameters]:
            raise DataError(
                f"There is nothing to train called {listed(unexpected)}; the names are {listed(state.trainable)}."
            )
        if missing := [name for name in state.trainable if name not in given]:
            raise DataError(f"There is no gradient for {listed(missing)}. To leave layers as they are, `freeze` them.")
        return {name: state.checked_like(name, given[name], "gradient", finite=False) for name in state.trainable}

    def _require_trainable(self) -> None:
        if not self.state.trainable:
            reason = (
                "every weight is frozen; `unfreeze` some" if self.state.network.parameters else "the net has no weights"
            )
            raise DataError(f"There is nothing to train: {reason}.")


def _sized(rows: int) -> Statistics:
    return {SIZES: np.array([rows])}
