"""The work that a first use sets off: importing Numba and the kernels, and compiling or loading code."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from nnjit.support.interruptions import Exclusive, ctrl_c_delayed, fork_delayed

_turn = Exclusive()


@contextmanager
def undisturbed() -> Iterator[None]:
    """One thread at a time runs such a block, and a fork and every Ctrl-C wait for its end. Keep it to one kernel.

    An exception at an arbitrary line is lost in llvmlite's callbacks, or leaves LLVM or an import half done. Threads
    that enter a cycle of imports at different modules get each other's unfinished ones.
    """
    with fork_delayed(), ctrl_c_delayed(even_repeated=True), _turn._changing, collection_paused():
        try:
            yield
        finally:
            gc.collect(0)  # left for later, llvmlite's finalizers would swallow a Ctrl-C


@contextmanager
def collection_paused() -> Iterator[None]:
    """Keep the block's garbage in the youngest generation, which is quick to collect."""
    if not gc.isenabled():  # whoever has paused it will resume it, which may be another thread
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
