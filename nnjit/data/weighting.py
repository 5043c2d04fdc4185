"""Sample and class weights over a whole data set.

A batch that divided by its own total weight would undo a rare class's weight: the batches without that class would
count as much as those with it. So `fit` scales the weights to a mean of 1 over the data, and a batch divides by its
number of terms. A weight of 0 marks padding, which counts towards neither.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnjit.data.arrays import host_array
from nnjit.data.columns import Column
from nnjit.data.examples import Examples, for_each_output
from nnjit.errors import DataError
from nnjit.graph import Spec, Value
from nnjit.nn.losses import BinaryCrossEntropy, CrossEntropy, Loss
from nnjit.nn.network import Network
from nnjit.nn.objective import ClassWeights, Objective
from nnjit.support.options import non_negative


def class_weights(network: Network, objective: Objective, given: Any) -> ClassWeights:
    named = for_each_output(given, "class_weight", len(objective.heads) if network.lists_outputs else None)
    parts = zip(named, objective.heads, network.outputs, strict=True)
    return tuple(None if own is None else _table(name, own, head.loss, output) for (name, own), head, output in parts)


def _table(name: str, given: Any, loss: Loss, output: Value) -> tuple[float, ...]:
    if not isinstance(loss, CrossEntropy | BinaryCrossEntropy):
        raise DataError(f"`{name}` needs a cross-entropy loss, which has classes; use `sample_weight` with this one.")
    classes = output.shape[loss.axis] if isinstance(loss, CrossEntropy) else 2
    if not isinstance(classes, int):
        raise DataError(f"`{name}` needs a fixed number of classes, but the net gives {classes}.")
    if hasattr(given, "shape") and not hasattr(given, "iloc"):
        given = host_array(given, name).tolist()
    if isinstance(given, Sequence) and len(given) == classes:
        given = dict(enumerate(given))
    if not isinstance(given, Mapping) or not set(given) <= set(range(classes)):
        raise DataError(
            f"`{name}` must be {classes} numbers, or a dict whose keys are classes from 0 to {classes - 1}, "
            f"but got {given!r}."
        )
    if not any(table := tuple(non_negative(name, given.get(label, 1)) for label in range(classes))):
        raise DataError(f"With this `{name}` no class has any weight, so there is nothing to learn from.")
    return table


class WeightTally:
    """For each output, the total weight of the rows so far, and their number without the padding."""

    def __init__(self, network: Network, objective: Objective, tables: ClassWeights | None = None) -> None:
        self._network, self._objective = network, objective
        self._tables = tables or (None,) * len(objective.heads)
        self._totals, self._counts = [0.0] * len(objective.heads), [0.0] * len(objective.heads)

    def add(self, examples: Examples[Column], chosen: np.ndarray | None = None) -> list[float]:
        """Count these rows, or those that the mask `chosen` marks. Returns their own mean weight for each output."""
        own = []
        for n, head in enumerate(self._objective.heads):
            total, count = _tallied(head.loss, self._tables[n], examples.targets[n], examples.weights[n], chosen)
            self._totals[n] += total
            self._counts[n] += count
            own.append(_mean(total, count))
        return own

    @property
    def means(self) -> list[float]:
        return list(map(_mean, self._totals, self._counts))

    def require_weight(self, what: str) -> None:
        if not any(total and head.weight for total, head in zip(self._totals, self._objective.heads, strict=True)):
            raise DataError(
                f"No part of {what} has any weight, so its loss would be 0 whatever the net gives. Look at "
                "`sample_weight`, `class_weight`, `loss_weights` and `ignore_index`."
            )

    def normalized(self, examples: Examples[Column]) -> Examples[Column]:
        """The examples, with their weights divided by the mean so far."""
        weights = list(examples.weights)
        for index, (column, mean) in enumerate(zip(examples.weights, self.means, strict=True)):
            if mean != 1:
                dtype = self._network.outputs[index].dtype
                own = np.ones(examples.rows) if column is None else column.on_host(slice(None))
                name = "class_weight" if column is None else column.name
                weights[index] = Column(name, (own / np.float64(mean)).astype(dtype), Spec(own.shape[1:], dtype))
        return examples._replace(weights=tuple(weights))


def _mean(total: float, count: float) -> float:
    return float(total / count) if total else 1.0


def _tallied(
    loss: Loss, table: Sequence[float] | None, target: Column, weights: Column | None, chosen: np.ndarray | None
) -> tuple[float, float]:
    """The total weight, and the number of rows. A row that is partly padding counts as a fraction of one."""
    if table is None and weights is None:
        return (len(target) if chosen is None else np.count_nonzero(chosen),) * 2  # type: ignore[return-value]
    total = by_class = count = 0.0
    are_labels = table is not None
    for rows in target.chunks():
        own = np.ones(len(range(len(target))[rows])) if weights is None else weights.on_host(rows).astype(np.float64)
        own = own if chosen is None else (own.T * chosen[rows]).T
        total, count = total + len(own) * own.mean(), count + len(own) * (own != 0).mean()
        if are_labels and (of_labels := _of_labels(loss, np.array(table), target.on_host(rows))) is not None:
            by_class += len(own) * (of_labels.T * own.T).mean()
        else:
            are_labels = False
    return by_class if are_labels else total, count  # as in PyTorch, soft targets' classes do not count in the total


def _of_labels(loss: Loss, table: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
    """The weight of each term's class, or None if the targets are soft. A row of zeros has no class."""
    if targets.dtype.kind == "f" and not np.isin(targets, (0, 1)).all():
        return None
    if targets.dtype.kind == "i" or not isinstance(loss, CrossEntropy):
        return table.take(targets.astype(np.int64), mode="clip")
    return np.moveaxis(targets, loss.axis, -1) @ table if (targets.sum(loss.axis) <= 1).all() else None
