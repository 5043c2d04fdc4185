"""Rewrites that move work to the small side of a max-pool."""

from nnjit.graph import Graph, Node, Value, scope
from nnjit.ops.activation import RELU
from nnjit.ops.elementwise import Map
from nnjit.ops.pool import MaxPool2d, MaxPool2dGradient
from nnjit.ops.reduce import Reduce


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

    def rule(node: Node, inputs: list[Value]) -> list[Value] | None:
        is_image_sum = isinstance(node.op, Reduce) and node.op.kind == "sum" and {2, 3} <= set(node.op.axes)
        if is_image_sum and isinstance(inputs[0].node.op, MaxPool2dGradient):
            return [node.op(inputs[0].node.inputs[0])]
        return None

    return graph.rewrite(rule) if any(isinstance(node.op, MaxPool2dGradient) for node in graph.nodes) else graph
