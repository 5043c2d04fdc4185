"""What the epoch loop drives: a model, or a step that a user wrote."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnjit.compiler.pool import ObjectPool
from nnjit.data.columns import Column
from nnjit.data.examples import Examples
from nnjit.distributed.group import Group
from nnjit.errors import DivergenceError
from nnjit.graph import Layout
from nnjit.nn.objective import Statistics
from nnjit.nn.updater import Updater
from nnjit.runtime.executor import Executor
from nnjit.runtime.variables import Variable
from nnjit.support.interruptions import Exclusive
from nnjit.training.history import History
from nnjit.training.tasks import Task

if TYPE_CHECKING:
    from nnjit.training.parallel.consistency import Facts


class Trainable(Exclusive):
    """A model or a function, as `fit` and its callbacks see it.

    Attributes:
        history: that of the latest `fit`, even if it was interrupted.
        stop_training: a callback sets it to end `fit`.
    """

    history: History | None = None
    stop_training = False
    _group: Group | None = None  # the group that has trained it, so that all ranks hold the same state
    _is_fitting = False
    _continues: frozenset[str] = frozenset()  # other runs, whose best checkpoints it was given the weights of
    _validation_options = "`validation_data=` and `validation_step=`"  # for messages
    _seed: int
    _epochs: int

    def _abandoned(self) -> None:
        super()._abandoned()
        self._is_fitting = False

    def _checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write all that training needs to go on."""
        raise NotImplementedError

    def _require_savable(self, path: str | os.PathLike[str]) -> None:
        """Raise now if `_checkpoint` would, for what is to be saved."""

    def _learnt(self) -> dict[Any, np.ndarray]:
        """Copies of the weights, statistics and user's variables."""
        raise NotImplementedError

    def _return_to(self, learnt: dict[Any, np.ndarray]) -> None:
        raise NotImplementedError

    def _fingerprint(self) -> object:
        """Equal on two ranks if they would save the same. It leaves out the devices and threads."""
        raise NotImplementedError


class Trainer(ABC):
    """One call of `fit`.

    Attributes:
        entry: the device on which to keep the data.
        feeds: data sets, with the plans over them, that earlier calls have left.
        logged_bytes: the most that a task gives for each row of a batch.
        directions: each name in an epoch's report, and whether higher is better.
        layouts: in which gradients travel between ranks, by name. The default is row-major.
    """

    subject: Trainable
    executor: Executor
    entry: str
    feeds: ObjectPool
    validation_batch: int
    directions: dict[str, bool | None]
    validation_directions: dict[str, bool | None]
    logged_bytes = 0
    batches_per_update = 1
    layouts: tuple[tuple[str, Layout], ...] = ()

    @abstractmethod
    def training_task(self) -> Task:
        """The task of one training step, as of now: a callback may have changed what it depends on."""

    @abstractmethod
    def validation_task(self) -> Task: ...

    @abstractmethod
    def report(self, statistics: Statistics) -> dict[str, float]:
        """The logs of an epoch: the means over all its rows."""

    @abstractmethod
    def batch_losses(self, statistics: Statistics) -> np.ndarray: ...

    @abstractmethod
    def end_steps(self, batches: int) -> None:
        """Called after `batches` have run: `batches_per_update`, a multiple of that, or what was left of an epoch."""

    @property
    @abstractmethod
    def steps(self) -> int:
        """The number of steps in all of the subject's training."""

    @property
    @abstractmethod
    def updaters(self) -> Sequence[Updater]: ...

    @property
    @abstractmethod
    def variables(self) -> Sequence[Variable]:
        """All the state that is not the updaters'."""

    @abstractmethod
    def facts(self) -> Facts:
        """What must be alike on all ranks, apart from the data and the optimizers."""

    def explained(self, error: DivergenceError, examples: Examples[Column], rows: slice | np.ndarray) -> Exception:
        """The error to raise for a step on these rows that has diverged."""
        return error

    def begin(self, batches: int | None) -> None:  # noqa: B027 (a trainer need not)
        """Called once all checks have passed, before the first epoch. It has so many `batches`, if that is sure."""
