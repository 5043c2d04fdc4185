"""The loop over epochs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nnjit.errors import DivergenceError
from nnjit.nn.objective import Objective, joined
from nnjit.training.callbacks import Callback
from nnjit.training.display.progress import Progress
from nnjit.training.examples import Checker
from nnjit.training.history import History
from nnjit.training.sources import Sources

if TYPE_CHECKING:
    from nnjit.training.model import Model


@dataclass
class Fit:
    model: Model
    objective: Objective
    checker: Checker  # it knows the columns of this data, and becomes the model's once nothing more can be refused
    sources: Sources
    callbacks: Sequence[Callback]

    def run(self, epochs: int, verbose: bool) -> History:
        model, directions = self.model, self.objective.directions
        if self.sources.validation:
            directions |= {f"val_{name}": direction for name, direction in directions.items()}
        for callback in self.callbacks:
            callback._attach(model, directions)
        history, model.stop_training = History(), False
        for callback in self.callbacks:
            callback.on_train_begin()
        self._begin()
        model.history = history
        with Progress(epochs, self.sources.training.steps, verbose) as progress:
            for epoch in range(model._epochs, model._epochs + epochs):
                if self._stops():
                    break
                report = self._train(epoch, history, progress) | self._validate()
                model._epochs += 1
                history._add(epoch, report)
                progress.finished_epoch(report)
                for callback in self.callbacks:
                    callback.on_epoch_end(epoch, dict(report))
        for callback in self.callbacks:
            callback.on_train_end()
        return history

    def _begin(self) -> None:
        self.model._checker = self.checker

    def _stops(self) -> bool:
        return self.model.stop_training

    def _train(self, epoch: int, history: History, progress: Progress) -> dict[str, float]:
        runtime, bursts = self.model._runtime, []
        listeners = [
            each for each in self.callbacks if getattr(each.on_step_end, "__func__", None) is not Callback.on_step_end
        ]
        earlier = len(history.steps)
        try:
            for burst in self.sources.training.train(runtime, self.objective, epoch, stepwise=bool(listeners)):
                bursts.append(burst)
                losses = self.objective.batch_losses(burst)
                history.steps += losses.tolist()
                progress.stepped(len(losses), losses.mean())
                for callback in self.callbacks:
                    callback._after_steps()
                for callback in listeners:
                    callback.on_step_end(runtime.state.steps - 1, self.objective.report(burst))
                if self._stops():
                    break
        except DivergenceError as error:
            batch = len(history.steps) - earlier
            raise DivergenceError(f"Training diverged in epoch {epoch + 1}, batch {batch + 1}. {error}") from None
        return self.objective.report(joined(bursts))

    def _validate(self) -> dict[str, float]:
        if (source := self.sources.validation) is None:
            return {}
        report = self.objective.report(joined(list(source.score(self.model._runtime, self.objective))))
        return {f"val_{name}": value for name, value in report.items()}
