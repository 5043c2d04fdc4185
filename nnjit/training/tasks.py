"""What a model can be asked to do with a batch, as functions to trace. Each gives a dict of values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from nnjit.data.examples import Examples
from nnjit.graph import Layout, Value
from nnjit.nn.objective import Key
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


class WeightGradient(NamedTuple):
    name: str


class InputGradient(NamedTuple):
    position: int


class NewBuffer(NamedTuple):
    """What a forward pass would have left in a buffer."""

    name: str
    is_buffer: bool = True  # or it would equal a `WeightGradient`


def infer(state: State, batch: Examples[Value], positions: Sequence[int]) -> dict[int, Value]:
    """The outputs of the network's graph at `positions`."""
    activations = state.apply(batch.inputs, training=False)
    state.advance_key(training=False)
    return {position: activations[position] for position in positions}


def infer_in_training(state: State, batch: Examples[Value]) -> dict[int, Value]:
    """The net's outputs as the next training step would have them. Nothing changes."""
    outputs = _outputs(state, batch, training=True)
    _set_buffers_aside(state)
    return dict(enumerate(outputs))


def evaluate(state: State, batch: Examples[Value]) -> dict[Key, Value]:
    """The objective's statistics."""
    _, statistics = _loss(state, batch, training=False)
    state.advance_key(training=False)
    return statistics


def train(state: State, batch: Examples[Value], layouts: Sequence[tuple[str, Layout]] = ()) -> dict[Key, Value]:
    """One update. On a group, the statistics are those of the shard, but the losses those of the whole batch."""
    loss, statistics, gradients = whole_batch_gradients(state, batch, dict(layouts))
    state.updater.update(gradients, [loss])
    return statistics


def train_for_losses(state: State, batch: Examples[Value]) -> dict[Key, Value]:
    """As `train`, without the metrics."""
    assert state.objective is not None
    statistics = train(state, batch)
    return {head.loss_key: statistics[head.loss_key] for head in state.objective.heads}


def differentiate(state: State, batch: Examples[Value]) -> dict[Any, Value]:
    """The objective's statistics, each `WeightGradient` and each `NewBuffer`. Nothing changes."""
    _, statistics, gradients = whole_batch_gradients(state, batch, {})
    return {**statistics, **_by_weight(gradients), **_set_buffers_aside(state)}


def backward(state: State, batch: Examples[Value], training: bool) -> dict[Any, Value]:
    """As `differentiate`, with each `InputGradient` for the statistics. The targets are the outputs' cotangents."""
    floats = {InputGradient(n): value for n, value in enumerate(batch.inputs) if value.dtype.kind == "f"}
    weights = _by_weight({name: state.weights[name] for name in state.updater.trainable})
    wrt = [*floats.values(), *weights.values()]
    found = or_zeros(pull_back(_outputs(state, batch, training), batch.targets, wrt), wrt)
    return {**dict(zip([*floats, *weights], found, strict=True)), **_set_buffers_aside(state)}


def whole_batch_gradients(
    state: State, batch: Examples[Value], layouts: Mapping[str, Layout]
) -> tuple[Value, dict[Key, Value], dict[str, Value]]:
    """The loss, the statistics and each trainable weight's gradient. On a group, these travel in `layouts`."""
    assert state.objective is not None
    loss, statistics = _loss(state, batch, training=True)
    names, shard = state.updater.trainable, current_call("A model").shard
    weights = [state.weights[name] for name in names]
    found = or_zeros(loss_gradients(loss, weights, shard.share if shard else 1), weights)
    gradients = dict(zip(names, found, strict=True))
    if shard:
        keys = [head.loss_key for head in state.objective.heads]
        gradients, (*losses, loss) = state.updater.summed(
            shard, gradients, [*map(statistics.__getitem__, keys), loss], layouts
        )
        statistics.update(zip(keys, losses, strict=True))
    return loss, statistics, gradients


def _outputs(state: State, batch: Examples[Value], training: bool) -> list[Value]:
    return state.apply(batch.inputs, training)[: state.network.output_count]


def _loss(state: State, batch: Examples[Value], training: bool) -> tuple[Value, dict[Key, Value]]:
    assert state.objective is not None
    shard, outputs = current_call("A model").shard, _outputs(state, batch, training)
    return state.objective.trace(outputs, batch.targets, batch.weights, shard.rows if shard else None)


def _by_weight(gradients: Mapping[str, Value]) -> dict[Any, Value]:
    return {WeightGradient(name): value for name, value in gradients.items()}


def _set_buffers_aside(state: State) -> dict[Any, Value]:
    """Undo the forward pass's writes to the buffers, and return the values that it wrote."""
    call = current_call("A model")
    written = call.unsettled(state.weights.values())
    values = {NewBuffer(buffer._ref.path): buffer.current() for buffer in written}
    call.discard(written)
    return values
