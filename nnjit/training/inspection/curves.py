"""A history as a figure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnjit.display.figures import new_figure

if TYPE_CHECKING:
    from nnjit.training.history import History

MOST_POINTS, MOST_MARKERS = 300, 40


def curves(history: History, *, managed: bool = True, names: Sequence[str] = ()) -> Any:
    """A figure of the learning curves. `names` are those that the history will have, if it may not have them yet."""
    names = [name for name in names or history if not name.startswith("val_")] or ["loss"]
    figure, panels = new_figure(len(names), width=4.2, height=3, managed=managed)
    epochs = [epoch + 1 for epoch in history.epochs]
    for name, panel in zip(names, panels, strict=True):
        for key, label, line in (name, "training", "-"), (f"val_{name}", "validation", "--"):
            if key in history:
                panel.plot(epochs, history[key], line, marker="." * (len(epochs) <= MOST_MARKERS), label=label)
        panel.set_title(name, parse_math=False)
        panel.set_xlabel("epoch")
        panel.locator_params(axis="x", integer=True, min_n_ticks=1)
        panel.grid(alpha=0.25)
    if history.steps:
        _add_steps(panels[0], history)
        panels[0].legend(loc="upper right")
    for panel in panels[1:]:
        panel.set_xlim(panels[0].get_xlim())
        panel.set_xlabel(panels[0].get_xlabel())
    return figure


def _add_steps(panel: Any, history: History) -> None:
    """The loss within epochs, faintly, as the means of short runs of steps."""
    losses, ends = np.asarray(history.steps), [0, *history._epoch_ends]
    starts = np.arange(0, len(losses), math.ceil(len(losses) / MOST_POINTS))
    stops = np.append(starts[1:], len(losses))
    if history.epochs:
        length = max(ends[-1] - ends[-2], len(losses) - ends[-1])  # of an epoch that has not finished
        places = history.epochs[0] + np.interp(stops, [*ends, ends[-1] + length], range(len(ends) + 1))
    else:
        places = stops
        panel.set_xlabel("step")
    top = panel.get_ylim()[1]
    means = np.add.reduceat(losses, starts) / (stops - starts)
    alpha, marker = 0.3 if history.epochs else 1, "." * (len(means) == 1)  # one point makes no line
    panel.plot(places, means, color="C0", alpha=alpha, marker=marker, linewidth=1, zorder=1, label="steps")
    if history.epochs:  # the first steps would flatten all that follows
        bottom, highest = panel.get_ylim()
        panel.set_ylim(top=min(highest, max(top + 0.5 * (top - bottom), 2 * np.median(means) - bottom)))
