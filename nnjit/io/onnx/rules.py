"""The table that says what each op becomes in ONNX, or why it cannot be exported. Any other op is decomposed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnjit.graph import Constant, Graph, Input, Node, Op, Ref, Size, Value, scope
from nnjit.io.onnx.builder import Body, Builder, Tensor
from nnjit.ops import conv, dense, host, index, pool, resize, slices, sparse
from nnjit.ops.control import Cond, Loop
from nnjit.ops.grad import Grad
from nnjit.ops.weight_and_bias import WeightAndBiasGradients
from nnjit.transforms.decompose import decomposition, has_decomposition, narrowed, read_outputs

Rule: TypeAlias = Callable[..., Any]
"""`rule(builder, op, *inputs)` gives a tensor, or a list of them for an op with several outputs.

If the op has a decomposition, its rule may give None to leave a node to that.
"""

RULES: dict[type[Op], Rule] = {}

SOURCES = Input, Constant, Ref  # these become inputs and initializers, not steps

GRADIENT = "it is part of a gradient, and only forward passes are exported"
OPAQUE = "ONNX cannot call Python; write it with `nj.ops`, or give it to `nj.foreign` with such a `fallback=`"
REFUSALS: dict[type[Op], str] = {
    host.HostCall: OPAQUE,
    **dict.fromkeys(
        (
            Grad,
            conv.Conv2dWeightGradient,
            dense.LinearInputGradient,
            dense.LinearWeightGradient,
            index.TakeGradient,
            pool.AvgPool2dGradient,
            pool.MaxPool2dGradient,
            resize.ResizeGradient,
            slices.SliceGradient,
            sparse.SparseLinearValueGradient,
            sparse.SparseLinearWeightGradient,
            WeightAndBiasGradients,
        ),
        GRADIENT,
    ),
}


def rule(op_type: type[Op]) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES[op_type] = function
        return function

    return register


def obstacles(graph: Graph) -> Iterator[str]:
    """A line for each node that cannot be exported, inside branches and loops too."""
    for node in graph.nodes:
        if objection := _objection(node, graph):
            yield f"{node}: {objection}"
        for inner in node.op.graphs:
            yield from obstacles(inner)
        if type(node.op) not in RULES and has_decomposition(node.op):
            yield from (f"{node}: in its decomposition, {line}" for line in obstacles(decomposition(node)))


def _objection(node: Node, graph: Graph) -> str | None:
    op = node.op
    if isinstance(op, host.Chain) and not op.fallback:
        return "ONNX cannot call a foreign function; give it a `fallback=` that is written with `nj.ops`"
    if isinstance(op, host.Chain) and not op.function.pure:
        return "an ONNX graph has no side effects, and this function is not pure"
    if isinstance(op, Cond | Loop):
        results = range(1, 1 + len(op.graphs[0].outputs))
        for_gradient = (value for position, value in enumerate(node.outputs) if position not in results)
        if any(graph.consumers[value] or value in set(graph.outputs) for value in for_gradient):
            return "its gradient is taken, and only forward passes are exported"
    if type(op) in RULES or type(op) in SOURCES or has_decomposition(op):
        return None
    return REFUSALS.get(type(op), "an op of your own has no ONNX form; give it a `decompose` method")


def model_body(graph: Graph, weights: Mapping[str, np.ndarray]) -> Body:
    """`graph`, which has no obstacles, in ONNX. Each symbol is the length of the first axis that has it."""
    builder = Builder()

    def compute(*inputs: Tensor) -> list[Tensor]:
        builder.inputs.update(inputs)
        for tensor in inputs[::-1]:
            for axis, length in enumerate(tensor.shape):
                if isinstance(length, Size):
                    builder.symbols[repr(length)] = builder.add(
                        "Shape", tensor, dtype=np.int64, start=axis, end=axis + 1
                    )
        return translated(builder, graph, inputs, weights)

    return builder.body((value.spec for value in graph.inputs), compute)


def translated(
    builder: Builder, graph: Graph, inputs: Sequence[Tensor], weights: Mapping[str, np.ndarray] | None = None
) -> list[Tensor]:
    """Write out `graph` where the builder stands. One inside an op gets its weights among its `inputs`."""
    tensors: dict[Value, Tensor] = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        op = node.op
        with scope(node.scope.layer):
            if isinstance(op, Ref):
                assert weights is not None, "a graph inside an op is closed"
                tensors[node.output] = builder.constant(weights[op.path], op.spec.dtype, name=op.path)
            elif isinstance(op, Constant):
                tensors[node.output] = builder.constant(op.array, op.array.dtype)
            elif not isinstance(op, Input):
                operands = [tensors[value] for value in node.inputs]
                made = RULES[type(op)](builder, op, *operands) if type(op) in RULES else None
                outputs = node.outputs
                if made is None:
                    read = read_outputs(node, graph)
                    made = translated(builder, narrowed(decomposition(node), read), operands)
                    outputs = tuple(outputs[n] for n in read)
                # Of a branch's or a loop's outputs, those that only its gradient reads are None or left off.
                pairs = zip(outputs, [made] if isinstance(made, Tensor) else made, strict=False)
                tensors |= {value: tensor.with_shape(value.shape) for value, tensor in pairs if tensor is not None}
    return [tensors[value] for value in graph.outputs]
