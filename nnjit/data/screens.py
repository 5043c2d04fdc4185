"""The quick check of a small batch of plain arrays, whose dtypes and shapes have passed the full one before.

Only their values are then left to check. Any doubt sends the call through the full check, which words the error.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnjit.data.columns import Column
from nnjit.data.examples import Checker, Examples, index_range_at
from nnjit.graph import Spec
from nnjit.nn.constraints import FINITE, PROBABILITY
from nnjit.nn.losses import CrossEntropy

MOST_ELEMENTS = 2**18  # of an array that is tested whole; a 224x224 image has fewer
MOST_SCREENS = 1024  # beyond this many, all screens are dropped

Test: TypeAlias = Callable[[np.ndarray], bool]


class Screen(NamedTuple):
    """The value tests and conversions that remain for batches of one shape and dtype."""

    kind: Any
    tests: list[tuple[int, Test]]  # each with the position of its array
    conversions: list[tuple[int, Spec]]
    paddings: list[tuple[int, int, np.dtype]]  # the position of labels, their `ignore_index`, and their weights' dtype


class Screens:
    """A `Screen` for each shape and dtype of batch that a model has been given."""

    def __init__(self, checker: Checker) -> None:
        self._lists_inputs, self._lists_outputs = checker.network.lists_inputs, checker.network.lists_outputs
        self._has_lists, self._checker = self._lists_inputs or self._lists_outputs, checker
        self._known: dict[Hashable, Screen] = {}

    def find(self, x: Any, y: Any = None) -> tuple[Any, list[np.ndarray]] | None:
        """The `kind` given to `learn` and the arrays ready for a plan, or None if the batch needs the full check."""
        signature, arrays = self._signature(x, y)
        if (screen := self._known.get(signature)) is None:
            return None
        kind, tests, conversions, paddings = screen
        for position, test in tests:
            if not test(arrays[position]):
                return None
        for position, spec in conversions:
            arrays[position] = arrays[position].astype(spec.dtype, copy=False).reshape(spec.shape)
        for position, ignored, dtype in paddings:
            arrays.append((arrays[position] != ignored).astype(dtype))
        return kind, arrays

    def learn(self, x: Any, y: Any, examples: Examples[Column], kind: Any) -> None:
        """Make a screen for batches like `x` and `y`, which have passed the full check and become `examples`."""
        signature, arrays = self._signature(x, y)
        if signature is None or signature in self._known or not all(map(_is_small_and_plain, arrays)):
            return
        if any(column.constraint is PROBABILITY and column.row.ndim > 1 for column in examples.targets):
            return  # the full check also looks for their axis of classes
        positions = {value: position for position, value in enumerate(self._checker.network.graph.inputs)}
        sizes = self._checker.sizes(examples.inputs)
        ranges = [index_range_at(own, sizes) for _, own, _ in self._checker.lookups]
        ranges = [own for own in ranges if isinstance(own.length, int)]
        if not all(own.indices in positions for own in ranges):  # computed indices need the full check
            return
        columns = list(enumerate(examples.inputs + examples.targets))
        tests = [(position, test) for position, column in columns for test in _tests(column)]
        tests += [(positions[own.indices], _within(own.lowest, own.length)) for own in ranges]
        batches = ((n, each.row.with_shape((len(each), *each.row.shape))) for n, each in columns if not _is_ready(each))
        if len(self._known) >= MOST_SCREENS:
            self._known.clear()
        self._known[signature] = Screen(kind, tests, list(batches), list(self._paddings(examples)))

    def _paddings(self, examples: Examples[Column]) -> Iterator[tuple[int, int, np.dtype]]:
        """The weights that the full check has made, each for an `ignore_index`."""
        heads = self._checker.objective.heads if self._checker.objective else ()
        for position, (head, weights) in enumerate(zip(heads, examples.weights, strict=False), len(examples.inputs)):
            if weights is not None and isinstance(head.loss, CrossEntropy) and head.loss.ignore_index is not None:
                yield position, head.loss.ignore_index, weights.row.dtype

    def _signature(self, x: Any, y: Any) -> tuple[Hashable, list[Any]]:
        """The batch's shapes and dtypes, or None unless all are plain arrays; and the arrays."""
        if type(x) is np.ndarray and not self._has_lists:  # the usual case, where microseconds count
            if y is None:
                return (x.shape, x.dtype), [x]
            if type(y) is np.ndarray:
                return (x.shape, x.dtype, y.shape, y.dtype), [x, y]
        inputs = _listed(x, self._lists_inputs)
        arrays = inputs if y is None else inputs + _listed(y, self._lists_outputs)
        signature: list[Any] = [len(inputs)]
        for array in arrays:
            if type(array) is not np.ndarray:
                return None, arrays
            signature += array.shape, array.dtype
        return tuple(signature), arrays


def _listed(given: Any, is_listed: bool) -> list[Any]:
    return [given] if not is_listed else list(given) if type(given) in (list, tuple) else [None]


def _is_small_and_plain(array: np.ndarray) -> bool:
    return 0 < array.size <= MOST_ELEMENTS and array.dtype.kind in ("biuf" if array.dtype.isnative else "f")


def _is_ready(column: Column) -> bool:
    """Whether writing it to a device is all the conversion that it needs."""
    return column.array.dtype.kind == column.row.dtype.kind and column.array.shape[1:] == column.row.shape


def _tests(column: Column) -> list[Test]:
    """The tests of a column's values. Searching a small mask's bytes for a 0 is several times quicker than `all`."""
    given, wanted, constraint = column.array.dtype, column.row.dtype, column.constraint
    if constraint is None:
        return []
    if constraint.limit is not None and given.kind in "iu":
        unsigned = np.dtype(f"u{given.itemsize}")  # where a negative number is a very large one
        last = np.array(min(constraint.limit - 1, np.iinfo(given).max), unsigned)
        return [lambda x: 0 not in (x.view(unsigned) <= last).tobytes()]
    holds = constraint.holds
    tests: list[Test] = [lambda x: 0 not in holds(x).tobytes()]
    if given.kind == wanted.kind == "f" and given.itemsize > wanted.itemsize:
        largest = np.array(np.finfo(wanted).max, given)
        return [lambda x: 0 not in (np.abs(x) <= largest).tobytes(), *([] if constraint is FINITE else tests)]
    return tests if given == wanted or constraint is FINITE else [lambda x: 0 not in holds(_widened(x)).tobytes()]


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64)


def _within(lowest: int, length: int) -> Test:
    return lambda x: not x.size or (lowest <= int(x.min()) and int(x.max()) < length)
