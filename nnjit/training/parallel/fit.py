"""The loop over epochs, on a group."""

from __future__ import annotations

from dataclasses import dataclass

from nnjit.display.progress import Progress
from nnjit.training.fit import Fit
from nnjit.training.history import History
from nnjit.training.parallel import consistency
from nnjit.training.parallel.coordinator import Coordinator
from nnjit.training.parallel.shards import shared
from nnjit.training.sources import Sources


@dataclass
class GroupFit(Fit):
    coordinator: Coordinator

    def run(self, epochs: int, verbose: bool) -> History:
        coordinator, (training, validation) = self.coordinator, self.sources
        trained, validated = shared(training, coordinator), shared(validation, coordinator) if validation else None
        facts = self.trainer.facts() | consistency.of_settings(self.trainer.updaters)
        facts |= trained.facts | {"`epochs`": epochs, "whether they validate": bool(validated)}
        coordinator.require_alike("the checks of `fit`", (validated.facts if validated else {}) | facts)
        self.sources = Sources(trained, validated)
        if coordinator.group.rank:
            self.callbacks = [callback for callback in self.callbacks if not callback.rank_zero_only]
        return super().run(epochs, verbose)

    def _begin(self) -> None:
        self.coordinator.begin()
        super()._begin()

    def _stops(self) -> bool:
        return self.coordinator.stops()

    def _train(self, epoch: int, history: History, progress: Progress) -> dict[str, float]:
        report = super()._train(epoch, history, progress)
        self.coordinator.follow_rank_zero()
        return report
