"""Data-parallel training in a graph: a rank's shard of the batch, and the all-reduce."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from nnjit.graph import Layout, Node, Op, Spec, Value
from nnjit.ops.checks import require_floats


class Ranks(Protocol):
    rank: int
    size: int

    def _add_up(self, vector: np.ndarray) -> None:
        """Replace `vector` with its sum over the ranks."""


@dataclass(frozen=True)
class AllReduce(Op):
    """(*arrays) -> the sum of each over the ranks. As with a transfer, the plan carries it out between programs.

    The arrays travel as one vector, so every rank must name the same `layouts`.
    """

    ranks: Ranks
    layouts: tuple[Layout, ...]

    def infer(self, *arrays: Spec) -> tuple[Spec, ...]:
        require_floats(*arrays)
        return arrays

    def reference(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        vector = np.concatenate([array.reshape(-1) for array in arrays])
        self.ranks._add_up(vector)
        parts = np.split(vector, list(itertools.accumulate(array.size for array in arrays))[:-1])
        return tuple(part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True))

    def gradient(self, node: Node, cotangent: Value | tuple[Value, ...]) -> tuple[Value, ...]:
        """The objective is the sum of the ranks' own, and each of those depends on every rank's terms."""
        return Node(self, cotangent if isinstance(cotangent, tuple) else [cotangent]).outputs


class Shard(NamedTuple):
    """One rank's part of a batch. A batch with fewer rows than there are ranks goes whole to each."""

    ranks: Ranks
    batch: int

    @property
    def is_whole(self) -> bool:
        return self.batch < self.ranks.size

    def rows_of(self, rank: int) -> range:
        size = self.ranks.size
        return range(self.batch) if self.is_whole else range(self.batch * rank // size, self.batch * (rank + 1) // size)

    @property
    def rows(self) -> range:
        return self.rows_of(self.ranks.rank)

    @property
    def shares(self) -> np.ndarray:
        """Each rank's fraction of the rows: the weight of its mean in the mean of the whole batch."""
        counts = np.array([len(self.rows_of(rank)) for rank in range(self.ranks.size)])
        return counts / counts.sum()

    @property
    def share(self) -> float:
        return float(self.shares[self.ranks.rank])

    def summed(self, *values: Value, layouts: Sequence[Layout] = ()) -> tuple[Value, ...]:
        """Each value summed over the ranks, in one all-reduce. Those beyond `layouts` travel in row-major order."""
        rest = [tuple(range(value.ndim)) for value in values[len(layouts) :]]
        return AllReduce(self.ranks, (*layouts, *rest))(*values)
