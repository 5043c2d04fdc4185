"""The sources of `fit`, shared out among the ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from nnjit.interruptions import fork_delayed
from nnjit.nn.objective import SIZES, Objective, Statistics
from nnjit.training.feed import MOST_TURNS
from nnjit.training.parallel import likeness
from nnjit.training.parallel.likeness import Facts
from nnjit.training.parallel.team import Team
from nnjit.training.plans import prepare
from nnjit.training.runtime import Runtime
from nnjit.training.sources import Batches, Rows, Source
from nnjit.training.tasks import Score


@dataclass
class SharedRows:
    rows: Rows
    team: Team

    @property
    def steps(self) -> int:
        return self.rows.steps

    @property
    def facts(self) -> Facts:
        feed, chosen = self.rows.feed, self.rows.chosen
        return likeness.of_data(feed.holdings.filled(feed.columns)) | {
            "`batch_size`": self.rows.batch_size,
            "`shuffle`": self.rows.shuffle_seed is not None,
            "the number of rows that `validation_split` leaves": None if chosen is None else int(chosen.sum()),
        }

    def train(self, runtime: Runtime, objective: Objective, epoch: int, stepwise: bool) -> Iterator[Statistics]:
        rows, team, steps = self.rows, self.team, runtime.state.steps
        task, turns = partial(team.task, objective), 1 if stepwise else MOST_TURNS
        for burst in rows.feed.run(task, rows.order(epoch), rows.batch_size, turns, team.burst):
            yield from team.pooled(burst, steps)
            steps = runtime.state.steps

    def score(self, runtime: Runtime, objective: Objective) -> Iterator[Statistics]:
        group = self.team.group
        numbers = np.array_split(self.rows.numbers(), group.size)[group.rank]
        own = list(self.rows.feed.run(lambda batch: Score(objective), numbers, runtime.inference_batch))
        return (burst for bursts in self.team.gather("validation", own) for burst in bursts)


@dataclass
class SharedBatches:
    """Every rank goes through all the batches."""

    batches: Batches
    team: Team

    @property
    def steps(self) -> int | None:
        return self.batches.steps

    @property
    def facts(self) -> Facts:
        return {f"the number of batches in `{self.batches.name}`": self.steps}

    def train(self, runtime: Runtime, objective: Objective, epoch: int, stepwise: bool) -> Iterator[Statistics]:
        team, goes_on = self.team, f"whether `{self.batches.name}` has another batch"
        for examples in self.batches.checked():
            task, steps = team.task(objective, examples.rows), runtime.state.steps
            key = task, examples.map(lambda column: column.form), examples.rows
            prepared = runtime.shelf.take(key, partial(prepare, runtime.state, *key))
            parts = zip(examples.flat, task.rows_taken(examples, examples.rows), strict=True)
            arrays = [column.take(slice(rows.start, rows.stop)) for column, rows in parts]
            with team.burst(1, {goes_on: True} | likeness.of_data(examples)), fork_delayed():
                own = dict(zip(prepared.results, prepared.plan(*arrays), strict=True))
            runtime.shelf.put_back(key, prepared)
            yield from team.pooled(own | {SIZES: np.array([examples.rows])}, steps)
        with team.burst(0, {goes_on: False}):  # in case another rank has more
            pass

    def score(self, runtime: Runtime, objective: Objective) -> Iterator[Statistics]:
        """The ranks take whole batches in turn."""
        group, own, facts = self.team.group, {}, Facts()
        for number, examples in enumerate(self.batches.checked()):
            facts |= likeness.of_data(examples) if number == 0 else {}
            facts[f"the rows in batch {number} of `{self.batches.name}`"] = examples.rows
            if number % group.size == group.rank:
                own[number] = runtime.score(objective, examples)
        self.team.require_alike("validation", facts)
        scores = {number: score for theirs in self.team.gather("validation", own) for number, score in theirs.items()}
        return (scores[number] for number in sorted(scores))


def shared(source: Source, team: Team) -> SharedRows | SharedBatches:
    if isinstance(source, Rows):
        return SharedRows(source, team)
    assert isinstance(source, Batches)
    return SharedBatches(source, team)
