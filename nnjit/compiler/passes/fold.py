"""Constant folding: what depends on no input and no variable is computed once, while planning."""

import numpy as np

from nnjit.backends import host_memory
from nnjit.backends.reference import widened
from nnjit.graph import Constant, Graph, Node, Value, constant


def fold_constants(graph: Graph) -> Graph:
    overwritten = {value for node in graph.nodes for value in node.overwritten.values()}

    def fold(node: Node, inputs: list[Value]) -> list[Value] | None:
        known = [source.array for value in inputs if isinstance(source := value.node.op, Constant)]
        if (
            not inputs
            or len(known) < len(inputs)
            or len(node.outputs) > 1
            or node.op.on_host
            or node.output in overwritten
        ):
            return None
        host_memory.require(8 * node.output.spec.size + node.output.spec.nbytes, "A constant")
        with np.errstate(all="ignore"):
            return [constant(node.op.reference(*map(widened, known)), node.output.dtype)]

    return graph.rewrite(fold)
