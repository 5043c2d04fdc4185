"""Cutting a net behind its first layer."""

from __future__ import annotations

from typing import NamedTuple

from nnjit.compiler.passes.fold_norms import independent_of_inputs
from nnjit.errors import TraceError
from nnjit.graph import BATCH, Constant, Graph, Input, Node, Value, placeholder
from nnjit.graph.graph import ancestors
from nnjit.ops.creation import FIRST
from nnjit.ops.dense import Linear
from nnjit.ops.elementwise import IDENTITY, Map
from nnjit.ops.shape import Reshape
from nnjit.ops.sparse import SparseLinear


class Cut(NamedTuple):
    weight: Value
    bias: Value | None
    rest: Graph  # of the net, with an input for each slot


def cut_behind_first_layer(graph: Graph) -> Cut:
    """Split a net into its first layer and the rest. Each use of the layer is a slot, in the order of the inputs."""
    settled = independent_of_inputs(graph)
    position = {value: index for index, value in enumerate(graph.inputs)}
    uses = {node: source for node in graph.nodes if (source := _input_behind(node, settled)) is not None}
    slots = sorted(uses, key=lambda node: position[uses[node]])
    sums = {node: [placeholder(node.output.spec)] for node in slots}
    new = graph.replay(lambda node, inputs: sums.get(node))
    outputs, effects = [new[value] for value in graph.outputs], [new[node.outputs[0]].node for node in graph.effects]

    remaining = ancestors([*(value.node for value in outputs), *effects])
    for value in graph.inputs:
        if new[value].node in remaining:
            readers = [node for node in remaining if new[value] in set(node.inputs)]
            route = f"goes to {readers[0]}" if readers else "is one of the outputs"
            raise _refusal(f"input {position[value]} {route}")
    if not slots:
        raise _refusal("its outputs depend on no input")
    for node in slots[1:]:
        if node.inputs[1] is not slots[0].inputs[1] or not _is_same(_bias(node), _bias(slots[0])):
            raise _refusal(f"{slots[0]} and {node} have different weights")
    if len(set(uses.values())) < len(slots):
        raise _refusal("the layer is applied to one input twice")
    return Cut(slots[0].inputs[1], _bias(slots[0]), Graph([sums[node][0] for node in slots], outputs, effects))


def _input_behind(node: Node, settled: set[Value]) -> Value | None:
    """The input that `node` takes as a first layer, whole or as the indices of a list."""
    if not isinstance(node.op, Linear | SparseLinear) or node.output.shape[:-1] != (BATCH,):
        return None
    if node.inputs[1] not in settled or not (_bias(node) is None or _bias(node) in settled):
        return None
    if isinstance(node.op, Linear):
        return _reshaped_input(node.inputs[0])
    values, _, indices, _ = node.inputs
    return _reshaped_input(indices) if _is_as_given(values) else None


def _bias(node: Node) -> Value | None:
    return node.inputs[-1] if len(node.inputs) > 2 else None


def _is_same(bias: Value | None, other: Value | None) -> bool:
    """Whether two biases are the same. `sparse` makes new zeros for each use of a layer that has none."""
    return bias is other or all(x is None or _is_zero(x) for x in (bias, other))


def _is_zero(x: Value) -> bool:
    return isinstance(x.node.op, Constant) and not x.node.op.array.any()


def _reshaped_input(x: Value) -> Value | None:
    while isinstance(x.node.op, Reshape):
        [x] = x.node.inputs
    return x if isinstance(x.node.op, Input) else None


def _is_as_given(values: Value) -> bool:
    """Whether a list's values are an input, perhaps cast to floats, or a constant such as the default ones."""
    if isinstance(values.node.op, Map) and values.node.op.formula in (IDENTITY, FIRST):
        values = values.node.inputs[0]
    return isinstance(values.node.op, Constant) or _reshaped_input(values) is not None


def _refusal(reason: str) -> TraceError:
    return TraceError(
        "An accumulator needs a net whose inputs go only into one `Linear` or `DiffLinear`, whole or through "
        f"`sparse`, but {reason}. Use `model.predictor()`, or move that work behind the first layer."
    )
