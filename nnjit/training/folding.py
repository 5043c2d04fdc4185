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
from nnjit.ops.index import Take
from nnjit.ops.norm import BatchNorm
from nnjit.runtime.executor import Executor
from nnjit.runtime.variables import Variable
from nnjit.training.state import State
from nnjit.transforms.blocks import viewed

FEWEST_FLOPS = 2**25  # of two samples; a smaller net would not repay the compile of the kernels that fold


def is_worth_folding(state: State) -> bool:
    """Whether it is a large net with batch norms, or with weights that a layer cannot read as they are kept."""
    graph = state.placed
    if sum(map(flops, graph.nodes)) < FEWEST_FLOPS:
        return False
    return any(isinstance(node.op, BatchNorm) for node in graph.nodes) or bool(_weights_to_copy(graph))


class FoldedNet:
    """A model's net, over copies of its weights that `fold` must fill."""

    def __init__(self, state: State) -> None:
        self._state = state
        with detached(), tracing():
            inputs = [placeholder(value.spec) for value in state.network.graph.inputs]
            outputs = expanded(state.network.simplified[0], inputs, Mode())[: state.network.output_count]
            self._graph, sources = _with_copied_weights(fold_batch_norms(Graph(inputs, outputs)))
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


def _weights_to_copy(graph: Graph) -> set[Value]:
    """The layers' weights and biases that are computed from others, or that lie as an embedding's table does."""
    settled = independent_of_inputs(graph)
    looked_up = (viewed(node.inputs[0]).node.op for node in graph.nodes if isinstance(node.op, Take))
    tables = {op for op in looked_up if isinstance(op, Ref)}
    weights = (value for node in graph.nodes if isinstance(node.op, Conv2d | Linear) for value in node.inputs[1:])
    return {
        value
        for value in settled.intersection(weights)
        if ((made := viewed(value).node).inputs or (isinstance(made.op, Ref) and made.op in tables))
        and not any(symbols_in(node.op) for node in Graph([], [value]).nodes)
    }


def _with_copied_weights(graph: Graph) -> tuple[Graph, dict[Ref, Value]]:
    """The graph with a new variable for each of the `_weights_to_copy`, and what each is to hold."""
    copied, sources = _weights_to_copy(graph), dict[Ref, Value]()

    def read(old: Value, new: Value) -> Value:
        if old not in copied:
            return new
        sources[ref := Ref(f"nnjit/folded/{len(sources)}", old.spec)] = old
        return ref()

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if not isinstance(node.op, Conv2d | Linear):
            return None
        return Node(node.op, [inputs[0], *map(read, node.inputs[1:], inputs[1:])]).outputs

    return graph.rewrite(rule), sources
