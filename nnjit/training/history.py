"""What `fit` reports."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from nnjit.support.options import listed
from nnjit.training.inspection.curves import curves


class History(Mapping[str, list[float]]):
    """For each name, such as "loss" or "val_accuracy", one value an epoch.

    Training values are taken as the epoch goes, with dropout on; validation values at its end.

    Attributes:
        steps: the loss of each step.
        epochs: the number of each epoch, counted from 0 over all of the model's calls of `fit`.
    """

    def __init__(self) -> None:
        self.steps: list[float] = []
        self.epochs: list[int] = []
        self._epoch_ends: list[int] = []  # how many steps there had been
        self._values: dict[str, list[float]] = {}

    def _add(self, epoch: int, report: Mapping[str, float]) -> None:
        self.epochs.append(epoch)
        self._epoch_ends.append(len(self.steps))
        for name, value in report.items():
            self._values.setdefault(name, []).append(value)

    def _extend(self, later: History) -> None:
        """Append a later history. What only one of the two has, such as "val_loss", is NaN in the other's epochs."""
        for name in dict.fromkeys([*self, *later]):
            if name not in self._values:
                self._values[name] = [math.nan] * len(self.epochs)
            self._values[name] += later.get(name, [math.nan] * len(later.epochs))
        self._epoch_ends += [len(self.steps) + end for end in later._epoch_ends]
        self.epochs += later.epochs
        self.steps += later.steps

    def __getitem__(self, name: str) -> list[float]:
        if name not in self._values:
            raise KeyError(f"{name!r} was not recorded; the history has {listed(self) or 'no finished epoch'}.")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        last = ", ".join(f"{name}={values[-1]:.4g}" for name, values in self.items())
        return f"History({len(self.epochs)} epochs, {len(self.steps)} steps{', ' * bool(last)}{last})"

    def plot(self) -> Any:
        """A Matplotlib figure with a panel for the loss and for each metric."""
        return curves(self)
