"""Which traced values would share memory if they were NumPy's arrays.

Values never change, so `y += 1` makes a new one. In NumPy it would also change every other name for `y`, and every view
that overlaps it. Each such write is noted, so that a later use of what it would have changed can be refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np

from nnjit.errors import TraceError
from nnjit.graph.size import Size, substituted
from nnjit.graph.trace import TRACE, Trace, at_users_line, quoted, users_place

EXAMPLE_BATCH, EXAMPLE_LENGTH = 12, 120  # each has many divisors, for reshapes
UNSUITED = IndexError, ValueError, MemoryError  # what a view may raise at those sizes


class Place:
    """The memory of an array of `shape`, or a part of `parent`'s: that which `view` gives, or without it any."""

    is_state = False  # whether it is a variable's or a buffer's, where a write would have to outlast the call

    def __init__(
        self,
        shape: tuple[Any, ...],
        parent: Place | None = None,
        view: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self._shape, self._parent, self._view = shape, parent, view
        self.base: Place = parent.base if parent else self
        self._known: Place = parent._known if parent and not (view and parent._known is parent) else self  # around it

    @cached_property
    def _array(self) -> np.ndarray:
        """An array that lies as the value would. Its contents do not matter."""
        if self._parent and self._view:
            return self._view(self._parent._array)
        return np.empty(with_example_sizes(self._shape), bool)

    def overlaps(self, other: Place) -> bool:
        with suppress(*UNSUITED):
            return self._known is other._known or np.shares_memory(self._known._array, other._known._array)
        return True

    @property
    def is_read_only(self) -> bool:
        """Whether NumPy would refuse to write to it, as to a broadcast."""
        with suppress(*UNSUITED):
            return self._parent is not None and not self._known._array.flags.writeable
        return False


class StatePlace(Place):
    is_state = True


class Write(NamedTuple):
    place: Place
    line: str  # the user's


def refuse_use(subject: object, write: Write) -> NoReturn:
    raise TraceError(
        at_users_line(
            f"In NumPy, this line would have changed {subject} in place:{write.line}\nA traced value never changes. "
            "Write `y = y + z` there in place of `y += z` or `out=y`, and use the new `y` if it is meant here:"
        )
    )


def note_write(place: Place) -> int:
    """Note a write at the user's current line. Returns how many its memory has had."""
    trace = TRACE.get()
    assert trace is not None
    trace.writes[place.base] = (*trace.writes.get(place.base, ()), Write(place, quoted(users_place())))
    return len(trace.writes[place.base])


def carry_out_writes(*inner: Trace) -> None:
    """Make the writes in these branches, or in a loop, count in the code that follows."""
    if trace := TRACE.get():
        for base, writes in (item for each in inner for item in each.writes.items()):
            trace.writes[base] = tuple(dict.fromkeys((*trace.writes.get(base, ()), *writes)))


PLAIN_ARRAYS = Place(())
"""The base of every array that is not traced. One may be the target of a traced result, as in `zeros += x`."""


def place_of(array: np.ndarray) -> Place:
    return Place(array.shape, PLAIN_ARRAYS, lambda _: array)


def require_unwritten(array: np.ndarray) -> None:
    if (trace := TRACE.get()) and trace.follows_writes:
        for write in trace.writes.get(PLAIN_ARRAYS, ()):
            if write.place.overlaps(place_of(array)):
                refuse_use("a plain array", write)


def with_example_sizes(thing: Any) -> Any:
    """A shape or an index, with a number for each symbolic size."""
    if isinstance(thing, Size):
        return substituted(thing, dict.fromkeys(thing.symbols, EXAMPLE_LENGTH) | {"batch": EXAMPLE_BATCH})
    if isinstance(thing, slice):
        return slice(*with_example_sizes((thing.start, thing.stop, thing.step)))
    return tuple(map(with_example_sizes, thing)) if isinstance(thing, tuple | list) else thing


@contextmanager
def writes_ignored() -> Iterator[None]:
    """For nnjit's own use of values, as in a gradient, which needs them as they were before any write."""
    if (trace := TRACE.get()) is None or not trace.follows_writes:
        yield
        return
    trace.follows_writes = False
    try:
        yield
    finally:
        trace.follows_writes = True
