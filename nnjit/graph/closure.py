"""From code that uses values of its surroundings to a graph that takes them as inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from nnjit.graph.graph import Graph
from nnjit.graph.node import Node, Value
from nnjit.graph.sources import Constant, placeholder
from nnjit.graph.trace import Trace, tracing


class Closure:
    """The subgraph of the nodes behind `outputs` and `effects` that it `owns`.

    Other values that they read are captured.
    """

    def __init__(
        self,
        parameters: Sequence[Value],
        outputs: Sequence[Value],
        effects: Sequence[Node],
        owns: Callable[[Node], bool],
    ) -> None:
        outputs = [value.current() for value in outputs]
        self.parameters, self.outputs, self.effects = parameters, outputs, effects
        nodes, captured, given = set(effects), set[Value](), set(parameters)
        pending = [*outputs, *(value for node in effects for value in node.inputs)]
        while pending:
            value = pending.pop()
            if value in given or value.node in nodes:
                continue
            if owns(value.node) or isinstance(value.node.op, Constant):
                nodes.add(value.node)
                pending += value.node.inputs
            else:
                captured.add(value)
        self.nodes = sorted(nodes, key=lambda node: node.serial)
        self.captured = in_order(captured)

    @classmethod
    def of(cls, trace: Trace, parameters: Sequence[Value], outputs: Sequence[Value]) -> Closure:
        for value in outputs:
            if value.node.trace is not trace:
                value.require_in_reach()
        return cls(parameters, outputs, trace.effects, lambda node: node.trace is trace)

    def closed(self, captured: Sequence[Value] = ()) -> Graph:
        """A copy as a `Graph`, whose inputs are the parameters and then `captured`, which has all that it captures."""
        with tracing() as trace:
            new = {value: placeholder(value.spec) for value in (*self.parameters, *captured)}
            inputs = list(new.values())
            for node in self.nodes:
                copy = Node(node.op, [new[value] for value in node.inputs], node.scope)
                new.update(zip(node.outputs, copy.outputs, strict=True))
        return Graph(inputs, [new[value] for value in self.outputs], trace.effects)


def in_order(values: Iterable[Value]) -> list[Value]:
    """The values without repeats, in the order in which they were made."""

    def place(value: Value) -> tuple[int, int]:
        return value.node.serial, [output is value for output in value.node.outputs].index(True)

    return sorted(set(values), key=place)


def closed_together(*closures: Closure) -> tuple[list[Graph], list[Value]]:
    """Graphs that all end in the same inputs, and the values that those stand for."""
    captured = in_order(value for closure in closures for value in closure.captured)
    return [closure.closed(captured) for closure in closures], captured
