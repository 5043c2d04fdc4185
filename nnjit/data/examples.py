"""Checking a user's inputs, targets and weights against a model. Kernels check nothing, so all is done here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from nnjit.backends.reference import interpret
from nnjit.compiler.lookups import lookups
from nnjit.data.arrays import Names, any_array, column_names
from nnjit.data.columns import Column
from nnjit.data.masks import additive_masks, require_float_mask
from nnjit.errors import DataError, ShapeError
from nnjit.graph import Constant, Graph, Input, Node, Spec, Value
from nnjit.graph.graph import ancestors
from nnjit.graph.size import Sizes, bound, has_batch
from nnjit.graph.sources import FromSize
from nnjit.graph.spec import Shape
from nnjit.nn.constraints import WEIGHT, Wanted, convertible
from nnjit.nn.free_axes import matches
from nnjit.nn.losses import CrossEntropy, Loss
from nnjit.nn.network import Network, row_of
from nnjit.nn.objective import Objective
from nnjit.ops.control import Control
from nnjit.ops.index import IndexRange, Lookup
from nnjit.ops.loss import misplaced_classes
from nnjit.support.options import listed

Item = TypeVar("Item")


class Examples(NamedTuple, Generic[Item]):
    """Inputs, targets and sample weights: as columns, as their forms, or as a traced batch of each."""

    inputs: tuple[Item, ...]
    targets: tuple[Item, ...] = ()
    weights: tuple[Item | None, ...] = ()  # one for each target

    @property
    def flat(self) -> list[Item]:
        return [item for group in self for item in group if item is not None]

    def map(self, function: Callable[[Item], Any]) -> Examples[Any]:
        """Apply `function` to each item, in the order of `flat`."""
        return Examples(*[tuple([None if item is None else function(item) for item in group]) for group in self])

    def filled(self, items: Sequence[Any]) -> Examples[Any]:
        """The same structure, holding `items` in place of `flat`."""
        remaining = iter(items)
        return self.map(lambda _: next(remaining))

    @property
    def rows(self) -> int:
        return len(self.inputs[0])  # type: ignore[arg-type]


class Checker:
    def __init__(
        self, network: Network, objective: Objective | None, gpu: str, names: tuple[Names | None, ...]
    ) -> None:
        """`names` has, for each input and then each target, the columns of the first data frame fitted on, if any."""
        self.network, self.objective, self.gpu = network, objective, gpu
        self._samples = [row_of(value) for value in network.graph.inputs]
        masks = additive_masks(network.graph)
        self._masks = [position for position, value in enumerate(network.graph.inputs) if value in masks]
        self.names = names + (None,) * (len(self._samples) + network.output_count - len(names))

    def inputs(self, x: Any, name: str = "x", borrow: Callable[[Any, str], Any] | None = None) -> Examples[Column]:
        """Check the inputs.

        `borrow` gives a view of a GPU array, or None; such values go unchecked, so nothing waits.
        """
        given = _named(x, name, len(self._samples) if self.network.lists_inputs else None, "inputs")
        columns: list[Column] = []
        for (own_name, data), sample, fitted in zip(given, self._samples, self.names, strict=False):
            borrowed = borrow(data, own_name) if borrow else None
            array = any_array(data, own_name, self.gpu) if borrowed is None else borrowed
            column = Column(own_name, array, sample, column_names(data))
            _check_names(column, fitted)
            column.row = checked_sample(own_name, column.array.shape, sample)
            check_rows(column, columns[0] if columns else column)
            if borrowed is None:
                column.check(convertible(sample, array.dtype).constraint)
            elif not np.can_cast(array.dtype, sample.dtype, "same_kind"):
                raise DataError(f"`{own_name}` must be {sample.dtype}, but it is {array.dtype} on a GPU; convert it.")
            columns.append(column)
        for position in self._masks:
            require_float_mask(columns[position].name, columns[position].array.dtype)
        sizes, by_input = self.sizes(columns), dict(zip(self.network.graph.inputs, columns, strict=True))
        for lookup, own, graph in self.lookups:
            if not (borrow and any(by_input[value].gpu for value in graph.inputs)):
                self._check_indices(lookup, index_range_at(own, sizes), graph, by_input, sizes)
        return Examples(tuple(columns))

    def sizes(self, inputs: Sequence[Column]) -> Sizes:
        """The lengths of the net's free axes."""
        return self.network.sizes_of([column.row.shape for column in inputs])

    def remember_columns(self, examples: Examples[Column]) -> None:
        columns = examples.inputs + examples.targets
        self.names = tuple(old or new.names for old, new in zip(self.names, columns, strict=True))

    def labelled(self, x: Any, y: Any, sample_weight: Any = None, prefix: str = "") -> Examples[Column]:
        assert self.objective is not None
        if y is None:
            raise DataError(f"The loss needs targets, but `{prefix}y` is None.")
        inputs, heads = self.inputs(x, prefix + "x").inputs, self.objective.heads
        outputs = self.network.output_rows(self.sizes(inputs))
        count = len(heads) if self.network.lists_outputs else None
        targets = [
            self._column(data, name, inputs[0], partial(head.loss._target, output, name=name))
            for (name, data), head, output in zip(
                _named(y, prefix + "y", count, "outputs"), heads, outputs, strict=True
            )
        ]
        for target, fitted in zip(targets, self.names[len(inputs) :], strict=True):
            if set(target.names or ()) == set(fitted or ()):  # other names may well be for the same things
                _check_names(target, fitted)
        for head, target in zip(heads, targets, strict=True):
            _check_class_axis(head.loss, target)
        by_row = for_each_output(sample_weight, prefix + "sample_weight", count)
        weights = map(self._weights, (head.loss for head in heads), outputs, targets, by_row)
        return Examples(inputs, tuple(targets), tuple(weights))

    def output_gradients(self, x: Any, gradient: Any) -> Examples[Column]:
        """Check the inputs and the output gradients of `Model.backward`. The gradients take the targets' place."""
        inputs, columns = self.inputs(x).inputs, []
        outputs = self.network.output_rows(self.sizes(inputs))
        given = _named(gradient, "output_gradient", len(outputs) if self.network.lists_outputs else None, "outputs")
        for (name, data), output in zip(given, outputs, strict=True):
            column = Column(name, any_array(data, name, self.gpu), output)
            if column.array.shape != (expected := (len(inputs[0]), *column.row.shape)):
                raise ShapeError(
                    f"`{name}` must be shaped like the output, {expected}, but it is {column.array.shape}."
                )
            column.check(convertible(column.row, column.array.dtype).constraint)
            columns.append(column)
        return Examples(inputs, tuple(columns))

    def _column(self, data: Any, name: str, first: Column, wants: Callable[[Spec], Wanted]) -> Column:
        array = any_array(data, name, self.gpu)
        column = Column(name, array, Spec(array.shape[1:], array.dtype), column_names(data))
        check_rows(column, first)
        column.row, constraint = wants(column.row)
        column.check(constraint)
        return column

    def _weights(self, loss: Loss, output: Spec, target: Column, by_row: tuple[str, Any]) -> Column | None:
        """A weight for each row, or for each of the loss's terms as far as the weights have axes. Padding has none."""
        name, data = by_row

        def wants(given: Spec) -> Wanted:
            shape = () if given.shape == (1,) else given.shape
            if shape != loss._terms_shape(output, target.row)[: len(shape)]:
                raise ShapeError(f"`{name}` must have one number for each row, but its rows are {given.shape}.")
            return Wanted(Spec(shape, output.dtype), WEIGHT)

        given = None if data is None else self._column(data, name, target, wants)
        if not isinstance(loss, CrossEntropy) or loss.ignore_index is None:
            return given
        weights = np.concatenate([target.on_host(rows) != loss.ignore_index for rows in target.chunks()])
        weights = weights if given is None else (weights.T * given.on_host(slice(None)).T).T
        return Column(name, weights, Spec(target.row.shape, output.dtype))

    @cached_property
    def lookups(self) -> list[tuple[Node, IndexRange, Graph]]:
        """Each lookup whose indices follow from the inputs alone, and the graph that computes them."""
        found = []
        for node, own in lookups(self.network.graph):
            nodes = ancestors([own.indices.node])
            sources = [each for each in nodes if not each.inputs]
            inputs = [each.output for each in sources if isinstance(each.op, Input)]
            is_plain = not any(each.op.on_host or isinstance(each.op, Control) for each in nodes)
            is_by_row = not any(isinstance(each.op, FromSize) and has_batch(each.op.size) for each in sources)
            if (
                inputs
                and is_plain
                and is_by_row
                and all(isinstance(each.op, Input | Constant | FromSize) for each in sources)
            ):
                found.append((node, own, Graph(inputs, [own.indices])))
        return found

    def _check_indices(
        self, lookup: Node, own: IndexRange, graph: Graph, columns: Mapping[Value, Column], sizes: Sizes
    ) -> None:
        read, (_, lowest, length) = [columns[value] for value in graph.inputs], own
        for rows in read[0].chunks() if isinstance(length, int) else ():
            batch = [column.on_host(rows).astype(column.row.dtype) for column in read]
            [indices] = interpret(graph.at({**sizes, "batch": len(batch[0])}), batch, {})
            wrong = (indices < lowest) | (indices >= length)
            if wrong.any():
                row = f" in row {rows.start + np.argwhere(wrong)[0, 0]}" * (indices.shape[:1] == batch[0].shape[:1])
                assert isinstance(lookup.op, Lookup)
                complaint = lookup.op.complaint(f"{indices[wrong][0]}{row}", lookup.scope.layer, lowest, length)
                raise DataError(f"`{read[0].name}` gives {complaint}.")


def _named(given: Any, name: str, count: int | None, things: str) -> list[tuple[str, Any]]:
    """The arrays in an argument, which is a list of `count` unless that is None."""
    if count is None:
        return [(name, given)]
    if not isinstance(given, list | tuple) or len(given) != count:
        came = f"a list of {len(given)}" if isinstance(given, list | tuple) else f"a {type(given).__name__}"
        raise DataError(
            f"The net has {count} {things}, so `{name}` must be a list of {count} arrays, but it is {came}."
        )
    return [(f"{name}[{index}]", data) for index, data in enumerate(given)]


def for_each_output(given: Any, name: str, count: int | None) -> list[tuple[str, Any]]:
    """One setting for all outputs, or a list with one for each."""
    is_listed = isinstance(given, list | tuple) and not all(np.isscalar(entry) for entry in given)
    return _named(given, name, count, "outputs") if count and is_listed else [(name, given)] * (count or 1)


def _check_names(column: Column, fitted: Names | None) -> None:
    if fitted is not None and column.names is not None and column.names != fitted:
        raise DataError(
            f"The model was fitted on the columns {listed(fitted, 40)}, but `{column.name}` has "
            f"{listed(column.names, 40)}. Select them in the first order."
        )


def _check_class_axis(loss: Loss, target: Column) -> None:
    if not (isinstance(loss, CrossEntropy) and target.row.dtype.kind == "f" and target.row.ndim > 1):
        return
    if axis := misplaced_classes(target.on_host(next(target.chunks())), loss.axis):
        raise DataError(
            f"`{target.name}` adds up to 1 along axis {axis}, but not along axis {loss.axis}, where the loss takes the "
            f"classes to be. Pass `loss=nj.losses.CrossEntropy(axis={axis})`."
        )


def index_range_at(own: IndexRange, sizes: Sizes) -> IndexRange:
    return IndexRange(own.indices, *bound((own.lowest, own.length), sizes))


def checked_sample(name: str, shape: Shape, spec: Spec) -> Spec:
    """One row of an input, as the net takes it from an array of `shape`."""
    sample = spec.shape
    if shape and (shape[1:] == sample or {shape[1:], sample} == {(), (1,)}):
        return spec
    if shape and matches(sample, shape[1:]):
        return spec.with_shape(shape[1:])
    hint = ""
    if len(shape) == len(sample) + 1 and matches(sample, tuple(length or 1 for length in shape[1:])):
        hint = " A free axis cannot be empty."
    elif matches(sample, shape):
        hint = f" For a single sample, pass `{name}[None]`."
    elif len(sample) == 3 and matches((*sample[1:], sample[0]), shape[1:]):
        hint = f" It looks like NHWC, and images here are NCHW: pass `{name}.transpose(0, 3, 1, 2)`."
    elif matches(sample, (1, *shape[1:])):
        hint = f" To add the axis of channels, pass `{name}[:, None]`."
    expected = ", ".join(map(str, ("rows", *sample)))
    raise ShapeError(f"`{name}` must have the shape ({expected}), but it has {shape}.{hint}")


def check_rows(column: Column, first: Column) -> None:
    if not column.array.ndim:
        raise ShapeError(f"`{column.name}` must have a row for each sample, but it is a single value.")
    if len(column) != len(first):
        raise ShapeError(f"`{first.name}` has {len(first)} rows, but `{column.name}` has {len(column)}.")
    if not len(column):
        raise DataError(f"`{column.name}` has no rows.")
