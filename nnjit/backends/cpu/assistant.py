"""A second process that compiles kernels into the cache, since Numba compiles only one at a time in each.

Nothing waits for it or depends on it. It goes through the kernels in one order and its parent in the other, which
finds in the cache whatever the assistant has finished by then.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numba.core.compiler_lock import global_compiler_lock

from nnjit.backends.cache import can_store, is_stored
from nnjit.backends.cpu.compile import Signature, bind, cache_key, compiled, signature_of
from nnjit.backends.fingerprint import extent
from nnjit.support import launcher
from nnjit.support.first_use import undisturbed

FEWEST_KERNELS = 6  # enough to keep the parent busy while the assistant starts
START = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {} import assist; assist()"


def compile_with_help(launches: Sequence[tuple[Any, ...]]) -> None:
    """If many of nnjit's own kernels in these launches are in no cache, compile those, with an assistant."""
    own = (launch for launch in launches if getattr(launch[0], "targetoptions", {}).get("_nrt") is False)
    with undisturbed():
        kinds = {(launch[0], signature_of(launch[1:])): launch for launch in own}
        names = {kind: _name_of(kind[0]) for kind in kinds if not is_stored(cache_key(*kind))}
    # The parent starts with the generated kernels, which have no name to go by, and the assistant with the longest.
    order = sorted(names, key=lambda kind: (names[kind] is not None, extent(kind[0])))
    jobs = [(names[kind], kind[1]) for kind in reversed(order) if names[kind]]
    has_python = Path(sys.executable or "").name.startswith("python")  # and not a program that embeds it
    if len(jobs) >= FEWEST_KERNELS and has_python and launcher.ranks() == 1 and can_store():
        with _assistant(jobs):
            for kind in order:
                bind(*kinds[kind])


def _name_of(kernel: Any) -> tuple[str, str] | None:
    """The module and the name under which another process can find one of nnjit's own kernels."""
    module = kernel.py_func.__module__
    names = vars(sys.modules[module]).items() if module.startswith("nnjit.") else ()
    return next(((module, name) for name, each in names if each is kernel), None)


@contextlib.contextmanager
def _assistant(jobs: list[tuple[Any, Signature]]) -> Iterator[None]:
    silent: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as message:
            message.write(pickle.dumps(sys.path) + pickle.dumps(jobs))
            message.seek(0)
            command = [sys.executable, "-P", "-c", START.format(__name__)]
            stack.callback(stack.enter_context(subprocess.Popen(command, stdin=message, **silent)).kill)
        yield


def assist() -> None:
    gc.disable()  # it will not live long
    with global_compiler_lock:
        for (module, name), signature in pickle.load(sys.stdin.buffer):
            compiled(getattr(importlib.import_module(module), name), signature)
