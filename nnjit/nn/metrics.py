"""Metrics. Each takes a few statistics of every batch on the device, and combines them on the host."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from nnjit import ops
from nnjit.errors import DataError, ShapeError
from nnjit.graph import Value, constant
from nnjit.nn import links, losses
from nnjit.nn.losses import BinaryCrossEntropy, CrossEntropy, Loss, LossFactory
from nnjit.nn.network import free_axes_of
from nnjit.nn.roc import mean_area, mean_area_of_classes
from nnjit.ops.elementwise import cast, indicator
from nnjit.support.options import function_name, require_arguments, unknown, whole_number


class Metric:
    """The base of the metrics, for annotations. Your own is a function of NumPy arrays `(prediction, target)`."""

    higher_is_better: ClassVar[bool | None] = True

    @property
    def name(self) -> str:
        """Its key in reports."""
        return type(self).__name__.lower()

    def _for_output(self, output: Value) -> Metric:
        """A copy of the metric that is specialised to this output of the net."""
        return self

    def _statistics(self, prediction: Value, target: Value, loss: Loss, counted: Value | None) -> list[Value]:
        """A batch's statistics, which are concatenated over batches. By default: the mean of `_terms`.

        `counted` is False for the rows, or the places in them, that are padding. A statistic that a batch without it
        leaves out counts as 1.
        """
        terms = self._terms(*loss._classes_last(prediction, target), loss)
        if counted is None:
            return [ops.reshape(ops.mean(terms), 1)]
        counted = _aligned(counted, terms)
        return [ops.reshape(ops.mean(x), 1) for x in (ops.where(counted, terms, 0), cast(counted, terms.dtype))]

    def _terms(self, prediction: Value, target: Value, loss: Loss) -> Value:
        raise NotImplementedError

    def _combine(self, sizes: np.ndarray, *statistics: np.ndarray) -> float:
        """The metric over all rows. `sizes` has the number of rows in each batch."""
        means, *shares = (each.astype(np.float64) for each in statistics)
        return _quotient((sizes * means).sum(), math.prod(shares, start=sizes).sum())

    def _like(self, prediction: Value, target: Value) -> Value:
        if target.shape != prediction.shape:
            raise ShapeError(
                f"The metric '{self.name}' needs targets shaped like the predictions, {prediction.shape[1:]} a row, "
                f"but they are {target.shape[1:]}."
            )
        return cast(target, prediction.dtype)

    def _labels(self, prediction: Value, target: Value) -> Value:
        if target.shape == prediction.shape:
            return ops.argmax(cast(target, prediction.dtype), -1)
        if target.shape not in (prediction.shape[:-1], (*prediction.shape[:-1], 1)):
            raise ShapeError(
                f"The metric '{self.name}' needs labels or probabilities for predictions of {prediction.shape[1:]} "
                f"a row, but the targets are {target.shape[1:]}."
            )
        return ops.reshape(target, prediction.shape[:-1])


def _aligned(counted: Value, terms: Value) -> Value:
    """`counted`, to broadcast against `terms`. Along axes that these lack, one place that counts is enough."""
    shared = max(n for n in range(1 + min(counted.ndim, terms.ndim)) if counted.shape[:n] == terms.shape[:n])
    if shared < counted.ndim:
        counted = ops.any(counted, tuple(range(shared, counted.ndim)))
    return ops.reshape(counted, counted.shape + (1,) * (terms.ndim - shared))


def _quotient(total: float, count: float) -> float:
    return float(total / count) if count else math.nan


def _has_classes(prediction: Value, loss: Loss) -> bool:
    """Whether the last axis holds classes. A cross-entropy over a free axis may meet a single one."""
    return prediction.ndim > 1 and (prediction.shape[-1] > 1 or isinstance(loss, CrossEntropy))


class Share(Metric):
    """The fraction of `_terms` that are 1. They are counted, since a batch's own fraction would be rounded."""

    def _statistics(self, prediction: Value, target: Value, loss: Loss, counted: Value | None) -> list[Value]:
        terms = self._terms(*loss._classes_last(prediction, target), loss)
        per_row = constant(np.array([math.prod(terms.shape[1:])], np.float64))
        if counted is None:
            return [ops.reshape(ops.sum(terms), 1), *[per_row] * (math.prod(terms.shape[1:]) != 1)]
        counted = _aligned(counted, terms)
        return [ops.reshape(ops.sum(ops.where(counted, terms, 0)), 1), per_row * ops.mean(counted)]

    def _combine(self, sizes: np.ndarray, *statistics: np.ndarray) -> float:
        hits, *per_row = statistics
        return _quotient(hits.sum(dtype=np.float64), np.rint(math.prod(per_row, start=sizes).sum()))


@dataclass(frozen=True)
class Accuracy(Share):
    """The fraction of rows whose largest output is the target's class.

    With one output or a binary cross-entropy, the fraction of outputs on the target's side of one half.
    """

    def _terms(self, prediction: Value, target: Value, loss: Loss) -> Value:
        if isinstance(loss, BinaryCrossEntropy) or not _has_classes(prediction, loss):
            half = 0 if isinstance(loss, BinaryCrossEntropy) and loss.from_logits else 0.5
            target = self._like(prediction, target)
            return indicator(lambda p, t: (p > half) == (t > 0.5), prediction.dtype, prediction, target)
        return indicator(np.equal, prediction.dtype, ops.argmax(prediction, -1), self._labels(prediction, target))


@dataclass(frozen=True)
class TopK(Share):
    """The fraction of rows whose class is among the `k` largest outputs. Of equal outputs, the first ranks higher."""

    k: int = 5

    def __post_init__(self) -> None:
        whole_number("k", self.k)

    @property
    def name(self) -> str:
        return f"top_{self.k}"

    def _terms(self, prediction: Value, target: Value, loss: Loss) -> Value:
        if not _has_classes(prediction, loss):
            raise ShapeError(
                f"The metric '{self.name}' needs at least 2 classes on the last axis, but the net gives rows of "
                f'{prediction.shape[1:]}. For one output use "accuracy".'
            )
        dtype, classes = prediction.dtype, constant(np.arange(prediction.shape[-1]))
        label = ops.reshape(self._labels(prediction, target), (*prediction.shape[:-1], 1))
        own = ops.sum(ops.where(label == classes, prediction, 0.0), -1, keepdims=True)
        ahead = indicator(
            lambda p, own, c, label: ~((p < own) | ((p == own) & (c >= label))), dtype, prediction, own, classes, label
        )
        return indicator(np.less, dtype, ops.sum(ahead, -1), constant(self.k, dtype))


@dataclass(frozen=True)
class MAE(Metric):
    """The mean of |prediction - target|."""

    higher_is_better = False

    def _terms(self, prediction: Value, target: Value, loss: Loss) -> Value:
        return losses.MAE()._terms(prediction, self._like(prediction, target))


@dataclass(frozen=True)
class MSE(Metric):
    """The mean of (prediction - target)²."""

    higher_is_better = False

    def _terms(self, prediction: Value, target: Value, loss: Loss) -> Value:
        return losses.MSE()._terms(prediction, self._like(prediction, target))


@dataclass(frozen=True)
class R2(Metric):
    """1 - squared error / variance of the target, averaged over the outputs.

    An output whose target never varies scores 1 if it is predicted exactly, and else 0.
    """

    def _for_output(self, output: Value) -> Metric:
        return PooledR2(axes) if (axes := free_axes_of(output)) else self

    def _statistics(self, prediction: Value, target: Value, loss: Loss, counted: Value | None) -> list[Value]:
        prediction, target = loss._classes_last(prediction, self._like(prediction, target))
        return self._moments(prediction, target, None if counted is None else _aligned(counted, target))

    def _moments(self, prediction: Value, target: Value, counted: Value | None) -> list[Value]:
        """For each output: a number near the mean, three means, and the share of the rows that count."""
        ones = constant(np.ones((1, *target.shape[1:])), target.dtype)
        share = ones if counted is None else ones * ops.mean(cast(counted, target.dtype), 0, keepdims=True)

        def mean(x: Value) -> Value:
            if counted is None:
                return ops.mean(x, 0, keepdims=True)
            return ops.mean(ops.where(counted, x, 0), 0, keepdims=True) / ops.where(share == 0, 1, share)

        # Deviations from the batch's rounded mean are exact enough to correct it, and to give the variance.
        deviation = target - (centre := mean(target))
        return [centre, *map(mean, (deviation, deviation**2, losses.MSE()._terms(prediction, target))), share]

    def _combine(self, sizes: np.ndarray, *statistics: np.ndarray) -> float:
        *moments, shares = (each.astype(np.float64).reshape(len(sizes), -1) for each in statistics)
        if not (has_rows := shares.any(0)).any():
            return math.nan
        centres, shifts, squares, errors, counts = (x[:, has_rows] for x in (*moments, shares * sizes[:, None]))
        means = centres + shifts
        overall = np.average(means, 0, counts)
        variance = np.average(squares - shifts**2 + (means - overall) ** 2, 0, counts)
        error = np.average(errors, 0, counts)
        varies = variance > (np.finfo(statistics[0].dtype).eps * overall / 64) ** 2
        return float(np.mean(np.where(varies, 1 - error / np.where(varies, variance, 1), error == 0)))


@dataclass(frozen=True)
class PooledR2(R2):
    """`R2` for an output with free axes, each place along which counts as a sample."""

    free_axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return "r2"

    def _statistics(self, prediction: Value, target: Value, loss: Loss, counted: Value | None) -> list[Value]:
        axes = [1 + axis for axis in self.free_axes]
        places = math.prod(prediction.shape[axis] for axis in axes)

        def pooled(x: Value) -> Value:
            return ops.reshape(ops.moveaxis(x, axes, range(1, 1 + len(axes))), (len(x) * places, -1))

        if counted is not None:
            moved, _ = loss._classes_last(prediction, target)
            counted = ops.broadcast_to(_aligned(counted, moved), moved.shape)
            counted = pooled(ops.moveaxis(counted, -1, loss.axis) if isinstance(loss, CrossEntropy) else counted)
        moments = self._moments(pooled(prediction), pooled(self._like(prediction, target)), counted)
        return [*moments, constant(np.array([places]))]

    def _combine(self, sizes: np.ndarray, *statistics: np.ndarray) -> float:
        return super()._combine(sizes * statistics[-1], *statistics[:-1])


@dataclass(frozen=True)
class AUC(Metric):
    """The area under the ROC curve: the chance that a positive scores above a negative, with a tie counting half.

    It is exact, so a batch's statistics are all its scores and labels. Padding gets the label -1.
    """

    free_axes: tuple[int, ...] = ()

    def _for_output(self, output: Value) -> Metric:
        return AUC(free_axes_of(output))

    def _statistics(self, prediction: Value, target: Value, loss: Loss, counted: Value | None) -> list[Value]:
        if isinstance(loss, CrossEntropy) or (target.shape != prediction.shape and _has_classes(prediction, loss)):
            return self._of_classes(prediction, target, loss, counted)
        target = self._like(prediction, target)
        labels = _with_padding(indicator(lambda t: t > 0.5, target.dtype, target), counted)
        outputs = prediction.shape[1] if prediction.ndim == 2 and not self.free_axes else 1
        return [ops.reshape(x, (-1, outputs)) for x in (prediction, labels)]

    def _of_classes(self, prediction: Value, target: Value, loss: Loss, counted: Value | None) -> list[Value]:
        if isinstance(loss, CrossEntropy):
            axis, are_logits = loss.axis % prediction.ndim, bool(loss.from_logits)
        else:
            axis, are_logits = prediction.ndim - 1, links.before_softmax(prediction) is None
        if axis - 1 in self.free_axes:
            raise ShapeError(f"The metric '{self.name}' needs a fixed number of classes, but their axis is free.")
        scores, target = loss._classes_last(prediction, target)
        labels = _with_padding(cast(self._labels(scores, target), scores.dtype), counted)
        return [ops.reshape(scores, (-1, scores.shape[-1])), ops.reshape(labels, -1), constant([are_logits], np.int64)]

    def _combine(self, sizes: np.ndarray, *statistics: np.ndarray) -> float:
        scores, labels, *are_logits = statistics
        return mean_area(scores, labels) if labels.ndim == 2 else mean_area_of_classes(scores, labels, are_logits[0][0])


def _with_padding(labels: Value, counted: Value | None) -> Value:
    return labels if counted is None else ops.where(_aligned(counted, labels), labels, -1)


@dataclass(frozen=True, eq=False)  # the function need not be hashable
class OfArrays(Metric):
    """A user's function of NumPy arrays `(prediction, target)`. It sees all rows of one shape, padding and all."""

    label: str
    function: Callable[[np.ndarray, np.ndarray], Any]

    higher_is_better = None

    @property
    def name(self) -> str:
        return self.label

    def _statistics(self, prediction: Value, target: Value, loss: Loss, counted: Value | None) -> list[Value]:
        return [prediction, target]

    def _combine(self, sizes: np.ndarray, *statistics: np.ndarray) -> float:
        if all(each.dtype != object for each in statistics):
            return float(np.mean(self.function(*statistics)))
        by_shape = defaultdict(list)
        for rows in zip(*statistics, strict=True):
            by_shape[tuple(row.shape for row in rows)].append(rows)
        scores = [np.mean(self.function(*map(np.stack, zip(*rows, strict=True)))) for rows in by_shape.values()]
        return float(np.average(scores, weights=list(map(len, by_shape.values()))))


NAMED: dict[str, type[Metric]] = {"accuracy": Accuracy, "auc": AUC, "mae": MAE, "mse": MSE, "r2": R2}


def as_metric(given: object) -> Metric:
    if isinstance(given, str):
        if given.startswith("top_") and given[4:].isdecimal():
            return TopK(int(given[4:]))
        if given not in NAMED:
            raise unknown("metric", given, [*NAMED, "top_5"])
        return NAMED[given]()
    if isinstance(given, Metric):
        return given
    if isinstance(given, type) and issubclass(given, Metric):
        return given()
    if isinstance(given, type | LossFactory) or not callable(given):
        raise DataError(f"A metric must be a name, one from `nnjit.metrics` or a function, but got {given!r}.")
    require_arguments(given, "A metric", "prediction", "target")
    return OfArrays(function_name(given), given)
