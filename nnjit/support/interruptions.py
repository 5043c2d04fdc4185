"""Keeping Ctrl-C and `fork` from landing in the middle of something."""

from __future__ import annotations

import functools
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, Self, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

FORK_PATIENCE = 30  # seconds; what a fork waits for may itself be waiting for the fork


@contextmanager
def ctrl_c_delayed(even_repeated: bool = False) -> Iterator[Callable[[], None]]:
    """Delay Ctrl-C until the block ends, or calls the function that this yields.

    A second Ctrl-C acts at once, unless `even_repeated`.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    pending: list[Any] = []

    def deliver() -> None:
        while pending:  # each, since the handler may be that of an outer block, which counts them
            handler(*pending.pop())

    def note(*arguments: Any) -> None:
        if not even_repeated:
            deliver()
        pending.append(arguments)

    signal.signal(signal.SIGINT, note)
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver()


_this_thread = threading.local()
_locks: weakref.WeakSet[Any] = weakref.WeakSet()  # one a thread, so only a fork ever contends for them
_registering = threading.RLock()


def fork_delayed() -> Any:
    """A context that a `fork` in another thread waits for, so the child inherits no half-made change or taken lock."""
    try:
        return _this_thread.lock
    except AttributeError:
        lock = threading.RLock()
        with _registering:
            _locks.add(lock)
        _this_thread.lock = lock
        return lock


def delays_fork(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`fork_delayed` around a whole function. One that may import needs it: a child could never finish the import."""

    @functools.wraps(function)
    def delaying(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with fork_delayed():
            return function(*args, **kwargs)

    return delaying


class Exclusive:
    """Something that one thread at a time may change, or see whole, by holding `_changing`."""

    _changing: threading.RLock

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        made._changing, _exclusives[id(made)] = threading.RLock(), made
        return made

    def _abandoned(self) -> None:
        """Replace the lock in a forked child, where the thread that held it is gone and would never release it."""
        self._changing = threading.RLock()


_exclusives: weakref.WeakValueDictionary[int, Exclusive] = weakref.WeakValueDictionary()


def _before_fork() -> None:
    taken = _this_thread.taken = []
    deadline = time.monotonic() + FORK_PATIENCE
    _registering.acquire()
    taken.append(_registering)
    taken.extend(lock for lock in list(_locks) if lock.acquire(timeout=max(0, deadline - time.monotonic())))


def _after_fork() -> None:
    while _this_thread.taken:
        _this_thread.taken.pop().release()


def _after_fork_in_child() -> None:
    _after_fork()
    for each in list(_exclusives.values()):
        if each._changing.acquire(blocking=False):
            each._changing.release()
        else:
            each._abandoned()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
