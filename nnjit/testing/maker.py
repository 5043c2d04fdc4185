"""Test cases for ops, described once and drawn either by Hypothesis or by a seeded generator."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from nnjit.graph import Op


class Case(NamedTuple):
    """An op, and an array for each of its inputs."""

    op: Op
    arrays: Sequence[np.ndarray]

    def __repr__(self) -> str:
        return f"Case({self.op}, {[f'{array.dtype}{array.shape}' for array in self.arrays]})"


class Maker:
    """What a recipe draws its sizes, settings and arrays with. All of them come from `integer(least, most)`.

    Attributes:
        dtype: of the floats that the case should hold.
        few: whether the case must be tiny, as for Numba's CUDA simulator.
        random: a NumPy generator, for the contents of arrays.
    """

    def __init__(self, integer: Callable[[int, int], int], dtype: DTypeLike, few: bool = False) -> None:
        self._integer, self.few = integer, few
        self.dtype: np.dtype = np.dtype(dtype)
        self.random = np.random.default_rng(integer(0, 2**16))

    def size(self, most: int, least: int = 1) -> int:
        """A length from `least` to `most`."""
        most = min(most, max(least, 3)) if self.few else most
        # Hypothesis favours small numbers, so half of the sizes are spread evenly instead.
        return int(self.random.integers(least, most + 1)) if self.choice(False, True) else self._integer(least, most)

    def shape(self, most: int, least_axes: int = 0) -> tuple[int, ...]:
        """Up to four lengths of at most `most`."""
        return tuple(self.size(most) for _ in range(self._integer(least_axes, 4)))

    def floats(self, *shape: int) -> np.ndarray:
        """An array drawn from the standard normal distribution."""
        return np.asarray(self.random.standard_normal(shape), self.dtype)

    def choice(self, *options: Any) -> Any:
        """One of the options. A failing case shrinks towards the first."""
        return options[self._integer(0, len(options) - 1)]

    def permutation(self, length: int) -> tuple[int, ...]:
        """`range(length)` in some order."""
        remaining = list(range(length))
        return tuple(remaining.pop(self._integer(0, len(remaining) - 1)) for _ in range(length))


Recipe: TypeAlias = Callable[[Maker], Case]


def samples(recipe: Recipe, dtype: DTypeLike, count: int, few: bool = False) -> Iterator[Case]:
    """`count` seeded cases of a recipe. The first is the smallest, and every third one favours small sizes."""
    random = np.random.default_rng(0)

    def smallest(least: int, most: int) -> int:
        return least

    def small(least: int, most: int) -> int:
        return least + int((most - least + 1) * random.random() ** 3)

    def even(least: int, most: int) -> int:
        return int(random.integers(least, most + 1))

    for index in range(count):
        yield recipe(Maker(even if index % 3 else small if index else smallest, dtype, few))
