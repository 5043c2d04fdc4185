"""Assignment, traced as pure values.

Assigning to a variable makes a new value, and leaves the old one as it was. So no pass and no gradient has to know of
state: a graph reads each variable through a `Ref` at its start, and ends in a `Commit` for each that it changed.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any, NoReturn

from nnjit.errors import TraceError
from nnjit.graph.node import Node, Value
from nnjit.graph.places import Place, StatePlace
from nnjit.graph.sources import Ref, placeholder
from nnjit.graph.spec import Spec
from nnjit.graph.trace import TRACE, Trace, at_users_line, enclosing, within


class Mutable(Value):
    """A variable. Wherever it is used as a value, it stands for what it holds at that point of the trace."""

    def __init__(self, ref: Ref) -> None:
        self._ref = ref

    @property
    def spec(self) -> Spec:  # type: ignore[override]
        return self._ref.spec

    @property
    def node(self) -> Node:  # type: ignore[override]
        return self.current().node

    def current(self) -> Value:
        return frame_for(self).read(self)

    def _own_memory(self) -> Place:
        return StatePlace(self.shape)

    def _refuse(self, use: str, advice: str) -> NoReturn:
        frame_for(self)  # outside a trace, its advice is the right one
        super()._refuse(use, advice)

    def __repr__(self) -> str:
        return f"<Variable{f' {self._ref.path!r}' * bool(self._ref.path)} of {self.spec}>"


class Frame:
    """What each variable holds within one function, branch or loop body.

    Attributes:
        entries: what each variable that it has used held at its start. In a branch or a loop these are placeholders.
        versions: for the whole function, every value that each variable has held. None passes a gradient to another.
        entangled: likewise, the results that depend on a variable, of the branches and loops that assign it.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace, self._outer = trace, trace.frame
        self.root: Any = self._outer.root if self._outer else self
        self.versions: defaultdict[Mutable, list[Value]] = self._outer.versions if self._outer else defaultdict(list)
        self.entangled: defaultdict[Mutable, list[Value]] = self._outer.entangled if self._outer else defaultdict(list)
        self.entries: dict[Mutable, Value] = {}
        self.written: dict[Mutable, Value] = {}
        self._read = functools.cache(Ref.__call__)  # two variables may stand for one array
        self._all: list[Frame] = self._outer._all if self._outer else []
        self._all.append(self)
        trace.frame = self

    def close(self) -> None:
        """Empty all the function's frames. Its nodes refer to them, and must not keep its variables alive."""
        for frame in self._all:
            vars(frame).clear()

    def entry(self, variable: Mutable) -> Value:
        if variable not in self.entries:
            with within(self.trace):
                self.entries[variable] = placeholder(variable.spec) if self._outer else self._read(variable._ref)
            self.versions[variable].append(self.entries[variable])
        return self.entries[variable]

    def read(self, variable: Mutable) -> Value:
        return self.written[variable] if variable in self.written else self.entry(variable)

    def write(self, variable: Mutable, value: Value) -> None:
        for trace in enclosing():
            if trace.is_read_only:
                raise TraceError(at_users_line(f"No state can be changed in {trace.owner}; do that outside it."))
        self.entry(variable)
        self.written[variable] = value
        self.versions[variable].append(value)


def frame_for(user: object) -> Frame:
    """The frame of the code being traced. `user` is what needs one, for the error."""
    trace = TRACE.get()
    if trace is None:
        advice = " Outside, its `numpy()` is its array." * isinstance(user, Mutable)
        raise TraceError(at_users_line(f"{user} computes only inside an `nj.function`.{advice}"))
    if trace.frame is None:
        raise TraceError(
            at_users_line(
                f"{user} computes only inside an `nj.function`, and not in a net, a model's loss or `nj.vjp`. A net "
                "keeps its own state in `self.parameter` and `self.buffer`."
            )
        )
    return trace.frame
