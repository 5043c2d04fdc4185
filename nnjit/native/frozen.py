"""A net as it runs for inference on the CPU, with all that depends only on its weights worked out once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnjit import ops
from nnjit.backends.cpu import open_device
from nnjit.backends.device import Settings
from nnjit.backends.prepared import PreparedWeights
from nnjit.backends.reference import interpret
from nnjit.compiler.binding import Binding
from nnjit.compiler.engine import NativeEngine
from nnjit.compiler.lookups import lookups
from nnjit.compiler.memory import Arena
from nnjit.compiler.passes.fold_norms import fold_batch_norms, independent_of_inputs
from nnjit.compiler.plan import Plan
from nnjit.compiler.store import Storage, Store
from nnjit.compiler.workspace import Workspace
from nnjit.graph import Graph, Node, Ref, Value, placeholder
from nnjit.graph.graph import remade
from nnjit.graph.trace import tracing
from nnjit.native.stages import require_no_python
from nnjit.nn.expansion import with_batch
from nnjit.nn.modes import Mode
from nnjit.nn.network import Network
from nnjit.ops.index import IndexRange


def inference_graph(network: Network) -> Graph:
    """The net's outputs, over a symbolic batch and with no layer tied to a device."""
    network = network.without_pins(network.pins)
    inputs = [placeholder(value.spec) for value in network.graph.inputs]
    with tracing() as trace:
        outputs = network.apply(inputs, Mode())[: network.output_count]
    return Graph(inputs, outputs, trace.effects)


def evaluated(graph: Graph, weights: Mapping[str, np.ndarray], inputs: Sequence[np.ndarray] = ()) -> list[np.ndarray]:
    """The outputs of a graph, computed in float64."""
    refs = {node.op for node in graph.nodes if isinstance(node.op, Ref)}
    # In row-major order, since the rounding of NumPy's sums follows the layout.
    return interpret(graph, inputs, {ref: np.asarray(weights[ref.path], order="C") for ref in refs})


class Frozen:
    """An inference graph with fixed weights. Its plans share `memory`, which has each weight in its kernel's layout."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, np.ndarray],
        prefers_decomposition: Callable[[Node], bool] = lambda node: False,
    ) -> None:
        self.graph, sources = _with_settled_weights(fold_batch_norms(graph))
        self._engine = engine = NativeEngine("cpu", Settings(threads=1), Store())
        engine.placer.prefers_decomposition = prefers_decomposition
        placed, arena = engine.place(with_batch(self.graph, 1)), Arena()
        reads = {node.op: node.output for node in placed.nodes if isinstance(node.op, Ref)}
        sources = {ref: value for ref, value in sources.items() if ref in reads}  # a gradient may not need them all
        offsets = {ref: arena.take(ref.spec.nbytes) for ref in sources}
        self.memory = open_device().allocate(arena.size)
        for ref, offset in offsets.items():
            storage = Storage(open_device(), self.memory, offset)
            engine.store.bind(ref, engine.best_location(reads[ref], placed), storage)
        self._copied = {ref: op.path for ref, value in sources.items() if isinstance(op := value.node.op, Ref)}
        self._computed = [ref for ref in sources if ref not in self._copied]
        self._computation = Graph([], map(sources.__getitem__, self._computed))
        self._workspace, self._prepared = Workspace(), PreparedWeights()
        self.load(weights)

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        """Fill `memory` from these weights, which may lie in any layout. The plans stay as they are."""
        store = self._engine.store
        for ref, contents in zip(self._computed, evaluated(self._computation, weights), strict=True):
            store.write(ref, contents)
        for ref, path in self._copied.items():
            store.write(ref, weights[path])
        self._prepared.outdate()
        self._prepared.update()

    @property
    def shared(self) -> list[np.ndarray]:
        """The weights of the plans that have been made so far, in all their forms."""
        return [self.memory, *self._prepared.arrays]

    def plan(self, rows: int, specialize: bool = False) -> tuple[Plan, list[IndexRange]]:
        """A plan for `rows` samples. All the plans share their working memory, so make the largest first.

        Its outputs are the net's and then each lookup's indices, flat and so row-major.
        """
        graph = with_batch(self.graph, rows)
        ranges = [own for _, own in lookups(graph)]
        engine = NativeEngine("cpu", Settings(specialize=specialize, prepared=self._prepared), self._engine.store)
        plan = engine.plan(_with_flat_results(graph, *(own.indices for own in ranges)), self._workspace)
        require_no_python(plan.graph, "This net", "use `model.predict`")
        self._prepared.update()
        return plan, ranges

    def binding(self) -> Binding:
        """The arrays of one sample, with flat outputs. No kernel is compiled."""
        return self._engine.bind(_with_flat_results(with_batch(self.graph, 1)))


def _with_flat_results(graph: Graph, *others: Value) -> Graph:
    return Graph(graph.inputs, [ops.reshape(value, -1) for value in (*graph.outputs, *others)], graph.effects)


def _with_settled_weights(graph: Graph) -> tuple[Graph, dict[Ref, Value]]:
    """The graph with a new variable for each value that no input affects, and the value behind each."""
    settled = independent_of_inputs(graph)
    variables: dict[Value, Value] = {}
    sources: dict[Ref, Value] = {}

    def read(old: Value, new: Value) -> Value:
        if old not in settled or old.spec != old.spec.with_batch(1):
            return new
        if old not in variables:
            sources[variable := Ref(str(len(sources)), old.spec)] = old
            variables[old] = variable()
        return variables[old]

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if all(value in settled and value.spec == value.spec.with_batch(1) for value in node.outputs):
            return None
        return remade(node, list(map(read, node.inputs, inputs)), lambda *_: None)

    return graph.rewrite(rule), sources
