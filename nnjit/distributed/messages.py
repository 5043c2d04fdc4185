"""Sending Python objects between ranks. Unlike MPI's own, these waits yield the core and can time out."""

from __future__ import annotations

import math
import os
import pickle
import time
from typing import Any

EAGER_SECONDS, LONGEST_NAP = 0.002, 0.02


class Messages:
    """Messages from one rank arrive in the order in which it sent them."""

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self.others = [rank for rank in range(communicator.size) if rank != communicator.rank]
        self._sending: list[Any] = []
        self._unread: dict[int, Any] = {}

    def send(self, message: Any) -> None:
        """Send to every other rank, without waiting for any."""
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._sending = [request for request in self._sending if not request.Test()]
        self._sending += [self._communicator.Isend(content, rank) for rank in self.others]

    def flush(self) -> None:
        """Wait until all is sent. A long message moves only while its sender is inside MPI."""
        while self._sending:
            self._sending.pop().Wait()

    def peek(self, rank: int, deadline: float = math.inf) -> Any:
        """The next message from `rank`, which stays unread. None if `time.monotonic()` reaches `deadline` first."""
        started = time.monotonic()
        while rank not in self._unread:
            if message := self._communicator.improbe(rank):
                self._unread[rank] = message.recv()
            elif (now := time.monotonic()) > deadline:
                return None
            elif now - started > EAGER_SECONDS:
                time.sleep(min((now - started) / 10, LONGEST_NAP))
            elif hasattr(os, "sched_yield"):
                os.sched_yield()
        return self._unread[rank]

    def discard(self, rank: int) -> None:
        del self._unread[rank]
