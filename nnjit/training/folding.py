"""Inference with batch norms folded into copies of the weights."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from nnjit.compiler.cost import flops
from nnjit.compiler.passes.fold_norms import fold_batch_norms, independent_of_inputs
from nnjit.graph import Graph, Node, Ref, Value, placeholder
from nnjit.graph.node import detached
from nnjit.graph.size import bound, symbols_in
from nnjit.graph.trace import tracing
from nnjit.nn.expansion import expanded
from nnjit.nn.modes import Mode
from nnjit.ops.conv import Conv2d
from nnjit.ops.dense import Linear
from nnjit.ops.norm import BatchNorm
from nnjit.runtime.executor import Executor
from nnjit.runtime.variables import Variable
from nnjit.training.state import State

FEWEST_FLOPS = 2**25  # of two samples; a smaller net would not repay the compile of the kernels that fold


def is_worth_folding(state: State) -> bool:
    """Whether it is a large net with batch norms."""
    nodes = state.placed.nodes
    return any(isinstance(node.op, BatchNorm) for node in nodes) and sum(map(flops, nodes)) >= FEWEST_FLOPS


class FoldedNet:
    """A model's net, over copies of its weights that `fold` must fill."""

    def __init__(self, state: State) -> None:
        self._state = state
        with detached(), tracing():
            inputs = [placeholder(value.spec) for value in state.network.graph.inputs]
            outputs = expanded(state.network.simplified[0], inputs, Mode())[: state.network.output_count]
            self._graph, sources = _with_computed_weights_apart(fold_batch_norms(Graph(inputs, outputs)))
        self._sources = Graph([], sources.values())
        self._copies = {ref.path: Variable._new(ref.path, ref.spec, None, None) for ref in sources}
        self._executor = Executor(lambda traced: state.engine, str, 0, state.home)
        specs = [bound(value.spec, {**state.network.example_sizes, "batch": 2}) for value in inputs]
        traced = self._executor.trace(lambda *batch: self.outputs(batch), specs)
        self._executor.place_variables(traced, state.engine)  # each in the layout that its layer's kernel reads

    def fold(self) -> None:
        self._executor.run("fold", partial(self._executor.trace, self._assign_copies, []), [])

    def outputs(self, inputs: Sequence[Value]) -> list[Value]:
        """In a trace."""
        self._state.network.free_axes.check(self._graph.sizes_for(inputs))
        return [value.current() for value in expanded(self._graph, inputs, Mode(), self._state.weights | self._copies)]

    def _assign_copies(self) -> None:
        values = expanded(self._sources, [], Mode(), self._state.weights)
        for copy, value in zip(self._copies.values(), values, strict=True):
            copy.assign(value)


def _with_computed_weights_apart(graph: Graph) -> tuple[Graph, dict[Ref, Value]]:
    """The graph with a new variable for each weight or bias that is computed from others, and what each is to hold."""
    settled, sources = independent_of_inputs(graph), dict[Ref, Value]()

    def read(old: Value, new: Value) -> Value:
        made = old.node
        while made.op.is_view:
            made = made.inputs[0].node
        if old not in settled or not made.inputs or any(symbols_in(node.op) for node in Graph([], [old]).nodes):
            return new
        sources[ref := Ref(f"nnjit/folded/{len(sources)}", old.spec)] = old
        return ref()

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if not isinstance(node.op, Conv2d | Linear):
            return None
        return Node(node.op, [inputs[0], *map(read, node.inputs[1:], inputs[1:])]).outputs

    return graph.rewrite(rule), sources
