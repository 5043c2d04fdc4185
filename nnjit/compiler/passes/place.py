"""Placement: a device for every node, and a transfer wherever the device changes."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device, own_gpu, warn_of_unused_gpu
from nnjit.backends.registry import choose, needs_kernel
from nnjit.compiler.estimate import Estimate
from nnjit.compiler.passes.flatten import flatten
from nnjit.errors import DeviceError
from nnjit.graph import Constant, Graph, Layout, Node, Ref, Scope, Value
from nnjit.ops.control import Control
from nnjit.ops.host import Chain, HostCall
from nnjit.ops.plumbing import Transfer
from nnjit.ops.recurrent import Recurrent
from nnjit.transforms.blocks import Copies
from nnjit.transforms.decompose import decomposition, has_decomposition, inline, narrowed, runs_decomposed


class Location(NamedTuple):
    """Where a variable's array is kept."""

    device: str
    layout: Layout


class AutoDevices(NamedTuple):
    """The device that "auto" chose for each layer of a graph."""

    layers: Mapping[str, str]
    elsewhere: str  # for what belongs to none of them

    def __call__(self, layer: str) -> str:
        return self.layers.get(layer, self.elsewhere)


ONLY_THE_CPU = AutoDevices({}, "cpu")


class Placer:
    """Turns what nodes ask for (a device, "auto", or nothing) into devices."""

    def __init__(self, default: str, settings: Settings) -> None:
        self.default, self.settings = default, settings
        self.notes: dict[str, None] = {}  # for `explain`: what kept "auto" from a GPU, foreign links, decompositions
        self.kept: AutoDevices | None = None  # for graphs that share weights. Without it, each graph gets its own.
        self.prefers_decomposition: Callable[[Node], bool] = partial(_is_one_specialized_step, settings)
        if default != "auto":
            open_device(default)

    def __call__(self, graph: Graph) -> Graph:
        """The graph, flat and with a device on every node. What no kernel takes is replaced by its decomposition."""
        return self._placed(graph, self.kept or self.choose(graph))

    def _placed(self, graph: Graph, choice: AutoDevices) -> Graph:
        device_for = partial(self._device_for, choice)

        def place(node: Node, inputs: list[Value]) -> tuple[Value, ...]:
            return Node(node.op, inputs, Scope(node.scope.layer, device_for(node)), like=node).outputs

        def decomposed(node: Node, read: Sequence[int]) -> Graph | None:
            if self.prefers_decomposition(node):
                return self._placed(narrowed(decomposition(node), read), choice)
            if not runs_decomposed(node, device := open_device(node.device), self.settings):
                return None
            reasons = "; ".join(choose(node, device, self.settings).passed_over)
            self.notes[f"{node} runs as its decomposition on {node.device}: {reasons}."] = None
            return self._placed(narrowed(decomposition(node), read), choice)

        return inline(flatten(graph, device_for, self.notes).rewrite(place), decomposed)

    def has_choice(self, graph: Graph) -> bool:
        """Whether some of the graph is left to "auto", and there is a GPU for it. The simulator does not count."""
        is_asked = self.default == "auto" or any(node.scope.device == "auto" for node in graph.all_nodes())
        return is_asked and self._gpu is not None and not self._gpu.simulated

    def estimate(self, graph: Graph, training: bool = False) -> Estimate:
        """The time of each layer on each device. The graph must be one that `has_choice`."""
        return Estimate(graph, self._settled, (open_device("cpu"), self._gpu), self.settings, training)

    def choose(self, graph: Graph, training: bool = False) -> AutoDevices:
        """The devices that are estimated to be fastest for one run of `graph`, or for training it."""
        if not (graph.nodes and self.has_choice(graph)):
            return ONLY_THE_CPU
        estimate = self.estimate(graph, training)
        layers = estimate.fastest()
        on_gpu = [layer for layer, device in layers.items() if device != "cpu"]
        if on_gpu and not self._has_room(sum(estimate.nbytes[layer] for layer in on_gpu)):
            return ONLY_THE_CPU
        last = graph.outputs[0].node if graph.outputs else graph.nodes[-1]
        return AutoDevices(layers, layers.get(last.scope.layer) or self._settled(last, last.scope.device) or "cpu")

    @property
    def _gpu(self) -> Any:
        """The GPU that "auto" may use, or None. A forked process cannot even ask about one that its parent opened."""
        gpu, process = self._opened
        return gpu if process == os.getpid() else None

    @cached_property
    def _opened(self) -> tuple[Any, int]:
        try:
            return own_gpu(), os.getpid()
        except DeviceError as error:
            self.notes[f"device='auto' chose the CPU. {error}"] = None
            return None, os.getpid()

    def _has_room(self, nbytes: int) -> bool:
        try:
            if nbytes <= self._gpu.free_bytes():
                return True
            reason = f"{self._gpu} has too little free memory for these weights and their state: {nbytes:,} bytes."
        except DeviceError as error:  # another process has all of it
            reason = f"{self._gpu} would not start: {error}."
        self.notes[f"device='auto' chose the CPU. {reason}"] = None
        warn_of_unused_gpu(reason)
        return False

    def _device_for(self, choice: AutoDevices, node: Node) -> str:
        name = self._settled(node, node.scope.device) or choice(node.scope.layer)
        if objection := self._objection(node, name):
            raise DeviceError(f"{node} cannot run on {name}: {objection}.")
        return name

    def _settled(self, node: Node, asked: str | None) -> str | None:
        """The node's device, unless both would do and "auto" may choose."""
        if node.op.on_host and not (isinstance(node.op, HostCall) and node.op.link == "cuda"):
            return "cpu"
        if (name := asked or self.default) != "auto":
            return name
        if self._gpu is None:
            return "cpu"
        if objection := self._objection(node, self._gpu.name):
            self.notes[f"{node} is on the CPU: {objection}"] = None
            return "cpu"
        # There is no telling what a foreign function costs, but its author thought it worth a kernel.
        has_own_kernel = isinstance(node.op, Chain) and "cuda" in node.op.function.links
        return self._gpu.name if has_own_kernel or self._objection(node, "cpu") else None

    def _objection(self, node: Node, name: str) -> str | None:
        try:
            device = open_device(name)
        except DeviceError as error:
            raise DeviceError(f"Layer '{node.scope.layer}' asks for {name!r}. {error}") from None
        if isinstance(node.op, Chain):
            return node.op.objection(device.kind)
        if not needs_kernel(node) or isinstance(node.op, Control):
            return None
        kernel, passed_over = choose(node, device, self.settings)
        if kernel:
            return None
        if has_decomposition(node.op):
            parts = (part for part in decomposition(node, name).all_nodes() if not part.op.on_host)
            objections = [f"in its decomposition, {why}" for part in parts if (why := self._objection(part, name))]
            if not objections:
                return None
            passed_over.append(objections[0])
        return "; ".join(passed_over)


def _is_one_specialized_step(settings: Settings, node: Node) -> bool:
    """Whether it is a single step of a recurrent layer, whose parts all have loop forms."""
    is_specialized = settings.specialize and node.device == "cpu" and isinstance(node.op, Recurrent)
    return is_specialized and node.inputs[0].shape[1] == 1


def insert_transfers(graph: Graph, locations: Mapping[Ref, Location]) -> Graph:
    """Copy each value at most once to each other device that reads it.

    A variable is where it is kept, an input arrives where it is first read, and a constant is simply made again.
    """
    homes = {locations[node.op].device for node in graph.nodes if isinstance(node.op, Ref)}
    if homes | {node.device for node in graph.nodes} == {"cpu"}:
        return graph
    copies = Copies[tuple[Value, str]]()

    def on_device(value: Value, reader: Node) -> Value:
        if value.node.device == reader.device:
            return value
        if (value, reader.device) not in copies:
            source = value.node.op
            copies[value, reader.device] = source() if isinstance(source, Constant) else Transfer()(value)
        return copies[value, reader.device]

    def rule(node: Node, inputs: list[Value]) -> tuple[Value, ...]:
        copies.reach(node)
        if isinstance(node.op, Ref):
            return Node(node.op, (), Scope(node.scope.layer, locations[node.op].device)).outputs
        if not inputs:
            return Node(node.op, (), next(iter(graph.consumers[node.output]), node).scope).outputs
        return Node(node.op, [on_device(value, node) for value in inputs]).outputs

    return graph.rewrite(rule)
