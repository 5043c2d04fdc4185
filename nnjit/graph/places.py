"""Which traced values would share memory if they were NumPy's arrays.

Values never change, so `y += 1` makes a new one. In NumPy it would also change every other name for `y`, and every view
that overlaps it. Each such write is noted, so that a later use of what it would have changed can be refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nnjit.graph.size import Size, substituted
from nnjit.graph.trace import TRACE

EXAMPLE_BATCH, EXAMPLE_LENGTH = 12, 120  # each has many divisors, for reshapes


class Place:
    """The memory of an array of `shape`, or the part of `parent`'s that the function `view` gives."""

    is_state = False  # whether it is a variable's or a buffer's, where a write would have to outlast the call

    def __init__(
        self,
        shape: tuple[Any, ...],
        parent: Place | None = None,
        view: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self._shape, self._parent, self._view = shape, parent, view
        self.base: Place = parent.base if parent else self

    @cached_property
    def _array(self) -> np.ndarray:
        """An array that lies as the value would. Its contents do not matter."""
        if self._parent and self._view:
            return self._view(self._parent._array)
        return np.empty(with_example_sizes(self._shape), bool)

    def overlaps(self, other: Place) -> bool:
        try:
            return self is other or np.shares_memory(self._array, other._array)
        except (IndexError, ValueError, MemoryError):  # the example sizes do not suit, so assume the worst
            return True


class StatePlace(Place):
    is_state = True


class Write(NamedTuple):
    place: Place
    line: str  # the user's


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
