"""What is being traced at the moment: a function, a net, or a branch or loop within one."""

from __future__ import annotations

import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnjit.errors import TraceError

if TYPE_CHECKING:
    from nnjit.graph.node import Node, Value
    from nnjit.graph.places import Place, Write
    from nnjit.graph.spec import Shape
    from nnjit.graph.state import Frame

LIBRARIES = tuple(f"{Path(file).parent}{os.sep}" for file in (Path(__file__).parent, np.__file__))


class Key(NamedTuple):
    """The inputs of the random generator that decide one array of random numbers."""

    seed: Value
    counter: Value
    stream: int  # the first of the streams reserved for it
    part: Any = None  # where the array lies in a whole batch's, if it is one rank's part


class Trace:
    """One function, net, branch or loop body while it is traced.

    It collects the impure nodes that are made, which must run even if nothing reads their outputs.

    Attributes:
        owner: in words, the function, branch or loop whose values these are.
        outer: the trace around a branch or a loop, from which it inherits the last six attributes.
        iteration: in a loop, the number of the iteration.
        is_conditional: whether it depends on the data if this code runs.
        is_read_only: whether nothing but its results can come out, so that it must change no state.
        is_template: whether the graph is kept to be replayed, in a mode and at sizes that are not known yet.
        floats: the dtype of fractions that are computed from no floats, such as `count / 4`: in a net, the model's.
        frame: what each variable holds, where variables may be used.
        new_key: gives the key for one more random array of a shape, where there is a source of them.
        writes: the operations in place so far, by the array that they would change in NumPy. See `places`.
        follows_writes: whether to note those, and refuse what they would have changed: in users' code, it is so.
    """

    def __init__(self, owner: str | None, outer: Trace | None) -> None:
        self.owner, self.outer = owner, outer
        self.effects: list[Node] = []
        self.iteration: Value | None = None
        self.is_conditional = self.is_read_only = self.is_sealed = False
        self.is_template: bool = outer.is_template if outer else False
        self.floats: np.dtype = outer.floats if outer else np.dtype(np.float64)
        self.frame: Frame | None = outer.frame if outer else None
        self.new_key: Callable[[Shape], Key] | None = outer.new_key if outer else None
        self.writes: dict[Place, tuple[Write, ...]] = dict(outer.writes) if outer else {}
        self.follows_writes: bool = outer.follows_writes if outer else False


TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextmanager
def within(trace: Trace | None) -> Iterator[None]:
    """The nodes that are made inside belong to `trace`."""
    token = TRACE.set(trace)
    try:
        yield
    finally:
        TRACE.reset(token)


@contextmanager
def tracing(owner: str | None = None) -> Iterator[Trace]:
    """With an `owner`, such as "the body of `scan`", it is part of the current trace, and its values end with it."""
    trace = Trace(owner, TRACE.get() if owner else None)
    try:
        with within(trace):
            yield trace
    except TypeError as error:
        _explain_call_of_size(error)
        raise
    finally:
        trace.is_sealed = owner is not None


def enclosing() -> Iterator[Trace]:
    """The branches, loops and functions that the code being traced is in, innermost first."""
    trace = TRACE.get()
    while trace and trace.owner:
        yield trace
        trace = trace.outer


def iterations() -> list[Value]:
    """The number of the iteration of each loop that the code being traced is in, innermost first."""
    return [trace.iteration for trace in enclosing() if trace.iteration is not None]


def net_floats() -> np.dtype:
    """The model's dtype in a net or its loss. Anywhere else float64, as in NumPy."""
    return trace.floats if (trace := TRACE.get()) else np.dtype(np.float64)


def users_place() -> tuple[str, int] | None:
    """The file and the number of the innermost line of the stack that is not nnjit's, NumPy's or PyTorch's."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if not (file.startswith(LIBRARIES) or module.startswith("torch.")):
            return file, number
    return None


def quoted(place: tuple[str, int] | None) -> str:
    """The line at `place`, to go below a message."""
    return f"\n  {place[0]}:{place[1]}: {linecache.getline(*place).strip()}".removesuffix(": ") if place else ""


def at_users_line(message: str) -> str:
    return message + quoted(users_place())


def _explain_call_of_size(error: TypeError) -> None:
    """Raise a better error if this one is from `x.size(0)`, which Python reports as a call of a number."""
    frame, number = list(traceback.walk_tb(error.__traceback__))[-1]
    if "size" in frame.f_code.co_names and str(error) in (
        f"'{kind}' object is not callable" for kind in ("int", "Size")
    ):
        advice = "`x.size` is the number of elements, as in NumPy. For `x.size(0)` write `x.shape[0]`."
        raise TraceError(advice + quoted((frame.f_code.co_filename, number))) from None
