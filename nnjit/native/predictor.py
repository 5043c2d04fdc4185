"""A net that runs on one sample or a batch, from Python or from `@njit` code."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.native import block
from nnjit.native.block import FAULT, call_within
from nnjit.native.faults import OUT, OUTS, XS, Fault, X, fail
from nnjit.native.frozen import Frozen, inference_graph
from nnjit.native.grouping import group_sizes, next_group, rows_in_a_group
from nnjit.native.handle import Handle, HandleType, invoke, method, register
from nnjit.native.operands import (
    ABSENT,
    Operand,
    as_input,
    as_output,
    batch_operand,
    describe,
    describe_batch,
    operand,
    require_writable,
)
from nnjit.native.running import Row, Runner, fill_inputs, fits, new_runner, run
from nnjit.native.stages import POOLS
from nnjit.native.sync import NetIdentity
from nnjit.nn.network import Network

PREDICT, PREDICT_BATCH, FIRST_GROUP = 1, 2, 3  # each size of group is a method


@dataclass(frozen=True)
class Origin:
    """What `sync` needs, which a predictor and all its copies share."""

    frozen: Frozen
    net: NetIdentity


class Predictor(Handle):
    """A snapshot of a model, on the CPU. Pass it to `@njit` functions: every predictor has the same Numba type.

    Its calls allocate nothing, and release the GIL. Several inputs, or outputs, lie end to end in one array.
    """

    _maker = "Send the model, and call `predictor()` there."

    def __init__(self, network: Network, weights: Mapping[str, np.ndarray], specialize: bool = False) -> None:
        graph = inference_graph(network)
        frozen, rows = Frozen(graph, weights), (Row.of(graph.inputs), Row.of(graph.outputs))
        sizes = group_sizes(rows_in_a_group(graph, network.widest_row, specialize))
        runners, relocations = zip(*(new_runner(frozen, size, specialize and size == 1) for size in sizes), strict=True)
        head, origin = block.new_head(), Origin(frozen, NetIdentity(network, graph, "predictor"))
        fault = head[FAULT:]
        methods = [
            (_predict, ABSENT, ABSENT, *rows, runners[-1], fault),
            (_predict_batch, ABSENT, ABSENT, *rows, np.array(sizes, np.int64), head),
            *((_predict_group, ABSENT, ABSENT, 0, runner, fault) for runner in runners),
        ]
        self._adopt(block.pack(head, methods, itertools.chain(*relocations), shared=[*frozen.shared, *POOLS]), origin)

    def predict(self, x: np.ndarray, out: np.ndarray) -> None:
        """Write the output for one sample into `out`. Only their sizes and dtypes matter, and not their shapes."""
        x = as_input(x, "x")
        self._block.invoke(PREDICT, *describe(x, "x"), *describe(as_output(out, "out"), "out"))

    def predict_batch(self, xs: np.ndarray, outs: np.ndarray) -> None:
        """Write the output for each row of `xs` into that row of `outs`."""
        xs, outs = as_input(xs, "xs", batched=True), as_output(outs, "outs", batched=True)
        self._block.invoke(PREDICT_BATCH, *describe_batch(xs, "xs"), *describe_batch(outs, "outs"))

    def sync(self, model: Any) -> None:
        """Take the weights of a model of the same net. Copies take them too, so none should be running."""
        with self._origin.net.weights_of(model) as weights:
            self._origin.frozen.load(weights)


@njit
def _predict(x: Operand, out: Operand, inputs: Row, outputs: Row, single: Runner, fault: np.ndarray) -> None:
    are_fit = fits(x, inputs, X, True, fault) and fits(out, outputs, OUT, False, fault)
    if are_fit and fill_inputs(single.inputs, 1, x, 0, X, fault):
        run(single, out, 0, fault)


@njit
def _predict_batch(xs: Operand, outs: Operand, inputs: Row, outputs: Row, sizes: np.ndarray, head: np.ndarray) -> None:
    fault = head[FAULT:]
    is_well = fits(xs, inputs, XS, True, fault) and fits(outs, outputs, OUTS, False, fault)
    if is_well and xs.rows != outs.rows:
        is_well = fail(fault, Fault.ROWS, xs.rows, outs.rows, 0)
    row = 0
    while is_well and row < xs.rows:
        group = next_group(sizes, xs.rows - row)
        is_well = call_within(head, FIRST_GROUP + group, xs[:] + outs[:] + (row,))
        row += sizes[group]


@njit
def _predict_group(xs: Operand, outs: Operand, first_row: int, runner: Runner, fault: np.ndarray) -> None:
    if fill_inputs(runner.inputs, runner.rows, xs, first_row, XS, fault):
        run(runner, outs, first_row, fault)


class PredictorType(HandleType):
    pass


register(PredictorType, Predictor)


@method(Predictor, "predict")
def _compiled_predict(self: Any, x: Any, out: Any) -> Any:
    require_writable(out)

    def predict(self: Any, x: Any, out: Any) -> None:
        invoke(self._address, PREDICT, operand(x) + operand(out))

    return predict


@method(Predictor, "predict_batch")
def _compiled_predict_batch(self: Any, xs: Any, outs: Any) -> Any:
    require_writable(outs)

    def predict_batch(self: Any, xs: Any, outs: Any) -> None:
        invoke(self._address, PREDICT_BATCH, batch_operand(xs) + batch_operand(outs))

    return predict_batch
