"""The end of a rank's process. Left to MPI, the others would wait for ever for a rank that has failed."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import stat
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from nnjit.support import launcher
from nnjit.support.streams import Forgiving


class Watch:
    """Calls `farewell(has_failed)` as the process ends, once any traceback has been printed."""

    def __init__(self) -> None:
        self.farewell: Callable[[bool], None] = _die_if_failed
        self._pid = os.getpid()
        atexit.register(self._end)
        # Python tells nobody the status that it is about to exit with, so `sys.exit` has to.
        sys.exit = _exit

    def _end(self) -> None:
        if os.getpid() == self._pid:  # a forked child is no rank
            self.farewell(Exit.has_failed or hasattr(sys, "last_value"))


class Exit(SystemExit):
    """A `SystemExit` that notes a failing status if nothing catches it.

    Only then is its `code` read by the interpreter itself, with no Python frame running.
    """

    has_failed = False

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            Exit.has_failed = found not in (None, 0)
        return found


def _exit(*status: Any) -> NoReturn:
    raise Exit(*status)


@functools.cache
def watch() -> Watch:
    return Watch()


def flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        Forgiving(stream).flush()


def _die_if_failed(has_failed: bool) -> None:
    """End a failed rank by a signal. Until a rank has started MPI, nothing else makes MPICH's `mpiexec` end the job."""
    if has_failed:
        flush_output()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _is_rank_of_mpich() -> bool:
    """Whether MPICH started this very process. A rank's child inherits its environment, but not its socket."""
    try:
        return launcher.ranks() > 1 and stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except (KeyError, ValueError, OSError):
        return False


if _is_rank_of_mpich():  # on import, since a script may fail long before it asks for `world()`
    watch()
