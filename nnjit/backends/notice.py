"""Telling whoever is waiting that kernels are being compiled. The notice leaves nothing behind, and no log has it."""

from __future__ import annotations

import functools
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeAlias

from nnjit.support import notebook
from nnjit.support.streams import Forgiving

Notice: TypeAlias = Callable[[], AbstractContextManager[None]]
"""Gives a context to compile one kernel in."""

TEXT = "nnjit is compiling kernels for their first use"

_replacement: ContextVar[Notice | None] = ContextVar("notice", default=None)


def while_compiling() -> AbstractContextManager[None]:
    if replacement := _replacement.get():
        return replacement()
    if threading.current_thread() is not threading.main_thread():
        return nullcontext()
    if notebook.in_notebook():
        return _this_cell().notice()
    return _in_terminal() if is_watched() else nullcontext()


@contextmanager
def replaced_by(notice: Notice) -> Iterator[None]:
    token = _replacement.set(notice)
    try:
        yield
    finally:
        _replacement.reset(token)


def allowed(verbose: bool) -> AbstractContextManager[None]:
    return nullcontext() if verbose else replaced_by(nullcontext)


def is_watched() -> bool:
    """Whether stderr is a terminal that this process has to itself."""
    return Forgiving(sys.stderr).isatty() and not notebook.in_worker()


@contextmanager
def _in_terminal() -> Iterator[None]:
    """The cursor goes back to where it was, so a line that the program has begun is kept."""
    text = f"{TEXT}..."[: shutil.get_terminal_size().columns - 1]
    back, stderr = "\b" * len(text), Forgiving(sys.stderr)
    print(text, end=back, file=stderr, flush=True)
    try:
        yield
    finally:
        print(" " * len(text), end=back, file=stderr, flush=True)


class CellNotice:
    """The notice of one notebook cell. It stays until the cell ends, so that the page does not jump between kernels."""

    def __init__(self) -> None:
        self._output, self._count = notebook.Output(), 0
        notebook.at_end_of_cell(self._end)

    @contextmanager
    def notice(self) -> Iterator[None]:
        self._show(f"{TEXT} ({self._count} so far)...")
        try:
            yield
            self._count += 1
        finally:
            self._show(f"nnjit has compiled {self._count} kernel{'s' * (self._count != 1)}.")

    def _end(self) -> None:
        _this_cell.cache_clear()
        self._show("")

    def _show(self, text: str) -> None:
        self._output.show({"text/plain": text, "text/html": text and f"<i>{text}</i>"})


_this_cell = functools.cache(CellNotice)
