"""The model: a net with its weights, its loss and its optimizer."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nnjit.backends.devices import open_device
from nnjit.compiler.settings import checked_settings
from nnjit.compiler.store import STORE
from nnjit.data.arrays import Names
from nnjit.data.examples import Checker
from nnjit.data.screens import Screens
from nnjit.data.traced_inputs import listed_inputs, traced_inputs
from nnjit.data.weighting import WeightTally
from nnjit.distributed.group import Group
from nnjit.errors import DataError, DeviceError, DivergenceError
from nnjit.graph import BATCH, scope
from nnjit.graph.trace import TRACE
from nnjit.io import saving
from nnjit.io.saving import Snapshot
from nnjit.io.saving.file import checksum, read_arrays, require_savable
from nnjit.nn.init import initial_value
from nnjit.nn.network import Network
from nnjit.nn.objective import Objective, joined
from nnjit.nn.optim import Optimizer, own_optimizer
from nnjit.nn.updater import Updater
from nnjit.runtime.call import changing_from_python, current_call
from nnjit.runtime.variables import Variable
from nnjit.runtime.watch import refresh_watches
from nnjit.scalar.formula import retraced
from nnjit.support.extras import needed_for
from nnjit.support.first_use import undisturbed
from nnjit.support.interruptions import ctrl_c_delayed, delays_fork, fork_delayed
from nnjit.support.options import as_paths, checked_path, flag, flag_or_level, unknown, whole_number
from nnjit.training import building, divergence, snapshots, tasks
from nnjit.training.batches import Batches
from nnjit.training.fit_call import fit_call
from nnjit.training.history import History
from nnjit.training.inspection import reports
from nnjit.training.inspection.profile import Profile, profiled
from nnjit.training.model_trainer import ModelTrainer
from nnjit.training.parallel import consistency
from nnjit.training.parallel.saving import writing_once
from nnjit.training.predict_into import predict_into
from nnjit.training.runtime import Runtime
from nnjit.training.settings import Fixed, OfObjective
from nnjit.training.sources import Opener
from nnjit.training.state import State, layer_prefix
from nnjit.training.trainer import Trainable
from nnjit.training.weights import checked_weights, traced_gradients

if TYPE_CHECKING:
    from nnjit.native import Accumulator, Predictor
    from nnjit.native.device_function import DeviceFunction

REBUILD = "Build a model with it, and load the weights into that."


class Model(Trainable):
    """A net, traced and placed, with its own weights.

    Args:
        net: a layer, a `Sequential` or a `Module`.
        input_shape: of one sample, with None for an axis that may differ from call to call; a list of shapes for a
            net with several inputs.
        loss: a name, one from `nnjit.losses`, or a function of `nnjit.ops` that gives one value a row. A net with
            several outputs takes lists for this, for `loss_weights` and for `metrics`.
        optimizer: it is copied. None means `Adam()`.
        metrics: names, ones from `nnjit.metrics`, or functions of NumPy arrays `(prediction, target)`.
        device: "cpu", "cuda", "cuda:N", "auto" or "reference", for the layers that name none. "auto" puts each
            layer where it is estimated to be fastest, at a batch of 32.
        input_dtype: for inputs that are integers or booleans.
        precision: "full", or "tf32" or "bf16" for a GPU's tensor cores. "bf16" also serves some CPUs.
        threads: on the CPU. The default is every core that the process may use.
        seed: decides the first weights, shuffling, the validation split, dropout and the net's other random numbers.
        specialize: compile what is small into code made for this net, with its sizes as constants.
            Each new set of shapes then costs a compile, once for each machine.

    Attributes:
        history: that of the latest `fit`, even if it was interrupted.
        stop_training: a callback sets it to end `fit`.
    """

    _validation_options = "`validation_split=` or `validation_data=`"

    loss = OfObjective("loss", "The loss, or one for each output. Assigning it counts from the next call.")
    loss_weights = OfObjective("weight", "The weight of each loss. A callback may assign it too.")
    metrics = OfObjective("metrics", "The metrics. Assigning them counts from the next call.")
    device = Fixed("Call `model.to(device)`.")
    dtype, precision, threads, specialize = (Fixed(REBUILD) for _ in range(4))
    lr, learning_rate = (Fixed("Assign `model.optimizer.lr`.") for _ in range(2))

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
        specialize: bool = False,
    ) -> None:
        with fork_delayed():  # the first model imports much
            network, initializers = building.traced(net, input_shape, input_dtype, dtype)
            objective, seed = Objective.of(network, loss, loss_weights, metrics), building.checked_seed(seed)
            settings = checked_settings(threads, precision, specialize)
            state = State(network, objective, retraced(own_optimizer(optimizer)), device, settings, seed)
            for name, ref in network.weights.items():
                state.write({name: initial_value(ref, initializers[name], seed, name not in network.parameters)})
        self._begin(state, device, threads, seed, 0, ())

    def _begin(
        self, state: State, device: str, threads: int | None, seed: int, epochs: int, columns: Sequence[Names | None]
    ) -> None:
        self._state, self._runtime, self._network = state, Runtime(state), state.network
        self._device, self._threads, self._seed, self._epochs = device, threads, seed, epochs
        self._checker = Checker(state.network, state.objective, state.entry, tuple(columns))
        self._screens = Screens(self._checker)
        for weight in state.weights.values():
            weight._owner = weakref.ref(self)

    @property
    def _updater(self) -> Updater:
        return self._state.updater

    @property
    def _counters(self) -> list[Variable]:
        return [self._state.step, self._state.key]

    def _restore_optimizer(self, frozen: Iterable[str], missed: Mapping[str, int], slots: Mapping[Any, Any]) -> None:
        self._updater.restore(frozen, missed, slots)
        self._runtime.freeze(self._updater.frozen)
        self._runtime.forget()

    def _change_objective(self, name: str, value: Any) -> None:
        with self._all_at_once():
            if self._is_fitting and name != "loss_weights":
                raise DataError(f"A model's `{name}` cannot change while `fit` is running; call `fit` again after it.")
            if old := self._state.objective:
                new = old.changed(self._network, name, value)
            else:
                new = Objective.of(self._network, **dict.fromkeys(("loss", "loss_weights", "metrics")) | {name: value})
            self._runtime.aim_at(new)
            self._checker.objective, self._screens = new, Screens(self._checker)

    @contextmanager
    def _all_at_once(self) -> Iterator[None]:
        """Lock the model, and delay forks and Ctrl-C, for a change that takes several writes."""
        changing_from_python("This change to a model")
        with self._changing, fork_delayed(), ctrl_c_delayed():
            try:
                yield
            finally:
                refresh_watches(self._updater.optimizer)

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
        accumulate: int = 1,
        callbacks: Any = (),
        verbose: bool = True,
        group: Group | None = None,
    ) -> History:
        """Train for `epochs` more passes over the data.

        Args:
            x: the inputs. Without `y`: an iterable of (x, y) or (x, y, sample_weight) batches, or a function that
                gives one for each epoch.
            validation_data: a tuple (x, y) or (x, y, sample_weight), or batches as for `x`.
            validation_split: the fraction of rows to hold out. They depend only on the seed and the number of rows,
                and with `shuffle=False` they are the last ones.
            sample_weight: a weight for each row, which makes the loss a weighted mean. Metrics are not weighted,
                but leave out what has a weight of 0.
            class_weight: a weight for each class, as a list or a dict, for a cross-entropy. Validation ignores it.
            accumulate: make one update from this many batches, and one from any that are left of an epoch.
            callbacks: from `nnjit.callbacks`, or functions of (epoch, logs).
            group: `nnjit.distributed.world()`, to share each batch among the ranks of an MPI job. Every rank makes
                the same call with the same data, and all start from rank 0's weights.
        """
        with fit_call(self, epochs, batch_size, shuffle, callbacks, verbose, group) as call:
            trainer = ModelTrainer(self, copy.copy(self._checker), whole_number("accumulate", accumulate), class_weight)
            call.stack.callback(trainer.close)
            opener = Opener(call.stack, trainer, call.epochs, call.batch_size, call.start(trainer, self._seed))
            return call.run(trainer, opener.open(x, y, sample_weight, validation_data, validation_split))

    def train_step(self, x: Any, y: Any, *, sample_weight: Any = None) -> float:
        """Make one update from this batch. Returns the loss before it."""
        objective = self._required_objective()
        with self._changing:
            runtime, is_plain = self._runtime, sample_weight is None and y is not None
            if not (batch := is_plain and self._screens.find(x, y)):
                examples = self._checker.labelled(x, y, sample_weight)
                batch = runtime.kind_of(examples), [column.take(slice(None)) for column in examples.flat]
                if is_plain:
                    self._screens.learn(x, y, examples, batch[0])
            try:
                return objective.total(runtime.run_arrays(runtime.training_task(tasks.train_for_losses), *batch))
            except DivergenceError as error:
                examples = self._checker.labelled(x, y, sample_weight)
                raise divergence.explained(error, runtime, examples, slice(None)) from None

    def loss_and_gradients(self, x: Any, y: Any, *, sample_weight: Any = None) -> tuple[float, dict[str, np.ndarray]]:
        """The loss that `train_step` would see, and the gradient of each weight that is not frozen."""
        objective, examples = self._required_objective(), self._checker.labelled(x, y, sample_weight)
        results, gradients = self._runtime.gradients(self._runtime.task(tasks.differentiate), examples)
        return objective.total(results), gradients

    def backward(self, x: Any, output_gradient: Any, *, training: bool = True) -> tuple[Any, dict[str, np.ndarray]]:
        """The gradients of sum(output * output_gradient): for the input, and for each weight that is not frozen.

        An input that holds no floats gets None.
        """
        examples = self._checker.output_gradients(x, output_gradient)
        task = self._runtime.task(tasks.backward, flag_or_level("training", training))
        results, gradients = self._runtime.gradients(task, examples)
        by_input = [results.get(tasks.InputGradient(position)) for position in range(len(examples.inputs))]
        return by_input if self._network.lists_inputs else by_input[0], gradients

    def apply_gradients(self, gradients: Mapping[str, Any]) -> None:
        """Make one update. Batch norm also takes in the batch of the latest `backward` or `loss_and_gradients`.

        In an `nj.function` it takes traced gradients, such as those of `nj.gradients(loss, model.weights)`.
        """
        if TRACE.get() is None:
            with self._changing:
                self._runtime.apply_gradients(gradients)
            return
        current_call("`apply_gradients`").use(self)
        self._updater.require_trainable()
        trainable = self._updater.traced_revision().trainable
        self._updater.apply_gradients(traced_gradients(self._state.weights, trainable, gradients))

    def minimize(self, loss: Any) -> None:
        """In an `nj.function`: update the unfrozen weights by the model's optimizer, down the gradient of `loss`.

        Other models and variables are constants to it.
        """
        current_call("`minimize`").use(self)
        self._updater.minimize(loss)

    @property
    def optimizer(self) -> Optimizer:
        """The model's own optimizer. A change to it counts from the next step; assigning another starts that afresh."""
        return self._updater.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | str) -> None:
        with self._all_at_once():
            self._updater.restart(retraced(own_optimizer(optimizer)))
            STORE.write(self._state.step._ref, 0)
            self._runtime.forget()

    def freeze(self, *paths: str) -> None:
        """Keep these layers, and all inside them, as they are. With no paths, the whole net."""
        with self._all_at_once():
            self._runtime.freeze(self._updater.frozen | self._network.weights_within(paths or [""]))

    def unfreeze(self, *paths: str) -> None:
        """Undo `freeze` for these layers. With no paths, for the whole net."""
        with self._all_at_once():
            self._runtime.freeze(self._updater.frozen - self._network.weights_within(paths or [""]))

    # Inference

    def __call__(self, *inputs: Any, training: bool = False) -> Any:
        """In an `nj.function`, the net on its live weights. Outside, `predict`.

        With `training`, each traced call draws new dropout masks, and moves the batch norms' statistics.
        """
        network, training = self._network, flag_or_level("training", training)
        given = listed_inputs(network, inputs)
        if TRACE.get() is None:
            return self.predict(given if network.lists_inputs else given[0], training=training)
        prefix = layer_prefix(current_call("A model").use(self))
        frozen = self._updater.traced_revision().frozen
        with scope(device=None if self._device == "reference" else self._device):
            outputs = self._state.apply(traced_inputs(network, given), training, frozen, prefix)[: network.output_count]
        self._state.advance_key(training)
        return outputs if network.lists_outputs else outputs[0]

    def predict(
        self, x: Any, *, batch_size: int | None = None, training: bool = False, out: Any = None, stream: Any = None
    ) -> Any:
        """The net's output as a new array, or a list of them.

        With `training`, the rows are one batch whatever `batch_size` is, and dropout draws the masks that the next
        `backward` will.

        Args:
            out: an array to write into and return, or a list of them, as for a function's `into`. The values of inputs
                that are on a GPU are then not checked: NaN spreads, and an index out of range gives NaN.
            stream: with `out`, a CUDA stream to keep in order with, as for `into`.
        """
        runtime = self._runtime
        if out is not None or stream is not None:
            return predict_into(runtime, self._checker, self._screens, x, out, stream, batch_size, training)
        is_plain = (training is False or not flag_or_level("training", training)) and batch_size is None
        if is_plain and (batch := self._screens.find(x)) and len(batch[1][0]) <= batch[0].inference_batch:
            outputs = runtime.run_arrays(runtime.prediction(), batch[0], batch[1])
        else:
            examples = self._checker.inputs(x)
            size = None if batch_size is None else whole_number("batch_size", batch_size)
            if training:
                outputs = runtime.run(runtime.task(tasks.infer_in_training), examples)
            else:
                outputs = runtime.run_by_rows(runtime.prediction(), examples, size)
            self._screens.learn(x, None, examples, runtime.kind_of(examples))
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
        task, examples = self._runtime.task(tasks.infer, positions), self._checker.inputs(x)
        arrays = self._runtime.run_by_rows(task, examples, None if by_rows else examples.rows)
        found = {name: [arrays[position] for position in uses[name].outputs] for name in names}
        return {name: each[0] if len(each) == 1 else each for name, each in found.items()}

    def evaluate(self, x: Any, y: Any = None, *, sample_weight: Any = None) -> dict[str, float]:
        """The loss and the metrics over all the rows. Without `y`, `x` is an iterable of batches, as for `fit`."""
        objective = self._required_objective()
        if y is None and sample_weight is None:
            return objective.report(
                joined(list(Batches(x, "x", 1, copy.copy(self._checker), self._runtime).evaluate()))
            )
        examples, tally = self._checker.labelled(x, y, sample_weight), WeightTally(self._network, objective)
        tally.add(examples)
        tally.require_weight("this data")
        return objective.report(self._runtime.evaluate(examples))

    def predictor(self, *, input_shape: Any = None, specialize: bool | None = None) -> Predictor:
        """A snapshot on the CPU that `@njit` code can call, one sample at a time.

        Args:
            input_shape: fixes any free axes.
            specialize: as for `Model`, and by default as the model is.
        """
        specialize = self._specializes(specialize)
        network, weights = self._fixed_network(input_shape, "predictor"), self.state_dict()
        with undisturbed():
            from nnjit.native import Predictor  # it loads Numba
        with fork_delayed():
            return Predictor(network, weights, specialize)

    def accumulator(
        self,
        max_depth: int = 128,
        *,
        input_shape: Any = None,
        quantize: str | None = None,
        calibration: Any = None,
        specialize: bool | None = None,
    ) -> Accumulator:
        """As `predictor`, for an input that changes a little at a time. The first layer must be linear.

        Args:
            quantize: "int16" for integer sums and an integer head. Inputs and deltas are then whole numbers.
            calibration: with `quantize`, typical input as `predict` takes it. It decides the scales.
        """
        specialize = self._specializes(specialize)
        if not (quantize is None or (isinstance(quantize, str) and quantize == "int16")):
            raise DataError(f'`quantize` must be None or "int16", but got {quantize!r}.')
        if (quantize is None) != (calibration is None):
            raise DataError('`quantize="int16"` and `calibration`, which is typical input, need each other.')
        if calibration is not None:
            columns = self._checker.inputs(calibration, "calibration").inputs
            calibration = [column.on_host(slice(None)) for column in columns]
        network, weights = self._fixed_network(input_shape, "accumulator"), self.state_dict()
        with undisturbed():
            from nnjit.native import Accumulator
        with fork_delayed():
            return Accumulator(network, weights, max_depth, calibration, specialize)

    def device_function(self, *, input_shape: Any = None) -> DeviceFunction:
        """A snapshot that one thread of your own `@cuda.jit` kernel runs, for one sample.

        It has `function(weights, x, out)`, `weights`, `source` and `sync(model)`, and needs a GPU or the simulator.
        A net is refused if a sample takes over 2**20 multiply-adds, or over 32 KiB of intermediate values.
        """
        network, weights = self._fixed_network(input_shape, "device_function"), self.state_dict()
        open_device("cuda")  # says what is missing
        with undisturbed():
            from nnjit.native.device_function import DeviceFunction
        with fork_delayed():
            return DeviceFunction(network, weights)

    def _specializes(self, asked: bool | None) -> bool:
        return self._state.engine.settings.specialize if asked is None else flag("specialize", asked)

    def _fixed_network(self, input_shape: Any, user: str) -> Network:
        return self._network.at(building.fixed_sizes(self._network, input_shape, user))

    # Weights, devices and files

    @property
    def weights(self) -> dict[str, Variable]:
        """The live weights and running statistics, as `state_dict` has them. A tied one is under its first name."""
        return vars(self).get("weights", dict(self._state.weights))

    @weights.setter
    def weights(self, own: Any) -> None:
        if type(self) is Model:
            raise DataError("`weights` cannot be replaced. Use `load_state_dict`, or `assign` to each of them.")
        vars(self)["weights"] = own  # a subclass written for release 1 may have an attribute of this name

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the weights and running statistics, under PyTorch's names and in its layouts."""
        with self._changing:
            weights = self._state.read()
        return weights | {alias: weights[first].copy() for alias, first in self._network.aliases.items()}

    def load_state_dict(self, d: Mapping[str, Any] | str | os.PathLike[str], *, skip: Iterable[str] = ()) -> None:
        """Replace every weight, apart from those of the layers in `skip`. After an error, none has changed.

        `d` is a dict, or the path of a safetensors file: one that `save` wrote, or any with weights of these names.
        """
        d = read_arrays(d) if isinstance(d, str | os.PathLike) else d
        with self._all_at_once():
            self._state.write(checked_weights(self._network, d, skip))
            self._runtime.new_buffers = {}

    def to(self, device: str) -> Self:
        """Move the weights and the optimizer's state. A named device wins over those that layers name."""
        with self._all_at_once():
            if self._is_fitting:
                raise DeviceError("A model cannot move while `fit` is running.")
            optimizer, weights = self.optimizer, self._state.weights
            self._restore(snapshots.bound_for(self._snapshot(), device), device)
            self._state.take_over(weights)
            self._updater.optimizer = optimizer
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `nnjit.load` needs to predict or to train on. The file appears whole or not at all.

        After a `fit` with a group, rank 0 writes it and the other ranks wait for that.
        """
        with writing_once(self, checked_path(path)) as is_writer:
            if is_writer:
                saving.write(path, self._snapshot())

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write what `predict` computes as an ONNX file, for any batch size and any length of a free axis.

        It appears whole or not at all. After a `fit` with a group, the ranks act as they do in `save`.
        """
        path = checked_path(path)
        with fork_delayed(), needed_for("`export_onnx`", install="onnx"):
            from nnjit.io.onnx import export
        with writing_once(self, path) as is_writer:
            if is_writer:
                export(path, self._network, self._learnt())

    def _checkpoint(self, path: str | os.PathLike[str]) -> None:
        self.save(path)

    def _require_savable(self, path: str | os.PathLike[str]) -> None:
        require_savable(path, self._snapshot())

    def _learnt(self) -> dict[Any, np.ndarray]:
        with self._changing:
            return self._state.read()

    def _return_to(self, learnt: dict[Any, np.ndarray]) -> None:
        self.load_state_dict(learnt)

    def _fingerprint(self) -> object:
        return (
            checksum("", self._state.read()),
            consistency.of_settings([self._updater]),
            self._state.steps,
            self._epochs,
        )

    def _snapshot(self) -> Snapshot:
        with self._changing:
            return snapshots.take(self._state, self._checker, self._threads, self._seed, self._epochs)

    @delays_fork
    def _restore(self, snapshot: Snapshot, device: str) -> Self:
        state = snapshots.revive(snapshot, device)
        self._begin(state, device, snapshot.threads, snapshot.seed, snapshot.epochs, snapshot.columns)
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
        """The seed that was given, or else the one that was drawn."""
        return self._seed

    @property
    def placement(self) -> dict[str, str]:
        """The device of each layer, by its path."""
        return self._state.placement

    def summary(self) -> str:
        """The layers, with their shapes, parameters and devices."""
        return reports.summary(self._state)

    def explain(self, *, batch_size: int = 32, input_shape: Any = None) -> str:
        """The kernels of a step and those passed over, its fusions, transfers and memory, and what "auto" estimates.

        `input_shape` fixes any free axes. Without it they get lengths that suit the net, which the report names.
        """
        network = self._network
        sizes = network.example_sizes if input_shape is None else building.fixed_sizes(network, input_shape, "explain")
        with self._changing:
            return reports.explain(self._runtime, whole_number("batch_size", batch_size), sizes)

    def draw(self) -> Any:
        """A Matplotlib figure of the layers and what flows between them, coloured by device."""
        with self._changing, fork_delayed():
            return reports.drawing(self._state)

    def profile(self, x: Any, y: Any = None) -> Profile:
        """The time of each kernel in a training step on this batch, or without `y` in inference. It changes nothing."""
        twin = copy.deepcopy(self)
        runtime = twin._runtime
        if y is None:
            return profiled(runtime, runtime.prediction(), twin._checker.inputs(x))
        self._required_objective()
        return profiled(runtime, runtime.training_task(tasks.train), twin._checker.labelled(x, y))

    def __repr__(self) -> str:
        count = sum(self._network.weights[name].spec.size for name in self._network.parameters)
        return f"<Model with {count:,} parameters on {' and '.join(sorted(set(self.placement.values())))}>"

    def _repr_html_(self) -> str:
        return reports.overview(repr(self).strip("<>"), self._state, self._epochs)

    def _required_objective(self) -> Objective:
        if (objective := self._state.objective) is None:
            raise DataError('This model has no loss. Give `nj.Model` one, such as `loss="mse"`.')
        return objective


def load(
    path: str | os.PathLike[str], *, device: str = "auto", functions: Iterable[Any] | Mapping[str, Any] = ()
) -> Model:
    """The model that `Model.save` wrote, ready to predict or to train on. No code from the file is run.

    Args:
        device: a named one wins over those that layers name. With "auto" they keep theirs, if it is here.
        functions: what a file cannot hold: lifted and foreign functions, your own ops' classes and your metrics.
            They are matched by name; pass a dict to give other names.
    """
    snapshot = saving.read(checked_path(path), saving.by_name(functions))
    snapshot = snapshots.bound_for(snapshot, device)
    with saving.blamed_on(os.fspath(path)):  # some faults show only once the batch size is bound
        return Model.__new__(Model)._restore(snapshot, device)
