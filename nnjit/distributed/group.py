"""The ranks of a job, and how they keep in step.

Ranks meet in `_gather`, where each hears from every other: its contribution, or that it has failed or left. So one
that fails can always tell the rest, whichever meeting they go to next. MPI's own collectives carry no such news. They
run only straight after a meeting, inside `_or_abort`.
"""

from __future__ import annotations

import functools
import math
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np

from nnjit import errors
from nnjit.distributed import ending
from nnjit.distributed.files import Files, Written
from nnjit.distributed.messages import Messages
from nnjit.errors import RankError
from nnjit.support import launcher
from nnjit.support.extras import needed_for
from nnjit.support.streams import Forgiving

GRACE_SECONDS = 10  # how long a failed rank gives the others to finish, and rank 0 perhaps to save
POLL_SECONDS = 0.2  # how long a rank that is leaving listens to each of the others
OUTPUT_SECONDS = 0.5  # for `mpiexec` to pass on the last output, which an abort would cut off


class Contribution(NamedTuple):
    meeting: str
    content: Any


class Failure(NamedTuple):
    kind: type[BaseException]  # for the other ranks to raise
    summary: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        shared = (KeyboardInterrupt, *(getattr(errors, name) for name in errors.__all__))
        kind = next((kind for kind in type(error).__mro__ if kind in shared), RankError)
        summary = str(error) if isinstance(error, kind) else repr(error)
        return cls(kind, summary, "".join(traceback.format_exception(error)))

    def error(self, rank: int) -> BaseException:
        if self.kind is KeyboardInterrupt:
            return KeyboardInterrupt(f"on rank {rank}")
        error = self.kind(f"Rank {rank} failed: {self.summary}")
        error.add_note(f"\nOn rank {rank}:\n{self.trace.rstrip()}")
        return error


class Farewell(NamedTuple):
    has_failed: bool


class Group:
    """Processes that train one model together. `world()` gives it.

    Attributes:
        rank: the number of this process, from 0.
        size: how many there are.
    """

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._communicator = mpi, mpi.COMM_WORLD.Dup()  # so that no message of the user's meets ours
        self.rank: int = self._communicator.rank
        self.size: int = self._communicator.size
        self._messages, self._pid = Messages(self._communicator), os.getpid()
        self._files = Files(self._messages)
        self._gone: dict[int, Farewell] = {}
        self._all_know_of_failure = False

    def barrier(self) -> None:
        """Wait until every rank has come here. Raises `RankError` if one has ended instead."""
        self._gather("`barrier`")

    def __repr__(self) -> str:
        return f"<Group of {self.size}, seen from rank {self.rank}>"

    @property
    def _is_forked(self) -> bool:
        return os.getpid() != self._pid

    # Meetings

    def _gather(self, meeting: str, content: Any = None) -> list[Any]:
        """Every rank's `content`, by rank. `meeting` says where in the program this is."""
        messages = self._swap(Contribution(meeting, content))
        self._all_know_of_failure = True
        for rank, message in enumerate(messages):
            if isinstance(message, Failure):
                raise message.error(rank)
            if isinstance(message, Farewell):
                fate = "failed" if message.has_failed else "ended"
                raise RankError(f"Rank {rank} has {fate}, but rank {self.rank} waits for it at {meeting}.")
        for rank, message in enumerate(messages):
            if message.meeting != messages[0].meeting:
                raise RankError(
                    f"Rank 0 is at {messages[0].meeting}, but rank {rank} at {message.meeting}. Every rank must make "
                    "the same calls on a group, in the same order."
                )
        self._all_know_of_failure = False
        return [message.content for message in messages]

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """If this block raises on one rank, it does on all. Its last act must be a meeting."""
        self._all_know_of_failure = False
        try:
            yield
        except BaseException as error:
            if not self._all_know_of_failure:
                self._swap(Failure.of(error))
            raise

    def _swap(self, own: Any) -> list[Any]:
        if self._is_forked:
            raise RankError("A forked process is no rank, so it cannot use its parent's group.")
        with self._or_abort():
            self._messages.send(own)
            messages = [own if rank == self.rank else self._next_message(rank) for rank in range(self.size)]
            self._messages.flush()
        self._files.unclaimed.clear()
        return messages

    def _next_message(self, rank: int, deadline: float = math.inf) -> Any:
        while rank not in self._gone:
            if (message := self._messages.peek(rank, deadline)) is None:
                return None
            self._messages.discard(rank)
            if isinstance(message, Farewell):
                self._gone[rank] = message
            elif isinstance(message, Written):
                self._files.note(message)
            else:
                return message
        return self._gone[rank]

    # MPI's own collectives

    def _add_up(self, vector: np.ndarray) -> None:
        self._communicator.Allreduce(self._mpi.IN_PLACE, vector)

    def _broadcast(self, array: np.ndarray) -> None:
        self._communicator.Bcast(array)

    @contextmanager
    def _or_abort(self) -> Iterator[None]:
        """For a block that the other ranks cannot finish unless this one does."""
        try:
            yield
        except BaseException:
            traceback.print_exc(file=Forgiving(sys.stderr))
            self._abort()

    def _abort(self) -> NoReturn:
        print(f"Rank {self.rank} has failed, and ends the job.", file=Forgiving(sys.stderr))
        ending.flush_output()
        time.sleep(OUTPUT_SECONDS)
        self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)  # MPICH may return before `mpiexec` has acted

    # Files

    def _announce(self, written: Written) -> None:
        if self.rank == 0 and not self._is_forked:
            self._messages.send(written)

    def _rank_zero_writes(self, wanted: Written) -> bool:
        """Whether rank 0 writes this file, so that this rank need not. Blocks until that is known."""
        return self.rank > 0 and 0 not in self._gone and not self._is_forked and self._files.wait_for(wanted)

    # The end

    def _leave(self, has_failed: bool) -> None:
        """Tell the other ranks that this one has ended, and wait for them: MPI can shut down only on all at once."""
        if self._mpi.Is_finalized():
            return
        ending.flush_output()
        deadline = time.monotonic() + GRACE_SECONDS if has_failed else math.inf
        with self._or_abort():
            self._messages.send(Farewell(has_failed))
            while staying := [rank for rank in self._messages.others if rank not in self._gone]:
                if time.monotonic() > deadline:
                    self._abort()
                for rank in staying:  # in turn, since any of them may be waiting to get rid of a long message
                    self._next_message(rank, time.monotonic() + POLL_SECONDS)
            self._messages.flush()


@functools.cache
def world() -> Group:
    """All the processes that `mpiexec` started, or without it this one alone. Every rank must call it."""
    with needed_for("Training on a group", install="mpi4py mpich"):
        from mpi4py import MPI
    if MPI.COMM_WORLD.size == 1 < launcher.ranks():
        raise RankError(
            f"`mpiexec` started {launcher.ranks()} ranks, but MPI sees only this one. Use the `mpiexec` of the MPI "
            f"that mpi4py loaded, which is {MPI.get_vendor()[0]}."
        )
    group = Group(MPI)
    if group.size > 1:
        ending.watch().farewell = group._leave
    return group
