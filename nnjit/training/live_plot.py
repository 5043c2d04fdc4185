"""A plot of the history that grows while `fit` runs."""

from __future__ import annotations

import base64
import io
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

from nnjit.display.figures import needs_matplotlib
from nnjit.errors import DataError
from nnjit.support import notebook
from nnjit.support.files import require_writable, write_atomically
from nnjit.support.interruptions import delays_fork
from nnjit.support.options import listed, non_negative
from nnjit.training.callbacks import Callback
from nnjit.training.inspection.curves import curves
from nnjit.training.trainer import Trainable

TRAINING_PER_DRAWING = 10  # the least seconds of training for each second of drawing


class LivePlot(Callback):
    """Keep `history.plot()` up to date while `fit` runs: in the notebook, or in the image file `path`.

    It is drawn every `interval` seconds, or less often if that would add over a tenth to the time, and at the end.
    """

    rank_zero_only = True

    def __init__(self, path: str | os.PathLike[str] | None = None, *, interval: float = 1.0) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise DataError(f"`path` must be a str, a Path or None, but got {path!r}.")
        self.path, self.interval = None if path is None else Path(path), non_negative("interval", interval)

    @delays_fork
    def _attach(self, model: Trainable, directions: Mapping[str, bool | None]) -> None:
        with needs_matplotlib():
            from matplotlib import pyplot  # now, or the first drawing would seem slow, and put off the second
        formats = [f".{name}" for name in pyplot.Figure().canvas.get_supported_filetypes()]
        if self.path is None:
            if not notebook.in_notebook():
                raise DataError('Outside a notebook, LivePlot needs a file to draw in: `LivePlot("loss.png")`.')
        elif self.path.suffix.lower() not in formats:
            raise DataError(f"LivePlot cannot draw in {self.path}: the name must end in one of {listed(formats)}.")
        else:
            require_writable(self.path)
        self.model, self._names, self._output = model, list(directions), notebook.Output()
        self._due = math.inf

    def _after_steps(self) -> None:
        if self._due == math.inf:  # the first steps may have waited for the compiler
            self._due = time.monotonic() + self.interval
        if time.monotonic() >= self._due:
            self._draw()

    def on_train_end(self) -> None:
        self._draw()

    @delays_fork
    def _draw(self) -> None:
        assert self.model.history is not None
        started, image = time.monotonic(), io.BytesIO()
        figure = curves(self.model.history, managed=False, names=self._names)
        figure.savefig(image, format=self.path.suffix[1:].lower() if self.path else "png")
        if self.path:
            write_atomically(self.path, image.getvalue())  # a viewer may read it at any moment
        else:
            self._output.show({"image/png": base64.b64encode(image.getvalue()).decode(), "text/plain": repr(figure)})
        now = time.monotonic()
        self._due = now + max(self.interval, TRAINING_PER_DRAWING * (now - started))
