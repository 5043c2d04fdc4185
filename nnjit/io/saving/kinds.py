"""The classes that a file may name, and so the only ones that loading ever constructs unasked.

An op gives its own name, with `saved_as=`. The names, and the fields of the classes, are the file format. To change
one, raise `file.FORMAT` and migrate.
"""

from collections import ChainMap

from nnjit.graph.op import SAVED_OPS
from nnjit.io.saving import superseded
from nnjit.nn import losses, metrics, network, objective, optim, schedules
from nnjit.ops import host, window

_NOT_OPS: dict[str, type] = {
    "batched": superseded.BatchMultiple,
    "op.batch_range": superseded.BatchRange,
    "window": window.Window,
    "signature": host.Signature,
    "network": network.Network,
    "layer": network.LayerUse,
    "objective": objective.Objective,
    "head": objective.Head,
    "loss.mse": losses.MSE,
    "loss.mae": losses.MAE,
    "loss.huber": losses.Huber,
    "loss.mean_bias": losses.MeanBias,
    "loss.binary_cross_entropy": losses.BinaryCrossEntropy,
    "loss.cross_entropy": losses.CrossEntropy,
    "loss.pointwise": losses.Pointwise,
    "loss.of_arrays": losses.OfArrays,
    "metric.accuracy": metrics.Accuracy,
    "metric.top_k": metrics.TopK,
    "metric.auc": metrics.AUC,
    "metric.mae": metrics.MAE,
    "metric.mse": metrics.MSE,
    "metric.r2": metrics.R2,
    "metric.pooled_r2": metrics.PooledR2,
    "metric.of_arrays": metrics.OfArrays,
    "optimizer.sgd": optim.SGD,
    "optimizer.adagrad": optim.Adagrad,
    "optimizer.rmsprop": optim.RMSprop,
    "optimizer.adam": optim.Adam,
    "optimizer.adamw": optim.AdamW,
    "optimizer.custom": optim.Custom,
    "schedule.step": schedules.Step,
    "schedule.linear_warmup": schedules.LinearWarmup,
    "schedule.cosine": schedules.Cosine,
    "schedule.sequence": schedules.Sequence,
    "schedule.traced": schedules.Traced,
}

KINDS = ChainMap(_NOT_OPS, SAVED_OPS)  # a view, so the order in which modules are imported does not matter


def saved_name(cls: type) -> str | None:
    """The name of exactly this class in a file, or None if the caller of `load` must supply the class."""
    return next((name for kinds in KINDS.maps for name, kind in kinds.items() if kind is cls), None)
