"""Rules by which a kernel says how it needs its arrays to lie in memory.

A rule takes an op, the specs of its inputs and the layouts that they have now. It gives the layouts that
it needs for them, and those of its outputs. The compiler copies what does not match.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from nnjit.graph import Layout, Op, Spec
from nnjit.ops.conv import Convolution
from nnjit.ops.elementwise import Map, Update
from nnjit.ops.plumbing import Relayout
from nnjit.ops.reduce import Broadcast, Reduce
from nnjit.ops.softmax import Softmax
from nnjit.ops.sorting import TopK
from nnjit.ops.sparse_update import UpdateRows
from nnjit.ops.weight_and_bias import WeightAndBiasGradients

Layouts: TypeAlias = tuple[Sequence[Layout], Sequence[Layout]]
LayoutRule: TypeAlias = Callable[[Any, Sequence[Spec], Sequence[Layout]], Layouts]

CHANNELS_LAST = (0, 2, 3, 1)  # images: batch, height, width, channels
BATCH_LAST = (1, 2, 3, 0)  # images: channels, height, width, batch
FILTERS_LAST = (2, 3, 1, 0)  # convolution weights: height, width, channels, filters
OUTPUTS_LAST = (1, 0)  # linear weights: in, out
ROW_MAJOR = None  # in `fixed`, for any number of axes


def natural(ndim: int) -> Layout:
    return tuple(range(ndim))


def fixed(*inputs: Layout | None, output: Layout | None = ROW_MAJOR) -> LayoutRule:
    """The given layouts for the first inputs and for the output, and row-major for the rest."""

    def rule(op: Op, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
        results = op.infer(*specs)
        wanted = [*inputs, *[ROW_MAJOR] * len(specs)]
        return (
            [layout or natural(spec.ndim) for spec, layout in zip(specs, wanted, strict=False)],
            [output or natural(spec.ndim) for spec in ([results] if isinstance(results, Spec) else results)],
        )

    return rule


row_major = fixed()
images_by_filters = fixed(CHANNELS_LAST, FILTERS_LAST, output=CHANNELS_LAST)  # a convolution, and its input gradient
images_by_images = fixed(CHANNELS_LAST, CHANNELS_LAST, output=FILTERS_LAST)  # its weight gradient


def weight_and_bias(op: WeightAndBiasGradients, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    rule = images_by_images if isinstance(op.product, Convolution) else fixed(output=OUTPUTS_LAST)
    inputs, outputs = rule(op.product, specs, given)
    return inputs, [*outputs, natural(1)]


def pooling(op: Op, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    """Everything is channels-last, or batch-last if the last input is."""
    order = BATCH_LAST if given[-1] == BATCH_LAST else CHANNELS_LAST
    return [order] * len(specs), [order]


def any_input(op: Op, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    """For a kernel that follows strides, or that does not care about the order of elements."""
    return given, row_major(op, specs, given)[1]


def copying(op: Broadcast | Relayout, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    if isinstance(op, Relayout):
        return given, [op.layout]
    if len(op.shape) == 4 and specs[0].shape == (*op.shape[:2], 1, 1):  # the gradient of global pooling
        return given, [CHANNELS_LAST]
    return any_input(op, specs, given)


def elementwise(op: Map, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    """Everything lies as the full-size operands do. If they differ, a kernel's choice beats row-major."""
    shape = op.infer(*specs).shape
    candidates = [layout for spec, layout in zip(specs, given, strict=True) if spec.shape == shape]
    order = max(candidates, key=lambda layout: layout != natural(len(shape)), default=natural(len(shape)))
    return [_last_axes(order, spec.ndim) for spec in specs], [order]


def _last_axes(order: Layout, count: int) -> Layout:
    missing = len(order) - count
    return tuple(axis - missing for axis in order if axis >= missing)


def in_place(op: Update, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    """A whole group lies as its variables do, so each array can be walked as a flat one."""
    scalars, groups = op.split(given)
    wanted = [*scalars, *(group[-1] for group in groups for _ in group)]
    return wanted, [wanted[index] for index in op.overwrites(len(specs)).values()]


def rows_in_place(op: UpdateRows, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    """Each row of a table is one stretch of memory."""
    scalars, gradient, tables = op.split(specs)
    by_rows = [(op.axis, 1 - op.axis)] * len(tables)
    return [*(natural(spec.ndim) for spec in (*scalars, *gradient)), *by_rows], by_rows


def reducing(op: Reduce, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    """The reduced axes lie together, so the input is (outer, reduced, inner) and the output (outer, inner)."""
    [order] = given
    kept = [axis for axis in order if axis not in op.axes]
    places = [place for place, axis in enumerate(order) if axis in op.axes]
    if places and places[-1] - places[0] >= len(places):
        order = (*op.axes, *kept)
    return [order], [tuple(sorted(kept).index(axis) for axis in kept)]


def axis_last(op: Softmax | TopK, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    order = (*(axis for axis in given[0] if axis != op.axis), op.axis)
    return [order], [order] * len(row_major(op, specs, given)[1])


def channels_last(op: Op, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    """Axis 1 is innermost in each array that has one, whatever its rank."""

    def moved(layout: Layout) -> Layout:
        return tuple(sorted(layout, key=lambda axis: axis == 1))

    inputs, outputs = row_major(op, specs, given)
    return list(map(moved, inputs)), list(map(moved, outputs))


def like_first(op: Op, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    """The inputs stay as they are, and the output lies as the first does."""
    return given, given[:1]


def all_alike(op: Op, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    """For arrays of one rank: everything lies as the largest input does."""
    order = given[max(range(len(specs)), key=lambda position: specs[position].with_batch(1).size)]
    return [order] * len(specs), [order]


def matrices(op: Op, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    """A stack of matrices may lie in any way that keeps either its rows or its columns whole."""
    wanted = [layout if layout[-1] >= len(layout) - 2 else natural(len(layout)) for layout in given]
    return wanted, row_major(op, specs, given)[1]
