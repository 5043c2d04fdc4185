"""Callbacks: code that `fit` runs between epochs or steps."""

from nnjit.training.callbacks import Callback, Checkpoint, EarlyStopping, StopAt
from nnjit.training.live_plot import LivePlot

__all__ = ["Callback", "Checkpoint", "EarlyStopping", "LivePlot", "StopAt"]
