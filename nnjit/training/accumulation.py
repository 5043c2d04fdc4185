"""One update from several batches, as if they were one: each gradient counts by its rows, without padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit.data.examples import Examples
from nnjit.graph import Layout, Spec, Value, constant, scope
from nnjit.nn.objective import ClassWeights, Key
from nnjit.ops.elementwise import cast, elementwise
from nnjit.runtime.call import current_call, device_of, squared_norm
from nnjit.runtime.variables import Variable
from nnjit.scalar import where
from nnjit.training.state import State
from nnjit.training.tasks import Setup, whole_batch_gradients


class GradientSums:
    """The weighted sum of the gradients since the last update, and the sum of the weights."""

    def __init__(self, state: State) -> None:
        self.total = Variable._new("total weight", Spec((), np.float64), state.step)
        self._weights, self._sums = state.weights, dict[str, Variable]()

    def __getitem__(self, name: str) -> Variable:
        if name not in self._sums:
            self._sums[name] = Variable._new(f"{name}/gradient", self._weights[name].spec, self._weights[name])
        return self._sums[name]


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
        length = squared_norm({state.weights[name]: gradient for name, gradient in gradients.items()}, buffers)
        call.require(elementwise(lambda length, loss: np.isfinite(length + loss), length, loss, name="check"))
        call.settle(buffers)
        sums.total.assign(sums.total + weight)
        for name, gradient in gradients.items():
            with scope(device=device_of(sums[name])):
                call.overwrite(_added, [cast(weight, gradient.dtype)], [gradient, sums[name]], name="accumulate")
    state.advance_key(training=True)
    return statistics


def update_from_sums(state: State, sums: GradientSums) -> None:
    gradients = {}
    for name in state.updater.trainable:
        with scope("optimizer", device_of(sums[name])):
            total = cast(sums.total.current(), sums[name].dtype)
            gradients[name] = elementwise(_mean, sums[name].current(), total, name="mean gradient")
    state.updater.update(gradients)
    with scope("optimizer"):
        for variable in sums.total, *map(sums.__getitem__, gradients):
            with scope(device=device_of(variable)):
                current_call("A model").overwrite(lambda old: [0 * old], [], [variable], name="clear")


def _added(weight: Any, gradient: Any, total: Any) -> list[Any]:
    return [total + weight * gradient]


def _mean(total: Any, weight: Any) -> Any:
    return total / where(weight == 0, 1, weight)
