"""One call of a function, while it is traced: its guard against divergence, and its random numbers.

No state changes unless the flag `healthy` is set. A loss, gradient or statistic that is not finite clears it, and it
stays clear until the host has seen that, so any number of steps can run unwatched.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nnjit.compiler.passes.place import Location
from nnjit.compiler.store import STORE
from nnjit.errors import TraceError
from nnjit.graph import Commit, Node, Value, constant, scope
from nnjit.graph.spec import Shape
from nnjit.graph.state import Frame, Mutable, frame_for
from nnjit.graph.trace import TRACE, Key, Trace, at_users_line
from nnjit.ops.collective import Shard
from nnjit.ops.elementwise import elementwise, update
from nnjit.ops.random import Part
from nnjit.ops.reduce import SquaredNorm
from nnjit.ops.sampling import STREAMS, folded
from nnjit.ops.sparse_update import UpdateRows
from nnjit.ops.stop_gradient import StopGradient
from nnjit.scalar import Formula, Scalar, where

FIRST_STREAM = 2**32  # a model's own count up from 0, and it may have the same seed as the function


class CallFrame(Frame):
    """The state of one call while it is traced: the outermost frame.

    Attributes:
        shard: this rank's part of the batch, in a step that a group trains by.
        can_diverge: whether anything may clear the flag.
        owners: the models and optimizers' states that it has used, in the order of their first use.
    """

    def __init__(self, trace: Trace, healthy: Mutable, seed: Mutable, calls: Mutable, shard: Shard | None) -> None:
        super().__init__(trace)
        self.healthy, self.shard, self.can_diverge = healthy, shard, False
        self.owners: list[Any] = []
        self.revisions: dict[Any, Any] = {}  # see `Updater.traced_revision`
        self._seed, self._calls, self._streams = seed, calls, itertools.count(FIRST_STREAM, STREAMS)
        self._proposed: dict[Mutable, Mutable] = {}  # each buffer that a forward pass has written, with its backing
        self._checked: set[Value] = set()
        self._change_from_python: str | None = None
        trace.new_key = self._new_key

    def use(self, owner: Any) -> int:
        """Note that the trace depends on `owner`. Returns its position among the `owners`."""
        if not any(each is owner for each in self.owners):
            self.owners.append(owner)
        return next(position for position, each in enumerate(self.owners) if each is owner)

    def require(self, is_finite: Value, *counters: Mutable) -> None:
        """Clear `healthy` unless `is_finite`. If it stays set, each of the counters goes up by one."""
        self.can_diverge = True
        node = update(_advance, [is_finite], [self.healthy, *counters], name="count the step")
        _write([self.healthy, *counters], node)

    def overwrite(self, rule: Callable[..., Any], scalars: Sequence[Value], *groups: Sequence[Any], name: str) -> None:
        """If `healthy` is set, the variables that end each group become `rule(*scalars, *group)`, element-wise."""
        node = update(partial(_gated, rule), [self.healthy, *scalars], *groups, name=name)
        _write([variable for group in groups for variable in group[-len(node.outputs) // len(groups) :]], node)

    def overwrite_rows(
        self,
        rule: Callable[..., Any],
        scalars: Sequence[Value],
        gradient: Sequence[Value],
        tables: Sequence[Mutable],
        axis: int,
        name: str,
    ) -> None:
        """As `overwrite`, by `rule(*scalars, gradient, *tables)`, in the rows of a sorted sparse gradient alone."""
        formula = Formula.trace(partial(_gated, rule), len(scalars) + len(tables) + 2, name)
        _write(tables, Node(UpdateRows(formula, axis), [self.healthy, *scalars, *gradient, *tables]))

    def assign(self, variables: Iterable[Mutable], values: Iterable[Value], name: str = "assign") -> None:
        """If `healthy` is set, each variable takes its value. Those of one device and dtype share a kernel."""
        pairs = defaultdict(list)
        for variable, value in zip(variables, values, strict=True):
            pairs[device_of(variable), variable.dtype].append([value, variable])
        for (device, _), groups in pairs.items():
            with scope(device=device):
                self.overwrite(lambda new, old: [new], [], *groups, name=name)

    # A forward pass writes its buffers before the loss is known. So later reads see the new value at once, but the
    # buffer's backing, which is what lasts, takes it only once the next update or the end of the call finds all well.

    def propose(self, buffer: Mutable, backing: Mutable, value: Value) -> None:
        self._proposed[buffer] = backing
        frame_for(buffer).write(buffer, StopGradient()(value))

    def unsettled(self, among: Iterable[Mutable]) -> list[Mutable]:
        proposed = (buffer for buffer in among if buffer in self._proposed)
        return [buffer for buffer in proposed if buffer.current() is not self._proposed[buffer].current()]

    def settle(self, buffers: Sequence[Mutable]) -> None:
        self.assign(map(self._proposed.__getitem__, buffers), buffers, name="running statistics")
        for buffer in buffers:
            frame_for(buffer).write(buffer, self._proposed[buffer].current())

    def discard(self, buffers: Iterable[Mutable]) -> None:
        """Undo the pending writes to these buffers."""
        for buffer in self.unsettled(buffers):
            frame_for(buffer).write(buffer, self._proposed[buffer].current())

    def check_proposals(self, besides: Container[Mutable] = ()) -> None:
        """Clear `healthy` if a pending write to a buffer is not finite, ahead of a change that it must hold back."""
        pending = (buffer for buffer in self.unsettled(self._proposed) if buffer not in besides)
        if buffers := [buffer for buffer in pending if buffer.current() not in self._checked]:
            self.require(elementwise(np.isfinite, squared_norm({}, buffers), name="check"))
            self._checked.update(buffer.current() for buffer in buffers)

    def settle_the_rest(self) -> None:
        self.check_proposals()
        self.settle(self.unsettled(self._proposed))

    def note_change_from_python(self, what: str | None) -> None:
        """Refuse, beside a live model, what would happen just once while the function is traced."""
        self._change_from_python = what
        if what and self.owners:
            raise TraceError(
                at_users_line(
                    f"{what} would happen only once, while the function is traced. Do it between calls. To change "
                    "weights at each call, use `model.weights[name].assign(...)`; for the rate, a schedule."
                )
            )

    def finish(self) -> None:
        """End the graph in a commit for each variable that has changed."""
        self.note_change_from_python(self._change_from_python)
        self.settle_the_rest()
        if self._calls in self.versions:
            self.overwrite(lambda calls: [calls + 1], [], [self._calls], name="count the call")
        for variable, value in self.written.items():
            if variable not in self._proposed:
                Commit(variable._ref)(value)

    def _new_key(self, shape: Shape) -> Key:
        """The key for a new random array. One with a row for each of the shard's gets a single process's numbers."""
        seed, part = self._seed.current(), None
        if (shard := self.shard) and shape[:1] == (len(shard.rows),):
            part = Part((shard.batch, *shape[1:]), (shard.rows.start, *[0] * len(shape[1:])))
        elif shard:
            seed = folded(seed, constant(shard.ranks.rank))
        return Key(seed, self._calls.current(), next(self._streams), part)


def current_call(user: object) -> CallFrame:
    """The call being traced. `user` names what needs it, for the error if there is none."""
    return frame_for(user).root


def changing_from_python(what: str) -> None:
    """Call it before a change to a model or an optimizer that no trace can record."""
    if (trace := TRACE.get()) and trace.frame:
        trace.frame.root.note_change_from_python(what)


def location_of(variable: Mutable) -> Location:
    return STORE.locations[variable._ref]


def device_of(variable: Mutable) -> str | None:
    """The variable's device, or None if its first plan is yet to decide that."""
    return location_of(variable).device if getattr(variable, "_is_placed", True) else None


def squared_norm(gradients: dict[Mutable, Value], buffers: Sequence[Mutable]) -> Value:
    """The squared L2 norm of all the gradients together, or NaN if a buffer holds a value that is not finite."""
    terms, checked, norms = defaultdict(list), Counter[Any](), []
    for variable, gradient in gradients.items():
        terms[device_of(variable), gradient.dtype].append(gradient)
    for buffer in buffers:
        terms[device_of(buffer), buffer.dtype].append(buffer.current())
        checked[device_of(buffer), buffer.dtype] += 1
    for (device, dtype), arrays in terms.items():
        with scope(device=device):
            norms.append(SquaredNorm(checked[device, dtype])(*arrays))
    return sum(norms[1:], norms[0])


def _gated(rule: Callable[..., Any], healthy: Scalar, *operands: Scalar) -> list[Scalar]:
    new = rule(*operands)
    return [where(healthy, after, before) for after, before in zip(new, operands[-len(new) :], strict=True)]


def _advance(is_finite: Scalar, healthy: Scalar, *counters: Scalar) -> list[Any]:
    return [healthy * is_finite, *(counter + healthy * is_finite for counter in counters)]


def _write(variables: Sequence[Mutable], node: Node) -> None:
    for variable, value in zip(variables, node.outputs, strict=True):
        frame_for(variable).write(variable, value)
