"""The plans of one function, for one caller at a time."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from nnjit.compiler.engine import Runnable
from nnjit.compiler.workspace import Workspace

MOST_PLANS, TABLE_BYTES = 1024, 16 * 2**20


class Prepared(NamedTuple):
    plan: Runnable
    unflatten: Callable[[list[Any]], Any]  # from the plan's outputs to the function's result
    writes: bool  # whether it changes any variable
    can_diverge: bool


class PlanCache:
    """Plans by key. They share a workspace, so each costs only its tables and constants: usually a few kilobytes.

    It keeps up to `MOST_PLANS`, whose tables take no more than `TABLE_BYTES` or the workspace, whichever is larger.
    Beyond that it drops plans at random: dropping the least recently used would miss at every call of a long cycle.
    """

    def __init__(self) -> None:
        self._random = random.Random(0)
        self.clear()

    def clear(self) -> None:
        self.plans: dict[Hashable, Prepared] = {}
        self.workspace, self._nbytes = Workspace(), 0

    def add(self, key: Hashable, prepared: Prepared) -> None:
        self._nbytes += prepared.plan.nbytes
        while self.plans and (len(self.plans) >= MOST_PLANS or self._nbytes > max(TABLE_BYTES, self.workspace.nbytes)):
            self._nbytes -= self.plans.pop(self._random.choice(list(self.plans))).plan.nbytes
        self.plans[key] = prepared
