"""The loop over epochs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from nnjit.display.progress import Progress
from nnjit.errors import DivergenceError
from nnjit.nn.objective import Statistics, joined
from nnjit.training.callbacks import Callback
from nnjit.training.history import History
from nnjit.training.sources import Rows, Sources
from nnjit.training.trainer import Trainable, Trainer


@contextmanager
def fitting(subject: Trainable, is_on_group: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(setattr, subject, "_is_fitting", subject._is_fitting)
        subject._is_fitting = True
        if subject._group and subject._group.rank and not is_on_group:  # its checkpoints wait for nobody
            stack.callback(setattr, subject, "_group", subject._group)
            subject._group = None
        yield


@dataclass
class Fit:
    trainer: Trainer
    sources: Sources
    callbacks: Sequence[Callback]

    def run(self, epochs: int, verbose: bool) -> History:
        subject, directions = self.trainer.subject, dict(self.trainer.directions)
        if self.sources.validation:
            directions |= {f"val_{name}": direction for name, direction in self.trainer.validation_directions.items()}
        for callback in self.callbacks:
            callback._attach(subject, directions)
        history, subject.stop_training = History(), False
        for callback in self.callbacks:
            callback.on_train_begin()
        if isinstance(self.sources.validation, Rows):  # not batches, which may come only once, nor a group's share
            for callback in self.callbacks:
                callback._before_training(self._validate)
        self._begin()
        subject.history = history
        with Progress(epochs, self.sources.training.steps, verbose) as progress:
            for epoch in range(subject._epochs, subject._epochs + epochs):
                if self._stops():
                    break
                report = self._train(epoch, history, progress) | self._validate()
                subject._epochs += 1
                history._add(epoch, report)
                progress.finished_epoch(report)
                for callback in self.callbacks:
                    callback.on_epoch_end(epoch, dict(report))
        for callback in self.callbacks:
            callback.on_train_end()
        return history

    def _begin(self) -> None:
        training = self.sources.training
        self.trainer.begin(training.steps if isinstance(training, Rows) else None)

    def _stops(self) -> bool:
        return self.trainer.subject.stop_training

    def _train(self, epoch: int, history: History, progress: Progress) -> dict[str, float]:
        trainer, chunks, earlier = self.trainer, list[Statistics](), len(history.steps)
        listeners = [
            each for each in self.callbacks if getattr(each.on_step_end, "__func__", None) is not Callback.on_step_end
        ]
        period = trainer.batches_per_update if listeners or trainer.batches_per_update > 1 else None
        first, batches = 0, 0  # the chunks and batches since the last step ended

        def end_steps() -> None:
            trainer.end_steps(batches)
            for callback in self.callbacks:
                callback._after_steps()
            for callback in listeners:
                callback.on_step_end(trainer.steps - 1, trainer.report(joined(chunks[first:])))

        try:
            for chunk in self.sources.training.train(trainer, epoch, period):
                chunks.append(chunk)
                losses = trainer.batch_losses(chunk)
                history.steps += losses.tolist()
                progress.stepped(len(losses), losses.mean())
                if (batches := batches + len(losses)) % trainer.batches_per_update == 0:
                    end_steps()
                    first, batches = len(chunks), 0
                    if self._stops():
                        break
            if batches:
                end_steps()
        except DivergenceError as error:
            batch = len(history.steps) - earlier
            raise DivergenceError(f"Training diverged in epoch {epoch + 1}, batch {batch + 1}. {error}") from None
        return trainer.report(joined(chunks))

    def _validate(self) -> dict[str, float]:
        if (source := self.sources.validation) is None:
            return {}
        report = self.trainer.report(joined(list(source.evaluate(self.trainer))))
        return {f"val_{name}": value for name, value in report.items()}
