"""Rewrites that spare launches and passes over memory: around a max-pool, in a batch norm, and in gradients."""

from collections.abc import Sequence
from typing import Any, cast

from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device
from nnjit.backends.registry import choose
from nnjit.graph import Graph, Node, Value, scope
from nnjit.graph.trace import tracing
from nnjit.ops.activation import RELU
from nnjit.ops.conv import Conv2dWeightGradient
from nnjit.ops.dense import LinearWeightGradient
from nnjit.ops.elementwise import Map
from nnjit.ops.norm import Moments, Spread
from nnjit.ops.pool import MaxPool2d, MaxPool2dGradient
from nnjit.ops.reduce import Reduce
from nnjit.ops.slices import Concatenate, SliceGradient
from nnjit.ops.weight_and_bias import WeightAndBiasGradients
from nnjit.transforms.blocks import viewed
from nnjit.transforms.linearity import is_sum


def pool_before_relu(graph: Graph) -> Graph:
    """pool(relu(x)) is relu(pool(x)). So are their gradients: where the order changes the winner, it gets nothing."""

    def rule(node: Node, inputs: list[Value]) -> list[Value] | None:
        if not isinstance(node.op, MaxPool2d) or len(graph.consumers[node.inputs[0]]) > 1:
            return None
        relu = inputs[0].node
        is_relu = isinstance(relu.op, Map) and relu.op.formula == RELU and relu.inputs[0].spec == inputs[0].spec
        if not is_relu or relu.scope.device != node.scope.device:
            return None
        pooled = node.op(*relu.inputs)
        with scope(*relu.scope):
            return [relu.op(pooled)]

    return graph.rewrite(rule) if any(isinstance(node.op, MaxPool2d) for node in graph.nodes) else graph


def sum_before_unpooling(graph: Graph) -> Graph:
    """A max-pool's gradient only moves numbers within each image, so a bias's gradient can sum them before it does."""
    overwritten = {value for node in graph.nodes for value in node.overwritten.values()}

    def is_intact(unpooled: Value) -> bool:
        return viewed(unpooled.node.inputs[0]) not in overwritten

    def rule(node: Node, inputs: list[Value]) -> list[Value] | None:
        is_image_sum = isinstance(node.op, Reduce) and node.op.kind == "sum" and {2, 3} <= set(node.op.axes)
        if is_image_sum and isinstance(inputs[0].node.op, MaxPool2dGradient) and is_intact(node.inputs[0]):
            return [node.op(inputs[0].node.inputs[0])]
        return None

    return graph.rewrite(rule) if any(isinstance(node.op, MaxPool2dGradient) for node in graph.nodes) else graph


def join_moments(graph: Graph) -> Graph:
    """A batch norm's mean and its spread come from one pass over the batch."""
    spreads = {
        node.inputs[1].node: node for node in graph.nodes if isinstance(node.op, Spread) and _is_about_the_mean(node)
    }
    if not spreads or any(node.op.on_host for node in graph.nodes):  # a jump might lie between the two
        return graph
    found: dict[Node, Sequence[Value]] = {}

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node not in spreads:
            return found.get(node)
        center, *found[spreads[node]] = Moments()(*inputs)
        return [center]

    return graph.rewrite(rule)


def _is_about_the_mean(spread: Node) -> bool:
    x, mean = spread.inputs[0], spread.inputs[1].node
    if not (isinstance(mean.op, Reduce) and mean.op.kind == "mean" and mean.device == spread.device):
        return False
    return mean.inputs[0] is x and set(mean.op.axes) == set(range(x.ndim)) - {1}


def join_bias_gradients(graph: Graph, settings: Settings) -> Graph:
    """On a GPU, a bias's gradient is summed in the launch that makes the weight's."""

    def is_built_in(node: Node) -> bool:
        kernel, _ = choose(node, open_device(node.device), settings)
        return bool(kernel and kernel.is_built_in)

    products: dict[Node, Node] = {}  # by the sum that each takes in
    for node in graph.nodes:
        if isinstance(node.op, LinearWeightGradient | Conv2dWeightGradient) and node.device != "cpu":
            cotangent, x = node.inputs
            wanted = WeightAndBiasGradients(node.op).bias_gradient(cotangent.ndim), node.device
            sums = (n for n in graph.consumers[cotangent] if (n.op, n.device) == wanted and n.serial > x.node.serial)
            if (
                (total := next((n for n in sums if n not in products), None))
                and is_built_in(total)
                and is_built_in(node)
            ):
                products[total] = node
    if not products or any(node.op.on_host for node in graph.nodes):  # a jump might lie between the two
        return graph
    pairs = {min(pair, key=lambda node: node.serial): pair for pair in products.items()}
    found, new = dict[Node, Sequence[Value]](), dict[Value, Value]()

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node in pairs:
            total, product = pairs[node]
            dweight, dbias = WeightAndBiasGradients(cast(Any, product.op))(*map(new.__getitem__, product.inputs))
            found.update({product: [dweight], total: [dbias]})
        return found.get(node)

    with tracing():
        return graph.image(graph.replay(rule, into=new))


def join_slice_gradients(graph: Graph) -> Graph:
    """The gradients of slices that cover an array lie side by side, and need not be padded with zeros and added."""
    parts: dict[Value, list[tuple[SliceGradient, Value]]] = {}  # of each sum of such gradients

    def rule(node: Node, inputs: list[Value]) -> list[Value] | None:
        if isinstance(node.op, SliceGradient) and node.op.step == 1:
            padded = node.op(*inputs)
            parts[padded] = [(node.op, inputs[0])]
            return [padded]
        if not (is_sum(node) and all(value in parts for value in inputs)):
            return None
        terms = sorted(parts[inputs[0]] + parts[inputs[1]], key=lambda term: term[0].start)
        axis = terms[0][0].axis
        ends = [op.start + x.shape[axis] if op.axis == axis else None for op, x in terms]
        if [0, *ends] == [*(op.start for op, _ in terms), inputs[0].shape[axis]]:
            return [Concatenate(axis)(*(x for _, x in terms))]
        total = node.op(*inputs)
        parts[total] = terms
        return [total]

    return graph.rewrite(rule) if sum(isinstance(node.op, SliceGradient) for node in graph.all_nodes()) > 1 else graph
