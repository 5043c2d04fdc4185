"""Placement: a device for every node, and a transfer wherever the device changes."""

from collections.abc import Mapping
from typing import NamedTuple

from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device, own_gpu
from nnjit.backends.registry import choose
from nnjit.compiler.blocks import Copies
from nnjit.compiler.flatten import flatten
from nnjit.errors import DeviceError
from nnjit.graph import Constant, Graph, Layout, Node, Scope, Value, Variable
from nnjit.ops.collective import AllReduce
from nnjit.ops.control import Control
from nnjit.ops.host import Chain, HostCall
from nnjit.ops.plumbing import Transfer


class Location(NamedTuple):
    """Where a variable's array is kept."""

    device: str
    layout: Layout


def needs_kernel(node: Node) -> bool:
    return bool(node.inputs) and not (node.op.is_view or node.op.on_host or isinstance(node.op, Transfer | AllReduce))


class Placer:
    """Turns what nodes ask for (a device, "auto", or nothing) into devices."""

    def __init__(self, default: str, settings: Settings) -> None:
        self.default, self.settings = default, settings
        self.fallbacks: dict[str, None] = {}  # why "auto" did not mean CUDA, and each foreign function's link
        self._auto: str | None = None
        if default != "auto":
            open_device(default)

    def __call__(self, graph: Graph) -> Graph:
        def place(node: Node, inputs: list[Value]) -> tuple[Value, ...]:
            return Node(node.op, inputs, Scope(node.scope.layer, self._device_for(node))).outputs

        return flatten(graph, self._device_for, self.fallbacks).rewrite(place)

    def _device_for(self, node: Node) -> str:
        if node.op.on_host and not (isinstance(node.op, HostCall) and node.op.link == "cuda"):
            return "cpu"
        asked = node.scope.device or self.default
        name = self._best_device() if asked == "auto" else asked
        objection = self._objection(node, name)
        if objection and asked == "auto" and name != "cpu":
            self.fallbacks[f"{node} is on the CPU: {objection}"] = None
            name, objection = "cpu", self._objection(node, "cpu")
        if objection:
            raise DeviceError(f"{node} cannot run on {name}: {objection}.")
        return name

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
        return None if kernel else "; ".join(passed_over)

    def _best_device(self) -> str:
        if self._auto is None:
            try:
                self._auto = open_device(own_gpu()).name
            except DeviceError as error:
                self._auto = "cpu"
                self.fallbacks[f"device='auto' chose the CPU. {error}"] = None
        return self._auto


def insert_transfers(graph: Graph, locations: Mapping[Variable, Location]) -> Graph:
    """Copy each value at most once to each other device that reads it.

    A variable is where it is kept, an input arrives where it is first read, and a constant is simply made again.
    """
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
        if isinstance(node.op, Variable):
            return Node(node.op, (), Scope(node.scope.layer, locations[node.op].device)).outputs
        if not inputs:
            return Node(node.op, (), next(iter(graph.consumers[node.output]), node).scope).outputs
        for position in node.op.overwrites(len(inputs)).values():
            assert inputs[position].node.device == node.device, f"{node} would update a copy"
        return Node(node.op, [on_device(value, node) for value in inputs]).outputs

    return graph.rewrite(rule)
