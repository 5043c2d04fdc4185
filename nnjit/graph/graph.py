"""A graph, and the one way to make a new graph from it."""

from __future__ import annotations

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from nnjit.errors import TraceError
from nnjit.graph.node import Node, Scope, Value, scope
from nnjit.graph.size import Sizes, solved
from nnjit.graph.sources import Input
from nnjit.graph.trace import tracing

Rule = Callable[[Node, list[Value]], Sequence[Value] | None]


class Graph:
    """The nodes that `outputs` and `effects` depend on, in the order in which they run."""

    def __init__(self, inputs: Iterable[Value], outputs: Iterable[Value], effects: Iterable[Node] = ()) -> None:
        self.inputs, self.outputs, self.effects = tuple(inputs), tuple([x.current() for x in outputs]), tuple(effects)
        self.nodes = ancestors([*(value.node for value in (*self.inputs, *self.outputs)), *self.effects])
        declared = {value.node for value in self.inputs}
        if any(isinstance(node.op, Input) and node not in declared for node in self.nodes):
            raise TraceError("A value from one trace was kept and used in another; pass it as an argument.")

    @cached_property
    def consumers(self) -> dict[Value, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                consumers[value].append(node)
        return consumers

    def all_nodes(self) -> Iterator[Node]:
        """Every node, including those inside branches and loops."""
        for node in self.nodes:
            yield node
            for graph in node.op.graphs:
                yield from graph.all_nodes()

    def replay(
        self, rule: Rule, order: Sequence[Node] | None = None, into: dict[Value, Value] | None = None
    ) -> dict[Value, Value]:
        """Make every node anew, and say what became of each value.

        `rule(node, new inputs)` runs in the node's scope and gives its new outputs, or None for a plain copy. A rule
        that needs what became of other values can have the mapping built `into` a dict of its own.
        """
        new = {} if into is None else into
        for node in order or self.nodes:
            inputs, needed = [new[value] for value in node.inputs], node.outputs
            if node.op.graphs:
                node, needed = self._with_explicit_residuals(node)
            with scope(*node.scope):
                outputs = rule(node, inputs) or remade(node, inputs, rule)
            new.update(zip(needed, outputs[: len(needed)], strict=True))
        return new

    def _with_explicit_residuals(self, node: Node) -> tuple[Node, tuple[Value, ...]]:
        """A stand-in for a branch or a loop, and the node's outputs that the stand-in's results stand for.

        A rule may change the values inside such an op, and so the positions of its residuals. Those that a gradient
        reads therefore become outputs of its graphs, which every rule must keep.
        """
        op: Any = node.op
        results, outputs = node.outputs[: op.result_count], set(self.outputs)
        is_read = (bool(self.consumers[value]) or value in outputs for value in node.outputs)
        residuals = [position for position, read in enumerate(is_read) if read and position >= len(results)]
        if not residuals:
            return node, results
        explicit = copy.copy(node)
        explicit.op, explicit.outputs = op.returning(residuals), (*results, *map(node.outputs.__getitem__, residuals))
        return explicit, explicit.outputs

    def rewrite(self, rule: Rule) -> Graph:
        with tracing():
            return self.image(self.replay(rule))

    def image(self, new: dict[Value, Value]) -> Graph:
        """The graph that this one became in a replay, given the mapping that `replay` returned."""
        return Graph(
            (new[value] for value in self.inputs),
            (new[value] for value in self.outputs),
            (new[node.outputs[0]].node for node in self.effects),
        )

    def at(self, sizes: Sizes) -> Graph:
        """The graph with `sizes` for those of its symbols."""
        return self.rewrite(binding(sizes))

    def with_batch(self, batch: int) -> Graph:
        return self.at({"batch": batch})

    def sizes_for(self, arguments: Sequence[Any]) -> Sizes:
        """The size that each symbol takes if these values, arrays or specs are the graph's inputs."""
        return solved((value.shape for value in self.inputs), (argument.shape for argument in arguments))

    def __call__(self, *arguments: Value) -> list[Value]:
        """Trace this graph's outputs into another graph, with `arguments` for its inputs."""
        given = {value.node: [argument] for value, argument in zip(self.inputs, arguments, strict=True)}
        bind = binding(self.sizes_for(arguments))
        new = self.replay(lambda node, inputs: given.get(node) or bind(node, inputs))
        return [new[value] for value in self.outputs]


def with_op_at(node: Node, sizes: Sizes) -> Node:
    """A stand-in for `node` in a rule, whose op has `sizes` for its symbols."""
    if not sizes or (op := node.op.at(sizes)) is node.op:
        return node
    stand_in = copy.copy(node)
    stand_in.op = op
    return stand_in


def binding(sizes: Sizes) -> Rule:
    def rule(node: Node, inputs: list[Value]) -> Sequence[Value]:
        return remade(with_op_at(node, sizes), inputs, rule)

    return rule


def remade(node: Node, inputs: Sequence[Value], rule: Rule, where: Scope | None = None) -> Sequence[Value]:
    """The outputs of a copy of `node`. The graphs inside it are rewritten by `rule`, for the new inputs' specs."""

    def rewritten(graph: Graph) -> Graph:
        specs = node.op.parameters([value.spec for value in inputs])
        fresh = {value.node: Input(spec) for value, spec in zip(graph.inputs, specs, strict=True)}
        return graph.rewrite(lambda old, new: Node(fresh[old], (), Scope()).outputs if old in fresh else rule(old, new))

    if node.op.graphs:
        return Node(node.op.with_graphs(*map(rewritten, node.op.graphs)), inputs, where).outputs
    return Node(node.op, inputs, where, like=node if node.outputs[0].node is node else None).outputs  # not a stand-in


def ancestors(roots: Iterable[Node]) -> tuple[Node, ...]:
    """`roots` and all that they depend on, in running order."""
    found = set(roots)
    pending = list(found)
    while pending:
        producers = {value.node for value in pending.pop().inputs} - found
        found |= producers
        pending += producers
    return tuple(sorted(found, key=operator.attrgetter("serial")))
