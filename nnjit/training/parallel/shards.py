"""The sources of `fit`, shared out among the ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnjit.errors import DivergenceError
from nnjit.nn.objective import Statistics
from nnjit.training.batches import Batches
from nnjit.training.feed import Chunk, completed
from nnjit.training.parallel import consistency
from nnjit.training.parallel.consistency import Facts
from nnjit.training.parallel.coordinator import Coordinator
from nnjit.training.runtime import sized
from nnjit.training.sources import Rows, Source
from nnjit.training.trainer import Trainer


@dataclass
class SharedRows:
    rows: Rows
    coordinator: Coordinator

    @property
    def steps(self) -> int:
        return self.rows.steps

    @property
    def facts(self) -> Facts:
        feed, chosen = self.rows.feed, self.rows.chosen
        return consistency.of_data(feed.holdings.filled(feed.columns)) | {
            "`batch_size`": self.rows.batch_size,
            "`shuffle`": self.rows.shuffle_seed is not None,
            "the number of rows that `validation_split` leaves": None if chosen is None else int(chosen.sum()),
        }

    def train(self, trainer: Trainer, epoch: int, period: int | None) -> Iterator[Statistics]:
        rows, coordinator = self.rows, self.coordinator
        for chunk in rows.feed.run(coordinator.task, rows.order(epoch), rows.batch_size, period, coordinator.agreeing):
            yield from coordinator.pooled(chunk)

    def evaluate(self, trainer: Trainer) -> Iterator[Statistics]:
        group = self.coordinator.group
        numbers = np.array_split(self.rows.numbers(), group.size)[group.rank]
        own = list(self.rows.feed.run(lambda batch: trainer.validation_task(), numbers, trainer.validation_batch))
        return completed(chunk for chunks in self.coordinator.gather("validation", own) for chunk in chunks)


@dataclass
class SharedBatches:
    """An iterable of batches on a group. Every rank reads all of them."""

    batches: Batches
    coordinator: Coordinator

    @property
    def steps(self) -> int | None:
        return self.batches.steps

    @property
    def facts(self) -> Facts:
        return {f"the number of batches in `{self.batches.name}`": self.steps}

    def train(self, trainer: Trainer, epoch: int, period: int | None) -> Iterator[Statistics]:
        coordinator, runtime, goes_on = (
            self.coordinator,
            self.batches.runtime,
            f"whether `{self.batches.name}` has another batch",
        )
        for examples, for_report in self.batches.normalized():
            task, kind = coordinator.task(examples.rows), runtime.kind_of(examples)
            runtime.prepare(task, kind, examples.rows)  # an error in planning can still be told to the other ranks
            parts = zip(examples.flat, task.rows_taken(examples, examples.rows), strict=True)
            arrays = [column.take(slice(rows.start, rows.stop)) for column, rows in parts]
            with coordinator.agreeing(1, {goes_on: True} | consistency.of_data(examples)):
                try:
                    chunk = Chunk(for_report(runtime.run_arrays(task, kind, arrays) | sized(examples.rows)), 1, None)
                except DivergenceError as error:
                    chunk = Chunk({}, 0, str(error))
            yield from coordinator.pooled(chunk)
        with coordinator.agreeing(0, {goes_on: False}):  # in case another rank has more
            pass

    def evaluate(self, trainer: Trainer) -> Iterator[Statistics]:
        """Evaluate on the group: the ranks take whole batches round-robin."""
        group, own, facts = self.coordinator.group, {}, Facts()
        for number, examples in enumerate(self.batches.checked()):
            facts |= consistency.of_data(examples) if number == 0 else {}
            facts[f"the rows in batch {number} of `{self.batches.name}`"] = examples.rows
            if number % group.size == group.rank:
                own[number] = self.batches.runtime.evaluate(examples)
        self.coordinator.require_alike("validation", facts)
        scores = {
            number: score for theirs in self.coordinator.gather("validation", own) for number, score in theirs.items()
        }
        return (scores[number] for number in sorted(scores))


def shared(source: Source, coordinator: Coordinator) -> SharedRows | SharedBatches:
    if isinstance(source, Rows):
        return SharedRows(source, coordinator)
    assert isinstance(source, Batches)
    return SharedBatches(source, coordinator)
