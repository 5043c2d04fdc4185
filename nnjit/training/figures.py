"""Matplotlib, which is optional."""

from typing import Any

from nnjit.extras import needed_for


def new_figure(panels: int, width: float, height: float) -> tuple[Any, Any]:
    """A figure, and its row of panels."""
    with needed_for("Plotting", install="matplotlib"):
        from matplotlib import pyplot
    figure, rows = pyplot.subplots(1, panels, figsize=(width, height), squeeze=False, layout="constrained")
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)  # Jupyter shows the returned figure, and would show an open one again
    return figure, rows[0]
