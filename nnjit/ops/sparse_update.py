"""The ops that update some rows of a table, at a cost that does not depend on how many it has.

They take a gradient as (rows, sources, factors, terms). The first three list its entries: entry k adds
`factors[k] * terms[sources[k]]` to the row `rows[k]`. An entry whose row or source is out of range adds nothing. Once
the entries are sorted, those of one row are a run, and a kernel sums each run as it comes to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Spec
from nnjit.ops.checks import require_floats
from nnjit.scalar import Formula

Item = TypeVar("Item")


def _require_entries(rows: Spec, sources: Spec, factors: Spec) -> None:
    require_floats(factors)
    if factors.ndim != 1 or not rows == sources == Spec(factors.shape, np.int64):
        raise ShapeError(f"expected an integer row and source for each factor, but got {[rows, sources, factors]}")


def _require_gradient(rows: Spec, sources: Spec, factors: Spec, terms: Spec) -> None:
    _require_entries(rows, sources, factors)
    if terms.ndim != 2 or terms.dtype != factors.dtype:
        raise ShapeError(f"expected a matrix of {factors.dtype} terms, but got {terms}")


def _run_sums(
    length: int, rows: np.ndarray, sources: np.ndarray, factors: np.ndarray, terms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The first entry of each run whose row is in range, and the run's sum."""
    is_used = (rows >= 0) & (rows < length)
    is_first = is_used & (np.diff(rows, prepend=-1) != 0)
    counts = is_used & (sources >= 0) & (sources < len(terms))
    sums = np.zeros((is_first.sum(), terms.shape[1]))
    np.add.at(sums, is_first.cumsum()[counts] - 1, factors[counts, None] * terms[sources[counts]])
    return np.flatnonzero(is_first), sums


@dataclass(frozen=True)
class SortEntries(Op):
    """(rows, sources, factors) -> the same, in a stable order by row. A row that is out of range becomes `length`."""

    length: int

    def infer(self, rows: Spec, sources: Spec, factors: Spec) -> list[Spec]:
        _require_entries(rows, sources, factors)
        if not 0 <= self.length * rows.size < 2**60:  # kernels sort integers that hold both a row and a place
            raise ShapeError(f"cannot sort {rows.size} entries for a table of {self.length} rows")
        return [rows, sources, factors]

    def reference(self, rows: np.ndarray, sources: np.ndarray, factors: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = np.where((rows >= 0) & (rows < self.length), rows, self.length)
        order = np.argsort(rows, kind="stable")
        return rows[order], sources[order], factors[order]


@dataclass(frozen=True)
class RowNorms(Op):
    """(*sorted gradient) -> the L2 norm of each row's gradient at the row's first entry, and 0 at all other entries"""

    length: int

    def infer(self, rows: Spec, sources: Spec, factors: Spec, terms: Spec) -> Spec:
        _require_gradient(rows, sources, factors, terms)
        return factors

    def reference(self, rows: np.ndarray, sources: np.ndarray, factors: np.ndarray, terms: np.ndarray) -> np.ndarray:
        norms, (firsts, sums) = np.zeros(len(rows)), _run_sums(self.length, rows, sources, factors, terms)
        norms[firsts] = np.sqrt(np.square(sums).sum(1))
        return norms


@dataclass(frozen=True)
class UpdateRows(Op):
    """(*scalars, *sorted gradient, *tables) -> the tables, with new values in the rows that have entries.

    `formula` takes the scalars, an element of the gradient and one of each table, and gives one for each table. A row
    is a slice along `axis`. As with `Update`, its kernels work in place, and no gradient passes through it.
    """

    formula: Formula
    axis: int

    @property
    def name(self) -> str:
        return f"sparse {self.formula.name}"

    def split(self, inputs: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item], Sequence[Item]]:
        """The scalars, the gradient and the tables."""
        shared = self.formula.arity - len(self.formula.results) - 1
        return inputs[:shared], inputs[shared : shared + 4], inputs[shared + 4 :]

    def overwrites(self, input_count: int) -> dict[int, int]:
        return dict(enumerate(self.split(range(input_count))[2]))

    def infer(self, *inputs: Spec) -> Sequence[Spec]:
        scalars, gradient, tables = self.split(inputs)
        if any(scalar.shape for scalar in scalars) or len(tables) != len(self.formula.results):
            raise ShapeError(f"expected scalars, a gradient and a table for each result, but got {list(inputs)}")
        _require_gradient(*gradient)
        terms, table = gradient[-1], tables[0]
        is_matrix = table.ndim == 2 and self.axis in (0, 1) and table.dtype == terms.dtype
        if not is_matrix or table.shape[1 - self.axis] != terms.shape[1] or any(each != table for each in tables):
            raise ShapeError(f"expected like tables, with the rows of {terms} along axis {self.axis}, not {tables}")
        return tables

    def reference(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        scalars, gradient, tables = self.split(inputs)
        tables = [table.swapaxes(0, self.axis).copy() for table in tables]
        firsts, sums = _run_sums(len(tables[0]), *gradient)
        used = gradient[0][firsts]
        results = self.formula.evaluate([*scalars, sums, *(table[used] for table in tables)], sums.dtype)
        for table, new in zip(tables, results, strict=True):
            table[used] = new
        return tuple(table.swapaxes(0, self.axis) for table in tables)

    def gradient(self, node: Node, cotangent: Any) -> list[None]:
        return [None] * len(node.inputs)
