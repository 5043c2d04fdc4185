"""The classifier."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import column_or_1d

from nnjit.errors import DataError, ShapeError
from nnjit.graph import Value
from nnjit.nn.losses import Loss
from nnjit.sklearn.estimator import NetEstimator
from nnjit.sklearn.readout import Readout
from nnjit.sklearn.tables import Table
from nnjit.support.options import listed, non_negative


@dataclass(eq=False, repr=False, kw_only=True)
class NetClassifier(ClassifierMixin, NetEstimator):
    """A net that predicts a class for each row, or for a matrix `y` of zeros and ones, a set of labels.

    Args:
        net: a net, or a function or class that makes one from the number of outputs. It may end in logits,
            `Softmax`, `LogSoftmax` or `Sigmoid`; for two classes, one output will do. None means a ReLU perceptron.
        net_options: keyword arguments for that function. A search sets them as `net__name`.
        hidden_layer_sizes: those of the default net.
        loss: as for `Model`. None means the cross-entropy that suits the net and the targets.
        lr: replaces the optimizer's own.
        early_stopping: stop after `patience` epochs without a better loss, and keep the best epoch's weights.
        validation_split: the fraction of rows to hold out. None means 0.1 with `early_stopping`, and otherwise 0.
        warm_start: `fit` trains the present model for `epochs` more.
        dtype: None means float32 if that holds the type of `X` exactly, and otherwise float64.
        input_dtype: "int64" for a net that takes indices.
        threads: None means every core, or in a joblib worker its share of them.
        class_weight: "balanced", or a dict by label. It multiplies `sample_weight`.

    The other arguments go to `Model` and `Model.fit`.

    Attributes:
        model_: the `Model`. Its outputs are in the order of `classes_`.
        history_: the `History` of all its epochs.
        n_iter_: the number of epochs in the latest call.
    """

    class_weight: Mapping[Any, float] | str | None = None

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one more epoch, over these rows. The first call needs `classes`: all that there will be."""
        if isinstance(self.class_weight, str):
            raise DataError("`partial_fit` sees too few rows to balance classes, so `class_weight` must be a dict.")
        if classes is not None:
            classes = unique_labels(classes)
        if not self.__sklearn_is_fitted__():
            if classes is None:
                raise DataError("The first call of `partial_fit` needs `classes`: all that there will be.")
        elif classes is not None and not np.array_equal(classes, self.classes_):
            raise DataError(f"`classes` was {listed(self.classes_.tolist())}, but now is {listed(classes.tolist())}.")
        return self._fit_one_epoch(X, y, sample_weight, classes=classes)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row, or a matrix like `y` of the labels that are likelier than not."""
        probabilities = self.predict_proba(X)
        if self._is_multilabel:
            return (probabilities > 0.5).astype(self._indicator_dtype)
        return self.classes_[probabilities.argmax(axis=1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`. Rows add up to 1, unless they are of several labels."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, from logits where the net gives those."""
        outputs = self._outputs(X)
        return self._readout.log_probabilities(outputs)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _checked_targets(self, y: np.ndarray) -> np.ndarray:
        if y.ndim == 1 or y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
            check_classification_targets(y)
        elif not np.isin(y, (0, 1)).all():
            raise DataError(
                f"A `y` of several columns must hold only 0 and 1, but it has {y[~np.isin(y, (0, 1))].tolist()[0]!r}. "
                "For a class in each column, wrap this in `sklearn.multioutput.MultiOutputClassifier`."
            )
        return y

    def _learn_targets(self, y: np.ndarray, classes: np.ndarray | None = None) -> int:
        self._is_multilabel, self._indicator_dtype = y.ndim == 2, y.dtype
        self.classes_ = np.arange(y.shape[1]) if self._is_multilabel else np.unique(y)
        if classes is not None:
            if self._is_multilabel and len(classes) != y.shape[1]:
                raise ShapeError(
                    f"`classes` must name each of the {y.shape[1]} columns of `y`, but it has {len(classes)}. "
                    f"Pass `classes=range({y.shape[1]})`."
                )
            self.classes_ = classes
        if len(self.classes_) < 2:
            raise DataError(
                f"A classifier needs two classes, but there is one class: {listed(self.classes_.tolist())}."
            )
        return len(self.classes_)

    def _loss_for(self, output: Value) -> Loss:
        self._readout, loss = Readout.with_loss(output, len(self.classes_), self._is_multilabel, self.loss)
        return loss

    def _strata(self, y: np.ndarray) -> np.ndarray | None:
        return None if self._is_multilabel else y

    def _encoded(self, table: Table) -> Table:
        x, y, weights = table
        if y.shape[1:] != (expected := self.classes_.shape if self._is_multilabel else ()):
            raise ShapeError(f"The model is for a `y` with rows of shape {expected}, but they are {y.shape[1:]}.")
        labels = y if self._is_multilabel else self._numbered(y)
        if self.class_weight is not None:
            self._class_weight = self._class_weights(labels, weights)
            weights = self._class_weight[labels] * (1 if weights is None else weights)
            if not weights.any():
                raise DataError("With this `class_weight` no row has any weight, so there is nothing to learn from.")
        return Table(x, self._readout.targets(labels), weights)

    def _by_class(self, training: Table) -> tuple[Table, np.ndarray | None]:
        """With label smoothing a row has a term for each class, so one weight for the row will not do."""
        if self.class_weight is None or training.y.ndim > 1 or not getattr(self.model_.loss, "label_smoothing", 0):
            return training, None
        own = self._class_weight[training.y.astype(np.int64)]
        return training._replace(weights=training.weights / np.where(own > 0, own, 1)), self._class_weight

    def _numbered(self, y: np.ndarray) -> np.ndarray:
        numbers = {label: number for number, label in enumerate(self.classes_.tolist())}
        present, places = np.unique(y, return_inverse=True)
        if unknown := [label for label in present.tolist() if label not in numbers]:
            raise DataError(f"`y` has {listed(unknown)}, but the model's classes are {listed(numbers)}.")
        return np.array([numbers[label] for label in present.tolist()])[places]

    def _class_weights(self, labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        given, classes = self.class_weight, self.classes_.tolist()
        if self._is_multilabel:
            raise DataError("`class_weight` needs one class a row. With several labels, pass `sample_weight` to `fit`.")
        if isinstance(given, str) and given == "balanced":
            totals = np.bincount(labels, weights, len(classes))
            return totals.mean() / np.where(totals > 0, totals, 1)
        # A fold may lack a class, so a key counts as misspelt only if some class is left without one.
        if not isinstance(given, Mapping) or (given.keys() - classes and classes - given.keys()):
            raise DataError(
                f'`class_weight` must be "balanced", or a dict with keys among {listed(classes)}, but got {given!r}.'
            )
        return np.array([non_negative("class_weight", given.get(label, 1)) for label in classes])
