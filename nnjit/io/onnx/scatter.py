"""The rule for `x.at[index]`."""

import math

import numpy as np

from nnjit.io.onnx.builder import Builder, Tensor, where
from nnjit.io.onnx.rules import rule
from nnjit.ops.scatter import Scatter


@rule(Scatter)
def _(builder: Builder, op: Scatter, x: Tensor, indices: Tensor, slices: Tensor) -> Tensor:
    """ScatterND refuses an index out of range, and may write a repeated one in any order. Those go to a spare row."""
    add, length, rest = builder.add, op.length(x.shape), op.slice_shape(x.shape)
    order, end = [*op.axes, *(axis for axis in range(len(x.shape)) if axis not in op.axes)], builder.length(length)

    def reshaped(tensor: Tensor, *shape: int) -> Tensor:
        return add("Reshape", tensor, builder.lengths(shape), allowzero=1)

    def zeros(dtype: np.dtype, *shape: int) -> Tensor:
        return add("Expand", builder.constant(0, dtype), builder.lengths(shape))

    count = math.prod(indices.shape)
    rows = reshaped(indices, count, 1)
    rows = where(rows < 0, rows + end, rows) if op.wraps else rows
    rows = where((rows >= 0) & (rows < end), rows, end)
    if not op.adds:
        turns = add("Range", builder.constant(0, np.int64), builder.length(count), 1)
        last = add("ScatterND", zeros(rows.dtype, length + 1), rows, turns, reduction="max")
        rows = where(add("Gather", last, rows) == reshaped(turns, count, 1), rows, end)
    table = reshaped(add("Transpose", x, perm=order) if order else x, length, *rest)
    table = add("Concat", table, zeros(x.dtype, 1, *rest), axis=0)
    table = add("ScatterND", table, rows, reshaped(slices, count, *rest), reduction="add" if op.adds else "none")
    moved = reshaped(add("Slice", table, [0], [-1], [0]), *(x.shape[axis] for axis in order))
    return add("Transpose", moved, perm=np.argsort(order).tolist()) if order else moved
