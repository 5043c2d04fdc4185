"""The loop over epochs, on a group."""

from __future__ import annotations

from dataclasses import dataclass

from nnjit.training.display.progress import Progress
from nnjit.training.fit import Fit
from nnjit.training.history import History
from nnjit.training.parallel import likeness
from nnjit.training.parallel.shards import shared
from nnjit.training.parallel.team import Team
from nnjit.training.sources import Sources


@dataclass
class GroupFit(Fit):
    team: Team

    def run(self, epochs: int, verbose: bool) -> History:
        team, (training, validation) = self.team, self.sources
        trained, validated = shared(training, team), shared(validation, team) if validation else None
        facts = self.trainer.facts() | likeness.of_settings(self.trainer.updaters)
        facts |= trained.facts | {"`epochs`": epochs, "whether they validate": bool(validated)}
        team.require_alike("the checks of `fit`", (validated.facts if validated else {}) | facts)
        self.sources = Sources(trained, validated)
        if team.group.rank:
            self.callbacks = [callback for callback in self.callbacks if not callback.rank_zero_only]
        return super().run(epochs, verbose)

    def _begin(self) -> None:
        self.team.begin()
        super()._begin()

    def _stops(self) -> bool:
        return self.team.stops()

    def _train(self, epoch: int, history: History, progress: Progress) -> dict[str, float]:
        report = super()._train(epoch, history, progress)
        self.team.follow_rank_zero()
        return report
