"""`Model.predict` into the caller's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from nnjit.backends.device import Array
from nnjit.data.arrays import column_names, host_array
from nnjit.data.columns import Column
from nnjit.data.examples import Checker, Examples, _check_names, _named, check_rows, check_sample_shape
from nnjit.data.traced_inputs import traced_inputs
from nnjit.errors import DataError, ShapeError, TraceError
from nnjit.graph import Spec, Value
from nnjit.graph.trace import TRACE, at_users_line
from nnjit.nn.constraints import convertible
from nnjit.nn.network import row_of
from nnjit.runtime.exchange import Exchange, overlap, traced_spec
from nnjit.support.options import flag_or_level, whole_number
from nnjit.training import tasks

if TYPE_CHECKING:
    from nnjit.training.runtime import Runtime


def predict_into(
    runtime: Runtime, checker: Checker, x: Any, out: Any, stream: Any, batch_size: int | None, training: bool
) -> Any:
    """Write the net's outputs into `out`, a batch at a time, and return `out`."""
    if out is None:
        raise DataError("`stream` is for results that stay on a GPU; pass `out` too.")
    if TRACE.get() is not None:
        raise TraceError(at_users_line("`predict` with `out` cannot be traced; use the results of `model(x)`."))
    network, exchange = checker.network, Exchange(runtime.state.entry, stream)
    size = None if batch_size is None else whole_number("batch_size", batch_size)
    columns = _checked_inputs(checker, x, exchange)
    outs = dict(_named(out, "out", network.output_count if network.lists_outputs else None, "outputs"))
    targets, rows = exchange.targets(outs), len(columns[0])
    for name, target in zip(outs, targets, strict=True):
        _check_target(name, target, columns)
    task = runtime.inference
    if flag_or_level("training", training):
        task, size = runtime.task(tasks.infer_in_training), rows

    def work(*inputs: Value) -> dict[Any, Value]:
        return task.trace(Examples(tuple(traced_inputs(network, inputs))))

    for part in runtime.batches(rows, size):
        inputs = [column.take(part) for column in columns]
        trace = partial(runtime.executor.trace, work, list(map(_spec, columns, inputs)))
        exchange.run(runtime.executor, task, trace, inputs, [target[part] for target in targets])
    return out


def _checked_inputs(checker: Checker, x: Any, exchange: Exchange) -> list[Column]:
    """As `Checker.inputs`, but the values on a GPU go unchecked, since reading a verdict would wait for it."""
    inputs = checker.network.graph.inputs
    given = _named(x, "x", len(inputs) if checker.network.lists_inputs else None, "inputs")
    columns: dict[Value, Column] = {}
    for (name, data), value, fitted in zip(given, inputs, checker.names, strict=False):
        borrowed, sample = exchange.argument(data, name), row_of(value)
        array = host_array(data, name) if borrowed is None else borrowed
        column = columns[value] = Column(name, array, sample, column_names(data))
        _check_names(column, fitted)
        check_sample_shape(name, array.shape, sample.shape)
        check_rows(column, columns[inputs[0]])
        if borrowed is None:
            column.check(convertible(sample, array.dtype).constraint)
        elif not np.can_cast(array.dtype, sample.dtype, "same_kind"):
            raise DataError(
                f"`{name}` must be {sample.dtype}, but it is {array.dtype}, and with `out` the values on a GPU are "
                "not checked; convert it."
            )
    for lookup, own, graph in checker.lookups:
        if not any(columns[value].gpu for value in graph.inputs):
            checker._check_indices(lookup, own, graph, columns)
    return list(columns.values())


def _check_target(name: str, target: Array, columns: Sequence[Column]) -> None:
    if target.shape[:1] != (rows := len(columns[0]),):
        raise ShapeError(f"`{columns[0].name}` has {rows} rows, but `{name}` has the shape {target.shape}.")
    for column in columns:
        if overlap(target, column.array) and _layout(target) != _layout(column.array):
            raise DataError(
                f"`{name}` overlaps `{column.name}`, so one batch's results could replace another's inputs. Pass the "
                "very same array, or a separate one."
            )


def _layout(array: Array) -> tuple[Any, ...]:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.address, array.shape, array.strides


def _spec(column: Column, batch: Array) -> Spec:
    """Writing a host array to a device converts it."""
    return column.row.with_shape(batch.shape) if isinstance(batch, np.ndarray) else traced_spec(batch)
