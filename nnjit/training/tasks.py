"""What a model can be asked to do with a batch. Each task traces a graph, and is the key of that graph's plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nnjit.compiler import gradients
from nnjit.graph import Layout, Node, Value, constant, scope
from nnjit.graph.trace import tracing
from nnjit.nn.modal import Average, Mode
from nnjit.nn.objective import Objective
from nnjit.ops.collective import Shard
from nnjit.ops.elementwise import cast
from nnjit.training.examples import Examples
from nnjit.training.state import State
from nnjit.training.updater import Updater


class Work(NamedTuple):
    results: dict[Any, Value]
    effects: Sequence[Node] = ()


class Task:
    def trace(self, state: State, batch: Examples[Value]) -> Work:
        raise NotImplementedError

    def rows_taken(self, columns: Examples[Any], batch: int) -> list[range]:
        """For each of `columns.flat`, which rows of a batch it needs."""
        return [range(batch)] * len(columns.flat)

    def work(self, state: State, batch: Examples[Value]) -> Work:
        """What `trace` gives, and among its effects the net's impure calls."""
        with tracing() as trace:
            results, effects = self.trace(state, batch)
        return Work(results, [*trace.effects, *effects])


class WeightGradient(NamedTuple):
    name: str


class InputGradient(NamedTuple):
    position: int


class Observed(NamedTuple):
    """A statistic of the batch that a running average is to follow."""

    order: int
    average: Average


@dataclass(frozen=True)
class Activate(Task):
    """Results: the network graph's outputs at `positions`, by position."""

    positions: tuple[int, ...]
    training: bool = False
    frozen: frozenset[str] = frozenset()

    def trace(self, state: State, batch: Examples[Value]) -> Work:
        forward = state.network.apply(batch.inputs, state.mode(self.training))
        return Work({position: forward.activations[position] for position in self.positions})


@dataclass(frozen=True)
class Score(Task):
    """Results: the objective's statistics."""

    objective: Objective

    def trace(self, state: State, batch: Examples[Value]) -> Work:
        forward = state.network.apply(batch.inputs, state.mode(training=False))
        return Work(self.objective.trace(forward.outputs, batch.targets, batch.weights)[1])


@dataclass(frozen=True)
class Differentiate(Task):
    """Results: the objective's statistics, each `WeightGradient`, and what was `Observed`."""

    objective: Objective
    frozen: frozenset[str]

    def trace(self, state: State, batch: Examples[Value]) -> Work:
        _, statistics, by_weight, mode = _loss_and_gradients(state, self.objective, batch)
        return Work({**statistics, **_gradient_results(by_weight, mode)})


@dataclass(frozen=True)
class Train(Task):
    """One whole step. Results: the objective's statistics."""

    objective: Objective
    updater: Updater
    revision: int

    def trace(self, state: State, batch: Examples[Value]) -> Work:
        loss, statistics, by_weight, mode = _loss_and_gradients(state, self.objective, batch)
        return Work(statistics, self.updater.effects(by_weight, mode.observed, [loss]))


@dataclass(frozen=True)
class TrainShard(Train):
    """One rank's part of a step. Results: the statistics of its own rows, but with the losses of the whole batch."""

    shard: Shard
    layouts: tuple[Layout, ...]  # in which the gradients travel

    def rows_taken(self, columns: Examples[Any], batch: int) -> list[range]:
        """All the rows' weights: a gradient is divided by their total before it joins those of other outputs."""
        own = [self.shard.rows] * (len(columns.inputs) + len(columns.targets))
        return own + [range(batch)] * (len(columns.flat) - len(own))

    def trace(self, state: State, batch: Examples[Value]) -> Work:
        loss, statistics, by_weight, mode = _loss_and_gradients(state, self.objective, batch, self.shard)
        keys = [head.loss_key for head in self.objective.heads]
        largest = max(by_weight, key=lambda name: by_weight[name].spec.size)
        weight = state.network.weights[largest]
        with scope("all-reduce", state.engine.locations[weight].device):
            dtype, share = weight.spec.dtype, constant(self.shard.share, weight.spec.dtype)
            losses = [cast(value, dtype) * share for value in (*map(statistics.__getitem__, keys), loss)]
            *sums, loss = self.shard.summed(*by_weight.values(), *losses, layouts=self.layouts)
        statistics.update(zip(keys, sums[len(by_weight) :], strict=True))
        return Work(statistics, self.updater.effects(dict(zip(by_weight, sums, strict=False)), mode.observed, [loss]))


@dataclass(frozen=True)
class PullBack(Task):
    """The batch's targets are gradients of the outputs. Results: as `Differentiate`, and each `InputGradient`."""

    training: bool
    frozen: frozenset[str]

    def trace(self, state: State, batch: Examples[Value]) -> Work:
        mode = state.mode(self.training)
        forward = state.network.apply(batch.inputs, mode)
        floats = {InputGradient(n): value for n, value in enumerate(batch.inputs) if value.dtype.kind == "f"}
        found = gradients(
            forward.outputs, batch.targets, [*floats.values(), *map(forward.weights.__getitem__, state.trainable)]
        )
        by_weight = dict(zip(state.trainable, found[len(floats) :], strict=True))
        return Work({**dict(zip(floats, found, strict=False)), **_gradient_results(by_weight, mode)})


def _loss_and_gradients(
    state: State, objective: Objective, batch: Examples[Value], shard: Shard | None = None
) -> tuple[Value, dict[Any, Value], dict[str, Value], Mode]:
    """With `shard`, the gradients are this rank's terms of the whole batch's."""
    mode = replace(state.mode(training=True), shard=shard)
    forward = state.network.apply(batch.inputs, mode)
    loss, statistics = objective.trace(forward.outputs, batch.targets, batch.weights, shard.rows if shard else None)
    share = constant(shard.share if shard else 1, loss.dtype)
    found = gradients([loss], [share], [forward.weights[name] for name in state.trainable])
    return loss, statistics, dict(zip(state.trainable, found, strict=True)), mode


def _gradient_results(by_weight: dict[str, Value], mode: Mode) -> dict[Any, Value]:
    observed = {Observed(order, average): value for order, (average, value) in enumerate(mode.observed)}
    return {**{WeightGradient(name): value for name, value in by_weight.items()}, **observed}
