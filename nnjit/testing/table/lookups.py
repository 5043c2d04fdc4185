"""Cases for ops that read or write by indices."""

from typing import Any

import numpy as np

from nnjit.ops import (
    index,
    sparse,
    sparse_update,
)
from nnjit.scalar import Formula
from nnjit.testing.maker import Case, Maker
from nnjit.testing.table.rows import for_sums_of, row


def _lookup(make: Maker) -> tuple[Any, ...]:
    """The op, a table and indices. Unless the case is for finite differences, some of them are out of range."""
    shape = make.choice(make.shape(7, least_axes=1), (make.size(200), make.size(70)))
    op = index.Take(make.size(len(shape)) - 1, wraps=make.choice(False, True))
    length, beyond = shape[op.axis], 0 if make.few else 2
    places = make.choice(make.shape(4), (make.size(300),))
    indices = make.random.integers(-length * op.wraps - beyond, length + beyond, places)
    return op, make.floats(*shape), np.asarray(indices)


@row(index.Take)
def _(make: Maker) -> Case:
    op, table, indices = _lookup(make)
    return Case(op, [make.choice(table, table, (100 * table).astype(np.int64), table > 0), indices])


@row(index.TakeGradient)
def _(make: Maker) -> Case:
    op, table, indices = _lookup(make)
    cotangent = make.floats(*op.reference(table, indices).shape)
    return Case(index.TakeGradient(op.axis, op.wraps, table.shape[op.axis]), [cotangent, indices])


def _lists(make: Maker) -> tuple[Any, ...]:
    """Values, a weight, indices and an output. Unless the case is for finite differences, some are out of range."""
    rows = make.choice((make.size(70),), (make.size(5), make.size(9)), ())
    inputs, outputs, length = make.size(90), make.size(300), make.size(12, least=0)
    beyond = 0 if make.few else make.choice(0, 0, 1)
    indices = make.random.integers(sparse.PADDING - beyond, inputs + beyond, (*rows, length))
    return make.floats(*indices.shape), make.floats(outputs, inputs), indices, make.floats(*rows, outputs)


@row(sparse.SparseLinear)
def _(make: Maker) -> Case:
    values, weight, indices, y = _lists(make)
    return Case(sparse.SparseLinear(), [values, weight, indices, make.choice(y, make.floats(len(weight)))])


@row(sparse.SparseLinearValueGradient)
def _(make: Maker) -> Case:
    _, weight, indices, y = _lists(make)
    return Case(sparse.SparseLinearValueGradient(), [y, for_sums_of(len(weight), weight), indices])


@row(sparse.SparseLinearWeightGradient)
def _(make: Maker) -> Case:
    values, weight, indices, y = _lists(make)
    values = for_sums_of(indices.size // weight.shape[1], values)
    return Case(sparse.SparseLinearWeightGradient(weight.shape[1]), [y, values, indices])


def _entries(make: Maker, most_rows: int) -> tuple[Any, ...]:
    """A table's length, then unsorted entries and their terms. Some rows and sources are out of range."""
    length, count, terms = make.size(most_rows), make.size(70, least=0), make.floats(make.size(20), make.size(200))
    rows, sources = (make.random.integers(-1, end + 1, count) for end in (length, len(terms)))
    return length, rows, sources, for_sums_of(count // length, make.floats(count)), terms


def _sorted_gradient(make: Maker) -> tuple[Any, ...]:
    length, *entries, terms = _entries(make, 40)
    return length, *sparse_update.SortEntries(length).reference(*entries), terms


@row(sparse_update.SortEntries)
def _(make: Maker) -> Case:
    length, *entries, _ = _entries(make, make.choice(90, 10**5, 10**11))
    return Case(sparse_update.SortEntries(length), entries)


@row(sparse_update.RowNorms)
def _(make: Maker) -> Case:
    length, *gradient = _sorted_gradient(make)
    return Case(sparse_update.RowNorms(length), gradient)


@row(sparse_update.UpdateRows)
def _(make: Maker) -> Case:
    formula = Formula.trace(lambda rate, g, w, m: (w - rate * (0.9 * m + g), 0.9 * m + g), 4, "momentum")
    (length, *gradient), axis = _sorted_gradient(make), make.choice(0, 1)
    tables = [make.floats(length, gradient[-1].shape[1]).swapaxes(0, axis).copy() for _ in range(2)]
    return Case(sparse_update.UpdateRows(formula, axis), [make.floats(), *gradient, *tables])
