"""The gradient of a sparse table, as a list of entries.

Differentiation gives it as a sum of scatters, each as large as the table. Their operands say the same in far less, and
once an update reads those in their place, nothing is left that needs the scatters to run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjit.errors import TraceError
from nnjit.graph import Value, constant
from nnjit.graph.trace import at_users_line
from nnjit.ops.arithmetic import where
from nnjit.ops.elementwise import indicator
from nnjit.ops.index import TakeGradient
from nnjit.ops.reduce import Reduce
from nnjit.ops.shape import Transpose, moveaxis, reshape
from nnjit.ops.slices import Concatenate
from nnjit.ops.sparse import SparseLinearWeightGradient
from nnjit.ops.sparse_update import RowNorms, SortEntries
from nnjit.transforms.linearity import is_sum
from nnjit.transforms.postponed import is_zero

NOWHERE = -1  # the row of an entry that adds nothing


class SparseGradient(NamedTuple):
    """Entry k adds `factors[k] * terms[sources[k]]` to the row `rows[k]` of a table, if it has that row."""

    rows: Value
    sources: Value
    factors: Value
    terms: Value

    def sorted(self, length: int) -> SparseGradient:
        """For a table with `length` rows: the entries in the order that `row_norms` and an update need."""
        return SparseGradient(*SortEntries(length)(self.rows, self.sources, self.factors), self.terms)  # type: ignore[call-arg]

    def row_norms(self, length: int) -> Value:
        """A vector with the L2 norm of the whole gradient, in which each row that is used has one element."""
        return RowNorms(length)(*self)


def of_lookups(name: str, gradient: Value, axis: int) -> SparseGradient:
    """The entries that `gradient` is the sum of. Raises unless the table `name` was only looked up along `axis`."""
    parts, pending = [], [(gradient, axis)]
    while pending:
        value, own_axis = pending.pop()
        node = value.node
        if isinstance(node.op, Transpose):
            pending.append((node.inputs[0], node.op.axes[own_axis]))
        elif is_sum(node):
            pending += [(term, own_axis) for term in node.inputs]
        elif isinstance(node.op, TakeGradient) and node.op.axis == own_axis:
            parts.append(_of_take(node.op, *node.inputs))
        elif isinstance(node.op, SparseLinearWeightGradient) and own_axis == 1:
            parts.append(_of_lists(*node.inputs))
        elif not is_zero(value):
            layer = f" (by layer '{node.scope.layer}')" * bool(node.scope.layer)
            raise TraceError(
                at_users_line(
                    f"'{name}' has `sparse=True`, so it can be trained only where it is looked up by indices. But it "
                    f"is also used as a whole{layer}, as in a tied weight, a penalty on all of it or a `DiffLinear` "
                    "on a full input. Use `sparse=False`, or hide that use with `nj.ops.stop_gradient`."
                )
            )
    nothing = constant(np.zeros((0, gradient.shape[1 - axis])), gradient.dtype)
    return joined(parts) if parts else _one_term_each(constant([], np.int64), nothing)


def of_dense(gradient: Value, axis: int) -> SparseGradient:
    """The rows of a whole gradient that are not all zero."""
    terms = moveaxis(gradient, axis, 0)
    is_used = Reduce("sum", (1,))(indicator(lambda x: x != 0, terms.dtype, terms)) > 0
    return _one_term_each(where(is_used, constant(np.arange(len(terms))), NOWHERE), terms)


def joined(parts: Sequence[SparseGradient]) -> SparseGradient:
    """The sum of several gradients."""
    if len(parts) == 1:
        return parts[0]
    firsts = itertools.accumulate((len(part.terms) for part in parts), initial=0)
    shifted = (part._replace(sources=part.sources + constant(n)) for part, n in zip(parts, firsts, strict=False))
    return SparseGradient(*(Concatenate(0)(*columns) for columns in zip(*shifted, strict=True)))


def _of_take(op: TakeGradient, cotangent: Value, indices: Value) -> SparseGradient:
    count = indices.spec.size
    rows = reshape(where(indices < 0, indices + constant(op.length), indices) if op.wraps else indices, count)
    terms = moveaxis(cotangent, 0, -1) if op.axis else cotangent
    return _one_term_each(rows, reshape(terms, (count, terms.shape[-1])))


def _of_lists(cotangent: Value, values: Value, indices: Value) -> SparseGradient:
    lists, count = math.prod(indices.shape[:-1]), indices.spec.size
    sources = constant(np.arange(lists).repeat(indices.shape[-1]))
    terms = reshape(cotangent, (lists, cotangent.shape[-1]))
    return SparseGradient(reshape(indices, count), sources, reshape(values, count), terms)


def _one_term_each(rows: Value, terms: Value) -> SparseGradient:
    return SparseGradient(rows, constant(np.arange(len(rows))), constant(np.ones(len(rows)), terms.dtype), terms)
