"""A scheduled graph with an array for each of its values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nnjit.backends.device import Array, Device
from nnjit.backends.devices import open_device
from nnjit.backends.registry import Call, Epilogue, unfused
from nnjit.compiler.memory import MemoryPlan
from nnjit.compiler.passes.layout import Lowering
from nnjit.compiler.store import Storage
from nnjit.compiler.workspace import Workspace
from nnjit.graph import Constant, Graph, Layout, Node, Ref, Value
from nnjit.ops.collective import AllReduce
from nnjit.ops.plumbing import Fused, Transfer


class Binding:
    """Where each value lies. `working` has the nodes that do anything when the graph runs."""

    def __init__(
        self,
        graph: Graph,
        steps: Mapping[Node, Lowering],
        memory: MemoryPlan,
        variables: Mapping[Ref, Storage],
        workspace: Workspace,
    ) -> None:
        self.graph, self.steps, self.memory = graph, steps, memory
        self.arenas = {name: workspace.arena(name, size) for name, size in memory.arena_sizes.items()}
        self.storage = self._allocate(variables)
        self.working = [n for n in graph.nodes if steps[n].choice.kernel or n.op.on_host or moves_data(n)]

    def call(self, node: Node) -> Call:
        _, input_layouts, output_layouts = self.steps[node]
        inputs: Sequence[Array] = list(map(self._array, node.inputs, input_layouts))
        outputs = list(map(self._array, node.outputs, output_layouts))
        op, count = unfused(node)
        epilogue = Epilogue(node.op.epilogue, inputs[count:]) if isinstance(node.op, Fused) else None
        return Call(op, inputs[:count], outputs, [*input_layouts[:count], *output_layouts], epilogue)

    def bound(self, value: Value) -> tuple[Device, Array]:
        layouts = dict(zip(value.node.outputs, self.steps[value.node].output_layouts, strict=True))
        return open_device(value.node.device), self._array(value, layouts[value])

    def _allocate(self, variables: Mapping[Ref, Storage]) -> dict[Value, Storage]:
        storage = {
            value: Storage(open_device(value.node.device), self.arenas[value.node.device], offset)
            for value, offset in self.memory.offsets.items()
        }
        for node in self.graph.nodes:
            if isinstance(node.op, Ref):
                storage[node.output] = variables[node.op]
            elif isinstance(node.op, Constant):
                device, [layout] = open_device(node.device), self.steps[node].output_layouts
                storage[node.output] = Storage(device, device.allocate(node.op.array.nbytes))
                device.write(storage[node.output].array(node.output.spec, layout), node.op.array)
        return storage

    def _array(self, value: Value, layout: Layout) -> Array:
        return self.storage[self.memory.owners[value]].array(value.spec, layout)


def moves_data(node: Node) -> bool:
    return isinstance(node.op, Transfer | AllReduce)
