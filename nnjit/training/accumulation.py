"""One update from several batches, as if they were one: each gradient counts by its rows, without padding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit.data.examples import Examples
from nnjit.graph import Layout, Spec, Value, constant, scope
from nnjit.graph.state import frame_for
from nnjit.nn.objective import ClassWeights, Key
from nnjit.nn.updater import Gradient
from nnjit.ops.elementwise import cast, elementwise
from nnjit.ops.feed import Record
from nnjit.ops.reduce import broadcast_to
from nnjit.ops.slices import Concatenate
from nnjit.runtime.call import current_call, device_of
from nnjit.runtime.executor import COUNTER
from nnjit.runtime.sparse_gradients import NOWHERE, SparseGradient, joined
from nnjit.runtime.variables import Variable
from nnjit.scalar import where
from nnjit.training.state import State
from nnjit.training.tasks import Setup, whole_batch_gradients


class GradientSums:
    """The weighted sum of the gradients since the last update, and the sum of the weights.

    A sparse table has logs in place of a sum, to keep the cost of a batch from following its size.

    Attributes:
        batches: how many have been added.
        most_batches: how many there may be, which the logs have room for.
        logs: for each sparse table, ever larger ones. A batch goes to the first that has room for it.
    """

    def __init__(self, state: State, most_batches: int) -> None:
        self.batches, self.most_batches = Variable._new("batches", COUNTER, state.step), most_batches
        self.logs = defaultdict[str, list[EntryLog]](list)
        self.total = Variable._new("total weight", Spec((), np.float64), state.step)
        self._weights, self._sums = state.weights, dict[str, Variable]()

    def __getitem__(self, name: str) -> Variable:
        if name not in self._sums:
            self._sums[name] = Variable._new(f"{name}/gradient", self._weights[name].spec, self._weights[name])
        return self._sums[name]

    @property
    def revision(self) -> int:
        """A number that changes when an update has more logs to read."""
        return sum(map(len, self.logs.values()))

    def log_for(self, name: str, gradient: SparseGradient) -> EntryLog:
        logs, sizes = self.logs[name], np.array([len(gradient.rows), len(gradient.terms)])
        if not (logs and (logs[-1].room >= sizes).all()):
            room = np.maximum(sizes, 2 * logs[-1].room) if logs else sizes
            logs.append(EntryLog(self._weights[name], self.most_batches, room, gradient.terms.shape[1]))
        return next(log for log in logs if (log.room >= sizes).all())


class EntryLog:
    """The sparse gradients of several batches for one table. `room` is how many entries and terms each may have."""

    def __init__(self, table: Variable, batches: int, room: np.ndarray, width: int) -> None:
        def column(dtype: Any, start: int | None, *shape: int) -> Variable:
            return Variable._new("entries", Spec((batches, *shape), dtype), table._location(1 + len(shape)), start)

        self.room, (entries, terms) = room, room.tolist()
        self._columns = (
            column(np.int64, NOWHERE, entries),
            column(np.int64, 0, entries),
            column(table.dtype, 0, entries),
            column(table.dtype, None, terms, width),
        )

    def record(self, batch: Value, gradient: SparseGradient) -> None:
        shifted = gradient._replace(sources=gradient.sources + batch * constant(self.room[1]))
        for column, value, filling in zip(self._columns, shifted, (NOWHERE, 0, 0, 0), strict=True):
            if missing := column.shape[1] - len(value):
                value = Concatenate(0)(value, broadcast_to(constant(filling, value.dtype), (missing, *value.shape[1:])))
            frame_for(column).write(column, Record()(column, batch, value))

    def taken(self) -> SparseGradient:
        """The sum of the gradients. The log is empty afterwards."""
        gradient = SparseGradient(*(x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for x in self._columns))
        current_call("A model").overwrite(lambda rows: [0 * rows + NOWHERE], [], self._columns[:1], name="clear")
        return gradient


def add_batch(
    setup: Setup,
    batch: Examples[Value],
    sums: GradientSums,
    layouts: Sequence[tuple[str, Layout]],
    class_weights: ClassWeights,
) -> dict[Key, Value]:
    """As `tasks.train`, but the gradients are added to `sums`. The buffers are updated at each batch."""
    loss, statistics, gradients = whole_batch_gradients(setup, batch, dict(layouts), class_weights)
    state, call = setup.state, current_call("A model")
    with scope("optimizer", state.home):
        rows = call.shard.batch if call.shard else batch.inputs[0].shape[0]
        means = [constant(1.0) if each is None else (each != 0).mean() for each in batch.weights]
        weight = sum(means[1:], means[0]) * constant(rows / len(means))
        buffers = call.unsettled(state.weights.values())
        length, entries = state.updater.measured(state.updater.with_entries(gradients), buffers)
        call.require(elementwise(lambda length, loss: np.isfinite(length + loss), length, loss, name="check"))
        call.settle(buffers)
        sums.total.assign(sums.total + weight)
        for name, gradient in gradients.items():
            with scope(device=device_of(state.weights[name])):
                factor = cast(weight, gradient.dtype)
                if own := entries.get(name):
                    sums.log_for(name, own).record(sums.batches.current(), own._replace(factors=own.factors * factor))
                else:
                    call.overwrite(_added, [factor], [gradient, sums[name]], name="accumulate")
        if entries:
            sums.batches.assign(sums.batches + 1)
    state.advance_key(training=True)
    return statistics


def update_from_sums(state: State, sums: GradientSums) -> None:
    gradients, spent = dict[str, Gradient](), [sums.total, *[sums.batches] * bool(sums.logs)]
    for name in state.updater.trainable:
        with scope("optimizer", device_of(weight := state.weights[name])):
            total = cast(sums.total.current(), weight.dtype)
            if weight._sparse_axis is None:
                gradients[name] = elementwise(_mean, sums[name].current(), total, name="mean gradient")
                spent.append(sums[name])
            elif name in sums.logs:
                own = joined([log.taken() for log in sums.logs[name]])
                gradients[name] = own._replace(factors=elementwise(_mean, own.factors, total, name="mean gradient"))
    state.updater.update(gradients)
    with scope("optimizer"):
        for variable in spent:
            with scope(device=device_of(variable)):
                current_call("A model").overwrite(lambda old: [0 * old], [], [variable], name="clear")


def _added(weight: Any, gradient: Any, total: Any) -> list[Any]:
    return [total + weight * gradient]


def _mean(total: Any, weight: Any) -> Any:
    return total / where(weight == 0, 1, weight)
