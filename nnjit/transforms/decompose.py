"""An op's decomposition as a graph, and the pass that runs it in place of a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nnjit.backends.device import Device, Settings
from nnjit.backends.registry import choose, needs_kernel
from nnjit.errors import TraceError
from nnjit.graph import Graph, Input, Node, Op, Ref, Value, placeholder, scope
from nnjit.graph.closure import Closure
from nnjit.graph.sources import FromSize
from nnjit.graph.trace import tracing
from nnjit.ops.control import Loop
from nnjit.ops.elementwise import IDENTITY, Map
from nnjit.transforms.blocks import viewed


def has_decomposition(op: Op | type[Op]) -> bool:
    return hasattr(op, "decompose")


def decomposition(node: Node, device: str | None = None) -> Graph:
    """The graph from the node's inputs to its outputs that `decompose` gives, in the node's layer.

    Its nodes ask for `device`, or else for the node's own.
    """
    owner = f"the decomposition of {node}"
    with tracing(owner) as trace, scope(node.scope.layer, device or node.scope.device):
        trace.floats = next((value.dtype for value in node.outputs if value.dtype.kind == "f"), trace.floats)
        inputs = [placeholder(value.spec) for value in node.inputs]
        returned = node.op.decompose(*inputs)
        outputs = list(returned) if isinstance(returned, tuple | list) else [returned]
        given = [value.spec if isinstance(value, Value) else type(value).__name__ for value in outputs]
        if given != (expected := [value.spec for value in node.outputs]):
            raise TraceError(f"`decompose` of {node} gives {given}, but its `infer` gives {expected}.")
    closure = Closure(inputs, outputs, trace.effects, lambda each: each.trace is trace or isinstance(each.op, FromSize))
    if closure.effects or node.has_effect:
        raise TraceError(f"{node} or its decomposition has a side effect, which a gradient would repeat.")
    if closure.captured:
        raise TraceError(f"`decompose` of {node} uses {closure.captured[0]!r}; pass it to the op as an input.")
    graph = closure.closed()
    if any(_is_same_call(inner, node) for inner in graph.all_nodes()):
        raise TraceError(f"`decompose` of {node} calls the same op again; write it with simpler ones.")
    return graph


def read_outputs(node: Node, graph: Graph) -> list[int]:
    """The positions of those of the node's outputs that `graph` reads or gives out."""
    results = set(graph.outputs)
    return [n for n, value in enumerate(node.outputs) if graph.consumers[value] or value in results]


def narrowed(graph: Graph, positions: Sequence[int]) -> Graph:
    """A decomposition with only the outputs at `positions`. Its loops no longer stack what only the others needed."""
    if len(positions) == len(graph.outputs):
        return graph
    narrow = Graph(graph.inputs, [graph.outputs[n] for n in positions])

    def rule(node: Node, inputs: list[Value]) -> Any:
        if not isinstance(op := node.op, Loop):
            return None
        kept = sorted({*range(1 + op.states), *read_outputs(node, narrow)})
        body = Graph(op.body.inputs, [op.body.outputs[n - 1] for n in kept[1:]])
        outputs = dict(zip(kept, Node(replace(op, body=body), inputs).outputs, strict=False))
        return list(map(outputs.get, range(op.result_count)))

    return narrow.rewrite(rule)


def _is_same_call(first: Node, second: Node) -> bool:
    """Whether two nodes have equal ops and input specs. Settings are compared as text, since `==` fails on arrays."""
    ours, theirs = ([value.spec for value in node.inputs] for node in (first, second))
    return type(first.op) is type(second.op) and ours == theirs and repr(first.op) == repr(second.op)


def runs_decomposed(node: Node, device: Device, settings: Settings) -> bool:
    """Whether the node has a decomposition, and no kernel of the device takes it."""
    return has_decomposition(node.op) and needs_kernel(node) and choose(node, device, settings).kernel is None


def inline(graph: Graph, replacement: Callable[[Node, Sequence[int]], Graph | None]) -> Graph:
    """Put `replacement(node, positions)` in the place of each node that has one. It gives the outputs that are read.

    All of the graphs are flat and placed, so new nodes cannot shift the values that a loop saves for its gradient.
    """
    read = {node: read_outputs(node, graph) for node in graph.nodes if has_decomposition(node.op)}
    replacements = {node: inner for node in read if (inner := replacement(node, read[node]))}
    if not replacements:
        return graph
    roots: list[Node] = []

    def rule(node: Node, inputs: list[Value]) -> Any:
        if node not in replacements:
            return None
        inner = replacements[node]
        given = {value.node: [argument] for value, argument in zip(inner.inputs, inputs, strict=True)}
        new = inner.replay(lambda each, _: given.get(each))
        roots.extend(new[effect.outputs[0]].node for effect in inner.effects)
        made = (_in_own_memory(new[x]) if isinstance(viewed(x).node.op, Input) else new[x] for x in inner.outputs)
        return [next(made) if n in read[node] else None for n in range(len(node.outputs))]

    with tracing():
        new = graph.replay(rule)
    # A model finds its weights in the placed graph, even those that a decomposition does not read.
    roots += [new[x].node for node in replacements for x in node.inputs if isinstance(x.node.op, Ref)]
    image = graph.image(new)
    return Graph(image.inputs, image.outputs, [*image.effects, *roots])


def _in_own_memory(view: Value) -> Value:
    """A copy of a view, since the input that it views may be a loop's state, which is overwritten."""
    return Map(IDENTITY, view.dtype)(view)
