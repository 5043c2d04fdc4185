"""Matplotlib, which is optional."""

import functools
import math
from typing import Any

from nnjit.support.extras import needed_for

PANELS_IN_A_ROW = 3
CPU_COLOUR, REFERENCE_COLOUR, GPU_COLOURS = "#0b6bb5", "#6e7781", ("#b45309", "#0f7b5f", "#9d3f87", "#6b5bd2")


def colour_of(device: str) -> str:
    """A device's colour. Each can carry white text, and the CPU's and first GPU's differ for the colour-blind too."""
    if device.startswith("cuda"):
        return GPU_COLOURS[int(device.partition(":")[2] or 0) % len(GPU_COLOURS)]
    return CPU_COLOUR if device == "cpu" else REFERENCE_COLOUR


def needs_matplotlib() -> Any:
    return needed_for("Plotting", install="matplotlib")


def new_figure(panels: int, width: float, height: float, *, managed: bool = True) -> tuple[Any, list[Any]]:
    """A figure and its panels, each of that size in inches. If it is `managed`, pyplot shows it."""
    with needs_matplotlib():
        from matplotlib import pyplot
    rows = math.ceil(panels / PANELS_IN_A_ROW)
    columns = math.ceil(panels / rows)
    figure = (pyplot.figure if managed else pyplot.Figure)(
        figsize=(columns * width, rows * height), layout="constrained"
    )
    if managed and "inline" in pyplot.get_backend():
        figure._repr_mimebundle_ = functools.partial(_close, figure)
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(panels)]


def _close(figure: Any, **options: object) -> None:
    """Close a figure. Jupyter shows every open one when a cell ends, so a cell's result would appear twice."""
    from matplotlib import pyplot

    pyplot.close(figure)
