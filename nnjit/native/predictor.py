"""A net that runs on one sample or a batch, from Python or from `@njit` code."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.errors import DataError
from nnjit.native import block
from nnjit.native.faults import OUT, OUTS, XS, Fault, X, fail
from nnjit.native.frozen import Frozen, identity, inference_graph
from nnjit.native.grouping import rows_in_a_group
from nnjit.native.handle import Handle, HandleType, invoke, method, register
from nnjit.native.operands import (
    ABSENT,
    Operand,
    as_input,
    as_output,
    batch_operand,
    describe,
    operand,
    require_writable,
)
from nnjit.native.running import Row, Runner, fill_inputs, fits, new_runner, run
from nnjit.nn.network import Network

PREDICT, PREDICT_BATCH = 1, 2

_input_shapes: dict[int, list[Any]] = {}  # by a net's identity, since a handle from `@njit` code has only its block


class Predictor(Handle):
    """A snapshot of a model, on the CPU. Pass it to `@njit` functions: every predictor has the same Numba type.

    Its calls allocate nothing, and release the GIL. Several inputs, or outputs, lie end to end in one array.
    """

    def __init__(self, network: Network, weights: Mapping[str, np.ndarray]) -> None:
        graph = inference_graph(network)
        frozen, rows = Frozen(graph, weights), (Row.of(graph.inputs), Row.of(graph.outputs))
        group_rows = rows_in_a_group(graph, network.widest_row)

        def build(head: np.ndarray) -> block.Parts:
            (single, tables, reached), (group, more_tables, more) = (new_runner(frozen, n) for n in (1, group_rows))
            head[block.WEIGHTS], fault = frozen.memory.ctypes.data, head[block.FAULT :]
            methods = [
                (_predict, ABSENT, ABSENT, *rows, single, fault),
                (_predict_batch, ABSENT, ABSENT, *rows, single, group, fault),
            ]
            return block.Parts(methods, tables + more_tables, [frozen, reached, more])

        self._block = block.pack(build)
        self._block.head[block.NET] = net = identity(graph)
        _input_shapes[net] = [value.shape[1:] for value in graph.inputs]

    def predict(self, x: np.ndarray, out: np.ndarray) -> None:
        """Write the output for one sample into `out`. Only their sizes and dtypes matter, and not their shapes."""
        x = as_input(x, "x")
        self._block.invoke(PREDICT, *describe(x, "x"), *describe(as_output(out, "out"), "out"))

    def predict_batch(self, xs: np.ndarray, outs: np.ndarray) -> None:
        """Write the output for each row of `xs` into that row of `outs`."""
        xs, outs = as_input(xs, "xs", batched=True), as_output(outs, "outs", batched=True)
        self._block.invoke(PREDICT_BATCH, *describe(xs, "xs", batched=True), *describe(outs, "outs", batched=True))

    def sync(self, model: Any) -> None:
        """Take the weights of a model of the same net. Copies take them too, so none should be running."""
        if not hasattr(model, "_network"):
            raise DataError(f"`sync` takes a model, but got a {type(model).__name__}.")
        head = self._block.head
        graph = inference_graph(model._network.like(_input_shapes[int(head[block.NET])]))
        if identity(graph) != head[block.NET]:
            raise DataError("This predictor was made for another net, or another dtype. Call `model.predictor()`.")
        memory = Frozen(graph, model.state_dict()).memory
        ctypes.memmove(head[block.WEIGHTS], memory.ctypes.data, memory.nbytes)


@njit
def _predict(x: Operand, out: Operand, inputs: Row, outputs: Row, single: Runner, fault: np.ndarray) -> None:
    are_fit = fits(x, inputs, X, True, fault) and fits(out, outputs, OUT, False, fault)
    if are_fit and fill_inputs(single, x, 0, X, fault):
        run(single, out, 0, fault)


@njit
def _predict_batch(
    xs: Operand, outs: Operand, inputs: Row, outputs: Row, single: Runner, group: Runner, fault: np.ndarray
) -> None:
    is_well = fits(xs, inputs, XS, True, fault) and fits(outs, outputs, OUTS, False, fault)
    if is_well and xs.rows != outs.rows:
        is_well = fail(fault, Fault.ROWS, xs.rows, outs.rows, 0)
    row = 0
    while is_well and row < xs.rows:
        runner = group if row + group.rows <= xs.rows else single
        is_well = fill_inputs(runner, xs, row, XS, fault) and run(runner, outs, row, fault)
        row += runner.rows


class PredictorType(HandleType):
    pass


register(PredictorType, Predictor)


@method(PredictorType, "predict")
def _compiled_predict(self: Any, x: Any, out: Any) -> Any:
    require_writable(out)

    def predict(self: Any, x: Any, out: Any) -> None:
        invoke(self._address, PREDICT, operand(x) + operand(out))

    return predict


@method(PredictorType, "predict_batch")
def _compiled_predict_batch(self: Any, xs: Any, outs: Any) -> Any:
    require_writable(outs)

    def predict_batch(self: Any, xs: Any, outs: Any) -> None:
        invoke(self._address, PREDICT_BATCH, batch_operand(xs) + batch_operand(outs))

    return predict_batch
