"""What a shape rule can only assume of symbolic sizes, to be checked once they are known.

The functions here say whether a relation may hold. Within `assumptions`, they also note each one that is in doubt.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from nnjit.graph.size import Length, Size, Sizes, has_batch, is_free, least, substituted, when_long


class Condition(NamedTuple):
    """left == right, or left >= right."""

    left: Length
    right: Length
    is_equality: bool

    def holds(self, sizes: Sizes) -> bool:
        left, right = substituted(self.left, sizes), substituted(self.right, sizes)
        return left == right if self.is_equality else left >= right

    def __str__(self) -> str:
        return f"{self.left} {'=' if self.is_equality else '>='} {self.right}"


_noted: ContextVar[list[Condition] | None] = ContextVar("assumptions", default=None)


@contextmanager
def assumptions() -> Iterator[list[Condition]]:
    noted: list[Condition] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def are_noted() -> bool:
    return _noted.get() is not None


def _assume(condition: Condition) -> bool:
    if (noted := _noted.get()) is not None:
        noted.append(condition)
    return True


def at_least(length: Length, lowest: Length) -> bool:
    """Whether `length >= lowest` may hold."""
    if not isinstance(excess := length - lowest, Size):
        return excess >= 0
    return least(excess) >= 0 or (least(-excess) <= 0 and _assume(Condition(length, lowest, False)))


def agree(a: Length, b: Length) -> bool:
    """Whether two lengths may be equal.

    A free size may equal another. It may not equal the batch size or, unless it is the length of a slice that stops
    there, a number: either would take away its freedom.
    """
    if a == b or not (is_free(a) or is_free(b)):
        return a == b
    if has_batch(a) != has_batch(b) or least(a - b) > 0 or least(b - a) > 0:
        return False
    return ((is_free(a) and is_free(b)) or when_long(a) == when_long(b)) and _assume(Condition(a, b, True))


def same_shape(first: Sequence[Length], second: Sequence[Length]) -> bool:
    """Whether two shapes may be equal."""
    return first == second or (len(first) == len(second) and all(map(agree, first, second)))


def stretches(shape: Sequence[Length], target: Sequence[Length]) -> bool:
    """Whether `shape` may broadcast to `target`."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(n == 1 or agree(n, wanted) for n, wanted in pairs)
