"""Where the batches of `fit` come from: arrays, or an iterable."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.random import default_rng

from nnjit.data.columns import Column
from nnjit.data.examples import Checker, Examples
from nnjit.data.weighting import WeightTally
from nnjit.errors import DataError, DivergenceError
from nnjit.nn.objective import SIZES, ClassWeights, Statistics
from nnjit.support.options import real_number
from nnjit.training.batches import Batches, may_be_batch
from nnjit.training.feed import Feed, completed, feeding
from nnjit.training.model_trainer import ModelTrainer
from nnjit.training.trainer import Trainer

SHUFFLING, SPLITTING = 1, 2  # streams of the model's seed


def shuffle_for_epoch(order: np.ndarray, seed: int, epoch: int) -> None:
    default_rng([seed, SHUFFLING, epoch]).shuffle(order)


class Source(Protocol):
    @property
    def steps(self) -> int | None:
        """The number of steps in an epoch, if that is known."""

    def train(self, trainer: Trainer, epoch: int, period: int | None) -> Iterator[Statistics]:
        """One epoch, in chunks of steps. One ends after every `period` steps, if not sooner."""

    def evaluate(self, trainer: Trainer) -> Iterator[Statistics]: ...


@dataclass
class Rows:
    """The rows of a feed, or those that `chosen` marks. Their numbers are held only while an epoch runs."""

    feed: Feed
    batch_size: int
    chosen: np.ndarray | None = None
    shuffle_seed: int | None = None

    @property
    def steps(self) -> int:
        rows = len(self.feed.columns[0]) if self.chosen is None else np.count_nonzero(self.chosen)
        return math.ceil(rows / self.batch_size)

    def numbers(self) -> np.ndarray:
        return np.arange(len(self.feed.columns[0])) if self.chosen is None else np.flatnonzero(self.chosen)

    def order(self, epoch: int) -> np.ndarray:
        order = self.numbers()
        if self.shuffle_seed is not None:
            shuffle_for_epoch(order, self.shuffle_seed, epoch)
        return order

    def train(self, trainer: Trainer, epoch: int, period: int | None) -> Iterator[Statistics]:
        feed, order, done = self.feed, self.order(epoch), 0
        try:
            for chunk in completed(feed.run(lambda batch: trainer.training_task(), order, self.batch_size, period)):
                done += chunk[SIZES].sum()
                yield chunk
        except DivergenceError as error:
            raise trainer.explained(
                error, feed.holdings.filled(feed.columns), order[done:][: self.batch_size]
            ) from None

    def evaluate(self, trainer: Trainer) -> Iterator[Statistics]:
        return completed(
            self.feed.run(lambda batch: trainer.validation_task(), self.numbers(), trainer.validation_batch)
        )


class Sources(NamedTuple):
    training: Source
    validation: Source | None


@dataclass
class Opener:
    """Checks the data that `Model.fit` was given, and holds it on the device until `stack` closes."""

    stack: ExitStack
    trainer: ModelTrainer
    epochs: int
    batch_size: int
    shuffle_seed: int | None

    @property
    def checker(self) -> Checker:
        return self.trainer.checker

    def open(self, x: Any, y: Any, sample_weight: Any, validation_data: Any, validation_split: float) -> Sources:
        share = real_number("validation_split", validation_split, least=0, most=1, exclusive=[1])
        if share and validation_data is not None:
            raise DataError("Pass either `validation_data` or `validation_split`, not both.")
        if y is None:
            if share or sample_weight is not None:
                raise DataError("`validation_split` and `sample_weight` need arrays `x` and `y`, not batches.")
            return Sources(self._batches(x, "x", self.trainer.class_weights), self._validation(validation_data))
        examples = self.checker.labelled(x, y, sample_weight)
        self.checker.remember_columns(examples)
        held_out = _held_out(examples.rows, share, self.shuffle_seed) if share else None
        kept = None if held_out is None else ~held_out
        tally = self._tally(examples, "the training data", self.trainer.class_weights, kept)
        if held_out is not None:
            self._tally(examples, "the rows that `validation_split` holds out", chosen=held_out)
        feed = self._feed(tally.normalized(examples))
        if held_out is None:
            return Sources(Rows(feed, self.batch_size, None, self.shuffle_seed), self._validation(validation_data))
        return Sources(Rows(feed, self.batch_size, kept, self.shuffle_seed), Rows(feed, self.batch_size, held_out))

    def _validation(self, data: Any) -> Source | None:
        if data is None:
            return None
        if not _is_one_batch(data, self.checker.network.lists_inputs):
            return self._batches(data, "validation_data")
        x, y, weights = (*data, None)[:3]
        examples = self.checker.labelled(x, y, weights, prefix="validation ")
        self._tally(examples, "`validation_data`")
        return Rows(self._feed(examples), self.batch_size)

    def _batches(self, given: Any, name: str, class_weights: ClassWeights | None = None) -> Batches:
        return Batches(given, name, self.epochs, self.checker, self.trainer.runtime, class_weights)

    def _tally(
        self,
        examples: Examples[Column],
        what: str,
        tables: ClassWeights | None = None,
        chosen: np.ndarray | None = None,
    ) -> WeightTally:
        tally = WeightTally(self.checker.network, self.trainer.objective, tables)
        tally.add(examples, chosen)
        tally.require_weight(what)
        return tally

    def _feed(self, examples: Examples[Column]) -> Feed:
        self.trainer.expect(examples)
        return self.stack.enter_context(feeding(self.trainer, examples))


def _held_out(rows: int, share: float, seed: int | None) -> np.ndarray:
    """A mask of the rows to validate on. Without a seed they are the last ones."""
    count = round(rows * share)
    if not 0 < count < rows:
        raise DataError(
            f"validation_split={share} of {rows} rows leaves {rows - count} to train and {count} to validate."
        )
    order = np.arange(rows) if seed is None else default_rng([seed, SPLITTING]).permutation(rows)
    mask = np.zeros(rows, bool)
    mask[order[-count:]] = True
    return mask


def _is_one_batch(data: Any, lists_inputs: bool) -> bool:
    """Whether it is (x, y) or (x, y, sample_weight), rather than two or three such batches."""
    if not may_be_batch(data):
        return False
    if not all(map(may_be_batch, data)) or (lists_inputs and not isinstance(data[0][0], Sequence)):
        return True
    first_input = data[0][0][0] if lists_inputs and data[0][0] else data[0][0]
    if isinstance(data, list) and isinstance(data[0], tuple):
        return False
    return not getattr(first_input, "shape", ())  # lists all the way down are taken as rows
