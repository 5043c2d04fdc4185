"""An optimizer applied to some variables: its state, and the traced update."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from nnjit.backends import host_memory
from nnjit.compiler.store import STORE, host_bytes
from nnjit.errors import DataError, TraceError
from nnjit.graph import Layout, Spec, Value, constant, scope
from nnjit.graph.state import Mutable
from nnjit.graph.trace import at_users_line, enclosing
from nnjit.nn.module import is_within
from nnjit.nn.schedules import Schedule
from nnjit.ops.collective import Shard
from nnjit.ops.elementwise import Map, cast, elementwise
from nnjit.runtime import sparse_gradients
from nnjit.runtime.call import current_call, device_of, squared_norm
from nnjit.runtime.gradients import checked_loss, loss_gradients
from nnjit.runtime.sparse_gradients import SparseGradient
from nnjit.runtime.variables import Variable
from nnjit.scalar import Formula, Scalar
from nnjit.support.interruptions import Exclusive

if TYPE_CHECKING:
    from nnjit.nn.optim import Optimizer

Gradient: TypeAlias = Value | SparseGradient

_revisions = itertools.count()


class WeightGroup(NamedTuple):
    """Weights that one kernel updates, apart from sparse tables, which have one each."""

    names: tuple[str, ...]
    optimizer: Optimizer
    rate: Variable  # or the factor for a schedule's
    missed: Variable | None  # how many steps they missed while frozen


class Revision(NamedTuple):
    """What a trace depends on, at one moment."""

    number: int
    frozen: frozenset[str]
    trainable: list[str]
    groups: list[WeightGroup]


class Updater(Exclusive):
    """Applies an optimizer to weights. Nothing changes unless the loss, the gradients and the step size are finite.

    Args:
        weights: by name. Those that are not among `parameters` are buffers, which an update settles.
        step: counts the updates.
        aliases: a shared weight's other names, each with its first.
        check_paths: raises unless each path of the optimizer's `overrides` names something.

    Attributes:
        slots: the optimizer's arrays, by weight and slot. Each is made when it is first needed.
        missed: how many steps each weight sat out; while it is frozen, less the step at which it froze.
        settings: the optimizer's, as last taken in. Any change makes it another object.
        generation: another number whenever the slots have been replaced, so that no older plan is of any use.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        weights: Mapping[str, Variable],
        parameters: Sequence[str],
        step: Variable,
        aliases: Mapping[str, str] = {},
        check_paths: Callable[[Iterable[str]], object] | None = None,
    ) -> None:
        self.weights, self.parameters, self.step = weights, parameters, step
        self.frozen: frozenset[str] = frozenset()
        self.check_paths = check_paths or partial(_check_paths, list(weights))
        self._names = {name: [name] for name in parameters}
        for alias, first in aliases.items():
            self._names.get(first, []).append(alias)
        self.restart(optimizer)

    def restart(self, optimizer: Optimizer, missed: Mapping[str, int] = {}) -> None:
        """Drop all the optimizer's arrays."""
        self.check_paths(optimizer.overrides)
        self.optimizer, self.missed, self.generation = optimizer, dict(missed), next(_revisions)
        self.slots: dict[tuple[str, str], Variable] = {}
        self._groups: list[WeightGroup] = []
        self._scalars: dict[Hashable, Variable] = {}
        self._numbers: defaultdict[Any, int] = defaultdict(_revisions.__next__)
        self._number = -1
        self.settings: object = None

    def restore(
        self,
        frozen: Iterable[str],
        missed: Mapping[str, int],
        slots: Mapping[tuple[str, str], np.ndarray],
    ) -> None:
        """Take up a state that was saved."""
        self.restart(self.optimizer, missed)
        self.frozen = frozenset(frozen)
        for key, array in slots.items():
            self.slot(*key, array)

    @property
    def trainable(self) -> list[str]:
        return [name for name in self.parameters if name not in self.frozen]

    @property
    def steps(self) -> int:
        """How many updates have been made."""
        return int(self.step.numpy())

    def freeze(self, frozen: frozenset[str]) -> None:
        """Set which weights are frozen.

        Each counts only its own steps, or Adam would misjudge the first ones after unfreezing.
        """
        with self._changing:
            step = self.steps
            for name in frozen ^ self.frozen:
                self.missed[name] = self.missed.get(name, 0) + (-step if name in frozen else step)
            self.frozen, self.settings = frozen, None

    def slot(self, name: str, slot: str, start: Any) -> Variable:
        if (name, slot) not in self.slots:
            weight = self.weights[name]
            self.slots.setdefault((name, slot), Variable._new(f"{name}/{slot}", weight.spec, weight, start))
        return self.slots[name, slot]

    def revision(self) -> int:
        """A number that changes when the settings make plans stale. A new learning rate does not."""
        if vars(self.optimizer) != self.settings:
            with self._changing:
                overrides = {path: dict(settings) for path, settings in self.optimizer.overrides.items()}
                settings, self._groups = vars(self.optimizer) | {"overrides": overrides}, self._grouped()
                self._number, self.settings = self._numbers[self.frozen, *map(_structure, self._groups)], settings
        return self._number

    def _grouped(self) -> list[WeightGroup]:
        self.optimizer._check_overrides()  # they are a dict, which may have been edited in place
        self.check_paths(self.optimizer.overrides)
        members = defaultdict(list)
        for name in self.trainable:
            weight, paths = self.weights[name], self.optimizer._paths_over(self._names[name])
            members[device_of(weight), weight.dtype, self.missed.get(name, 0), paths].append(name)
        groups = []
        for (_, dtype, missed, paths), names in members.items():
            optimizer, scale = self.optimizer._overridden(paths)
            rate = self._scalar("rate", names, dtype, scale if callable(optimizer.lr) else scale * optimizer.lr)
            missed_steps = self._scalar("missed", names, np.dtype(np.int64), missed) if missed else None
            groups.append(WeightGroup(tuple(names), optimizer, rate, missed_steps))
        return groups

    def _scalar(self, kind: str, names: list[str], dtype: np.dtype, value: Any) -> Variable:
        key = (kind, *names)
        if key not in self._scalars:
            self._scalars[key] = Variable._new(kind, Spec((), dtype), self.weights[names[0]])
        STORE.write(self._scalars[key]._ref, value)
        return self._scalars[key]

    def require_trainable(self) -> None:
        if len(self.frozen) >= len(self.parameters) and not self.trainable:
            reason = "every weight is frozen; `unfreeze` some" if self.parameters else "the net has no weights"
            raise DataError(f"There is nothing to train: {reason}.")

    # The rest is traced.

    def traced_revision(self) -> Revision:
        """The revision that the current trace began with, whatever another thread has changed since."""
        revisions = current_call("A model").revisions
        if self not in revisions:
            with self._changing:
                revisions[self] = Revision(self.revision(), self.frozen, self.trainable, self._groups)
        return revisions[self]

    def minimize(self, loss: Any) -> None:
        self.require_trainable()
        trainable = self.traced_revision().trainable
        loss, shard = checked_loss(loss, "`minimize`"), current_call("`minimize`").shard
        variables = [self.weights[name] for name in trainable]
        found = loss_gradients(loss, variables, shard.share if shard else 1)
        if all(gradient is None for gradient in found):
            advice = "Compute it with `model(x)`: `predict` gives a constant."
            raise TraceError(at_users_line(f"The loss does not depend on what `minimize` is to update. {advice}"))
        gradients = {name: each for name, each in zip(trainable, found, strict=True) if each is not None}
        gradients, losses = self.summed(shard, gradients, [loss]) if shard else (gradients, [loss])
        self.update(self.with_entries(gradients), losses)

    def apply_gradients(self, gradients: Mapping[str, Value]) -> None:
        if shard := current_call("`apply_gradients`").shard:
            terms = {name: value * constant(shard.share, value.dtype) for name, value in gradients.items()}
            gradients, _ = self.summed(shard, terms, [])
        self.update(gradients)

    def summed(
        self, shard: Shard, terms: Mapping[str, Value], losses: Sequence[Value], layouts: Mapping[str, Layout] = {}
    ) -> tuple[dict[str, Value], list[Value]]:
        """All-reduce this rank's gradient `terms` and losses into those of the whole batch.

        The gradients travel in `layouts`, which must be the same on every rank. The default is row-major.
        """
        for name in terms:
            if self.weights[name]._sparse_axis is not None:
                advice = "Use `sparse=False`, or freeze it, or train in one process."
                raise TraceError(at_users_line(f"A group cannot train '{name}', which has `sparse=True`. {advice}"))
        for trace in enclosing():
            if trace.is_conditional:
                reason = "it needs every rank, and they may go different ways"
                raise TraceError(at_users_line(f"A group cannot make an update in {trace.owner}: {reason}."))
        largest = self.weights[max(terms, key=lambda name: terms[name].spec.size)]
        dtype = np.result_type(*(value.dtype for value in terms.values()))
        with scope("all-reduce", device_of(largest)):
            shares = [cast(loss, dtype) * constant(shard.share, dtype) for loss in losses]
            vector = [*(cast(value, dtype) for value in terms.values()), *shares]
            sums = shard.summed(*vector, layouts=[layouts[name] for name in terms] if layouts else ())
            gradients = {name: cast(total, terms[name].dtype) for name, total in zip(terms, sums, strict=False)}
        return gradients, list(sums[len(terms) :])

    def with_entries(self, gradients: Mapping[str, Value]) -> dict[str, Gradient]:
        """The gradients of a loss, with that of each sparse table as the entries of its lookups."""
        result: dict[str, Gradient] = dict(gradients)
        for name, gradient in gradients.items():
            if (axis := self.weights[name]._sparse_axis) is not None:
                with scope("optimizer", device_of(self.weights[name])):
                    result[name] = sparse_gradients.of_lookups(name, gradient, axis)
        return result

    def measured(
        self, gradients: Mapping[str, Gradient], buffers: Sequence[Mutable]
    ) -> tuple[Value, dict[str, SparseGradient]]:
        """The `squared_norm` of the gradients and buffers, and the sorted entries for each sparse table.

        Where the gradient of such a table comes whole, the rows that are not all zero count as used.
        """
        vectors: dict[Any, Any] = {self.weights[name]: gradient for name, gradient in gradients.items()}
        entries = {}
        for name, gradient in gradients.items():
            if (axis := (table := self.weights[name])._sparse_axis) is not None:
                with scope(device=device_of(table)):
                    given = sparse_gradients.of_dense(gradient, axis) if isinstance(gradient, Value) else gradient
                    entries[name] = given.sorted(table.shape[axis])
                    vectors[table] = entries[name].row_norms(table.shape[axis])
        return squared_norm(vectors, buffers), entries

    def update(self, gradients: Mapping[str, Gradient], losses: Sequence[Value] = ()) -> None:
        """One update from a gradient for each trainable weight."""
        call, groups = current_call("An update"), self.traced_revision().groups
        self._require_room_for_slots(groups)
        groups = [group._replace(names=tuple(filter(gradients.__contains__, group.names))) for group in groups]
        groups = [group for group in groups if group.names]
        with scope("optimizer", device_of(self.step)):
            buffers = call.unsettled(self.weights.values())
            call.check_proposals(besides=set(buffers))
            length, entries = self.measured(gradients, buffers)
            rates = [self._rate(group) for group in groups]
            call.require(
                elementwise(partial(_are_finite, len(rates)), length, *rates, *losses, name="check"), self.step
            )
            for group, rate in zip(groups, rates, strict=True):
                with scope(device=device_of(self.weights[group.names[0]])):
                    scalars = [rate, self.step - group.missed if group.missed is not None else self.step, length]
                    self._update_group(group, scalars, {**gradients, **entries})
            call.settle(buffers)

    def _update_group(self, group: WeightGroup, scalars: Sequence[Value], gradients: Mapping[str, Gradient]) -> None:
        call, optimizer, dense = current_call("An update"), group.optimizer, []
        label = repr(optimizer).partition("(")[0]
        for name in group.names:
            gradient, variables = gradients[name], self._with_slots(name, optimizer)
            if (axis := self.weights[name]._sparse_axis) is None:
                dense.append([gradient, *variables])
            else:
                assert isinstance(gradient, SparseGradient)
                rule = partial(_rule, optimizer, optimizer._sparse_update)
                call.overwrite_rows(rule, scalars, gradient, variables, axis, label)
        if dense:
            call.overwrite(partial(_rule, optimizer, optimizer._update), scalars, *dense, name=label)

    def _require_room_for_slots(self, groups: Sequence[WeightGroup]) -> None:
        wanted = ((name, slot) for group in groups for slot in group.optimizer._slots() for name in group.names)
        like = [self.weights[name]._ref for name, slot in wanted if (name, slot) not in self.slots]
        host_memory.require(host_bytes((ref, STORE.locations[ref]) for ref in like), "The optimizer's state")

    def _with_slots(self, name: str, optimizer: Optimizer) -> list[Variable]:
        return [self.weights[name], *(self.slot(name, slot, start) for slot, start in optimizer._slots().items())]

    def _rate(self, group: WeightGroup) -> Value:
        if not isinstance(group.optimizer.lr, Schedule):
            return group.rate.current()
        schedule = group.optimizer.lr._formula
        scaled = Formula.trace(lambda step, scale: schedule(step) * scale, 2, schedule.name)
        return cast(Map(scaled, np.dtype(np.float64))(self.step, group.rate), group.rate.dtype)


def _check_paths(names: Sequence[str], paths: Iterable[str]) -> None:
    for path in paths:
        if not any(is_within(name, str(path)) for name in names):
            raise DataError(f"`overrides` has {path!r}, but the variables are called {list(names)}.")


def _structure(group: WeightGroup) -> tuple[Any, ...]:
    """The settings of a group that are compiled into a plan."""
    settings = vars(group.optimizer) | {"overrides": None} | ({} if callable(group.optimizer.lr) else {"lr": None})
    return group.names, group.missed is None, type(group.optimizer), *settings.values()


def _are_finite(groups: int, squared_norm: Scalar, *rates_and_losses: Scalar) -> Any:
    """Whether the losses and the step's squared norm are finite: a finite rate and gradient could still overflow."""
    rates, losses = rates_and_losses[:groups], rates_and_losses[groups:]
    return np.isfinite(sum(losses) + sum(rate * rate * squared_norm for rate in rates))


def _rule(
    optimizer: Optimizer, update: Any, lr: Scalar, step: Scalar, squared_norm: Any, gradient: Any, *old: Any
) -> Any:
    if optimizer.clip_norm:
        gradient = gradient * np.minimum(1, optimizer.clip_norm / (np.sqrt(squared_norm) + 1e-6))
    return update(lr, step, -gradient if optimizer.maximize else gradient, *old)
