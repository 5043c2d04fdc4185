"""What a model can be asked to do with a batch, as functions to trace. Each gives a dict of values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnjit.data.examples import Examples
from nnjit.graph import Layout, Value
from nnjit.nn.objective import ClassWeights, Key, Objective
from nnjit.ops.collective import Shard
from nnjit.runtime.call import current_call
from nnjit.runtime.gradients import loss_gradients, or_zeros, pull_back
from nnjit.training.state import State


class Task(NamedTuple):
    """`function(subject, batch, *options)`, and the key of its plans.

    Attributes:
        revision: whatever else the trace depends on.
        shard: this rank's part of the batch, on a group.
        owner: in words, the user's function that it traces, if any.
    """

    function: Callable[..., dict[Any, Value]]
    subject: Any
    options: tuple[Any, ...] = ()
    revision: Hashable = None
    shard: Shard | None = None
    owner: str | None = None

    def trace(self, batch: Examples[Value]) -> dict[Any, Value]:
        return self.function(self.subject, batch, *self.options)

    def rows_taken(self, columns: Examples[Any], batch: int) -> list[range]:
        """For each of `columns.flat`, the rows of a batch that it needs.

        A shard needs every row's weight: a gradient is divided by their total before it joins other outputs'.
        """
        own = [self.shard.rows if self.shard else range(batch)] * (len(columns.inputs) + len(columns.targets))
        return own + [range(batch)] * (len(columns.flat) - len(own))


@dataclass(frozen=True, eq=False)
class Setup:
    """A model's state, with what it has frozen and its objective at one moment. Another thread may change those."""

    state: State
    frozen: frozenset[str]
    objective: Objective | None

    @property
    def trainable(self) -> list[str]:
        return [name for name in self.state.network.parameters if name not in self.frozen]

    def apply(self, inputs: Sequence[Value], training: bool) -> list[Value]:
        return self.state.apply(inputs, training, self.frozen)


class WeightGradient(NamedTuple):
    name: str


class InputGradient(NamedTuple):
    position: int


class NewBuffer(NamedTuple):
    """What a forward pass would have left in a buffer."""

    name: str
    is_buffer: bool = True  # or it would equal a `WeightGradient`


def infer(setup: Setup, batch: Examples[Value], positions: Sequence[int]) -> dict[int, Value]:
    """The outputs of the network's graph at `positions`."""
    activations = setup.apply(batch.inputs, training=False)
    setup.state.advance_key(training=False)
    return {position: activations[position] for position in positions}


def infer_in_training(setup: Setup, batch: Examples[Value]) -> dict[int, Value]:
    """The net's outputs as the next training step would have them. Nothing changes."""
    outputs = _outputs(setup, batch, training=True)
    _set_buffers_aside(setup)
    return dict(enumerate(outputs))


def evaluate(setup: Setup, batch: Examples[Value]) -> dict[Key, Value]:
    """The objective's statistics."""
    _, statistics = _loss(setup, batch, training=False)
    setup.state.advance_key(training=False)
    return statistics


def train(
    setup: Setup,
    batch: Examples[Value],
    layouts: Sequence[tuple[str, Layout]] = (),
    class_weights: ClassWeights | None = None,
) -> dict[Key, Value]:
    """One update. On a group, the statistics are those of the shard, but the losses those of the whole batch."""
    loss, statistics, gradients = whole_batch_gradients(setup, batch, dict(layouts), class_weights)
    setup.state.updater.update(setup.state.updater.with_entries(gradients), [loss])
    return statistics


def train_for_losses(setup: Setup, batch: Examples[Value]) -> dict[Key, Value]:
    """As `train`, without the metrics."""
    assert setup.objective is not None
    statistics = train(setup, batch)
    return {head.loss_key: statistics[head.loss_key] for head in setup.objective.heads}


def differentiate(setup: Setup, batch: Examples[Value]) -> dict[Any, Value]:
    """The objective's statistics, each `WeightGradient` and each `NewBuffer`. Nothing changes."""
    _, statistics, gradients = whole_batch_gradients(setup, batch, {})
    return {**statistics, **_by_weight(gradients), **_set_buffers_aside(setup)}


def backward(setup: Setup, batch: Examples[Value], training: bool) -> dict[Any, Value]:
    """As `differentiate`, with each `InputGradient` for the statistics. The targets are the outputs' cotangents."""
    floats = {InputGradient(n): value for n, value in enumerate(batch.inputs) if value.dtype.kind == "f"}
    weights = _by_weight({name: setup.state.weights[name] for name in setup.trainable})
    wrt = [*floats.values(), *weights.values()]
    found = or_zeros(pull_back(_outputs(setup, batch, training), batch.targets, wrt), wrt)
    return {**dict(zip([*floats, *weights], found, strict=True)), **_set_buffers_aside(setup)}


def whole_batch_gradients(
    setup: Setup, batch: Examples[Value], layouts: Mapping[str, Layout], class_weights: ClassWeights | None = None
) -> tuple[Value, dict[Key, Value], dict[str, Value]]:
    """The loss, the statistics and each trainable weight's gradient. On a group, these travel in `layouts`."""
    assert setup.objective is not None
    loss, statistics = _loss(setup, batch, True, class_weights)
    names, shard = setup.trainable, current_call("A model").shard
    weights = [setup.state.weights[name] for name in names]
    found = or_zeros(loss_gradients(loss, weights, shard.share if shard else 1), weights)
    gradients = dict(zip(names, found, strict=True))
    if shard:
        keys = [head.loss_key for head in setup.objective.heads]
        gradients, (*losses, loss) = setup.state.updater.summed(
            shard, gradients, [*map(statistics.__getitem__, keys), loss], layouts
        )
        statistics.update(zip(keys, losses, strict=True))
    return loss, statistics, gradients


def _outputs(setup: Setup, batch: Examples[Value], training: bool) -> list[Value]:
    return setup.apply(batch.inputs, training)[: setup.state.network.output_count]


def _loss(
    setup: Setup, batch: Examples[Value], training: bool, class_weights: ClassWeights | None = None
) -> tuple[Value, dict[Key, Value]]:
    assert setup.objective is not None
    shard, outputs = current_call("A model").shard, _outputs(setup, batch, training)
    return setup.objective.trace(outputs, batch.targets, batch.weights, shard.rows if shard else None, class_weights)


def _by_weight(gradients: Mapping[str, Value]) -> dict[Any, Value]:
    return {WeightGradient(name): value for name, value in gradients.items()}


def _set_buffers_aside(setup: Setup) -> dict[Any, Value]:
    """Undo the forward pass's writes to the buffers, and return the values that it wrote."""
    call = current_call("A model")
    written = call.unsettled(setup.state.weights.values())
    values = {NewBuffer(buffer._ref.path): buffer.current() for buffer in written}
    call.discard(written)
    return values
