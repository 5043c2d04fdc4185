"""The part of a training step that changes the model.

Nothing changes unless the `healthy` flag is set. A loss, gradient, statistic or rate that is not finite clears it,
and it stays clear until the host has seen that, so any number of steps can run unwatched.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends import host_memory
from nnjit.compiler.place import Location
from nnjit.errors import DivergenceError
from nnjit.graph import Node, Spec, Value, Variable, scope
from nnjit.nn.modal import Average
from nnjit.nn.optim import Optimizer
from nnjit.nn.schedules import Schedule
from nnjit.ops.elementwise import Map, cast, elementwise, update
from nnjit.ops.reduce import SquaredNorm
from nnjit.scalar import Scalar, where
from nnjit.training.state import State, host_bytes


class Group(NamedTuple):
    """Weights that one kernel updates."""

    names: tuple[str, ...]
    optimizer: Optimizer
    rate: Variable  # unless a schedule computes it
    missed: Variable | None  # how many steps they sat out while frozen


class Updater:
    def __init__(self, state: State, optimizer: Optimizer) -> None:
        state.network.weights_within(optimizer.overrides)
        self.state, self.optimizer = state, optimizer
        self.slots: dict[tuple[str, str], Variable] = {}  # by weight and slot; made when first needed
        self.missed: dict[str, int] = {}  # while a weight is frozen, less the step at which it froze
        self._groups: list[Group] = []
        self._scalars: dict[Hashable, Variable] = {}
        self._revisions: dict[Hashable, int] = {}
        self.settings: object = None  # the optimizer's, as last taken in; a change makes it another object
        self._revision = 0
        self._is_checked = False  # whether the host has seen the flag set since the last run

    def freeze(self, frozen: frozenset[str]) -> None:
        """A weight counts only its own steps, or Adam would misjudge the first ones after a thaw."""
        step = self.state.steps
        for name in frozen ^ self.state.frozen:
            self.missed[name] = self.missed.get(name, 0) + (-step if name in frozen else step)
        self.state.frozen, self.settings = frozen, None

    def slot(self, name: str, slot: str, start: Any) -> Variable:
        if (name, slot) not in self.slots:
            engine, weight = self.state.engine, self.state.network.weights[name]
            variable = Variable(f"{name}/{slot}", weight.spec)
            engine.create(variable, engine.locations[weight], start)
            self.slots[name, slot] = variable
        return self.slots[name, slot]

    def prepare(self) -> int:
        """Get ready for a run that `check_health` will follow. Returns the `revision`."""
        if not self._is_checked:  # the last run diverged, or Ctrl-C or a fork came before its check
            self.state.engine.write(self.state.healthy, np.asarray(1))
        self._is_checked = False
        return self.revision()

    def revision(self) -> int:
        """Take in any change of settings. Plans are good for as long as this number stays; a new rate keeps it."""
        overrides = {path: dict(settings) for path, settings in self.optimizer.overrides.items()}
        settings = vars(self.optimizer) | {"overrides": overrides}
        if settings != self.settings:
            self._groups = self._grouped()
            structure = (self.state.frozen, *map(_structure, self._groups))
            self.settings, self._revision = settings, self._revisions.setdefault(structure, len(self._revisions))
        return self._revision

    def _grouped(self) -> list[Group]:
        self.optimizer._check_overrides()  # they are a dict, which may have been edited in place
        network, members = self.state.network, defaultdict(list)
        within = [network.weights_within([path]) for path in self.optimizer.overrides]
        for name in self.state.trainable:
            members[self._device(name), self.missed.get(name, 0), tuple(name in each for each in within)].append(name)
        groups = []
        for (device, missed, _), names in members.items():
            optimizer = self.optimizer._for_weight([name for name, first in network.names.items() if first == names[0]])
            lr = 0 if callable(optimizer.lr) else optimizer.lr
            rate = self._scalar("rate", names, device, network.weights[names[0]].spec.dtype, lr)
            sat_out = self._scalar("missed", names, device, np.dtype(np.int64), missed) if missed else None
            groups.append(Group(tuple(names), optimizer, rate, sat_out))
        return groups

    def _scalar(self, kind: str, names: list[str], device: str, dtype: np.dtype, value: Any) -> Variable:
        key = (kind, *names)
        if key not in self._scalars:
            variable = Variable(kind, Spec((), dtype))
            self.state.engine.create(variable, Location(device, ()))
            self._scalars[key] = variable
        self.state.engine.write(self._scalars[key], np.asarray(value))
        return self._scalars[key]

    def _device(self, name: str) -> str:
        return self.state.engine.locations[self.state.network.weights[name]].device

    def effects(
        self, gradients: Mapping[str, Value], observed: Sequence[tuple[Average, Value]], losses: Sequence[Value] = ()
    ) -> list[Node]:
        """The nodes of one update, as of the last `revision`."""
        state = self.state
        self._require_room_for_slots()
        with scope("optimizer", state.home):
            squared_norm = self._squared_norm(gradients, observed)
            rates = [self._rate(group) for group in self._groups]
            is_finite = elementwise(partial(_are_finite, len(rates)), squared_norm, *rates, *losses, name="check")
            gate = update(_advance, [is_finite], [state.healthy(), state.step()], name="count the step")
            healthy, step = gate.outputs
            nodes = [gate]
            for group, rate in zip(self._groups, rates, strict=True):
                with scope(device=self._device(group.names[0])):
                    scalars = [healthy, rate, step - group.missed() if group.missed else step, squared_norm]
                    arrays = [[gradients[name], *self._changing(name, group.optimizer)] for name in group.names]
                    rule, name = partial(_gated_rule, group.optimizer), repr(group.optimizer).partition("(")[0]
                    nodes.append(update(rule, scalars, *arrays, name=name))
            return nodes + self._averages(healthy, observed)

    def _require_room_for_slots(self) -> None:
        weights, locations = self.state.network.weights, self.state.engine.locations
        wanted = ((name, slot) for group in self._groups for slot in group.optimizer._slots() for name in group.names)
        like = [weights[name] for name, slot in wanted if (name, slot) not in self.slots]
        host_memory.require(host_bytes((weight, locations[weight]) for weight in like), "The optimizer's state")

    def _changing(self, name: str, optimizer: Optimizer) -> list[Value]:
        slots = [self.slot(name, slot, start) for slot, start in optimizer._slots().items()]
        return [variable() for variable in (self.state.network.weights[name], *slots)]

    def _squared_norm(self, gradients: Mapping[str, Value], observed: Sequence[tuple[Average, Value]]) -> Value:
        """That of the gradients. A statistic adds nothing to it, unless it is not finite."""
        by_device, norms = defaultdict(list), []
        for name, gradient in gradients.items():
            by_device[self._device(name)].append(gradient)
        for (variable, _), statistic in observed:
            with scope(device=(device := self._device(variable.path))):
                by_device[device].append(elementwise(lambda x: x - x, statistic, name="check"))
        for device, arrays in by_device.items():
            with scope(device=device):
                norms.append(SquaredNorm()(*arrays))
        return sum(norms[1:], norms[0])

    def _rate(self, group: Group) -> Value:
        if not isinstance(group.optimizer.lr, Schedule):
            return group.rate()
        return cast(Map(group.optimizer.lr._formula, np.dtype(np.float64))(self.state.step()), group.rate.spec.dtype)

    def _averages(self, healthy: Value, observed: Sequence[tuple[Average, Value]]) -> list[Node]:
        """A layer that was used twice updates twice, in order."""
        rounds, uses = defaultdict(list), Counter[Variable]()
        for (variable, momentum), statistic in observed:
            rounds[uses[variable], self._device(variable.path), momentum].append([statistic, variable()])
            uses[variable] += 1
        nodes = []
        for (_, device, momentum), arrays in sorted(rounds.items(), key=lambda item: item[0]):
            with scope(device=device):
                nodes.append(update(partial(_follow, momentum), [healthy], *arrays, name="running statistics"))
        return nodes

    def check_health(self) -> None:
        """Raise if an update was held back."""
        state = self.state
        self._is_checked = bool(state.engine.read(state.healthy))
        if not self._is_checked:
            raise DivergenceError(
                f"The loss, a gradient or the update is not finite at step {state.steps + 1}. That update was "
                "not made, so the model is as it was before it. Try a lower learning rate, `clip_norm=` in the "
                "optimizer, or standardised inputs."
            )


def _structure(group: Group) -> Hashable:
    """All that a plan has built in."""
    settings = vars(group.optimizer) | {"overrides": None} | ({} if callable(group.optimizer.lr) else {"lr": None})
    return group.names, group.missed, *settings.values()


def _are_finite(groups: int, squared_norm: Scalar, *rates_and_losses: Scalar) -> Any:
    """The step's squared length counts too, since a finite rate and gradient could still make a weight infinite."""
    rates, losses = rates_and_losses[:groups], rates_and_losses[groups:]
    return np.isfinite(sum(losses) + sum(rate * rate * squared_norm for rate in rates))


def _advance(is_finite: Scalar, healthy: Scalar, step: Scalar) -> tuple[Any, Any]:
    return healthy * is_finite, step + healthy * is_finite


def _gated_rule(
    optimizer: Optimizer, healthy: Scalar, lr: Scalar, step: Scalar, squared_norm: Any, gradient: Any, *old: Scalar
) -> list[Scalar]:
    if optimizer.clip_norm:
        gradient = gradient * np.minimum(1, optimizer.clip_norm / (np.sqrt(squared_norm) + 1e-6))
    new = optimizer._update(lr, step, -gradient if optimizer.maximize else gradient, *old)
    return [where(healthy, after, before) for after, before in zip(new, old, strict=True)]


def _follow(momentum: float, healthy: Scalar, statistic: Scalar, average: Scalar) -> Scalar:
    return where(healthy, (1 - momentum) * average + momentum * statistic, average)
