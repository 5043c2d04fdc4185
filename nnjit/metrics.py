"""Metrics. Any function of NumPy arrays `(prediction, target)` is one too."""

from nnjit.nn.metrics import MAE, MSE, R2, Accuracy, Metric, TopK

__all__ = ["MAE", "MSE", "R2", "Accuracy", "Metric", "TopK"]
