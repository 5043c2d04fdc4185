"""A model's side of `Model.fit`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnjit.data.columns import Column
from nnjit.data.examples import Checker, Examples
from nnjit.data.weighting import class_weights
from nnjit.errors import DivergenceError
from nnjit.nn.objective import Objective, Statistics
from nnjit.nn.updater import Updater
from nnjit.runtime.call import location_of
from nnjit.runtime.variables import Variable
from nnjit.training import divergence, tasks
from nnjit.training.accumulation import GradientSums, add_batch, update_from_sums
from nnjit.training.parallel import consistency
from nnjit.training.tasks import Task
from nnjit.training.trainer import Trainer

if TYPE_CHECKING:
    from nnjit.training.model import Model


class ModelTrainer(Trainer):
    """Trains a model. `checker` knows this data's columns, and becomes the model's once all checks have passed."""

    subject: Model

    def __init__(self, model: Model, checker: Checker, accumulate: int, class_weight: Any) -> None:
        runtime, state = model._runtime, model._runtime.state
        self.subject, self.runtime, self.checker, self.batches_per_update = model, runtime, checker, accumulate
        self.class_weights = class_weights(state.network, self.objective, class_weight)
        self.executor, self.entry, self.feeds = runtime.executor, state.entry, runtime.feeds
        self.directions = self.validation_directions = self.objective.directions
        self.layouts = tuple((name, location_of(weight).layout) for name, weight in state.weights.items())
        self._sums = GradientSums(state, accumulate) if accumulate > 1 else None

    @property
    def objective(self) -> Objective:
        """As of now: a callback may change the losses' weights."""
        return self.subject._required_objective()

    def explained(self, error: DivergenceError, examples: Examples[Column], rows: slice | np.ndarray) -> Exception:
        return divergence.explained(error, self.runtime, examples, rows)

    def expect(self, examples: Examples[Column]) -> None:
        """Size the batches and logs of the next feed for these rows. The validation data's feed is sized last."""
        outputs = self.checker.network.output_rows(self.checker.sizes(examples.inputs))
        self.logged_bytes = 2 * sum(row.nbytes for row in outputs)  # a metric's copies
        self.validation_batch = self.runtime.kind_of(examples).inference_batch

    def begin(self, batches: int | None) -> None:
        if self._sums and batches:
            self._sums.most_batches = min(self._sums.most_batches, batches)
        self.subject._checker = self.checker

    def training_task(self) -> Task:
        if self._sums:
            return self.runtime.training_task(add_batch, self._sums, self.layouts, self.class_weights)
        return self.runtime.training_task(tasks.train, self.layouts, self.class_weights)

    def validation_task(self) -> Task:
        return self.runtime.task(tasks.evaluate)

    def report(self, statistics: Statistics) -> dict[str, float]:
        return self.objective.report(statistics)

    def batch_losses(self, statistics: Statistics) -> np.ndarray:
        return self.objective.batch_losses(statistics)

    def end_steps(self, batches: int) -> None:
        if self._sums:
            state, sums = self.runtime.state, self._sums
            key = sums, sums.revision, state.updater.revision()
            self.executor.run(key, lambda: self.executor.trace(lambda: update_from_sums(state, sums), []), [])

    @property
    def steps(self) -> int:
        return self.runtime.state.steps

    @property
    def updaters(self) -> Sequence[Updater]:
        return [self.runtime.state.updater]

    @property
    def variables(self) -> Sequence[Variable]:
        return [self.runtime.state.key]

    def facts(self) -> consistency.Facts:
        options = {"`accumulate`": self.batches_per_update, "`class_weight`": self.class_weights}
        return consistency.of_model(self.runtime.state) | options

    def close(self) -> None:
        """Drop the plans over the gradient sums, which would keep those alive."""
        if self._sums:
            self.runtime.forget()
