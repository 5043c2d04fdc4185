"""`nj.fit`: the native epoch loop, over a step that a user wrote."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.devices import canonical
from nnjit.data.arrays import any_array, column_names
from nnjit.data.columns import Column
from nnjit.data.examples import Examples, check_rows
from nnjit.distributed.group import Group
from nnjit.errors import DataError, TraceError
from nnjit.graph import Spec, Value
from nnjit.graph.tree import flatten
from nnjit.nn.constraints import convertible
from nnjit.nn.objective import BEGINS_STEP, SIZES, Statistics
from nnjit.nn.updater import Updater
from nnjit.ops.dispatch import as_array
from nnjit.ops.elementwise import cast
from nnjit.programs.engines import model_states
from nnjit.programs.functions import Function
from nnjit.programs.operands import require_callable, result_value
from nnjit.runtime.call import current_call
from nnjit.runtime.executor import Traced
from nnjit.runtime.variables import Variable
from nnjit.support.options import require_arguments
from nnjit.training.building import checked_seed
from nnjit.training.feed import feeding
from nnjit.training.fit import fitting
from nnjit.training.fit_call import fit_call
from nnjit.training.history import History
from nnjit.training.parallel import consistency
from nnjit.training.sources import Rows, Sources
from nnjit.training.tasks import Task
from nnjit.training.trainer import Trainable, Trainer


def fit(
    step: Callable[..., Any],
    *arrays: Any,
    epochs: int = 1,
    batch_size: int = 32,
    shuffle: bool = True,
    seed: int | None = None,
    validation_data: Sequence[Any] | None = None,
    validation_step: Callable[..., Any] | None = None,
    callbacks: Any = (),
    verbose: bool = True,
    group: Group | None = None,
) -> History:
    """Call `step` on batches of the arrays' rows, for `epochs` more passes, with no Python between the batches.

    Args:
        step: an `nj.function` that takes a batch of each array. The history has the mean over the rows of each scalar
            in the dict that it returns, or of a lone scalar as "loss".
        seed: decides the shuffling, and the random numbers of a step that has no seed and has drawn none yet. The
            default is the function's own.
        validation_data: a tuple of arrays for `validation_step`, which runs after each epoch. Its scalars get "val_".
        callbacks: as for `Model.fit`. `Checkpoint` and `restore_best` act on the function's state.
        group: `nnjit.distributed.world()`. Each rank's `step` then sees its share of each batch, and `minimize` takes
            the mean of their gradients.
    """
    require_callable(step, "`step`")
    if isinstance(step, Trainable) and not isinstance(step, Function):
        raise DataError("`step` is a model. Call its own `fit`, or pass a function that calls its `minimize`.")
    function = step if isinstance(step, Function) else Function(step, "auto")
    with fit_call(function, epochs, batch_size, shuffle, callbacks, verbose, group) as call:
        seed = function._seed if seed is None else checked_seed(seed)
        training = Pass.of(function, _columns(arrays, "arrays", function), call.batch_size)
        validation = _validation(validation_step, validation_data, training, call.batch_size)
        trainer = StepTrainer(training, validation, call.batch_size)
        for owner in sorted(trainer.used.owners, key=id):
            call.stack.enter_context(owner._changing)
            if isinstance(owner, Trainable):
                call.stack.enter_context(fitting(owner, call.coordinator is not None))
        function._seed_if_new(seed)
        shuffle_seed = call.start(trainer, seed)
        rows = Rows(call.stack.enter_context(feeding(trainer, training.examples)), call.batch_size, None, shuffle_seed)
        held_out = validation and Rows(call.stack.enter_context(feeding(trainer, validation.examples)), call.batch_size)
        return call.run(trainer, Sources(rows, held_out))


class Pass(NamedTuple):
    """A step and the data that it runs over. `names` are those of its scalar results."""

    function: Function
    examples: Examples[Column]
    traced: Traced
    names: tuple[str, ...]

    @classmethod
    def of(cls, function: Function, examples: Examples[Column], batch_size: int) -> Pass:
        rows = min(batch_size, examples.rows)
        specs = tuple(column.row.with_shape((rows, *column.row.shape)) for column in examples.inputs)
        require_arguments(function._fn, f"`{function._name}`", *(column.name for column in examples.inputs))
        structure = flatten((tuple(range(len(specs))), {}))[1]
        traced = function._variant(function._traces.signature(structure, specs)).traced
        scalars = _scalars(traced.results.filled(traced.graph.outputs), function._name)
        return cls(function, examples, traced, tuple(scalars))

    def task(self, step: Callable[..., Any]) -> Task:
        name, owners = self.function._name, self.traced.owners
        options = name, self.names, frozenset(map(id, [*owners, *self.traced.variables]))
        return Task(_logged, step, options, tuple(x._updater.revision() for x in owners), owner=f"a call of `{name}`")


class StepTrainer(Trainer):
    subject: Function

    def __init__(self, training: Pass, validation: Pass | None, batch_size: int) -> None:
        self.subject = function = training.function
        self._training, self._validation, self.validation_batch = training, validation, batch_size
        self.executor, self.feeds, self.used = function._executor, function._feeds, function._traces.used
        self.directions = _directions(training.names)
        self.validation_directions = _directions(validation.names if validation else ())
        columns = training.examples.flat + (validation.examples.flat if validation else [])
        named = canonical(function._device, also=("auto", "reference"))
        entries = [*(each.gpu for each in columns), *(each.entry for each in model_states(training.traced).values())]
        self.entry = next(filter(None, entries), "cpu" if named == "auto" else named)

    def training_task(self) -> Task:
        return self._training.task(self.subject._fn)  # the function itself would be kept alive by its own plans

    def validation_task(self) -> Task:
        assert self._validation is not None
        function = self._validation.function
        return self._validation.task(function._fn if function._device == "auto" else function)

    def report(self, statistics: Statistics) -> dict[str, float]:
        logs = {key[0]: log for key, log in statistics.items() if key not in (SIZES, BEGINS_STEP)}
        return {
            name: float(np.average(log.astype(np.float64), weights=statistics[SIZES])) for name, log in logs.items()
        }

    def batch_losses(self, statistics: Statistics) -> np.ndarray:
        """Each step's "loss", or else its first scalar."""
        names, sizes = self._training.names, statistics[SIZES]
        losses = statistics["loss" if "loss" in names else names[0], 0] if names else np.full(len(sizes), np.nan)
        if BEGINS_STEP not in statistics:
            return losses.astype(np.float64)
        starts = np.flatnonzero(statistics[BEGINS_STEP])
        return np.add.reduceat(losses * sizes.astype(np.float64), starts) / np.add.reduceat(sizes, starts)

    def end_steps(self, batches: int) -> None:
        self.subject._steps += batches

    @property
    def steps(self) -> int:
        return self.subject._steps

    @property
    def updaters(self) -> Sequence[Updater]:
        return [owner._updater for owner in self.used.owners]

    @property
    def variables(self) -> Sequence[Variable]:
        counters = (counter for owner in self.used.owners for counter in owner._counters)
        return [self.executor.seed, self.executor.calls, *self.used.variables, *counters]

    def facts(self) -> consistency.Facts:
        facts = {"what the step returns": self._training.names, "its variables": [v.spec for v in self.used.learnt]}
        for number, state in enumerate(model_states(self._training.traced).values()):
            facts |= {f"{name}, in model {number}": fact for name, fact in consistency.of_model(state).items()}
        return facts


def _validation(step: Any, data: Any, training: Pass, batch_size: int) -> Pass | None:
    if step is None and data is None:
        return None
    if step is None or data is None:
        raise DataError("`validation_data` and `validation_step` need each other: `step` would train on that data.")
    require_callable(step, "`validation_step`")
    function = step if isinstance(step, Function) else Function(step, "auto")
    arrays = data if isinstance(data, tuple | list) else [data]
    validation = Pass.of(function, _columns(arrays, "validation_data", training.function), batch_size)
    for ours, theirs in zip(validation.examples.inputs, training.examples.inputs, strict=False):
        if ours.names != theirs.names and set(ours.names or ()) == set(theirs.names or ()):
            raise DataError(f"`{ours.name}` has the columns of `{theirs.name}` in another order; use {theirs.names}.")
    for name in {f"val_{name}" for name in validation.names}.intersection(training.names):
        raise DataError(f"Both `step` and `validation_step` would report {name!r}; give one another name.")
    return validation


def _columns(arrays: Sequence[Any], argument: str, function: Function) -> Examples[Column]:
    """The arrays, checked. A batch of each has the dtype that it would have as an argument of the function."""
    if not arrays:
        raise DataError(f"`{argument}` is empty, but `fit` needs at least one array to take batches from.")
    columns: list[Column] = []
    for position, data in enumerate(arrays):
        name = f"{argument}[{position}]"
        array = any_array(data, name, "cuda" if function._device == "auto" else function._device)
        row = Spec(array.shape[1:], as_array(np.empty(0, array.dtype), name).dtype)
        columns.append(column := Column(name, array, row, column_names(data)))
        check_rows(column, columns[0])
        column.check(convertible(row, array.dtype).constraint)
    return Examples(tuple(columns))


def _scalars(result: Any, name: str) -> dict[str, Any]:
    """The scalars, by name, that a step's result adds to the history."""
    named = result if isinstance(result, dict) else {} if result is None else {"loss": result}
    leaves, structure = flatten(named)
    values = {path: result_value(x, f"`{name}`") for path, x in zip(structure.dotted_paths(), leaves, strict=True)}
    scalars = {path: value for path, value in values.items() if value.spec.size == 1}
    if named and not (isinstance(result, dict) or "loss" in scalars):
        came = values["loss"].spec if "loss" in values else f"a {type(result).__name__}"
        raise TraceError(f'`{name}` must return a dict of scalars, such as {{"loss": loss}}, but it gave {came}.')
    return scalars


def _logged(
    step: Callable[..., Any], batch: Examples[Value], name: str, names: Sequence[str], known: Container[int]
) -> dict[Any, Value]:
    """`known` has the ids of the state that the function's own trace uses, which is what is locked and saved."""
    scalars, call = _scalars(step(*batch.inputs), name), current_call("`fit`")
    if not scalars.keys() >= set(names):
        raise TraceError(f"`{name}` must return the same names for every batch: {list(names)}, not {list(scalars)}.")
    variables = (each for each in call.versions if isinstance(each, Variable) and (each._is_users or each._owner))
    if any(id(each) not in known for each in (*call.owners, *variables)):
        raise TraceError(
            f"`{name}` now uses other models or variables than when it was first traced. If you have made new ones, "
            "define the function again."
        )
    return {(key, 0): cast(scalars[key], _logged_dtype(scalars[key])).reshape(1) for key in names}


def _logged_dtype(value: Value) -> np.dtype:
    return value.dtype if value.dtype.kind == "f" else np.dtype(np.float64)


def _directions(names: Sequence[str]) -> dict[str, bool | None]:
    """Whether higher is better, as far as a name tells."""
    return {name: False if name.endswith("loss") else True if name.endswith("accuracy") else None for name in names}
