"""Data that comes as an iterable of batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from nnjit.data.columns import Column
from nnjit.data.examples import Checker, Examples
from nnjit.data.weighting import WeightTally
from nnjit.errors import DataError, DivergenceError
from nnjit.nn.objective import ClassWeights, Objective, Statistics
from nnjit.training.runtime import Runtime, sized
from nnjit.training.trainer import Trainer


class Previewable:
    """An iterable of batches that can be read ahead of training."""

    def preview(self) -> Iterable[Any] | None:
        """The rows of an epoch, as batches in any order, or None if nothing is gained by reading them."""
        raise NotImplementedError


class Batches:
    """An iterable of (x, y) or (x, y, sample_weight), or a function that gives one for each epoch."""

    def __init__(
        self,
        given: Any,
        name: str,
        epochs: int,
        checker: Checker,
        runtime: Runtime,
        class_weights: ClassWeights | None = None,
    ) -> None:
        self.given, self.name, self.checker, self.runtime = given, name, checker, runtime
        self._class_weights = class_weights
        if hasattr(given, "shape") or not (isinstance(given, Iterable) or callable(given)):
            raise DataError(
                f"Without targets, `{name}` must be an iterable of (x, y) batches, but it is a {type(given).__name__}."
            )
        if isinstance(given, Iterator) and epochs > 1:
            raise DataError(
                f"`{name}` is an iterator, so it would be empty after the first of {epochs} epochs. "
                "Pass a list, or a function that makes a new iterator."
            )
        self.steps: int | None = None
        with suppress(TypeError, NotImplementedError):  # a `DataLoader` over a stream has a `len` that raises
            self.steps = len(given)
        # With all at hand, a fault need not wait, and the mean weight is known from the start.
        self._whole: WeightTally | None = None
        preview = given.preview() if isinstance(given, Previewable) else None
        if preview is not None or isinstance(given, list | tuple | set | dict | str | bytes):
            self._whole = self._new_tally()
            for _ in self._tallied(given if preview is None else preview, self._whole):
                pass

    @property
    def _objective(self) -> Objective:
        assert self.runtime.state.objective is not None
        return self.runtime.state.objective

    def _new_tally(self) -> WeightTally:
        return WeightTally(self.checker.network, self._objective, self._class_weights)

    def _epoch(self) -> Iterable[Any]:
        return self.given if isinstance(self.given, Iterable) else self.given()

    def _tallied(self, batches: Iterable[Any], tally: WeightTally) -> Iterator[tuple[Examples[Column], list[float]]]:
        """Each batch, checked and added to `tally`, and its own mean weights."""
        number = -1
        for number, batch in enumerate(batches):
            if not may_be_batch(batch):
                raise DataError(
                    f"Without targets, `{self.name}` must give batches (x, y) or (x, y, sample_weight), but its "
                    f"item {number} is neither."
                )
            x, y, weights = (*batch, None)[:3]
            examples = self.checker.labelled(x, y, weights, prefix=f"batch {number} of {self.name}: ")
            self.checker.remember_columns(examples)
            yield examples, tally.add(examples)
        if number < 0:
            raise DataError(f"`{self.name}` gave no batches.")
        tally.require_weight(f"`{self.name}`")

    def checked(self) -> Iterator[Examples[Column]]:
        return (examples for examples, _ in self._tallied(self._epoch(), self._new_tally()))

    def normalized(self) -> Iterator[tuple[Examples[Column], Callable[[Statistics], Statistics]]]:
        """Each batch to train on, and what to apply to its statistics for a report.

        If the mean weight of all the batches is not known, that of the epoch so far stands in for it.
        """
        so_far = self._new_tally()
        for examples, own in self._tallied(self._epoch(), so_far):
            if self._whole:
                yield self._whole.normalized(examples), dict
            else:
                yield so_far.normalized(examples), partial(self._objective.rescaled, used=so_far.means, own=own)

    def train(self, trainer: Trainer, epoch: int, period: int | None) -> Iterator[Statistics]:
        for batch, for_report in self.normalized():
            try:
                statistics = self.runtime.run(trainer.training_task(), batch)
            except DivergenceError as error:
                raise trainer.explained(error, batch, slice(None)) from None
            yield for_report(statistics | sized(batch.rows))

    def evaluate(self, trainer: Trainer | None = None) -> Iterator[Statistics]:
        return map(self.runtime.evaluate, self.checked())


def may_be_batch(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) in (2, 3) and not np.isscalar(item[0])
