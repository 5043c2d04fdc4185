"""Weights in the forms that kernels read, made once for many runs and shared by the plans that read them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from nnjit.support.interruptions import Exclusive, fork_delayed

if TYPE_CHECKING:
    from nnjit.backends.device import Array, Program


class PreparedWeight(Exclusive):
    """An array, and the program that fills it."""

    def __init__(self, array: Array, program: Program) -> None:
        self.array, self._program = array, program
        self.wanted, self._held = 0, -1  # versions

    def update(self) -> None:
        if self._held != self.wanted:
            with self._changing, fork_delayed():
                if self._held != (version := self.wanted):
                    self._program.run()
                    self._held = version


class PreparedWeights:
    """Those of one net. Its owner must say when any of the weights behind them has changed."""

    def __init__(self) -> None:
        self._made: dict[Hashable, PreparedWeight] = {}

    @property
    def arrays(self) -> list[Array]:
        return [each.array for each in self._made.values()]

    def get(self, key: Hashable, make: Callable[[], PreparedWeight]) -> PreparedWeight:
        return self._made.get(key) or self._made.setdefault(key, make())

    def outdate(self) -> None:
        """Each is made again when a program next needs it."""
        for each in list(self._made.values()):
            each.wanted += 1

    def update(self) -> None:
        """Make them current now, for programs that compiled code will run."""
        for each in self._made.values():
            each.update()
