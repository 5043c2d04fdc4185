"""The table of ops: for each, a recipe for cases. The tests and `python -m nnjit check` run over it.

A test fails for a built-in op with a kernel or a decomposition but no row. Sizes reach past several tiles of every
kernel, and `few` cases are small enough for finite differences and for Numba's CUDA simulator.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnjit import scalar
from nnjit.graph import Op
from nnjit.ops import (
    conv,
    dense,
    elementwise,
    feed,
    index,
    matrix_product,
    norm,
    plumbing,
    pool,
    random,
    reduce,
    slices,
    sparse,
)
from nnjit.ops.layer_norm import LayerNorm, LayerNormInputGradient
from nnjit.ops.softmax import Softmax
from nnjit.ops.window import Window
from nnjit.scalar import Formula
from nnjit.testing.maker import Case, Maker, Recipe

ROWS: dict[type[Op], Recipe] = {}


def row(op_type: type[Op]) -> Callable[[Recipe], Recipe]:
    def register(recipe: Recipe) -> Recipe:
        ROWS[op_type] = recipe
        return recipe

    return register


def drawn_window(make: Maker, pooling: bool = False) -> Window:
    size, stride = (make.size(4), make.size(5)), (make.size(3), make.size(3))
    dilation = (1, 1) if pooling else (make.size(2), make.size(3))
    borders = [make.size(taps // 2 if pooling else 3, least=0) for taps in size]
    padding = make.choice("same", "valid", tuple(borders))
    least = [1 if padding == "same" else (taps - 1) * gap + 1 for taps, gap in zip(size, dilation, strict=True)]
    height, width = (n + make.size(12, least=0) for n in least)
    return Window.over((height, width), size, stride, padding, dilation)


def _for_sums_of(terms: int, factor: np.ndarray) -> np.ndarray:
    """`factor`, scaled so that sums of so many terms are about 1.

    Errors count against the largest result, or against its terms up to a size of 1. Unscaled, a lone sum that cancels
    would be held to more digits than its terms have.
    """
    return np.asarray(factor / math.sqrt(max(terms, 1)))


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
        x = _for_sums_of(math.prod(shape[axis] for axis in axes), x)
    return Case(reduce.Reduce(kind, tuple(sorted(axes))), [x.round() if kind == "argmax" else x])


@row(reduce.Broadcast)
def _(make: Maker) -> Case:
    shape = make.shape(9)
    return Case(reduce.Broadcast(shape), [make.floats(*(make.choice(1, length) for length in shape[1:]))])


@row(reduce.SquaredNorm)
def _(make: Maker) -> Case:
    return Case(reduce.SquaredNorm(), [make.floats(*make.shape(16)) for _ in range(make.size(5))])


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


def _linear(make: Maker) -> tuple[Any, ...]:
    """The input, weight and output of a linear layer."""
    rows = make.choice((make.size(300),), (make.size(5), make.size(9)), ())
    inputs, outputs = make.size(600), make.size(150)
    return make.floats(*rows, inputs), make.floats(outputs, inputs), make.floats(*rows, outputs)


@row(dense.Linear)
def _(make: Maker) -> Case:
    x, weight, _ = _linear(make)
    return Case(dense.Linear(), [x, _for_sums_of(x.shape[-1], weight), make.floats(len(weight))][: make.choice(2, 3)])


@row(dense.LinearInputGradient)
def _(make: Maker) -> Case:
    _, weight, y = _linear(make)
    return Case(dense.LinearInputGradient(), [y, weight])


@row(dense.LinearWeightGradient)
def _(make: Maker) -> Case:
    x, _, y = _linear(make)
    return Case(dense.LinearWeightGradient(), [y, _for_sums_of(math.prod(x.shape[:-1]), x)])


def _convolution(make: Maker) -> tuple[Any, ...]:
    """The settings, input, weight and output of a convolution."""
    window, groups, batch = drawn_window(make), make.choice(1, 1, 2, 3), make.size(5)
    channels, filters = make.size(36 // groups), groups * make.size(80 // groups)
    match make.choice("any", "any", "any", "any", "depthwise", "3x3"):  # the last two have kernels of their own
        case "depthwise":
            groups = filters = make.size(7, least=2)  # as many as the tiled CUDA kernel takes
            channels = 1
        case "3x3" if not make.few:
            window = Window.over((make.size(14, least=10), make.size(14, least=10)), 3, 1, make.size(2, least=0), 1)
            groups, batch, channels, filters = 1, 3, make.size(36, least=12), make.size(40, least=12)
    x, weight = (make.floats(batch, groups * channels, *window.image), make.floats(filters, channels, *window.size))
    return (window, groups), x, weight, make.floats(batch, filters, *window.output)


@row(conv.Conv2d)
def _(make: Maker) -> Case:
    settings, x, weight, _ = _convolution(make)
    return Case(
        conv.Conv2d(*settings), [x, _for_sums_of(weight[0].size, weight), make.floats(len(weight))][: make.choice(2, 3)]
    )


@row(conv.Conv2dInputGradient)
def _(make: Maker) -> Case:
    settings, _, weight, y = _convolution(make)
    return Case(conv.Conv2dInputGradient(*settings), [y, weight])


@row(conv.Conv2dWeightGradient)
def _(make: Maker) -> Case:
    settings, x, _, y = _convolution(make)
    return Case(conv.Conv2dWeightGradient(*settings), [y, x])


@row(pool.MaxPool2d)
def _(make: Maker) -> Case:
    window = drawn_window(make, pooling=True)
    return Case(pool.MaxPool2d(window), [make.floats(make.size(4), make.size(40), *window.image)])


@row(pool.MaxPool2dGradient)
def _(make: Maker) -> Case:
    window, leading = drawn_window(make, pooling=True), (make.size(4), make.size(40))
    with_ties = make.floats(*leading, *window.image).round()
    return Case(pool.MaxPool2dGradient(window), [make.floats(*leading, *window.output), with_ties])


@row(pool.AvgPool2d)
def _(make: Maker) -> Case:
    window = drawn_window(make, pooling=True)
    return Case(pool.AvgPool2d(window), [make.floats(make.size(4), make.size(40), *window.image)])


@row(pool.AvgPool2dGradient)
def _(make: Maker) -> Case:
    window = drawn_window(make, pooling=True)
    return Case(pool.AvgPool2dGradient(window), [make.floats(make.size(4), make.size(40), *window.output)])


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
    return Case(sparse.SparseLinearValueGradient(), [y, _for_sums_of(len(weight), weight), indices])


@row(sparse.SparseLinearWeightGradient)
def _(make: Maker) -> Case:
    values, weight, indices, y = _lists(make)
    values = _for_sums_of(indices.size // weight.shape[1], values)
    return Case(sparse.SparseLinearWeightGradient(weight.shape[1]), [y, values, indices])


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


def _channels(make: Maker) -> tuple[Any, ...]:
    """Two arrays of one shape; then for each channel a center, an offset, a variance and three more numbers."""
    shape = make.choice((make.size(300), make.size(40)), (make.size(5), make.size(40), *make.shape(5)))
    center, offset, variance, *rest = make.floats(6, shape[1])
    return make.floats(*shape), make.floats(*shape), [center / 4, offset / 4, 0.5 + variance**2, *rest]


@row(norm.Spread)
def _(make: Maker) -> Case:
    _, x, (center, *_) = _channels(make)
    return Case(norm.Spread(), [x, center])


@row(norm.BatchNorm)
def _(make: Maker) -> Case:
    _, x, vectors = _channels(make)
    return Case(norm.BatchNorm(make.choice(1e-5, 0.0, 0.3)), [x, *vectors[:5]])


@row(norm.BatchNormWeightGradients)
def _(make: Maker) -> Case:
    noise, x, vectors = _channels(make)
    cotangent = 1 + x + noise  # errors count against the largest result, and a lone channel's sums could cancel
    return Case(norm.BatchNormWeightGradients(make.choice(1e-5, 0.3)), [cotangent, x, *vectors[:3]])


@row(norm.BatchNormInputGradient)
def _(make: Maker) -> Case:
    cotangent, x, vectors = _channels(make)
    return Case(norm.BatchNormInputGradient(make.choice(1e-5, 0.3)), [cotangent, x, *vectors])


def _features(make: Maker) -> tuple[Any, ...]:
    """Two arrays of one shape, and two vectors as long as their rows."""
    shape = make.choice((make.size(40), make.size(600)), (*make.shape(5), make.size(70)))
    return make.floats(*shape), make.floats(*shape), *make.floats(2, shape[-1])


@row(LayerNorm)
def _(make: Maker) -> Case:
    return Case(LayerNorm(make.choice(1e-5, 0.3)), list(_features(make)[1:]))


@row(LayerNormInputGradient)
def _(make: Maker) -> Case:
    # With a tiny eps, the gradient of a row of two is a small difference of large terms.
    return Case(LayerNormInputGradient(make.choice(0.01, 0.3)), list(_features(make)[:3]))


@row(matrix_product.Matmul)
def _(make: Maker) -> Case:
    stack, (height, depth, width) = make.shape(3), (make.size(50), make.size(300, least=0), make.size(80))
    left, right = ([make.choice(n, 1) for n in stack[make.size(len(stack), least=0) :]] for _ in range(2))
    a, b = make.floats(*left, height, depth), make.floats(*right, depth, width)
    return Case(matrix_product.Matmul(), [a, _for_sums_of(depth, b)])


def _cuttable(make: Maker) -> tuple[Any, ...]:
    """A shape, and one of its axes."""
    shape = make.choice(make.shape(9, least_axes=1), (make.size(300), make.size(200)))
    return shape, make.size(len(shape)) - 1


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


def _draw(make: Maker) -> tuple[Any, ...]:
    """A stream, and the inputs of an op that draws random numbers."""
    seed, counter = make.random.integers(-(2**63), 2**63, 2)
    shape = make.choice(make.shape(9), (make.size(300), make.size(200)))
    return make.size(99, least=0), [make.floats(*shape), np.array(seed), np.array(counter)]


def _maybe_for_part(make: Maker, op: random.Draw, arrays: list[np.ndarray]) -> Case:
    shape = arrays[0].shape
    if make.choice(False, True):
        corner = tuple(make.size(2, least=0) for _ in shape)
        op = op.for_part(random.Part(tuple(n + start + 1 for n, start in zip(shape, corner, strict=True)), corner))
    return Case(op, arrays)


@row(random.Dropout)
def _(make: Maker) -> Case:
    stream, arrays = _draw(make)
    return _maybe_for_part(make, random.Dropout(stream, make.choice(0.5, 0.1, 0.0, 1.0)), arrays)


@row(random.Uniform)
def _(make: Maker) -> Case:
    stream, arrays = _draw(make)
    return _maybe_for_part(make, random.Uniform(stream, np.finfo(make.dtype).nmant + 1), arrays)
