"""Keeping costly things for reuse."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from nnjit.errors import DeviceError
from nnjit.support.interruptions import fork_delayed

Item = TypeVar("Item")


class ObjectPool:
    """Idle objects, by key, that serve one caller at a time and are costly to make. The latest keys are kept.

    Each of its operations is atomic under the GIL, so there is no lock for a fork to leave taken.
    """

    def __init__(self, kinds: int) -> None:
        self._kinds = kinds
        self._idle: dict[Hashable, list[Any]] = {}

    def take(self, key: Hashable, make: Callable[[], Item]) -> Item:
        try:
            return self._idle[key].pop()
        except (KeyError, IndexError):
            pass
        with fork_delayed():
            try:
                return make()
            except DeviceError:
                if not any(list(self._idle.values())):
                    raise
            self._idle.clear()  # it may be our own idle memory that is in the way
            return make()

    def put_back(self, key: Hashable, item: object) -> None:
        stack = self._idle.pop(key, [])
        stack.append(item)
        self._idle[key] = stack
        if len(self._idle) > self._kinds:
            for oldest in list(self._idle)[: -self._kinds]:  # another thread may have emptied it since
                self._idle.pop(oldest, None)
