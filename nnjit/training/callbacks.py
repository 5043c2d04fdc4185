"""Callbacks: code that `fit` runs between epochs or steps."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nnjit.errors import DataError
from nnjit.io.saving.file import noting
from nnjit.support.files import require_writable
from nnjit.support.options import listed, non_negative, real_number, require_arguments, whole_number
from nnjit.training.checkpoints import PathPattern, holds_weights_of, note_of, score_to_beat
from nnjit.training.trainer import Trainable

HOOKS = ("on_train_begin", "on_step_end", "on_epoch_end", "on_train_end")


class Callback:
    """Override what you need. To end training, set `self.model.stop_training = True`.

    Epochs and steps count from 0, over all of a model's training. `logs` has the loss and the metrics by name.

    Attributes:
        model: the model, or in `nj.fit` the step.
        rank_zero_only: set it in a callback that prints, plots or writes files. In a `fit` with a group, the other
            ranks then leave it out.
    """

    model: Any
    rank_zero_only = False

    def on_train_begin(self) -> None:
        pass

    def on_step_end(self, step: int, logs: dict[str, float]) -> None:
        """With this overridden, `fit` returns to Python after every step, which slows a small net."""

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        pass

    def on_train_end(self) -> None:
        pass

    def _attach(self, model: Trainable, directions: Mapping[str, bool | None]) -> None:
        """Join a `fit`. `directions` has each name that will be in an epoch's logs, and whether higher is better."""
        self.model = model

    def _before_training(self, validate: Callable[[], dict[str, float]]) -> None:
        """Called after `on_train_begin`, where the validation data can be evaluated once more."""

    def _after_steps(self) -> None:
        """Called whenever `fit` is back in Python anyway, which is about every 100 ms."""


class Monitoring(Callback):
    def __init__(self, monitor: str | None, mode: str) -> None:
        if mode not in ("auto", "min", "max"):
            raise DataError(f"`mode` must be 'auto', 'min' or 'max', but got {mode!r}.")
        self.monitor, self.mode = monitor, mode

    def _attach(self, model: Trainable, directions: Mapping[str, bool | None]) -> None:
        self.model, name = model, type(self).__name__
        if self.monitor is None:
            return
        if self.monitor not in directions:
            needs_data = self.monitor.removeprefix("val_") in directions
            hint = f" Pass {model._validation_options} to `fit`." * needs_data
            reported = f"only {listed(directions)}" if directions else "nothing"
            raise DataError(f"{name} monitors {self.monitor!r}, but `fit` will report {reported}.{hint}")
        higher_is_better = directions[self.monitor] if self.mode == "auto" else self.mode == "max"
        if higher_is_better is None:
            raise DataError(f"{name} cannot tell whether {self.monitor!r} should rise; pass mode='min' or 'max'.")
        self._sign = 1 if higher_is_better else -1

    def _score(self, logs: Mapping[str, float]) -> float:
        """The monitored value, signed so that higher is better."""
        return self._sign * logs[str(self.monitor)]


class EarlyStopping(Monitoring):
    """Stop after `patience` epochs in a row that do not beat the best by more than `min_delta`.

    With `restore_best`, training ends on the best epoch's weights and statistics, by however little that was the
    best, and whether or not it stopped early.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 5,
        restore_best: bool = True,
        *,
        min_delta: float = 0.0,
        mode: str = "auto",
    ) -> None:
        super().__init__(monitor, mode)
        self.patience, self.restore_best = whole_number("patience", patience, least=0), restore_best
        self.min_delta = non_negative("min_delta", min_delta)
        self.on_train_begin()

    def on_train_begin(self) -> None:
        self.best_epoch: int | None = None
        self._best, self._to_beat, self._waited = -math.inf, -math.inf, 0
        self._weights: dict[Any, np.ndarray] | None = None

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        if (score := self._score(logs)) > self._best:
            self.best_epoch, self._best = epoch, score
            self._weights = self.model._learnt() if self.restore_best else None
        if score > self._to_beat:
            self._to_beat, self._waited = score + self.min_delta, 0
            return
        self._waited += 1
        if self._waited >= self.patience:
            self.model.stop_training = True

    def on_train_end(self) -> None:
        if self._weights is not None:
            self.model._return_to(self._weights)
        self._weights = None


class StopAt(Monitoring):
    """Stop after the first epoch in which `monitor` is as good as `target`."""

    def __init__(self, monitor: str, target: float, *, mode: str = "auto") -> None:
        super().__init__(monitor, mode)
        self.target = real_number("target", target)

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        if self._score(logs) >= self._sign * self.target:
            self.model.stop_training = True


class Checkpoint(Monitoring):
    """Save the model after each epoch, or with `monitor` after each best one.

    `path` may have fields, as in "m{epoch:02d}-{val_loss:.2f}", where epochs count from 1. A run that is resumed must
    beat the score in its earlier files.
    """

    rank_zero_only = True
    _best_of: Trainable | None = None

    def __init__(self, path: str | os.PathLike[str], *, monitor: str | None = None, mode: str = "auto") -> None:
        super().__init__(monitor, mode)
        self.path, self._best = os.fspath(path), -math.inf

    def _attach(self, model: Trainable, directions: Mapping[str, bool | None]) -> None:
        super()._attach(model, directions)
        self._names = list(directions)

    def on_train_begin(self) -> None:
        pattern = PathPattern(self.path, self._names)
        first = pattern.at(self.model._epochs, dict.fromkeys(self._names, 0.0))
        require_writable(first if first.parent.is_dir() else pattern.folder / first.name)
        self.model._require_savable(first)
        if self.monitor and not (self._best_of is self.model and any(pattern.existing())):
            self._best, self._best_of = score_to_beat(pattern, self.model, self.monitor, self._sign), self.model

    def _before_training(self, validate: Callable[[], dict[str, float]]) -> None:
        """A file that records no score, but has the model's weights, has the score that the model has now."""
        if self.monitor and self._best == -math.inf and holds_weights_of(Path(self.path), self.model):
            logs = validate()
            self._best = max(self._best, self._score(logs)) if self.monitor in logs else self._best

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        if self.monitor is None or self._score(logs) > self._best:
            pattern = PathPattern(self.path, self._names)
            if (path := pattern.at(epoch, logs)).parent != pattern.folder:
                path.parent.mkdir(parents=True, exist_ok=True)
            with noting(self.monitor and note_of(self.model, self.monitor, logs[self.monitor])):
                self.model._checkpoint(path)
            self._best = self._score(logs) if self.monitor else self._best


class AfterEpoch(Callback):
    def __init__(self, function: Callable[[int, dict[str, float]], object]) -> None:
        require_arguments(function, "A callback", "epoch", "logs")
        self.function = function

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        self.function(epoch, logs)


def as_callbacks(given: Any) -> list[Callback]:
    callbacks = []
    for each in given if isinstance(given, Iterable) else [] if given is None else [given]:
        if isinstance(each, type) or not (isinstance(each, Callback) or callable(each)):
            raise DataError(f"A callback must be a `Callback` object or a function of (epoch, logs), but got {each!r}.")
        callbacks.append(each if isinstance(each, Callback) else AfterEpoch(each))
        for name in dir(type(callbacks[-1])):
            if name.startswith("on_") and name not in HOOKS:
                raise DataError(f"`{type(each).__name__}.{name}` would never be called; the hooks are {listed(HOOKS)}.")
    return callbacks
