"""What `Model.fit` and `nj.fit` have in common: their options, and joining a group."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from nnjit.backends import notice
from nnjit.distributed.group import Group
from nnjit.errors import DataError
from nnjit.support.options import flag_or_level, whole_number
from nnjit.training.callbacks import Callback, as_callbacks
from nnjit.training.fit import Fit, fitting
from nnjit.training.history import History
from nnjit.training.parallel.coordinator import Coordinator, coordinating
from nnjit.training.parallel.fit import GroupFit
from nnjit.training.sources import Sources
from nnjit.training.trainer import Trainable, Trainer


@dataclass
class FitCall:
    """The checked options of one call. `stack` closes when the call ends."""

    stack: ExitStack
    coordinator: Coordinator | None
    epochs: int
    batch_size: int
    shuffle: bool
    callbacks: list[Callback]
    verbose: bool

    def start(self, trainer: Trainer, seed: int) -> int | None:
        """Start on every rank. Returns the seed to shuffle by, rank 0's on a group, or None for no shuffling."""
        seed = self.coordinator.start(trainer, seed) if self.coordinator else seed
        return seed if self.shuffle else None

    def run(self, trainer: Trainer, sources: Sources) -> History:
        parts = trainer, sources, self.callbacks
        self.stack.enter_context(fitting(trainer.subject, self.coordinator is not None))
        return (GroupFit(*parts, self.coordinator) if self.coordinator else Fit(*parts)).run(self.epochs, self.verbose)


@contextmanager
def fit_call(
    subject: Trainable, epochs: Any, batch_size: Any, shuffle: Any, callbacks: Any, verbose: Any, group: Any
) -> Iterator[FitCall]:
    """Check the options and hold the subject's lock. On a group, an error on one rank ends the block on all."""
    if not isinstance(group, Group | None):
        raise DataError(f"`group` must be `nj.distributed.world()` or None, but got {group!r}.")
    with subject._changing, ExitStack() as stack:
        call = FitCall(
            stack,
            stack.enter_context(coordinating(group, subject)) if group and group.size > 1 else None,
            whole_number("epochs", epochs, least=0),
            whole_number("batch_size", batch_size),
            flag_or_level("shuffle", shuffle),
            as_callbacks(callbacks),
            flag_or_level("verbose", verbose) and not (group and group.rank),
        )
        stack.enter_context(notice.allowed(call.verbose))
        yield call
