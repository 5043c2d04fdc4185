"""Resizing and its gradient as one computation: a sparse matrix along each axis of the images."""

from typing import NamedTuple

import numpy as np

from nnjit.backends.device import Array, Program
from nnjit.backends.registry import Call
from nnjit.ops.resize import ResizeGradient


class SparseRows(NamedTuple):
    """Output cell i is the sum of `weights[k] * x[cells[k]]`, for k from `starts[i]` up to `starts[i + 1]`."""

    starts: Array
    cells: Array
    weights: Array


def sparse_rows(program: Program, call: Call, axis: int) -> SparseRows:
    """The matrix along the height (0) or the width (1). That of the gradient is the transpose."""
    taps = call.op.taps(axis)
    counted = taps.weights > 0
    rows, cells, weights = np.nonzero(counted)[0], taps.cells[counted], taps.weights[counted]
    if isinstance(call.op, ResizeGradient):
        order = np.argsort(cells, kind="stable")
        rows, cells, weights = cells[order], rows[order], weights[order]
    starts = np.searchsorted(rows, np.arange(call.output.shape[2 + axis] + 1))
    return SparseRows(*map(program.constant, (starts, cells, weights.astype(call.output.dtype))))
