"""Data that scikit-learn has validated, in the forms that `Model` takes. Sparse rows become dense a batch at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse
from sklearn.model_selection import train_test_split

from nnjit.errors import DataError
from nnjit.training.batches import Previewable
from nnjit.training.model import Model
from nnjit.training.sources import shuffle_for_epoch

DENSE_ELEMENTS = 2**22  # how much of a sparse matrix prediction makes dense at a time


class Table(NamedTuple):
    x: Any  # an array, or a CSR matrix
    y: np.ndarray
    weights: np.ndarray | None

    def take(self, rows: np.ndarray) -> Table:
        return Table(self.x[rows], self.y[rows], None if self.weights is None else self.weights[rows])

    def split(self, share: float, strata: np.ndarray | None, seed: int) -> tuple[Table, Table]:
        """The rows to train on, and those to validate on."""
        rows = np.arange(len(self.y))
        refusal = f"`validation_split` cannot hold out {share:g} of {len(rows)} rows"
        advice = "Choose another share, or 0, with which `early_stopping` watches the training loss."
        try:
            kept, held_out = train_test_split(rows, test_size=share, stratify=strata, random_state=seed % 2**32)
        except ValueError as error:
            raise DataError(f"{refusal}: {str(error).rstrip('.')}. {advice}") from None
        if self.weights is not None and not (self.weights[kept].any() and self.weights[held_out].any()):
            raise DataError(f"{refusal}: one of the two parts would have no weight. {advice}")
        return self.take(np.sort(kept)), self.take(np.sort(held_out))


class DenseBatches(Previewable):
    """Dense batches of a sparse table. With a seed, each pass has the order that `Model.fit` gives to dense rows."""

    def __init__(self, table: Table, size: int, seed: int | None = None, first_epoch: int = 0) -> None:
        self.table, self.size, self.seed, self.epochs = table, size, seed, itertools.count(first_epoch)

    def preview(self) -> DenseBatches | None:
        return None if self.table.weights is None else DenseBatches(self.table, self.size)

    def __len__(self) -> int:
        return math.ceil(len(self.table.y) / self.size)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        order = np.arange(len(self.table.y))
        if self.seed is not None:
            shuffle_for_epoch(order, self.seed, next(self.epochs))
        for start in range(0, len(order), self.size):
            x, y, weights = self.table.take(order[start : start + self.size])
            yield x.toarray(), y, weights


def fit_arguments(
    training: Table, validation: Table | None, batch_size: int, seed: int | None, first_epoch: int
) -> dict[str, Any]:
    """The data arguments of `Model.fit`. Without a seed, rows keep their order."""
    if issparse(training.x):
        return {
            "x": DenseBatches(training, batch_size, seed, first_epoch),
            "validation_data": validation and DenseBatches(validation, batch_size),
        }
    x, y, weights = training
    batching = {"batch_size": batch_size, "shuffle": seed is not None}
    return {"x": x, "y": y, "sample_weight": weights, "validation_data": validation} | batching


def outputs(model: Model, x: Any) -> np.ndarray:
    """The net's output, as a matrix."""
    if not issparse(x):
        return model.predict(x).reshape(len(x), -1)
    rows = max(1, DENSE_ELEMENTS // x.shape[1])
    return np.concatenate([outputs(model, x[start : start + rows].toarray()) for start in range(0, x.shape[0], rows)])
