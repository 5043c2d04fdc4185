"""One rank's side of a `fit` on a group."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnjit.distributed.group import Group
from nnjit.errors import DivergenceError
from nnjit.graph import Layout
from nnjit.interruptions import ctrl_c_delayed
from nnjit.nn.objective import BEGINS_STEP, SIZES, Objective, Statistics
from nnjit.ops.collective import Shard
from nnjit.training.parallel import likeness
from nnjit.training.parallel.likeness import Facts
from nnjit.training.tasks import TrainShard
from nnjit.training.updater import Updater

if TYPE_CHECKING:
    from nnjit.training.model import Model


class Counters(NamedTuple):
    """A model's state apart from its arrays."""

    seed: int
    steps: int
    epochs: int
    missed: dict[str, int]
    slots: list[tuple[str, str]]


@contextmanager
def teaming(group: Group, model: Model) -> Iterator[Team]:
    """However the block ends, it does so on every rank, and leaves them with one model."""
    with ctrl_c_delayed() as deliver_ctrl_c:
        team = Team(group, model, deliver_ctrl_c)
        try:
            with group._failing_together():
                team.seed, team.layouts = team.gather("the start of `fit`", (team.seed, team.layouts))[0]
                yield team
                team.gather("the end of `fit`")
        finally:
            if team.has_begun and not group._gone:
                team.follow_rank_zero()


class Team:
    def __init__(self, group: Group, model: Model, deliver_ctrl_c: Callable[[], None]) -> None:
        self.group, self.model, self.runtime = group, model, model._runtime
        self._deliver_ctrl_c = deliver_ctrl_c
        self.has_begun = False
        state = self.runtime.state
        # These two become rank 0's. Arrays travel as its weights lie, so between like devices nothing is copied.
        self.seed = model.seed
        self.layouts: dict[str, Layout] = {
            name: state.engine.locations[weight].layout for name, weight in state.network.weights.items()
        }
        self._described: tuple[object, Facts] = None, {}  # the updater's settings as last seen, and their facts

    def gather(self, meeting: str, content: Any = None) -> list[Any]:
        """Ctrl-C is taken only here, where the other ranks can be told."""
        self._deliver_ctrl_c()
        return self.group._gather(meeting, content)

    def require_alike(self, meeting: str, facts: Facts) -> None:
        likeness.require_alike(self.gather(meeting, facts))

    def begin(self) -> None:
        """Call it once nothing more can be refused on this rank."""
        self.gather("the first epoch")
        self.has_begun, self.model._group = True, self.group
        self.follow_rank_zero()

    def stops(self) -> bool:
        """What one rank asks for, all do."""
        stops = any(self.gather("a chance to stop", self.model.stop_training))
        self.model.stop_training |= stops
        return stops

    # Steps

    def task(self, objective: Objective, batch: int) -> TrainShard:
        step = self.runtime.training_task(objective)
        layouts = tuple(self.layouts[name] for name in self.runtime.state.trainable)
        return TrainShard(objective, step.updater, step.revision, Shard(self.group, batch), layouts)

    @contextmanager
    def burst(self, turns: int, batch: Facts | None = None) -> Iterator[int]:
        """For running a plan that is ready. Each rank's clock suggests its own `turns`, and this gives the least."""
        own = turns, self._changeable() | (batch or {})
        offers, facts = zip(*self.gather("a training step", own), strict=True)
        likeness.require_alike(facts)
        with self.group._or_abort():
            yield min(offers)

    def _changeable(self) -> Facts:
        """What a callback might change on one rank alone."""
        state, updater = self.runtime.state, self.runtime.updater
        if updater.settings is not self._described[0]:
            self._described = updater.settings, likeness.of_settings(self.runtime)
        return self._described[1] | {"the number of updates so far": state.steps}

    def pooled(self, own: Statistics, first_step: int) -> Iterator[Statistics]:
        """The results of a burst on all ranks, as far as its updates were made. If one was not, it then raises."""
        try:
            self.runtime.updater.check_health()
            divergence = None
        except DivergenceError as error:
            divergence = str(error)
        made = self.runtime.state.steps - first_step
        reports = self.gather("the end of a training step", (own, made, divergence))
        _, made, divergence = min(reports, key=lambda report: report[1])
        if made:
            yield _interleaved([report[0] for report in reports], Shard(self.group, int(own[SIZES][0])), made)
        if divergence:
            raise DivergenceError(divergence)

    # State

    def follow_rank_zero(self) -> None:
        """Take its weights, statistics, optimizer state and counters.

        All ranks get the same gradients, but devices and thread counts round an update differently.
        """
        model, runtime, state, group = self.model, self.runtime, self.runtime.state, self.group
        own = Counters(model.seed, state.steps, model._epochs, runtime.updater.missed, sorted(runtime.updater.slots))
        first: Counters = group._gather("the sharing of weights", own)[0]
        group._files.fingerprints.clear()  # the next save may replace any of those files
        with group._or_abort():
            if (own.missed, own.slots) != (first.missed, first.slots):
                runtime.updater = Updater(state, runtime.updater.optimizer)
                runtime.updater.missed = first.missed
            model._seed, model._epochs = first.seed, first.epochs
            state.engine.write(state.seed, np.asarray(first.seed))
            state.engine.write(state.step, np.asarray(first.steps))
            slots = [(name, runtime.updater.slot(name, slot, 0)) for name, slot in first.slots]
            for name, variable in *state.network.weights.items(), *slots:
                state.engine.edit(variable, self.layouts[name], group._broadcast)


def _interleaved(by_rank: list[Statistics], shard: Shard, steps: int) -> Statistics:
    """The first `steps` of a burst, with a batch for each shard, in the order of the rows."""
    if shard.is_whole:
        by_rank = by_rank[:1]
    ranks, turns, logs = range(len(by_rank)), len(by_rank[0][SIZES]), {}
    for key, log in by_rank[0].items():
        by_turn = np.concatenate([own[key].reshape(turns, -1, *log.shape[1:]) for own in by_rank], axis=1)
        logs[key] = by_turn[:steps].reshape(-1, *log.shape[1:])
    sizes, is_first = [len(shard.rows_of(rank)) for rank in ranks], [rank == 0 for rank in ranks]
    return logs | {SIZES: np.tile(sizes, steps), BEGINS_STEP: np.tile(is_first, steps)}
