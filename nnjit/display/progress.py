"""The progress bar of `fit`."""

from __future__ import annotations

import functools
import html
import math
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from nnjit.backends import notice
from nnjit.support import notebook
from nnjit.support.first_use import undisturbed
from nnjit.support.interruptions import delays_fork
from nnjit.support.streams import Forgiving

WATCHED_SECONDS, LOGGED_SECONDS = 0.1, 10  # between two updates
OWN_LINES, SHORT_SECONDS = 5, 2  # once a cell has that many bars, one that took less than this gives way to the next


class Progress:
    """One bar for the whole run, with the latest epoch's results beside it. All of tqdm's bars share a lock."""

    @delays_fork
    def __init__(self, epochs: int, steps: int | None, verbose: bool) -> None:
        self._epochs, self._finished, self._stack = epochs, 0, ExitStack()
        self._bar: TextBar | NotebookBar | None = None
        if verbose and epochs:
            kind = NotebookBar if notebook.in_notebook() else TextBar
            self._bar = kind(f"epoch 1/{epochs}", steps and epochs * steps)

    @delays_fork
    def stepped(self, steps: int, loss: float) -> None:
        if self._bar:
            self._bar.title = f"epoch {self._finished + 1}/{self._epochs}"
            if not self._finished:
                self._bar.results = {"loss": loss}
            self._bar.advance(steps)

    def finished_epoch(self, report: Mapping[str, float]) -> None:
        self._finished += 1
        if self._bar:
            self._bar.results = report

    def __enter__(self) -> Self:
        if self._bar:
            self._stack.enter_context(notice.replaced_by(self._bar.compiling))
        return self

    @delays_fork
    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._stack.close()
        if self._bar:
            if kind:
                self._bar.close("interrupted" if issubclass(kind, KeyboardInterrupt) else "failed")
            else:
                self._bar.close("stopped early" * (self._finished < self._epochs))


def _worded(results: Mapping[str, float]) -> list[str]:
    return [f"{name}={value:.4g}" for name, value in results.items()]


@functools.cache
def _tqdm() -> Any:
    with undisturbed():
        from tqdm import tqdm

        tqdm.get_lock()  # or threads that start together would each make one
    return tqdm


class _RecognisedStream(Forgiving):
    """Equal to its stream, so that `tqdm.write` knows which bars to clear."""

    def __eq__(self, other: object) -> bool:
        return other is self.stream


class TextBar:
    """A tqdm bar, for a terminal or a log."""

    def __init__(self, title: str, total: int | None) -> None:
        self.title = title
        self.results: Mapping[str, float] = {}
        interval = WATCHED_SECONDS if notice.is_watched() or "spyder_kernels" in sys.modules else LOGGED_SECONDS
        self._bar = _tqdm()(
            total=total, desc=title, unit="step", dynamic_ncols=True, mininterval=interval, file=Forgiving(sys.stderr)
        )
        # Only now: a new bar that recognises stderr flushes it and stdout directly.
        self._bar.fp = _RecognisedStream(sys.stderr)

    def advance(self, steps: int) -> None:
        self._label()
        self._bar.update(steps)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        if notice.is_watched():
            self._bar.set_postfix_str("compiling kernels")
        yield

    def close(self, ending: str) -> None:
        self._label(ending)
        self._bar.close()

    def _label(self, ending: str = "") -> None:
        self._bar.set_description_str(self.title, refresh=False)
        self._bar.set_postfix_str(", ".join(filter(None, [*_worded(self.results), ending])), refresh=False)


class NotebookBar:
    """A progress bar in plain HTML, with a text form as a fallback."""

    def __init__(self, title: str, total: int | None) -> None:
        self.title, self._total, self._steps = title, total, 0
        self.results: Mapping[str, float] = {}
        self._started, self._compiled, self._compiling_seconds = time.monotonic(), 0, 0.0
        is_in_cell = threading.current_thread() is threading.main_thread()  # another thread may outlive the cell
        self._line = _this_cell().next_line() if is_in_cell else Line()
        self._show("starting")

    def advance(self, steps: int) -> None:
        self._steps += steps
        if self._line.is_due:
            pace = (time.monotonic() - self._started - self._compiling_seconds) / max(self._steps, 1)
            left = f", {_duration(pace * (self._total - self._steps))} left" if self._total else ""
            self._show(self._done() + left)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        started = time.monotonic()
        self._show(f"compiling kernels for their first use ({self._compiled} so far)", at_once=True)
        yield
        self._compiled += 1
        self._compiling_seconds += time.monotonic() - started

    def close(self, ending: str) -> None:
        compiling = f"{_duration(self._compiling_seconds)} of it compiling" * bool(self._compiled)
        self._total = self._total or self._steps or 1  # a bar with no total would sway for ever
        self._line.is_free = is_short = time.monotonic() - self._started < SHORT_SECONDS
        status = ", ".join(filter(None, [self._done(), compiling, ending]))
        self._show(status, at_once=not (is_short and self._line.earlier))

    def _done(self) -> str:
        return f"{self._steps:,} step{'s' * (self._steps != 1)} in {_duration(time.monotonic() - self._started)}"

    def _show(self, status: str, at_once: bool = False) -> None:
        if earlier := self._line.earlier:
            status += f" (in place of {earlier:,} short fit{'s' * (earlier > 1)})"
        results, extent = _worded(self.results), f' value="{self._steps}" max="{self._total}"' * bool(self._total)
        self._line.pending = {
            "text/plain": f"{self.title}: {', '.join([status, *results])}",
            "text/html": (
                f'<div><progress{extent} style="width:12em;vertical-align:middle"></progress>&ensp;'
                f"<b>{self.title}</b>&ensp;{status}<br>{html.escape(', '.join(results)) or '&nbsp;'}</div>"
            ),
        }
        if at_once or self._line.is_due:
            self._line.flush()


def _duration(seconds: float) -> str:
    if seconds < 0.1:
        return f"{1e3 * seconds:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


class Line:
    """The output that a bar is shown in."""

    def __init__(self) -> None:
        self.pending: dict[str, str] | None = None
        self.earlier, self.is_free = 0, False  # how many bars it has had before this one; whether it can take another
        self._output, self._shown_at = notebook.Output(), -math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._shown_at + WATCHED_SECONDS

    def flush(self) -> None:
        if self.pending:
            self._output.show(self.pending)
            self.pending, self._shown_at = None, time.monotonic()


class CellBars:
    """The bars of one notebook cell. It keeps a loop of short fits from flooding the page, or the channel to it."""

    def __init__(self) -> None:
        self._lines: list[Line] = []
        notebook.at_end_of_cell(self._end)

    def next_line(self) -> Line:
        if len(self._lines) >= OWN_LINES and (last := self._lines[-1]).is_free:
            last.earlier, last.is_free = last.earlier + 1, False
        else:
            self._flush()
            self._lines.append(Line())
        return self._lines[-1]

    def _flush(self) -> None:
        for line in self._lines:
            line.flush()

    def _end(self) -> None:
        _this_cell.cache_clear()
        self._flush()


_this_cell = functools.cache(CellBars)
