"""Where a table of words holds addresses, so that it can be moved together with the memory that it points into."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

DATA_WORD = (
    4  # in a record an array is (meminfo, parent, size, itemsize, data, *shape, *strides), and a scalar one word
)


class Relocation(NamedTuple):
    """Word `index` of the C-contiguous `table` is an address in the memory behind the array `target`."""

    table: np.ndarray
    index: int  # type: ignore[assignment]
    target: np.ndarray


def record_relocations(table: np.ndarray, start: int, arguments: tuple[Any, ...]) -> Iterator[Relocation]:
    """The relocations of the record that `bind` makes of `arguments`, if it lies in `table` from the word `start`."""
    for argument in _leaves(arguments):
        if isinstance(argument, np.ndarray):
            yield Relocation(table, start + DATA_WORD, argument)
            start += DATA_WORD + 2 * argument.ndim
        start += 1


def _leaves(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for argument in arguments:
        yield from _leaves(argument) if isinstance(argument, tuple) else [argument]
