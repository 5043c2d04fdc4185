"""The quick check of a small batch of plain arrays, whose dtypes and row shapes have passed the full one before.

Only their values are then left to check. Any doubt sends the call through the full check, which words the error.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnjit.data.columns import HOST_CHUNK, Column
from nnjit.data.examples import Checker, Examples, index_range_at
from nnjit.nn.constraints import FINITE

MOST_KINDS = 1024  # each length of a free axis is one. Any further kinds take the full check.
FALSE = b"\0"  # searching the bytes of a small mask for it is several times quicker than `all`

Test: TypeAlias = Callable[[np.ndarray], bool]


class Screen:
    """For batches like `examples`. `ranges` has the bounds on each input that is used as indices."""

    def __init__(self, examples: Examples[Column], ranges: Sequence[tuple[int, int, int]], kind: Any) -> None:
        columns = examples.flat
        self.kind = kind
        self._most_rows = HOST_CHUNK // max(1, *(column.row.size for column in columns))
        self._tests = [(position, test) for position, column in enumerate(columns) for test in _tests(column)]
        self._tests += [(position, _within(lowest, length)) for position, lowest, length in ranges]
        self._converted = [(position, column.row) for position, column in enumerate(columns) if not _is_ready(column)]

    def passed(self, arrays: list[np.ndarray]) -> bool:
        """If so, `arrays` has been made ready for a plan."""
        rows = len(arrays[0])
        for array in arrays:
            if len(array) != rows:
                return False
        if not 0 < rows <= self._most_rows:
            return False
        for position, test in self._tests:
            if not test(arrays[position]):
                return False
        for position, row in self._converted:
            arrays[position] = arrays[position].astype(row.dtype, copy=False).reshape(rows, *row.shape)
        return True


class Screens:
    """One for each kind of batch that a model has been given."""

    def __init__(self, checker: Checker) -> None:
        self._lists_inputs, self._lists_outputs = checker.network.lists_inputs, checker.network.lists_outputs
        self._checker = checker
        self._known: dict[Hashable, Screen] = {}

    def find(self, x: Any, y: Any = None) -> tuple[Any, list[np.ndarray]] | None:
        """If the batch passes: the `kind` that it was learnt with, and its arrays."""
        signature, arrays = self._signature(x, y)
        screen = self._known.get(signature)
        return (screen.kind, arrays) if screen and screen.passed(arrays) else None

    def learn(self, x: Any, y: Any, examples: Examples[Column], kind: Any) -> None:
        """`x` and `y` have passed the full check, and become `examples`."""
        signature, arrays = self._signature(x, y)
        if signature is None or signature in self._known or len(self._known) >= MOST_KINDS:
            return
        positions = {value: position for position, value in enumerate(self._checker.network.graph.inputs)}
        sizes = self._checker.sizes(examples.inputs)
        ranges = [index_range_at(own, sizes) for _, own, _ in self._checker.lookups]
        ranges = [own for own in ranges if isinstance(own.length, int)]
        is_plain = all(array.dtype.kind in ("biuf" if array.dtype.isnative else "f") for array in arrays)
        if is_plain and all(own.indices in positions for own in ranges):  # computed indices need the full check
            self._known[signature] = Screen(examples, [(positions[own.indices], *own[1:]) for own in ranges], kind)

    def _signature(self, x: Any, y: Any) -> tuple[Hashable, list[Any]]:
        """None, unless all are plain arrays."""
        arrays = list(x) if self._lists_inputs and type(x) in (list, tuple) else [None if self._lists_inputs else x]
        signature: list[Any] = [len(arrays)]
        if y is not None:
            arrays += y if self._lists_outputs and type(y) in (list, tuple) else [None if self._lists_outputs else y]
        for array in arrays:
            if type(array) is not np.ndarray or not array.ndim:
                return None, arrays
            signature += array.shape[1:], array.dtype
        return tuple(signature), arrays


def _is_ready(column: Column) -> bool:
    """Whether writing it to a device is all the conversion that it needs."""
    return column.array.dtype.kind == column.row.dtype.kind and column.array.shape[1:] == column.row.shape


def _tests(column: Column) -> list[Test]:
    given, wanted, constraint = column.array.dtype, column.row.dtype, column.constraint
    if constraint is None:
        return []
    if constraint.limit is not None and given.kind in "iu":
        unsigned = np.dtype(f"u{given.itemsize}")  # where a negative number is a very large one
        last = np.array(min(constraint.limit - 1, np.iinfo(given).max), unsigned)
        return [lambda x: FALSE not in (x.view(unsigned) <= last).tobytes()]
    holds = constraint.holds
    tests: list[Test] = [lambda x: FALSE not in holds(x).tobytes()]
    if given.kind == wanted.kind == "f" and given.itemsize > wanted.itemsize:
        largest = np.array(np.finfo(wanted).max, given)
        return [lambda x: FALSE not in (np.abs(x) <= largest).tobytes(), *([] if constraint is FINITE else tests)]
    return tests if given == wanted or constraint is FINITE else [lambda x: FALSE not in holds(_widened(x)).tobytes()]


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64)


def _within(lowest: int, length: int) -> Test:
    return lambda x: not x.size or (lowest <= int(x.min()) and int(x.max()) < length)
