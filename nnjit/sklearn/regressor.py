"""The regressor."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from nnjit.errors import ShapeError
from nnjit.graph import Value
from nnjit.nn.module import Sequential
from nnjit.sklearn.estimator import NetEstimator
from nnjit.sklearn.tables import Table
from nnjit.support.streams import warn


class NetRegressor(RegressorMixin, NetEstimator):
    """A net that predicts one number for each row, or several. Predictions are shaped like `y`.

    Parameters and attributes are those of `NetClassifier`, without `class_weight` and `classes_`. The default loss
    is "mse". The default net ends by scaling its output to the mean and spread of the first targets that it meets,
    and its default loss measures each error in that spread. The type of `y` counts towards `dtype` too.
    """

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one more epoch, over these rows."""
        sets_scale = self.net is None and not self.__sklearn_is_fitted__()
        self._fit_one_epoch(X, y, sample_weight)
        if sets_scale and not self._varies.all():
            warn(
                "The first targets do not vary, so the default net takes their spread to be 1 from now on. If it is "
                "far from that, start afresh, and give the first call of `partial_fit` more rows.",
                stacklevel=2,
            )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The net's output, with rows shaped like those of `y`."""
        return self._outputs(X).reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _checked_targets(self, y: np.ndarray) -> np.ndarray:
        return check_array(y, ensure_2d=False, input_name="y")

    def _learn_targets(self, y: np.ndarray) -> int:
        self._target_shape, self.n_outputs_ = y.shape[1:], math.prod(y.shape[1:])
        return self.n_outputs_

    def _default_net(self, table: Table, outputs: int) -> Sequential:
        """A perceptron scaled to the targets.

        An optimizer's steps are sized for outputs near 1, and would take too long to reach a house price.
        """
        y = table.y.astype(np.float64)
        mean = np.average(y, 0, table.weights)
        spread = np.sqrt(np.average((y - mean) ** 2, 0, table.weights))
        self._varies = spread > 1e-12 * abs(mean)  # a constant's spread is rounding
        self._spread = spread = np.where(self._varies, spread, 1)

        def to_targets_scale(x: Value) -> Value:
            return x * np.asarray(spread, x.dtype) + np.asarray(mean, x.dtype)

        return Sequential(*super()._default_net(table, outputs).layers, to_targets_scale)

    def _loss_for(self, output: Value) -> Any:
        if (width := math.prod(output.shape[1:])) != self.n_outputs_:
            raise ShapeError(
                f"`y` has {self.n_outputs_} numbers a row, but the net gives {width}. End it in "
                f"`Linear({self.n_outputs_})`, or let `net` be a function of the number of outputs."
            )
        if self.loss is not None:
            return self.loss
        return partial(scaled_mse, self._spread) if self.net is None else "mse"

    def _numbers_in(self, table: Table) -> list[np.dtype]:
        return [*super()._numbers_in(table), table.y.dtype]

    def _encoded(self, table: Table) -> Table:
        if (width := math.prod(table.y.shape[1:])) != self.n_outputs_:
            raise ShapeError(f"The model is for a `y` with {self.n_outputs_} numbers a row, but it has {width}.")
        return table if table.y.dtype.kind == "f" else table._replace(y=table.y.astype(np.float64))


def scaled_mse(spread: np.ndarray, prediction: Value, target: Value) -> Value:
    return ((prediction - target) / np.asarray(spread, prediction.dtype)) ** 2
