"""The rules for the ops that hold graphs. What such a graph captures, its ONNX form reads from around it."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nnjit.graph import Spec
from nnjit.io.onnx.builder import Builder, Tensor
from nnjit.io.onnx.rules import rule, translated
from nnjit.ops.control import COUNT, TRUTH, Cond, Loop
from nnjit.ops.host import Chain


@rule(Chain)
def _(builder: Builder, op: Chain, *inputs: Tensor) -> list[Tensor]:
    [fallback] = op.graphs
    return translated(builder, fallback, inputs)


@rule(Cond)
def _(builder: Builder, op: Cond, predicate: Tensor, *captured: Tensor) -> list[Tensor | None]:
    first, second = (builder.body([], partial(translated, builder, graph, captured)) for graph in op.graphs)
    return [None, *builder.add_step("If", [predicate], _dtypes(first.outputs), then_branch=first, else_branch=second)]


@rule(Loop)
def _(builder: Builder, op: Loop, *inputs: Tensor) -> list[Tensor | None]:
    return [None, *(_while_loop if op.test else _scan)(builder, op, inputs)]


def _while_loop(builder: Builder, op: Loop, inputs: Sequence[Tensor]) -> list[Tensor]:
    """ONNX's Loop tests at the end of an iteration, so the test is also written out before it."""
    (limit, state, _, captured), (body, test) = op.split(inputs), op.graphs

    def goes_on(iteration: Tensor, state: Sequence[Tensor]) -> Tensor:
        return translated(builder, test, [iteration.with_shape(()), *state, *captured])[0]

    def iterate(iteration: Tensor, _: Tensor, *old: Tensor) -> list[Tensor]:
        new = translated(builder, body, [iteration, *old, *captured])
        return [goes_on(iteration + 1, new), *new]

    starts, iteration = goes_on(builder.length(0), state), builder.body([COUNT, TRUTH, *_specs(state)], iterate)
    return builder.add_step("Loop", [limit, starts, *state], _dtypes(state), body=iteration)


def _scan(builder: Builder, op: Loop, inputs: Sequence[Tensor]) -> list[Tensor]:
    _, state, sequences, captured = op.split(inputs)
    rows, stacked = op.row_count(inputs), op.body.outputs[op.states :]
    if rows == 0:  # ONNX Runtime cannot scan nothing
        empties = (builder.add("Expand", builder.constant(0, y.dtype), builder.lengths((0, *y.shape))) for y in stacked)
        return [*state, *empties]
    iterations = builder.add("Range", 0, builder.length(rows), 1).with_shape((rows,))
    counts = not sequences or bool(op.body.consumers[op.body.inputs[0]])
    scanned = [iterations, *sequences] if counts else sequences

    def iterate(*arguments: Tensor) -> list[Tensor]:
        old, row = arguments[: op.states], list(arguments[op.states :])
        iteration = row.pop(0) if counts else builder.length(0)
        return translated(builder, op.body, [iteration, *old, *row, *captured])

    body = builder.body([*_specs(state), *(Spec(x.shape[1:], x.dtype) for x in scanned)], iterate)
    directions = {"scan_input_directions": [1] * len(scanned), "scan_output_directions": [1] * len(stacked)}
    attributes = {name: each for name, each in directions.items() if op.reverse and each}
    return builder.add_step(
        "Scan", [*state, *scanned], _dtypes(body.outputs), body=body, num_scan_inputs=len(scanned), **attributes
    )


def _specs(tensors: Sequence[Tensor]) -> list[Spec]:
    return [Spec(tensor.shape, tensor.dtype) for tensor in tensors]


def _dtypes(tensors: Sequence[Tensor]) -> list[np.dtype]:
    return [tensor.dtype for tensor in tensors]
