"""Which rank writes a file. This uses no collective call, since `save` may stand under `if rank == 0`."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from nnjit.distributed.messages import Messages

PATIENCE_SECONDS = 30  # how long a rank waits for rank 0 to write a file, before it does so itself


class Written(NamedTuple):
    """Rank 0's message about each file."""

    path: str
    fingerprint: object  # equal for equal models


class Files:
    """What this rank has heard of rank 0's files."""

    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self.fingerprints: dict[str, object] = {}  # by path
        self.unclaimed: list[Written] = []  # since the last meeting, and not yet asked for here

    def note(self, written: Written) -> None:
        self.fingerprints[written.path] = written.fingerprint
        self.unclaimed.append(written)

    def is_taken(self, wanted: Written) -> bool:
        """Whether rank 0 has put something else at that path."""
        return self.fingerprints.get(wanted.path, wanted.fingerprint) != wanted.fingerprint

    def wait_for(self, wanted: Written) -> bool:
        """Wait, and return whether rank 0 writes the file before it enters a collective call or leaves."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while wanted not in self.unclaimed:
            # To give up on a path that is taken means an error, which a rank 0 that is only slow must not cause.
            message = self._messages.peek(0, math.inf if self.is_taken(wanted) else deadline)
            if not isinstance(message, Written):
                return False
            self._messages.discard(0)
            self.note(message)
        del self.unclaimed[: self.unclaimed.index(wanted) + 1]
        return True
