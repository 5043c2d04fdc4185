"""The rules for array functions: shapes, reductions, indexing and seeded random numbers."""

import numpy as np

from nnjit.graph import Size, Spec
from nnjit.graph.size import positive_part
from nnjit.graph.sources import Arange, SizeOf
from nnjit.io.onnx.builder import Builder, Tensor, where
from nnjit.io.onnx.rules import rule
from nnjit.ops import index, random, reduce, shape, slices
from nnjit.ops.cumulative import Cumsum
from nnjit.ops.sorting import TopK
from nnjit.ops.stop_gradient import StopGradient

REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax", "min": "ReduceMin"}
BEFORE_THE_FIRST = np.iinfo(np.int64).min  # where a slice that runs backwards ends: -1 would mean the last


@rule(SizeOf)
def _(builder: Builder, op: SizeOf) -> Tensor:
    return builder.length(op.size)


@rule(Arange)
def _(builder: Builder, op: Arange) -> Tensor:
    return builder.add("Range", 0, builder.length(op.size), 1)


@rule(StopGradient)
def _(builder: Builder, op: StopGradient, x: Tensor) -> Tensor:
    return x


@rule(shape.Reshape)
def _(builder: Builder, op: shape.Reshape, x: Tensor) -> Tensor:
    return x.reshape(op.infer(Spec(x.shape, x.dtype)).shape)


@rule(shape.Transpose)
def _(builder: Builder, op: shape.Transpose, x: Tensor) -> Tensor:
    return x if list(op.axes) == sorted(op.axes) else builder.add("Transpose", x, perm=op.axes)


@rule(reduce.Broadcast)
def _(builder: Builder, op: reduce.Broadcast, x: Tensor) -> Tensor:
    return builder.add("Expand", x, builder.lengths(op.shape))


@rule(reduce.Reduce)
def _(builder: Builder, op: reduce.Reduce, x: Tensor) -> Tensor:
    if not op.axes:
        return x
    if op.kind == "argmax":
        return builder.add("ArgMax", x, dtype=np.int64, axis=op.axes[0], keepdims=0)
    if op.kind == "mean" and op.axes == tuple(range(2, len(x.shape))) and x.dtype == np.float32:
        return builder.add("Flatten", builder.add("GlobalAveragePool", x), axis=1)
    return builder.add(REDUCTIONS[op.kind], x, op.axes, keepdims=0)


@rule(Cumsum)
def _(builder: Builder, op: Cumsum, x: Tensor) -> Tensor:
    return builder.add("CumSum", x, builder.constant(op.axis, np.int64), reverse=int(op.reverse))


@rule(TopK)
def _(builder: Builder, op: TopK, x: Tensor) -> list[Tensor]:
    """ONNX gives NaN no place in the order. So in the keys it is infinity, and infinity is the largest float64."""
    if op.k == 0:  # which TopK refuses
        nothing = builder.add("Slice", x, [0], [0], [op.axis])
        return [nothing, nothing.astype(np.int64)]
    keys = x
    if x.dtype.kind == "f":
        keys = where(x == x, builder.add("Min", x.astype(np.float64), np.finfo(np.float64).max), np.inf)
    inputs, dtypes = [keys, builder.lengths((op.k,))], [keys.dtype, np.dtype(np.int64)]
    _, indices = builder.add_step("TopK", inputs, dtypes, axis=op.axis, largest=int(op.largest))
    return [builder.add("GatherElements", x, indices, axis=op.axis), indices]


@rule(slices.Slice)
def _(builder: Builder, op: slices.Slice, x: Tensor) -> Tensor:
    start, step = (op.start, op.step) if op.count != 0 else (0, 1)
    start = positive_part(start)  # a symbolic one is negative where the slice is empty
    end = start + op.count * step
    ends = builder.lengths((BEFORE_THE_FIRST if isinstance(end, int) and end < 0 else end,))
    if step < 0 and isinstance(end, Size):
        ends = where(ends < 0, BEFORE_THE_FIRST, ends)
    return builder.add("Slice", x, builder.lengths((start,)), ends, [op.axis], [step])


@rule(slices.Concatenate)
def _(builder: Builder, op: slices.Concatenate, *parts: Tensor) -> Tensor:
    return builder.add("Concat", *parts, axis=op.axis)


@rule(index.Take)
def _(builder: Builder, op: index.Take, table: Tensor, indices: Tensor) -> Tensor:
    """Gather counts a negative index from the end, and raises an error for one that is out of range."""
    length, known = table.shape[op.axis], indices.source.array

    def gathered(places: Tensor) -> Tensor:
        return builder.add("Gather", table, places, axis=op.axis)

    if known is not None and not isinstance(length, Size):
        least = -length if op.wraps else 0
        if ((least <= known) & (known < length)).all():
            return gathered(indices)
    if indices.source in builder.inputs:  # `predict` raises an error for these too
        return gathered(indices if op.wraps else where(indices < 0, builder.length(length), indices))
    end = builder.length(length)
    is_valid = (indices >= (-end if op.wraps else 0)) & (indices < end)
    found = gathered(where(is_valid, indices, 0))
    if trailing := len(table.shape) - 1 - op.axis:
        is_valid = builder.add("Unsqueeze", is_valid, list(range(-trailing, 0)))
    return found & is_valid if table.dtype.kind == "b" else where(is_valid, found, index.missing(table.dtype).item())


def _drawn(builder: Builder, op: random.Draw, x: Tensor, seed: Tensor, counter: Tensor, bits: int) -> Tensor:
    """The same random integers that nnjit draws. ONNX's own random operators would give others."""
    key = builder.constant(0, np.uint64)
    for part in seed, counter, builder.constant(op.stream, np.uint64):
        key = random.random_bits(key, part.astype(np.uint64))
    places = builder.add("Range", 0, builder.add("Size", x, dtype=np.int64), 1)
    places = builder.add("Reshape", places, builder.lengths(x.shape), allowzero=1)
    return (random.random_bits(key, places.astype(np.uint64)) >> 64 - bits).astype(np.int64)


@rule(random.Uniform)
def _(builder: Builder, op: random.Uniform, x: Tensor, seed: Tensor, counter: Tensor) -> Tensor:
    return _drawn(builder, op, x, seed, counter, op.bits).astype(x.dtype) * 2.0**-op.bits


@rule(random.Dropout)
def _(builder: Builder, op: random.Dropout, x: Tensor, seed: Tensor, counter: Tensor) -> Tensor:
    is_dropped = _drawn(builder, op, x, seed, counter, random.DROPOUT_BITS) < op.threshold
    return x * where(is_dropped, 0, builder.constant(op.scale, x.dtype))
