"""Learning rates as functions of the step, which is 0 for the first update. They are computed on the device."""

from __future__ import annotations

import itertools
import math
from collections import abc
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnjit import scalar
from nnjit.errors import DataError
from nnjit.scalar import Formula, Scalar
from nnjit.scalar.probes import Counter
from nnjit.support.options import non_negative, positive, whole_number


class Schedule:
    """The base of the schedules. Calling one gives its rate at a step. Your own is a scalar function of the step."""

    def _rate(self, step: Scalar) -> Any:
        raise NotImplementedError

    @property
    def _formula(self) -> Formula:
        return Formula.trace(self._rate, 1, "schedule")

    def __call__(self, step: ArrayLike) -> Any:
        """The rate at a step, or at each of an array of steps."""
        if isinstance(step, Scalar):
            return self._rate(step)
        return self._formula.evaluate([np.asarray(step)], np.dtype(np.float64))[0][()]


Rate: TypeAlias = float | Schedule
RateLike: TypeAlias = Rate | abc.Callable[[Any], Any]


@dataclass(frozen=True)
class Step(Schedule):
    """lr * gamma ** (step // step_size)"""

    lr: float
    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        non_negative("lr", self.lr), whole_number("step_size", self.step_size), positive("gamma", self.gamma)

    def _rate(self, step: Scalar) -> Any:
        return self.lr * self.gamma ** np.floor(step / self.step_size)


@dataclass(frozen=True)
class LinearWarmup(Schedule):
    """lr * min(1, (step + 1) / steps), so that the first update already moves."""

    lr: float
    steps: int

    def __post_init__(self) -> None:
        non_negative("lr", self.lr), whole_number("steps", self.steps)

    def _rate(self, step: Scalar) -> Any:
        return self.lr * np.minimum(1, (step + 1) / self.steps)


@dataclass(frozen=True)
class Cosine(Schedule):
    """Half a cosine wave from `lr` down to `final` over `steps`, and `final` from then on."""

    lr: float
    steps: int
    final: float = 0.0

    def __post_init__(self) -> None:
        non_negative("lr", self.lr), whole_number("steps", self.steps), non_negative("final", self.final)

    def _rate(self, step: Scalar) -> Any:
        return self.final + (self.lr - self.final) * (1 + np.cos(math.pi * np.minimum(1, step / self.steps))) / 2


@dataclass(frozen=True)
class Sequence(Schedule):
    """Rates that take over from each other at the steps in `milestones`. Each counts its own steps from 0."""

    schedules: abc.Sequence[RateLike]
    milestones: abc.Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "schedules", tuple(as_rate("schedules", rate) for rate in self.schedules))
        object.__setattr__(self, "milestones", tuple(whole_number("milestones", step) for step in self.milestones))
        if len(self.milestones) != len(self.schedules) - 1 or any(
            a >= b for a, b in itertools.pairwise(self.milestones)
        ):
            raise DataError(
                f"{len(self.schedules)} schedules need a rising list of the steps at which all but the first start, "
                f"but `milestones` is {list(self.milestones)}."
            )

    def _rate(self, step: Scalar) -> Any:
        rate: Any = 0
        for start, schedule in zip((0, *self.milestones), self.schedules, strict=True):
            rate = scalar.where(step >= start, schedule(step - start) if callable(schedule) else schedule, rate)
        return rate


@dataclass(frozen=True)
class Traced(Schedule):
    """A user's scalar function of the step."""

    function: Formula

    def _rate(self, step: Scalar) -> Any:
        return self.function(step)

    def __repr__(self) -> str:
        return self.function.name


def as_rate(name: str, given: object) -> Rate:
    if isinstance(given, Schedule):
        return given
    if not callable(given):
        return non_negative(name, given)
    formula = scalar.trace(given, 1, None, Counter(0, first=0))
    if len(formula.results) != 1:
        raise DataError(f"A schedule must give one number, but `{formula.name}` gives {len(formula.results)}.")
    return Traced(formula)
