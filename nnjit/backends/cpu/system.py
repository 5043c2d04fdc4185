"""The C functions that the runner calls for threads and time, by address. None of them needs the GIL.

Locks are CPython's, which are the same on every system, and which any thread may release.
"""

import ctypes
import sys
from typing import Any


def _address(function: Any) -> int:
    return ctypes.c_void_p.from_buffer(function).value or 0


if sys.platform == "win32":
    _yield, _timespec_get = ctypes.windll.kernel32.SwitchToThread, ctypes.cdll.ucrtbase["_timespec64_get"]
else:
    _yield, _timespec_get = ctypes.CDLL(None).sched_yield, ctypes.CDLL(None).timespec_get

YIELD_THREAD, TIMESPEC_GET = _address(_yield), _address(_timespec_get)
ACQUIRE_LOCK = _address(ctypes.pythonapi.PyThread_acquire_lock)
RELEASE_LOCK = _address(ctypes.pythonapi.PyThread_release_lock)
TIME_UTC, WAIT_LOCK = 1, 1  # as <time.h> and <pythread.h> define them


def new_held_lock() -> int:
    """The address of a lock that is already acquired. It is never freed, since a thread may wait on it until exit."""
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    if not lock:
        raise MemoryError("The system has no room for another lock.")
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(ACQUIRE_LOCK)(lock, WAIT_LOCK)
    return lock
