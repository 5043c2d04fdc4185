"""Tracing, planning and running functions that have state. Models and `nj.function` are its clients."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.device import Array
from nnjit.compiler.engine import Engine, NativeEngine, Runnable
from nnjit.compiler.passes.place import Location
from nnjit.compiler.store import STORE
from nnjit.compiler.workspace import Workspace
from nnjit.errors import DeviceError, DivergenceError, TraceError
from nnjit.graph import Commit, Graph, Ref, Spec, Value, placeholder
from nnjit.graph.closure import Closure
from nnjit.graph.node import detached
from nnjit.graph.places import writes_ignored
from nnjit.graph.trace import Trace, tracing
from nnjit.graph.tree import Structure, flatten
from nnjit.ops.collective import Shard
from nnjit.runtime.call import CallFrame
from nnjit.runtime.plan_cache import PlanCache, Prepared
from nnjit.runtime.variables import Allocation, Variable
from nnjit.support.first_use import collection_paused
from nnjit.support.interruptions import Exclusive, fork_delayed

COUNTER = Spec((), "int64")

_placing = threading.RLock()  # two functions may meet a new variable at once


class Traced(NamedTuple):
    graph: Graph
    results: Structure
    variables: dict[Variable, Allocation]  # in the order of their first use, with the arrays that the graph refers to
    owners: list[Any]  # see `CallFrame`
    can_diverge: bool
    revisions: dict[Any, Any]
    gpu: str | None = None  # where the caller's arrays are, if any is on a GPU

    @property
    def writes(self) -> bool:
        return any(isinstance(node.op, Commit) for node in self.graph.effects)


class Executor(Exclusive):
    """Traces, plans and runs functions, from any number of threads. Calls that change a variable are serialised.

    Args:
        engine_for: gives the engine that is to plan a trace.
        divergence: gives the message for a call that has diverged.
        home: the device of its counters, or None to let the first plan decide.

    Attributes:
        healthy: the flag that gates every change of state; see `CallFrame`.
        seed, calls: what random numbers without a seed of their own are a function of.
    """

    def __init__(
        self, engine_for: Callable[[Traced], Engine], divergence: Callable[[], str], seed: int, home: str | None = None
    ) -> None:
        self.engine_for, self._divergence = engine_for, divergence
        where = Location(home, ()) if home else None
        self.healthy = Variable._new("healthy", COUNTER, where, 1)
        self.seed, self.calls = Variable._new("seed", COUNTER, None, seed), Variable._new("calls", COUNTER, None)
        self._is_flag_set = True  # as far as the host has seen
        self._idle: list[PlanCache] = []

    def trace(
        self, function: Callable[..., Any], specs: Sequence[Spec], owner: str | None = None, shard: Shard | None = None
    ) -> Traced:
        """Trace `function`, which takes a value for each spec and returns a tree.

        `owner` describes it for error messages, if it is a user's function.
        """
        with (
            nullcontext() if owner else collection_paused(),
            detached(),
            tracing(owner) as trace,
            closing(CallFrame(trace, self.healthy, self.seed, self.calls, shard)) as call,
        ):
            inputs, trace.follows_writes = list(map(placeholder, specs)), owner is not None
            leaves, results = flatten(function(*inputs))
            outputs = [leaf.current() for leaf in leaves]
            with writes_ignored():
                call.finish()
            variables = {variable: variable._allocation for variable in call.versions if isinstance(variable, Variable)}
            for variable in variables:
                if variable._owner and (model := variable._owner()):
                    call.use(model)
            owners, can_diverge, revisions = call.owners, call.can_diverge, call.revisions
        graph = _closed(trace, inputs, outputs) if owner else Graph(inputs, outputs, trace.effects)
        return Traced(graph, results, variables, owners, can_diverge, revisions)

    def plan(self, traced: Traced, workspace: Workspace | None = None) -> Runnable:
        with detached(), collection_paused():  # each pass leaves a graph behind
            return self.placing_engine(traced).plan(traced.graph, workspace)

    def placing_engine(self, traced: Traced) -> Engine:
        """The engine for a trace, once each of its variables has a device."""
        self.place_variables(traced, engine := self.engine_for(traced))
        return engine

    def place_variables(self, traced: Traced, engine: Engine) -> None:
        with detached(), fork_delayed(), _placing:
            _place_variables(traced, engine)

    def run(
        self,
        key: Hashable,
        trace: Callable[[], Traced],
        inputs: Sequence[Array],
        targets: Sequence[Array] | None = None,
    ) -> Any:
        """The function's result: new arrays, or `targets`. `trace` is called only if there is no plan for `key`."""
        idle = self._idle
        try:
            cache = idle.pop()
        except IndexError:
            cache = PlanCache()
        try:
            plan, unflatten, writes, can_diverge = cache.plans.get(key) or self._prepare(cache, key, trace)
            if not writes:
                return unflatten(plan.run(inputs, targets))
            with self._changing, fork_delayed():
                self._begin(can_diverge)
                result = unflatten(plan.run(inputs, targets))
                if can_diverge and self._has_diverged():
                    raise DivergenceError(self._divergence())
                return result
        finally:
            idle.append(cache)

    def prepare(self, key: Hashable, trace: Callable[[], Traced]) -> None:
        """Have the plan ready for the next `run`."""
        cache = self._idle.pop() if self._idle else PlanCache()
        if key not in cache.plans:
            self._prepare(cache, key, trace)
        self._idle.append(cache)

    def repeat(self, plan: Runnable, times: int, can_diverge: bool, meanwhile: Callable[[], None]) -> str | None:
        """Run a plan with no inputs repeatedly, and call `meanwhile` before waiting for a GPU to end that.

        If it diverges, later runs change nothing, and this returns the message.
        """
        with self._changing, fork_delayed():
            self._begin(can_diverge)
            plan.repeat(times)
            meanwhile()
            return self._divergence() if can_diverge and self._has_diverged() else None

    def _begin(self, can_diverge: bool) -> None:
        if not self._is_flag_set:  # the last run diverged, or Ctrl-C or a fork came before its check
            STORE.write(self.healthy._ref, 1)
        self._is_flag_set = not can_diverge

    def _has_diverged(self) -> bool:
        self._is_flag_set = bool(self._read_flag())
        return not self._is_flag_set

    @cached_property
    def _read_flag(self) -> Callable[[], np.ndarray]:
        """A reader of the `healthy` flag. It is first used after a run, when the flag has its device."""
        return STORE.reader(self.healthy._ref)

    def forget(self) -> None:
        """Drop every plan, and its memory."""
        self._idle = []

    def _prepare(self, cache: PlanCache, key: Hashable, trace: Callable[[], Traced]) -> Prepared:
        with fork_delayed():
            traced = trace()
            try:
                plan = self.plan(traced, cache.workspace)
            except DeviceError:
                if not (cache.plans or self._idle):
                    raise
                self._idle.clear()  # it may be our own idle memory that is in the way
                cache.clear()
                plan = self.plan(traced, cache.workspace)
        prepared = Prepared(plan.stripped(), traced.results.unflattener(), traced.writes, traced.can_diverge)
        cache.add(key, prepared)
        return prepared


def divergence_message(subject: str) -> str:
    """What to tell the user when a step of their own has diverged."""
    return (
        f"In {subject}, a loss, a gradient or an update is not finite. That update was not made, and nothing after it "
        "in the call changed any state. Look for NaN in the arguments, for a label or an index out of range, and for a "
        "softmax over a row that is all -inf. Or try a lower learning rate, `clip_norm=` in the optimizer, or "
        "standardised inputs."
    )


def _closed(trace: Trace, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """The traced nodes as a graph that outlasts the trace."""
    closure = Closure(inputs, outputs, trace.effects, lambda node: node.trace is trace or isinstance(node.op, Ref))
    for value in closure.captured:
        value.require_in_reach()
        raise TraceError(f"In {trace.owner}, {value!r} is from another trace; pass it as an argument.")
    return closure.closed()


def _place_variables(traced: Traced, engine: Engine) -> None:
    """Each variable that has no device yet goes to its first reader's, and lies as that reader wants it."""
    unplaced = {variable._ref: variable for variable in traced.variables if not variable._is_placed}
    if not (unplaced and isinstance(engine, NativeEngine)):
        return
    placed = engine.place(traced.graph)
    for node in placed.nodes:
        if isinstance(node.op, Ref) and (variable := unplaced.get(node.op)) is not None and variable._like is None:
            variable._place(engine.best_location(node.output, placed))
    for variable in unplaced.values():
        if variable._like is not None:
            variable._place(variable._like._location(variable.ndim))
