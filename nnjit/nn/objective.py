"""A model's objective: a loss, its weight and some metrics for each output of the net."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from nnjit import ops
from nnjit.errors import DataError
from nnjit.graph import Value, constant, scope
from nnjit.nn.losses import LogLoss, Loss, as_loss
from nnjit.nn.metrics import Metric, as_metric
from nnjit.nn.network import Network
from nnjit.ops.elementwise import cast, elementwise
from nnjit.ops.loss import weigh
from nnjit.scalar import where
from nnjit.support.options import non_negative

Key: TypeAlias = tuple[str, int]  # the name of what is reported, and which of its statistics
Statistics: TypeAlias = dict[Key, np.ndarray]  # each joined over batches along its first axis
ClassWeights: TypeAlias = tuple[tuple[float, ...] | None, ...]  # for each output
SIZES: Key = ("", 0)  # the number of rows in each batch
# Ranks report their shards as batches, each with the whole step's loss. This is 1 for the first of a step, and else 0.
BEGINS_STEP: Key = ("", 1)


@dataclass(frozen=True)
class Head:
    prefix: str  # of its names in reports
    loss: Loss
    weight: float
    metrics: tuple[Metric, ...]

    @property
    def loss_key(self) -> Key:
        return self.prefix + "loss", 0

    def trace(
        self,
        prediction: Value,
        target: Value,
        weights: Value | None,
        rows: range | None,
        by_class: Sequence[float] | None,
        are_normalized: bool,
    ) -> tuple[Value, dict[Key, Value]]:
        if isinstance(self.loss, LogLoss):
            terms = self.loss._terms(prediction, target, by_class)
        else:
            terms = self.loss._terms(prediction, target)
        means, counted = [ops.mean(terms)], None
        if weights is not None:
            own_weights = weights if rows is None else weights[rows.start : rows.stop]
            means = _weighted_mean(terms, own_weights, weights != 0 if are_normalized else weights)
            counted = own_weights != 0
        statistics = {(self.prefix + "loss", index): ops.reshape(mean, 1) for index, mean in enumerate(means)}
        for metric in self.metrics:
            own = metric._statistics(prediction, target, self.loss, counted)
            statistics |= {(self.prefix + metric.name, index): value for index, value in enumerate(own)}
        return means[0], statistics

    def report(self, statistics: Statistics) -> dict[str, float]:
        name, sizes = self.prefix + "loss", statistics[SIZES]
        weights = sizes * statistics.get((name, 1), np.float64(1))
        report = {
            name: float(np.average(statistics[name, 0].astype(np.float64), weights=weights)) if weights.any() else 0.0
        }
        for metric in self.metrics:
            own = [values for (owner, _), values in statistics.items() if owner == self.prefix + metric.name]
            report[self.prefix + metric.name] = metric._combine(sizes, *own)
        return report


def _weighted_mean(terms: Value, weights: Value, total: Value) -> list[Value]:
    """mean(weight * term) / mean(total), or 0 if nothing has weight; and that divisor."""
    spread = ops.reshape(cast(weights, terms.dtype), weights.shape + (1,) * (terms.ndim - weights.ndim))
    weighted, mean_weight = elementwise(weigh, terms, spread), ops.mean(cast(total, terms.dtype))
    divisor = elementwise(lambda weight: where(weight == 0, 1, weight), mean_weight, name="total weight")
    return [ops.mean(weighted) / divisor, mean_weight]


@dataclass(frozen=True)
class Objective:
    heads: tuple[Head, ...]

    @classmethod
    def of(cls, network: Network, loss: Any, loss_weights: Any, metrics: Any) -> Objective | None:
        count, several = network.output_count, network.lists_outputs
        if loss is None:
            if metrics or loss_weights is not None:
                raise DataError("`metrics` and `loss_weights` need a `loss`.")
            return None
        losses = _one_each("loss", loss, count)
        weights = _one_each("loss_weights", 1.0 if loss_weights is None else loss_weights, count)
        lists = _one_each("metrics", metrics or None, count) if several else [metrics]
        heads = []
        for index, output in enumerate(network.outputs):
            if output.dtype.kind != "f":
                raise DataError(f"A loss needs floats, but output {index} of the net is {output.dtype}.")
            own = as_loss(losses[index])._for_output(output)
            weight = non_negative("loss_weights", weights[index])
            scores = tuple(metric._for_output(output) for metric in _metrics(lists[index]))
            heads.append(Head(network.output_prefixes[index], own, weight, scores))
        return cls(tuple(heads))

    def changed(self, network: Network, name: str, value: Any) -> Objective | None:
        """With another value for the argument `name` of `of`."""
        metrics = [head.metrics for head in self.heads]
        given = {
            "loss": "mse",  # a stand-in: a loss from a file would lose its traces if it were specialised again
            "loss_weights": [head.weight for head in self.heads],
            "metrics": metrics if network.lists_outputs else metrics[0],
        }
        if name == "loss":
            return None if value is None else self.of(network, **given | {name: value})
        new = self.of(network, **given | {name: value})
        assert new is not None
        return Objective(tuple(replace(head, loss=old.loss) for head, old in zip(new.heads, self.heads, strict=True)))

    @property
    def directions(self) -> dict[str, bool | None]:
        """Each name that is reported, and whether higher is better."""
        directions: dict[str, bool | None] = {"loss": False}
        for head in self.heads:
            directions[head.prefix + "loss"] = False
            directions |= {head.prefix + metric.name: metric.higher_is_better for metric in head.metrics}
        return directions

    def trace(
        self,
        predictions: Sequence[Value],
        targets: Sequence[Value],
        weights: Sequence[Value | None],
        rows: range | None = None,
        class_weights: ClassWeights | None = None,
    ) -> tuple[Value, dict[Key, Value]]:
        """The total loss of a batch, and its statistics. Each head runs where its output is.

        With `rows`, the predictions and targets are those rows of a batch, and the weights those of all of it.
        With `class_weights`, the weights are normalized as `data.weighting` describes.
        """
        total, statistics = None, dict[Key, Value]()
        tables = class_weights or (None,) * len(self.heads)
        for head, prediction, target, own_weights, by_class in zip(
            self.heads, predictions, targets, weights, tables, strict=True
        ):
            with scope(head.prefix + "loss", prediction.node.scope.device):
                loss, own = head.trace(prediction, target, own_weights, rows, by_class, class_weights is not None)
                loss = loss if head.weight == 1 else loss * constant(head.weight, loss.dtype)
                total = loss if total is None else total + loss
            statistics |= own
        assert total is not None
        return total, statistics

    def total(self, statistics: Mapping[Any, np.ndarray]) -> float:
        """The loss of a single batch."""
        total = 0.0
        for head in self.heads:
            total += head.weight * statistics[head.loss_key].item()
        return total

    def rescaled(self, statistics: Statistics, used: Sequence[float], own: Sequence[float]) -> Statistics:
        """A batch's statistics as weighted means, where its weights of mean `own` were divided by `used`."""
        statistics = dict(statistics)
        for head, divisor, mean in zip(self.heads, used, own, strict=True):
            if (divisor, mean) != (1, 1):
                statistics[head.loss_key] = statistics[head.loss_key] * np.float64(divisor / mean)
                statistics[head.prefix + "loss", 1] = statistics.get(
                    (head.prefix + "loss", 1), np.ones(1)
                ) * np.float64(mean)
        return statistics

    def batch_losses(self, statistics: Statistics) -> np.ndarray:
        losses = sum((head.weight * statistics[head.loss_key].astype(np.float64) for head in self.heads), np.zeros(1))
        return losses[statistics[BEGINS_STEP] == 1] if BEGINS_STEP in statistics else losses

    def report(self, statistics: Statistics) -> dict[str, float]:
        """The losses and metrics over all the rows."""
        report = {"loss": 0.0}
        for head in self.heads:
            report |= head.report(statistics)
        return report | {"loss": sum(head.weight * report[head.prefix + "loss"] for head in self.heads)}


def joined(parts: Sequence[Mapping[Key, np.ndarray]]) -> Statistics:
    """Concatenate the statistics of batches. One without sample weights counts as having weights of 1."""
    keys = dict.fromkeys(key for part in parts for key in part)
    return {
        key: _end_to_end([part[key] if key in part else np.ones(len(part[SIZES])) for part in parts]) for key in keys
    }


def _end_to_end(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Rows whose shapes differ become an array of objects."""
    if len({(array.shape[1:], array.dtype == object) for array in arrays}) == 1:
        return np.concatenate(arrays)
    return np.fromiter((row for array in arrays for row in array), object)


def _one_each(name: str, given: Any, count: int) -> list[Any]:
    if not isinstance(given, list | tuple | np.ndarray):
        return [given] * count
    if len(given) != count:
        raise DataError(f"`{name}` needs an entry for each output of the net, {count}, but it has {len(given)}.")
    return list(given)


def _metrics(given: Any) -> tuple[Metric, ...]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    metrics = tuple(map(as_metric, given if is_several else [] if given is None else [given]))
    names = ["loss", *(metric.name for metric in metrics)]
    for name in names:
        if names.count(name) > 1:
            raise DataError(f"Two things to report are called {name!r}; give each function its own name.")
    return metrics
