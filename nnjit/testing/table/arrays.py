"""Cases for element-wise ops, reductions, sorting, slices and the feed."""

import math
from typing import Any

import numpy as np

from nnjit import scalar
from nnjit.ops import (
    elementwise,
    feed,
    plumbing,
    reduce,
    slices,
)
from nnjit.ops.cumulative import Cumsum
from nnjit.ops.softmax import Softmax
from nnjit.ops.softmax_cross_entropy import SoftmaxCrossEntropy
from nnjit.ops.sorting import TopK
from nnjit.scalar import Formula
from nnjit.testing.maker import Case, Maker
from nnjit.testing.table.rows import for_sums_of, row


@row(elementwise.Map)
def _(make: Maker) -> Case:
    shape = make.shape(9)
    stretched = [make.choice(1, length) for length in shape[make.size(len(shape), least=0) :]]
    formula = Formula.trace(lambda a, b: 1.5 * np.tanh(a) * b - scalar.sigmoid(b), 2, "mixed")
    return Case(elementwise.Map(formula, make.dtype), [make.floats(*shape), make.floats(*stretched)])


@row(elementwise.Update)
def _(make: Maker) -> Case:
    formula = Formula.trace(lambda rate, g, w, m: (w - rate * (0.9 * m + g), 0.9 * m + g), 4, "momentum")
    shapes = [make.shape(14) for _ in range(make.size(4))]
    groups = [make.floats(*shape) for shape in shapes for _ in range(3)]
    return Case(elementwise.Update(formula, make.dtype, shared=1), [make.floats(), *groups])


@row(reduce.Reduce)
def _(make: Maker) -> Case:
    shape = make.choice(make.shape(11, least_axes=1), (make.size(3000), make.size(70)))
    kind = make.choice("sum", "mean", "argmax", "max", "min")
    axes = make.permutation(len(shape))[: 1 if kind == "argmax" else make.size(len(shape), least=0)]
    x = make.floats(*shape)
    if kind != "mean" and make.choice(False, False, True):
        x = 2**55 * make.choice(0, -1) + (100 * x).astype(np.int64)  # too long for a float64
    elif kind == "sum":
        x = for_sums_of(math.prod(shape[axis] for axis in axes), x)
    return Case(reduce.Reduce(kind, tuple(sorted(axes))), [x.round() if kind == "argmax" else x])


@row(reduce.Broadcast)
def _(make: Maker) -> Case:
    shape = make.shape(9)
    return Case(reduce.Broadcast(shape), [make.floats(*(make.choice(1, length) for length in shape[1:]))])


@row(reduce.SquaredNorm)
def _(make: Maker) -> Case:
    arrays = [make.floats(*make.shape(16)) for _ in range(make.size(5))]
    return Case(reduce.SquaredNorm(checked=make.choice(0, make.size(len(arrays)))), arrays)


@row(plumbing.Relayout)
def _(make: Maker) -> Case:
    shape = make.choice(make.shape(9), (make.size(3), make.size(70), make.size(70)))
    layout = make.permutation(len(shape))
    return Case(plumbing.Relayout(layout), [make.floats(*shape)])


@row(Softmax)
def _(make: Maker) -> Case:
    shape = make.choice(make.shape(7, least_axes=1), (make.size(40), make.size(300)))
    op = Softmax(make.size(len(shape)) - 1, log=make.choice(False, True))
    return Case(op, [3 * make.floats(*shape)])


@row(SoftmaxCrossEntropy)
def _(make: Maker) -> Case:
    shape = make.choice(make.shape(9, least_axes=1), (make.size(40), make.size(300)), (make.size(3), make.size(5000)))
    labels = make.random.integers(-1, shape[-1] + 1, shape[:-1])  # some are padding
    return Case(SoftmaxCrossEntropy(), [3 * make.floats(*shape), np.asarray(labels)])


def _cuttable(make: Maker) -> tuple[Any, ...]:
    """A shape, and one of its axes."""
    shape = make.choice(make.shape(9, least_axes=1), (make.size(300), make.size(200)))
    return shape, make.size(len(shape)) - 1


def _lines(make: Maker) -> tuple[Any, ...]:
    """An array of floats or integers, and an axis that may be long."""
    shape, axis = make.choice(_cuttable(make), ((make.size(3), make.size(3000)), 1))
    x = make.floats(*shape)
    return make.choice(x, x, 2**50 * make.choice(0, -1) + (100 * x).astype(np.int64)), axis


@row(Cumsum)
def _(make: Maker) -> Case:
    x, axis = _lines(make)
    return Case(Cumsum(axis, make.choice(False, True)), [for_sums_of(x.shape[axis], x) if x.dtype.kind == "f" else x])


@row(TopK)
def _(make: Maker) -> Case:
    x, axis = _lines(make)
    k = make.choice(x.shape[axis], make.size(x.shape[axis]), make.size(min(x.shape[axis], 8)))
    return Case(TopK(axis, k, largest=make.choice(False, True)), [make.choice(x, np.round(x))])


def _slice(make: Maker) -> tuple[Any, ...]:
    shape, axis = _cuttable(make)
    start, stop = (make.choice(None, make.size(shape[axis], least=0)) for _ in range(2))
    kept = range(shape[axis])[start : stop : make.choice(1, -1) * make.choice(1, 2, make.size(shape[axis] + 1))]
    return slices.Slice(axis, kept.start, kept.step, len(kept)), make.floats(*shape)


@row(slices.Slice)
def _(make: Maker) -> Case:
    op, x = _slice(make)
    return Case(op, [make.choice(x, x, (100 * x).astype(np.int64), x > 0)])


@row(slices.SliceGradient)
def _(make: Maker) -> Case:
    op, x = _slice(make)
    return Case(slices.SliceGradient(op.axis, op.start, op.step, x.shape[op.axis]), [op.reference(x)])


@row(slices.Concatenate)
def _(make: Maker) -> Case:
    shape, axis = _cuttable(make)
    cuts = sorted(make.size(shape[axis], least=0) for _ in range(make.size(3, least=0)))
    return Case(slices.Concatenate(axis), np.split(make.floats(*shape), cuts, axis))


@row(feed.TakeBatch)
def _(make: Maker) -> Case:
    data, steps = make.floats(make.size(50), *make.shape(6)), make.size(4)
    batches = make.random.integers(len(data), size=(steps, make.size(40)))
    data = make.choice(data, (100 * data).astype(np.int64), data > 0)
    return Case(feed.TakeBatch(), [data, batches, np.array(make.size(steps) - 1)])


@row(feed.Record)
def _(make: Maker) -> Case:
    steps, shape = make.size(5), make.shape(6)
    return Case(feed.Record(), [make.floats(steps, *shape), np.array(make.size(steps) - 1), make.floats(*shape)])
