"""What the classifier and the regressor share: their parameters, and the making and training of a model."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from nnjit.errors import DataError, ShapeError
from nnjit.graph import Value
from nnjit.nn.module import Module, Sequential
from nnjit.nn.optim import Optimizer, own_optimizer
from nnjit.nn.schedules import RateLike
from nnjit.sklearn import arguments, tables
from nnjit.sklearn.tables import Table
from nnjit.support.arrays import readable
from nnjit.support.options import flag, listed, real_number, whole_number
from nnjit.training import building
from nnjit.training.callbacks import EarlyStopping, as_callbacks
from nnjit.training.history import History
from nnjit.training.model import Model

HIDDEN_LAYER_SIZES, EARLY_STOPPING_SPLIT = (100,), 0.1
FEATURES = {"accept_sparse": "csr", "allow_nd": True}
NET_OPTION, OPTIMIZER_SETTING = "net__", "optimizer__"
# The parameters that a model cannot take in once it is built.
BUILT_IN = ("net", "hidden_layer_sizes", "loss", "metrics", "dtype", "input_dtype", "device", "threads")


@dataclass(eq=False, repr=False)
class NetEstimator(BaseEstimator, ABC):
    net: Any = None
    _: KW_ONLY
    net_options: Mapping[str, Any] | None = None
    hidden_layer_sizes: int | Sequence[int] = HIDDEN_LAYER_SIZES
    loss: Any = None
    optimizer: Optimizer | str = "adam"
    lr: RateLike | None = None
    epochs: int = 50
    batch_size: int = 32
    shuffle: bool = True
    early_stopping: bool = False
    patience: int = 5
    validation_split: float | None = None
    metrics: Any = ()
    callbacks: Any = ()
    warm_start: bool = False
    dtype: Any = None
    input_dtype: Any = None
    device: str = "auto"
    threads: int | None = None
    verbose: bool = False
    random_state: int | np.random.RandomState | None = None

    # What depends on the kind of targets

    @abstractmethod
    def _checked_targets(self, y: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _learn_targets(self, y: np.ndarray) -> int:
        """Note what the first targets are like. Returns the number of outputs that they call for."""

    @abstractmethod
    def _loss_for(self, output: Value) -> Any:
        """The loss for this output of the net. Raises if the output does not suit the targets."""

    def _encoded(self, table: Table) -> Table:
        """The table, with its targets and weights as the loss takes them."""
        return table

    def _by_class(self, training: Table) -> tuple[Table, np.ndarray | None]:
        """The rows to train on, and the `class_weight` for `Model.fit`."""
        return training, None

    def _numbers_in(self, table: Table) -> list[np.dtype]:
        """The types that the model's floats must hold. Indices and masks do not become floats."""
        arriving = building.arriving_dtype(self.input_dtype, np.dtype(np.float64))
        return [table.x.dtype] if arriving.kind == "f" else []

    def _strata(self, y: np.ndarray) -> np.ndarray | None:
        return None

    def _default_net(self, table: Table, outputs: int) -> Sequential:
        return arguments.perceptron(self.hidden_layer_sizes, outputs, flatten=table.x.ndim > 2)

    # scikit-learn's protocol

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model for `epochs`, or with `warm_start` the present one."""
        is_new = not (flag("warm_start", self.warm_start) and self.__sklearn_is_fitted__())
        return self._fit(X, y, sample_weight, is_new, whole_number("epochs", self.epochs))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """With `deep`, each of `net_options` is also there as `net__name`."""
        options = self.net_options if deep and isinstance(self.net_options, Mapping) else {}
        return super().get_params(deep) | {NET_OPTION + name: value for name, value in options.items()}

    def set_params(self, **params: Any) -> Self:
        """`net__name` sets one of `net_options`, and `optimizer__name` a setting in a copy of the optimizer."""
        options, settings = (
            {key.removeprefix(prefix): params.pop(key) for key in list(params) if key.startswith(prefix)}
            for prefix in (NET_OPTION, OPTIMIZER_SETTING)
        )
        if settings:
            params["optimizer"] = own_optimizer(params.get("optimizer", self.optimizer))
            for name, value in settings.items():
                setattr(params["optimizer"], name, value)
        super().set_params(**params)
        if options:
            self.net_options = {**(self.net_options or {}), **options}
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    # Training

    @contextmanager
    def _undone_by_errors(self) -> Iterator[None]:
        """A fit that fails leaves the earlier one in place. Ctrl-C keeps what has been learnt."""
        before = dict(vars(self))
        try:
            yield
        except BaseException as error:
            if isinstance(error, Exception) or vars(self).get("model_") is before.get("model_"):
                self.__dict__ = before
            raise

    def _fit_one_epoch(self, x: Any, y: Any, sample_weight: Any, **known: Any) -> Self:
        if self.early_stopping or self.validation_split:
            raise DataError("`partial_fit` holds no rows out, so it cannot use `early_stopping` or `validation_split`.")
        return self._fit(x, y, sample_weight, not self.__sklearn_is_fitted__(), 1, **known)

    def _fit(self, x: Any, y: Any, sample_weight: Any, is_new: bool, epochs: int, **known: Any) -> Self:
        """Build a model if `is_new`, and train it.

        `known` is what the caller says of the targets, for `_learn_targets`.
        """
        with self._undone_by_errors() if is_new else nullcontext():
            x, y = validate_data(self, readable(x, "X"), readable(y, "y"), reset=is_new, multi_output=True, **FEATURES)
            y = self._checked_targets(y.toarray() if issparse(y) else y)
            table = Table(x, y, arguments.row_weights(readable(sample_weight, "sample_weight"), len(y)))
            if is_new:
                self._build(table, self._learn_targets(y, **known))
            else:
                self._require_same_model()
            self._train(self._encoded(table), self._strata(y), epochs)
        return self

    def _build(self, table: Table, outputs: int) -> None:
        net, shape = self._net(table, outputs), table.x.shape[1:]
        dtype = arguments.floats_for(self._numbers_in(table)) if self.dtype is None else self.dtype
        network, _ = building.traced(net, shape, self.input_dtype, dtype)
        if network.lists_outputs or network.outputs[0].ndim > 2:
            shapes = " and ".join(str(output.shape) for output in network.outputs)
            raise ShapeError(f"`net` must give one array of shape (batch, outputs), but it gives {shapes}.")
        self._optimizer = self._wanted_optimizer()
        self.model_ = Model(
            net,
            shape,
            loss=self._loss_for(network.outputs[0]),
            optimizer=self._optimizer,
            metrics=self.metrics,
            device=self.device,
            dtype=dtype,
            input_dtype=self.input_dtype,
            threads=arguments.allowed_threads() if self.threads is None else self.threads,
            seed=arguments.seed_from(self.random_state),
        )
        self.history_, self.n_iter_, self._built_with = History(), 0, self._built_in()

    def _net(self, table: Table, outputs: int) -> Module:
        if not isinstance(self.net_options, Mapping | None):
            raise DataError(f"`net_options` must be a dict of keyword arguments, but got {self.net_options!r}.")
        if self.net is not None and not np.array_equal(self.hidden_layer_sizes, HIDDEN_LAYER_SIZES):
            raise DataError("`hidden_layer_sizes` shapes only the default net. To size your own, use `net_options`.")
        if self.net is not None and not isinstance(self.net, Module):
            return arguments.made_by(self.net, outputs, self.net_options or {})
        if self.net_options:
            raise DataError(f"To take {listed(self.net_options)}, `net` must be a function or class that makes a net.")
        return self._default_net(table, outputs) if self.net is None else self.net

    def _built_in(self) -> dict[str, Any]:
        return {name: value for name, value in self.get_params().items() if name.partition("__")[0] in BUILT_IN}

    def _require_same_model(self) -> None:
        old, new = self._built_with, self._built_in()
        pairs: dict[str, Any] = {name: (old.get(name), new.get(name)) for name in old | new}
        if changed := [name for name, (then, now) in pairs.items() if not (then is now or np.array_equal(then, now))]:
            raise DataError(
                f"{listed(changed)} changed after the model was built, so its training cannot go on. "
                "To start afresh, call `fit` with `warm_start=False`."
            )

    def _wanted_optimizer(self) -> Optimizer:
        optimizer = own_optimizer(self.optimizer)
        return optimizer if self.lr is None else dataclasses.replace(optimizer, lr=self.lr)

    def _update_optimizer(self) -> None:
        """Apply changed optimizer parameters. A new rate keeps the optimizer's state; any other change resets it."""
        old, new = self._optimizer, self._wanted_optimizer()
        if dataclasses.replace(new, lr=old.lr) != old:
            self.model_.optimizer = new
        elif new.lr != old.lr:
            self.model_.optimizer.lr = new.lr
        self._optimizer = new

    def _train(self, table: Table, strata: np.ndarray | None, epochs: int) -> None:
        model, callbacks = self.model_, as_callbacks(self.callbacks)
        stops_early = flag("early_stopping", self.early_stopping)
        share = EARLY_STOPPING_SPLIT * stops_early if self.validation_split is None else self.validation_split
        share = real_number("validation_split", share, least=0, most=1, exclusive=[1])
        if stops_early:
            callbacks.append(EarlyStopping("val_loss" if share else "loss", self.patience))
        training, validation = table.split(share, strata, model.seed) if share else (table, None)
        seed = model.seed if flag("shuffle", self.shuffle) else None
        batch_size = whole_number("batch_size", self.batch_size)
        training, class_weight = self._by_class(training)
        data = tables.fit_arguments(training, validation, batch_size, seed, len(self.history_.epochs))
        self._update_optimizer()
        model.history = None
        try:
            model.fit(**data, class_weight=class_weight, epochs=epochs, callbacks=callbacks, verbose=self.verbose)
        finally:
            if model.history is not None:
                self.history_._extend(model.history)
                self.n_iter_ = len(model.history.epochs)

    def _outputs(self, x: Any) -> np.ndarray:
        check_is_fitted(self)
        return tables.outputs(self.model_, validate_data(self, readable(x, "X"), reset=False, **FEATURES))
