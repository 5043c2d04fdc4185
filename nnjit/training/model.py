"""The model: a net with its weights, its loss and its optimizer."""

from __future__ import annotations

import copy
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nnjit import saving
from nnjit.backends import notice
from nnjit.compiler.settings import checked_settings
from nnjit.distributed.group import Group
from nnjit.errors import DataError, DeviceError
from nnjit.extras import needed_for
from nnjit.graph import BATCH
from nnjit.interruptions import ctrl_c_delayed, delays_fork, fork_delayed
from nnjit.nn.init import initial_value
from nnjit.nn.objective import Objective
from nnjit.nn.optim import Optimizer, own_optimizer
from nnjit.options import as_paths, flag_or_level, unknown, whole_number
from nnjit.saving import Snapshot
from nnjit.training import building, snapshots
from nnjit.training.arrays import Names
from nnjit.training.callbacks import as_callbacks
from nnjit.training.display import reports
from nnjit.training.display.profile import Profile, profiled
from nnjit.training.examples import Checker
from nnjit.training.fit import Fit
from nnjit.training.history import History
from nnjit.training.parallel.fit import GroupFit
from nnjit.training.parallel.saving import writing_once
from nnjit.training.parallel.team import teaming
from nnjit.training.runtime import Runtime
from nnjit.training.shortcut import Shortcuts
from nnjit.training.sources import Opener
from nnjit.training.state import State
from nnjit.training.tasks import Activate, Differentiate, InputGradient, PullBack
from nnjit.training.updater import Updater

if TYPE_CHECKING:
    from nnjit.inference import Accumulator, Predictor


class Model:
    """A net, traced and placed, with its own weights.

    Args:
        net: a layer, a `Sequential` or a `Module`.
        input_shape: of one sample; a list of shapes for a net with several inputs.
        loss: a name, one from `nnjit.losses`, or a function of `nnjit.ops` that gives one value a row. A net with
            several outputs takes lists for this, for `loss_weights` and for `metrics`.
        optimizer: it is copied. None means `Adam()`.
        metrics: names, ones from `nnjit.metrics`, or functions of NumPy arrays `(prediction, target)`.
        device: "cpu", "cuda", "cuda:N", "auto" or "reference", for the layers that name none. "auto" puts each
            layer where it is estimated to be fastest, at a batch of 32.
        input_dtype: for inputs that are integers or booleans.
        precision: "full", or "tf32" or "bf16" for a GPU's tensor cores.
        threads: on the CPU. The default is every core that the process may use.
        seed: decides the first weights, shuffling, the validation split and dropout.

    Attributes:
        history: that of the latest `fit`, even if it was interrupted.
        stop_training: a callback sets it to end `fit`.
    """

    history: History | None = None
    stop_training = False
    _group: Group | None = None  # that has trained it, so that all its ranks hold this model
    _changing: threading.RLock  # held by whatever changes the model, or must see it whole

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls)
        model._changing, _models[id(model)] = threading.RLock(), model
        return model

    def __init__(
        self,
        net: Any,
        input_shape: Any,
        *,
        loss: Any = None,
        loss_weights: Sequence[float] | None = None,
        optimizer: Optimizer | str | None = None,
        metrics: Any = (),
        device: str = "auto",
        dtype: Any = "float32",
        input_dtype: Any = None,
        precision: str = "full",
        threads: int | None = None,
        seed: int | None = None,
    ) -> None:
        with fork_delayed():  # the first model imports much
            network, initializers = building.traced(net, input_shape, input_dtype, dtype)
            objective, seed = Objective.of(network, loss, loss_weights, metrics), building.checked_seed(seed)
            state = State(network, device, checked_settings(threads, precision), seed, trains=objective is not None)
            runtime = Runtime(state, own_optimizer(optimizer))
            for name, variable in network.weights.items():
                runtime.state.write({name: initial_value(variable, initializers[name], seed)})
        self._begin(runtime, objective, device, threads, seed, 0, ())

    def _begin(
        self,
        runtime: Runtime,
        objective: Objective | None,
        device: str,
        threads: int | None,
        seed: int,
        epochs: int,
        columns: Sequence[Names | None],
    ) -> None:
        self._runtime, self._network, self._objective = runtime, runtime.state.network, objective
        self._device, self._threads, self._seed, self._epochs = device, threads, seed, epochs
        self._checker = Checker(self._network, objective, runtime.state.entry, tuple(columns))
        self._inference = Activate(tuple(range(self._network.output_count)))
        self._shortcuts = Shortcuts(runtime.state, self._inference)
        self._is_fitting = False

    @contextmanager
    def _all_at_once(self) -> Iterator[None]:
        """For a change that takes several writes."""
        with self._changing, fork_delayed(), ctrl_c_delayed():
            yield

    # Training

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        validation_data: Any = None,
        validation_split: float = 0.0,
        sample_weight: Any = None,
        class_weight: Any = None,
        callbacks: Any = (),
        verbose: bool = True,
        group: Group | None = None,
    ) -> History:
        """Train for `epochs` more passes over the data.

        Args:
            x: the inputs. Without `y`: an iterable of (x, y) or (x, y, sample_weight) batches, or a function that
                gives one for each epoch.
            validation_data: a tuple (x, y) or (x, y, sample_weight), or batches as for `x`.
            validation_split: the share of rows to hold out. They depend only on the seed and the number of rows,
                and with `shuffle=False` they are the last ones.
            sample_weight: a weight for each row, which makes the loss a weighted mean. Metrics are not weighted.
            class_weight: a weight for each class, as a list or a dict, for a cross-entropy. Validation ignores it.
            callbacks: from `nnjit.callbacks`, or functions of (epoch, logs).
            group: `nnjit.distributed.world()`, to share each batch among the ranks of an MPI job. Every rank makes
                the same call with the same data, and all start from rank 0's weights.
        """
        if not isinstance(group, Group | None):
            raise DataError(f"`group` must be `nj.distributed.world()` or None, but got {group!r}.")
        with self._changing, ExitStack() as stack:
            team = stack.enter_context(teaming(group, self)) if group and group.size > 1 else None
            epochs, batch_size = whole_number("epochs", epochs, least=0), whole_number("batch_size", batch_size)
            shuffle = flag_or_level("shuffle", shuffle)
            verbose = flag_or_level("verbose", verbose) and not (group and group.rank)
            callbacks, objective = as_callbacks(callbacks), self._required_objective()
            stack.enter_context(notice.allowed(verbose))
            checker, seed = copy.copy(self._checker), team.seed if team else self._seed
            opener = Opener(stack, self._runtime, checker, epochs, batch_size, seed if shuffle else None)
            sources = opener.open(x, y, sample_weight, class_weight, validation_data, validation_split)
            stack.callback(setattr, self, "_is_fitting", self._is_fitting)
            self._is_fitting = True
            if self._group and self._group.rank and not team:  # its checkpoints are its own, and wait for nobody
                stack.callback(setattr, self, "_group", self._group)
                self._group = None
            parts = self, objective, checker, sources, callbacks
            return (GroupFit(*parts, team) if team else Fit(*parts)).run(epochs, verbose)

    def train_step(self, x: Any, y: Any, *, sample_weight: Any = None) -> float:
        """Make one update from this batch. Returns the loss before it."""
        objective, examples = self._required_objective(), self._checker.labelled(x, y, sample_weight)
        with self._changing:
            return float(objective.batch_losses(self._runtime.train(objective, examples))[0])

    def loss_and_gradients(self, x: Any, y: Any, *, sample_weight: Any = None) -> tuple[float, dict[str, np.ndarray]]:
        """The loss that `train_step` would see, and the gradient of each weight that is not frozen."""
        objective, examples = self._required_objective(), self._checker.labelled(x, y, sample_weight)
        results, gradients = self._runtime.gradients(Differentiate(objective, self._runtime.state.frozen), examples)
        return float(objective.batch_losses(results)[0]), gradients

    def backward(self, x: Any, output_gradient: Any, *, training: bool = True) -> tuple[Any, dict[str, np.ndarray]]:
        """The gradients of sum(output * output_gradient): for the input, and for each weight that is not frozen.

        An input that holds no floats gets None.
        """
        examples = self._checker.output_gradients(x, output_gradient)
        task = PullBack(flag_or_level("training", training), self._runtime.state.frozen)
        results, gradients = self._runtime.gradients(task, examples)
        by_input = [results.get(InputGradient(position)) for position in range(len(examples.inputs))]
        return by_input if self._network.lists_inputs else by_input[0], gradients

    def apply_gradients(self, gradients: Mapping[str, Any]) -> None:
        """Make one update. Batch norm also takes in the batch of the latest `backward` or `loss_and_gradients`."""
        with self._changing:
            self._runtime.apply_gradients(gradients)

    @property
    def optimizer(self) -> Optimizer:
        """The model's own. A change to it counts from the next step; assigning another starts that one afresh."""
        return self._runtime.updater.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | str) -> None:
        with self._all_at_once():
            state = self._runtime.state
            self._runtime.updater = Updater(state, own_optimizer(optimizer))
            state.engine.write(state.step, np.asarray(0))

    def freeze(self, *paths: str) -> None:
        """Keep these layers, and all inside them, as they are. With no paths, the whole net."""
        with self._all_at_once():
            self._runtime.updater.freeze(self._runtime.state.frozen | self._network.weights_within(paths or [""]))

    def unfreeze(self, *paths: str) -> None:
        """Undo `freeze` for these layers. With no paths, for the whole net."""
        with self._all_at_once():
            self._runtime.updater.freeze(self._runtime.state.frozen - self._network.weights_within(paths or [""]))

    # Inference

    def predict(self, x: Any, *, batch_size: int | None = None, training: bool = False) -> Any:
        """The net's output as a new array, or a list of them.

        With `training`, the rows are one batch whatever `batch_size` is, and dropout draws the masks that the next
        `backward` will.
        """
        is_plain = (training is False or not flag_or_level("training", training)) and batch_size is None
        if is_plain and (quick := self._shortcuts.predict(x)):
            return quick if self._network.lists_outputs else quick[0]
        examples, task = self._checker.inputs(x), self._inference
        size = None if batch_size is None else whole_number("batch_size", batch_size)
        if training:
            task, size = Activate(task.positions, True, self._runtime.state.frozen), examples.rows
        outputs = self._runtime.activate(task, examples, size)
        if is_plain and examples.rows <= self._runtime.inference_batch:
            self._shortcuts.learn(x, examples)
        return list(outputs.values()) if self._network.lists_outputs else outputs[0]

    def activations(self, x: Any, paths: Iterable[str] | None = None) -> dict[str, Any]:
        """The output of each layer, or of those in `paths`. A layer's later uses are "relu:1", "relu:2"."""
        uses = {use.name: use for use in self._network.uses if use.outputs}
        default = [name for name, use in uses.items() if not use.is_container]
        names = default if paths is None else as_paths("paths", paths)
        for name in set(names) - uses.keys():
            raise unknown("layer", name, uses)
        positions = tuple(position for name in names for position in uses[name].outputs)
        by_rows = all(self._network.graph.outputs[position].shape[:1] == (BATCH,) for position in positions)
        examples = self._checker.inputs(x)
        arrays = self._runtime.activate(Activate(positions), examples, None if by_rows else examples.rows)
        found = {name: [arrays[position] for position in uses[name].outputs] for name in names}
        return {name: each[0] if len(each) == 1 else each for name, each in found.items()}

    def evaluate(self, x: Any, y: Any, *, sample_weight: Any = None) -> dict[str, float]:
        """The loss and the metrics over all the rows."""
        objective = self._required_objective()
        return objective.report(self._runtime.score(objective, self._checker.labelled(x, y, sample_weight)))

    def predictor(self) -> Predictor:
        """A snapshot on the CPU that `@njit` code can call, one sample at a time."""
        weights = self.state_dict()
        with fork_delayed():
            from nnjit.inference import Predictor  # it loads Numba

            return Predictor(self._network, weights)

    def accumulator(self, max_depth: int = 128) -> Accumulator:
        """As `predictor`, for an input that changes a little at a time. The first layer must be linear."""
        weights = self.state_dict()
        with fork_delayed():
            from nnjit.inference import Accumulator

            return Accumulator(self._network, weights, max_depth)

    # Weights, devices and files

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the weights and running statistics, under PyTorch's names and in its layouts."""
        with self._changing:
            weights = self._runtime.state.read()
        return weights | {alias: weights[first].copy() for alias, first in self._network.aliases.items()}

    def load_state_dict(self, d: Mapping[str, Any], *, skip: Iterable[str] = ()) -> None:
        """Replace every weight, apart from those of the layers in `skip`. After an error, none has changed."""
        with self._all_at_once():
            self._runtime.state.write(self._runtime.state.checked_weights(d, skip))

    def to(self, device: str) -> Self:
        """Move the weights and the optimizer's state. A named device wins over those that layers name."""
        with self._all_at_once():
            if self._is_fitting:
                raise DeviceError("A model cannot move while `fit` is running.")
            optimizer = self.optimizer
            self._restore(snapshots.bound_for(self._snapshot(), device), device)
            self._runtime.updater.optimizer = optimizer
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `nnjit.load` needs to predict or to train on. The file appears whole or not at all.

        After a `fit` with a group, rank 0 writes it and the other ranks wait for that.
        """
        with writing_once(self, _checked_path(path)) as is_writer:
            if is_writer:
                saving.write(path, self._snapshot())

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write what `predict` computes as an ONNX file, for any batch size. It appears whole or not at all.

        After a `fit` with a group, the ranks act as they do in `save`.
        """
        path = _checked_path(path)
        with fork_delayed(), needed_for("`export_onnx`", install="onnx"):
            from nnjit.exporting import export
        with writing_once(self, path) as is_writer:
            if is_writer:
                with self._changing:
                    state, weights = self._runtime.state, self._runtime.state.read()
                export(path, self._network, weights, state.mode(training=False))

    def _snapshot(self) -> Snapshot:
        with self._changing:
            return snapshots.take(self._runtime, self._checker, self._threads, self._seed, self._epochs)

    @delays_fork
    def _restore(self, snapshot: Snapshot, device: str) -> Self:
        runtime = snapshots.revive(snapshot, device)
        self._begin(
            runtime, snapshot.objective, device, snapshot.threads, snapshot.seed, snapshot.epochs, snapshot.columns
        )
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        return snapshots.pickled(self._snapshot(), self._device)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._restore(*snapshots.unpickled(state))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self).__new__(type(self))._restore(self._snapshot(), self._device)

    # Looking inside

    @property
    def seed(self) -> int:
        """The one that was given, or else the one that was drawn."""
        return self._seed

    @property
    def placement(self) -> dict[str, str]:
        """The device of each layer, by its path."""
        return self._runtime.state.placement

    def summary(self) -> str:
        """The layers, with their shapes, parameters and devices."""
        return reports.summary(self._runtime.state)

    def explain(self, *, batch_size: int = 32) -> str:
        """The kernels of a step and those passed over, its fusions, transfers and memory, and what "auto" estimates."""
        with self._changing:
            return reports.explain(self._runtime, self._objective, whole_number("batch_size", batch_size))

    def draw(self) -> Any:
        """A Matplotlib figure of the layers and what flows between them, coloured by device."""
        with self._changing, fork_delayed():
            return reports.drawing(self._runtime.state)

    def profile(self, x: Any, y: Any = None) -> Profile:
        """The time of each kernel in a training step on this batch, or without `y` in inference. It changes nothing."""
        twin = copy.deepcopy(self)
        if y is None:
            return profiled(twin._runtime.state, twin._inference, twin._checker.inputs(x))
        task = twin._runtime.training_task(self._required_objective())
        return profiled(twin._runtime.state, task, twin._checker.labelled(x, y))

    def __repr__(self) -> str:
        count = sum(self._network.weights[name].spec.size for name in self._network.parameters)
        return f"<Model with {count:,} parameters on {' and '.join(sorted(set(self.placement.values())))}>"

    def _repr_html_(self) -> str:
        return reports.overview(repr(self).strip("<>"), self._runtime, self._objective, self._epochs)

    def _required_objective(self) -> Objective:
        if self._objective is None:
            raise DataError('This model has no loss. Give `nj.Model` one, such as `loss="mse"`.')
        return self._objective


def _checked_path(path: Any) -> str | os.PathLike[str]:
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"`path` must be a str or a Path, but got a {type(path).__name__}.")
    return path


_models: weakref.WeakValueDictionary[int, Model] = weakref.WeakValueDictionary()


def _free_after_fork() -> None:
    """A thread that was using a model does not exist in the child, and would never let go."""
    for model in list(_models.values()):
        if model._changing.acquire(blocking=False):
            model._changing.release()
        else:
            model._changing, model._is_fitting = threading.RLock(), False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_after_fork)


def load(
    path: str | os.PathLike[str], *, device: str = "auto", functions: Iterable[Any] | Mapping[str, Any] = ()
) -> Model:
    """The model that `Model.save` wrote, ready to predict or to train on. No code from the file is run.

    Args:
        device: a named one wins over those that layers name. With "auto" they keep theirs, if it is here.
        functions: what a file cannot hold: lifted and foreign functions, your own ops' classes and your metrics.
            They are matched by name; pass a dict to give other names.
    """
    snapshot = saving.read(_checked_path(path), saving.by_name(functions))
    snapshot = snapshots.bound_for(snapshot, device)
    with saving.blamed_on(os.fspath(path)):  # some faults show only once the batch size is bound
        return Model.__new__(Model)._restore(snapshot, device)
