"""Finding the indices that a model or a predictor can check, so as to name a bad one."""

from collections.abc import Iterator

from nnjit.graph import Graph, Node
from nnjit.ops.control import Loop
from nnjit.ops.index import IndexRange, Lookup
from nnjit.transforms.blocks import viewed


def lookups(graph: Graph) -> Iterator[tuple[Node, IndexRange]]:
    """Each lookup, with the value of `graph` that holds its indices in some shape.

    Of those inside other ops, only a scan's are sure to run. They count if it reads them from `xs` or from around it.
    """
    for node in graph.nodes:
        if isinstance(op := node.op, Lookup) and (own := op.index_range(node)):
            yield node, own._replace(indices=viewed(own.indices))
        elif isinstance(op, Loop) and not op.test and op.row_count(node.inputs) != 0:
            outside = dict(zip(op.body.inputs[1 + op.states :], node.inputs[1 + op.states :], strict=True))
            for inner, own in lookups(op.body):
                if own.indices in outside:
                    yield inner, own._replace(indices=viewed(outside[own.indices]))
