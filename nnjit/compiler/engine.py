"""An engine keeps variables, and turns graphs over them into something that runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from nnjit.backends import host_memory
from nnjit.backends.device import Array, Settings
from nnjit.backends.devices import canonical, open_device
from nnjit.backends.layouts import natural
from nnjit.backends.reference import interpret, widened
from nnjit.compiler.effects import version_variables
from nnjit.compiler.flatten import flatten
from nnjit.compiler.fold import fold_constants
from nnjit.compiler.fuse import fuse_epilogues
from nnjit.compiler.layout import Step, lay_out, preferred_location
from nnjit.compiler.memory import plan_memory
from nnjit.compiler.merge import merge_in_loops
from nnjit.compiler.place import Location, Placer, insert_transfers
from nnjit.compiler.plan import Plan, calls_of
from nnjit.compiler.simplify import sum_before_unpooling
from nnjit.compiler.storage import Storage
from nnjit.graph import Graph, Layout, Node, Scope, Value, Variable
from nnjit.interruptions import ctrl_c_delayed, delays_fork
from nnjit.ops.host import Chain


class Runnable(Protocol):
    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]: ...

    def repeat(self, times: int) -> None: ...


class Engine(ABC):
    """A variable's array is freed once nothing refers to the variable."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.locations: WeakKeyDictionary[Variable, Location] = WeakKeyDictionary()

    @abstractmethod
    def place(self, graph: Graph) -> Graph:
        """The graph, flat and with a device on every node. Raises `DeviceError` if a node has nowhere to run."""

    def best_location(self, variable: Value, placed: Graph) -> Location:
        return Location(variable.node.device, natural(variable.ndim))

    def create(self, variable: Variable, location: Location, contents: ArrayLike | None = 0) -> None:
        """Give `variable` an array. With None for `contents`, it must be written before it is read."""
        self.locations[variable] = location
        self._allocate(variable)
        if contents is not None:
            self.write(variable, np.broadcast_to(contents, variable.spec.shape))

    @abstractmethod
    def _allocate(self, variable: Variable) -> None: ...

    @abstractmethod
    def read(self, variable: Variable, rows: int | None = None) -> np.ndarray:
        """A copy in the public layout: of the whole array, or of the first `rows` of a row-major one."""

    @abstractmethod
    def write(self, variable: Variable, contents: np.ndarray, first_row: int | None = None) -> None:
        """Replace the whole array, or in a row-major one as many rows as are given, from `first_row`."""

    def edit(self, variable: Variable, layout: Layout, change: Callable[[np.ndarray], None]) -> None:
        """Let `change` work in place on a vector of the elements, in the order of `layout`."""
        stored = np.array(self.read(variable).transpose(layout), order="C")
        change(stored.reshape(-1))
        self.write(variable, stored.transpose(np.argsort(layout).tolist()))

    @abstractmethod
    def plan(self, graph: Graph) -> Runnable:
        """Ready a graph whose batch size is bound."""


class NativeEngine(Engine):
    def __init__(self, device: str, settings: Settings) -> None:
        super().__init__(settings)
        self.placer = Placer(device, settings)
        self.storage: WeakKeyDictionary[Variable, Storage] = WeakKeyDictionary()
        self._arrays: WeakKeyDictionary[Variable, Array] = WeakKeyDictionary()  # a view costs more than a small read

    def place(self, graph: Graph) -> Graph:
        return self.placer(graph)

    def best_location(self, variable: Value, placed: Graph) -> Location:
        return preferred_location(variable, placed, self.settings)

    def _allocate(self, variable: Variable) -> None:
        device = open_device(self.locations[variable].device)
        self.storage[variable] = Storage(device, device.allocate(variable.spec.nbytes))
        self._arrays.pop(variable, None)

    def borrow(self, variable: Variable, device: str, array: Array) -> None:
        """Let `variable` be a C-contiguous array that is on the device already, with no copy."""
        self.locations[variable] = Location(device, natural(variable.spec.ndim))
        self.storage[variable] = Storage(open_device(device), array.reshape(-1).view(np.uint8))
        self._arrays.pop(variable, None)

    def _array(self, variable: Variable) -> Array:
        if (array := self._arrays.get(variable)) is None:
            array = self._arrays[variable] = self.storage[variable].array(
                variable.spec, self.locations[variable].layout
            )
        return array

    def read(self, variable: Variable, rows: int | None = None) -> np.ndarray:
        array = self._array(variable)
        return self.storage[variable].device.read(array if rows is None else array[:rows])

    def write(self, variable: Variable, contents: np.ndarray, first_row: int | None = None) -> None:
        target = self._array(variable)
        if first_row is not None:
            target = target[first_row : first_row + len(contents)]
        self.storage[variable].device.write(target, np.asarray(contents, variable.spec.dtype))

    def edit(self, variable: Variable, layout: Layout, change: Callable[[np.ndarray], None]) -> None:
        if layout != self.locations[variable].layout:
            super().edit(variable, layout, change)
            return
        device = self.storage[variable].device
        calls_of(device).on_host(device, change, self._array(variable).transpose(layout).reshape(-1))()

    def schedule(self, graph: Graph) -> tuple[Graph, dict[Node, Step]]:
        """Every pass that maps a graph to a graph."""
        graph = version_variables(sum_before_unpooling(self.place(graph)))
        graph = fuse_epilogues(merge_in_loops(fold_constants(graph)), self.settings)
        return lay_out(insert_transfers(graph, self.locations), self.locations, self.settings)

    @delays_fork
    def plan(self, graph: Graph, reuse_memory: bool = True) -> Plan:
        graph, steps = self.schedule(graph)
        return Plan(graph, steps, plan_memory(graph, reuse_memory), self.storage, self.settings)


class ReferenceEngine(Engine):
    """Runs the ops' NumPy definitions in float64, whatever devices the graph names."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.arrays: WeakKeyDictionary[Variable, np.ndarray] = WeakKeyDictionary()

    def place(self, graph: Graph) -> Graph:
        graph = flatten(graph, _reference_link, {})
        return graph.rewrite(lambda node, inputs: Node(node.op, inputs, Scope(node.scope.layer, "reference")).outputs)

    def _allocate(self, variable: Variable) -> None:
        self.arrays[variable] = widened(np.zeros(variable.spec.shape, variable.spec.dtype))

    def read(self, variable: Variable, rows: int | None = None) -> np.ndarray:
        return self.arrays[variable][... if rows is None else slice(rows)].copy()

    def write(self, variable: Variable, contents: np.ndarray, first_row: int | None = None) -> None:
        self.arrays[variable][... if first_row is None else slice(first_row, first_row + len(contents))] = contents

    def plan(self, graph: Graph) -> Runnable:
        computed = (node for node in graph.nodes if node.inputs and not (node.op.graphs or node.op.is_view))
        host_memory.require(sum(8 * value.spec.size for node in computed for value in node.outputs), "One batch")
        return Interpreted(graph, self.arrays)


def _reference_link(node: Node) -> str:
    return "cpu" if isinstance(node.op, Chain) and not node.op.fallback else "reference"


class Interpreted:
    def __init__(self, graph: Graph, variables: WeakKeyDictionary[Variable, np.ndarray]) -> None:
        self.graph, self.variables = graph, variables

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        with ctrl_c_delayed() if self.graph.effects and self.variables else nullcontext():
            return interpret(self.graph, inputs, self.variables)

    def repeat(self, times: int) -> None:
        for _ in range(times):
            self()


def new_engine(device: str, settings: Settings) -> Engine:
    name = canonical(device, also=("auto", "reference"))
    return ReferenceEngine(settings) if name == "reference" else NativeEngine(name, settings)
