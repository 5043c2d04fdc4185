"""An engine turns graphs into something that runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Protocol

import numpy as np

from nnjit.backends import host_memory
from nnjit.backends.device import Array, Settings
from nnjit.backends.devices import canonical, holder_of
from nnjit.backends.layouts import natural
from nnjit.backends.reference import interpret
from nnjit.compiler.binding import Binding
from nnjit.compiler.memory import plan_memory
from nnjit.compiler.passes.cse import eliminate_common_subexpressions
from nnjit.compiler.passes.flatten import flatten
from nnjit.compiler.passes.fold import fold_constants
from nnjit.compiler.passes.fuse import fuse_epilogues
from nnjit.compiler.passes.gate_scatters import gate_scatters
from nnjit.compiler.passes.hoist import hoist_invariants
from nnjit.compiler.passes.in_place import lower_commits, with_copies
from nnjit.compiler.passes.layout import Lowering, lay_out, preferred_location
from nnjit.compiler.passes.merge import merge_elementwise
from nnjit.compiler.passes.place import Location, Placer, insert_transfers
from nnjit.compiler.passes.simplify import join_bias_gradients, join_moments, join_slice_gradients, sum_before_unpooling
from nnjit.compiler.plan import Plan, without_idle_assignments
from nnjit.compiler.store import STORE, Store
from nnjit.compiler.workspace import Workspace
from nnjit.errors import DeviceError
from nnjit.graph import Commit, Graph, Node, Ref, Scope, Value
from nnjit.ops.host import Chain
from nnjit.support.interruptions import ctrl_c_delayed, fork_delayed


class Runnable(Protocol):
    @property
    def nbytes(self) -> int:
        """The memory that it holds apart from the workspace."""

    def __call__(self, *inputs: Array) -> list[np.ndarray]:
        """The outputs, as new arrays. The caller has checked the inputs' shapes and dtypes."""

    def run(self, inputs: Sequence[Array], targets: Sequence[Array] | None = None) -> list[Array]:
        """Run once and return the outputs: new arrays, or `targets` with the outputs copied into them."""

    @property
    def repeat(self) -> Callable[[int], None]:
        """Runs it so many times, for the effects alone."""

    def stripped(self) -> Runnable:
        """The same runnable, without what was needed only to build it."""


class Engine(ABC):
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.store = settings, store

    @abstractmethod
    def place(self, graph: Graph) -> Graph:
        """The graph, flat and with a device on every node. Raises `DeviceError` if a node has nowhere to run."""

    def best_location(self, variable: Value, placed: Graph) -> Location:
        return Location(variable.node.device, natural(variable.ndim))

    @abstractmethod
    def plan(self, graph: Graph, workspace: Workspace | None = None) -> Runnable:
        """Make a runnable of a graph whose sizes are bound."""


class NativeEngine(Engine):
    """Compiles a graph to a plan of kernel launches.

    With `merges`, equal ops are computed once, and element-wise ones are merged outside loops too. That is for a
    training step, which runs often enough to repay a compile for each new chain.
    """

    def __init__(self, device: str, settings: Settings, store: Store = STORE, merges: bool = False) -> None:
        super().__init__(settings, store)
        self.placer, self._merges = Placer(device, settings), merges

    def place(self, graph: Graph) -> Graph:
        devices = {ref: self.store.locations[ref].device for ref in _committed(graph)}
        return self.placer(lower_commits(with_copies(gate_scatters(graph)), devices))

    def best_location(self, variable: Value, placed: Graph) -> Location:
        return preferred_location(variable, placed, self.settings)

    def schedule(self, graph: Graph) -> tuple[Graph, dict[Node, Lowering]]:
        """Every pass that maps a graph to a graph."""
        locations = self.store.locations
        if any(isinstance(node.op, Ref) and locations[node.op].device == "reference" for node in graph.nodes):
            raise DeviceError("A model on 'reference' runs only there; give the function device='reference' or 'auto'.")
        graph = eliminate_common_subexpressions(graph) if self._merges else graph
        graph = join_bias_gradients(self.place(join_slice_gradients(graph)), self.settings)
        graph = join_moments(sum_before_unpooling(graph))
        graph = hoist_invariants(fold_constants(graph))
        graph = fuse_epilogues(
            merge_elementwise(graph, everywhere=self._merges or self.settings.specialize), self.settings
        )
        graph, steps = lay_out(insert_transfers(graph, locations), locations, self.settings)
        return graph, without_idle_assignments(steps)

    def plan(self, graph: Graph, workspace: Workspace | None = None) -> Plan:
        with fork_delayed():
            graph, steps = self.schedule(graph)
            memory = plan_memory(graph, steps={} if self.settings.specialize else steps)  # loop forms assume no overlap
            return Plan(graph, steps, memory, self.store.storage, self.settings, workspace or Workspace())

    def bind(self, graph: Graph) -> Binding:
        """As `plan`, but it only gives each value its memory."""
        with fork_delayed():
            graph, steps = self.schedule(graph)
            return Binding(graph, steps, plan_memory(graph), self.store.storage, Workspace())


class ReferenceEngine(Engine):
    """Runs the ops' NumPy definitions in float64, whatever devices the graph names."""

    def place(self, graph: Graph) -> Graph:
        graph = flatten(graph, _reference_link, {})
        return graph.rewrite(lambda node, inputs: Node(node.op, inputs, Scope(node.scope.layer, "reference")).outputs)

    def plan(self, graph: Graph, workspace: Workspace | None = None) -> Runnable:
        computed = (node for node in graph.nodes if node.inputs and not (node.op.graphs or node.op.is_view))
        host_memory.require(sum(8 * value.spec.size for node in computed for value in node.outputs), "One batch")
        return Interpreted(graph, self.store)


def _reference_link(node: Node) -> str:
    return "cpu" if isinstance(node.op, Chain) and not node.op.fallback else "reference"


def _committed(graph: Graph) -> list[Ref]:
    return [node.op.ref for node in graph.effects if isinstance(node.op, Commit)]


class Interpreted:
    nbytes = 0

    def __init__(self, graph: Graph, store: Store) -> None:
        self._graph, self._store, self._written = graph, store, _committed(graph)
        self._read = {node.op for node in graph.nodes if isinstance(node.op, Ref)}

    def __call__(self, *inputs: Array) -> list[np.ndarray]:
        variables = {ref: self._store.read(ref) for ref in self._read}
        outputs = interpret(self._graph, [holder_of(x).read(x) for x in inputs], variables)
        with ctrl_c_delayed() if self._written else nullcontext(), np.errstate(over="ignore"):
            for ref in self._written:
                self._store.write(ref, variables[ref])
        return outputs

    def run(self, inputs: Sequence[Array], targets: Sequence[Array] | None = None) -> list[Array]:
        if targets is None:
            return self(*inputs)
        for target, output in zip(targets, self(*inputs), strict=True):
            holder_of(target).write(target, output)
        return list(targets)

    def repeat(self, times: int) -> None:
        for _ in range(times):
            self()

    def stripped(self) -> Runnable:
        return self


def new_engine(device: str, settings: Settings, store: Store = STORE) -> Engine:
    name = canonical(device, also=("auto", "reference"))
    return ReferenceEngine(settings, store) if name == "reference" else NativeEngine(name, settings, store)
