"""What a task reports, and what the tasks of a stage add up to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, TypeAlias


class Status(StrEnum):
    """In order of precedence: a stage has the first of these that any of its tasks has."""

    FAILED = "FAILED"
    OUT_OF_TIME = "OUT OF TIME"
    INTERRUPTED = "INTERRUPTED"
    PASSED = "passed"
    NOT_RUN = "not run"

    @property
    def is_fault(self) -> bool:
        return self not in (Status.PASSED, Status.NOT_RUN)


@dataclass(frozen=True)
class Outcome:
    status: Status
    text: str = ""  # what was found, what went wrong, or why it was not run
    value: Any = None  # what a task that passed has measured
    count: int | None = None  # how many things passed, for a task that checks several

    @property
    def passes(self) -> int:
        return int(self.status is Status.PASSED) if self.count is None else self.count


Task: TypeAlias = Callable[[], Outcome]
"""It is pickled, and called in another process. To raise is to fail."""


@dataclass
class StageResult:
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by the task's name
    seconds: float = 0

    @property
    def status(self) -> Status:
        return min((each.status for each in self.outcomes.values()), key=list(Status).index, default=Status.NOT_RUN)

    @property
    def faults(self) -> list[tuple[str, Outcome]]:
        """Failures come first."""
        faults = [(name, outcome) for name, outcome in self.outcomes.items() if outcome.status.is_fault]
        return sorted(faults, key=lambda fault: list(Status).index(fault[1].status))

    @property
    def values(self) -> dict[str, Any]:
        return {name: outcome.value for name, outcome in self.outcomes.items() if outcome.status is Status.PASSED}
