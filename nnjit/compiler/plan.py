"""A plan: a graph bound to memory, as single-device programs with transfers and all-reduces between them."""

from __future__ import annotations

import importlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from nnjit.backends.device import Array, Device, Program, Settings
from nnjit.backends.devices import open_device
from nnjit.backends.registry import Call, Choice, Epilogue, unfused
from nnjit.compiler.memory import MemoryPlan
from nnjit.compiler.passes.layout import Lowering
from nnjit.compiler.store import Storage
from nnjit.compiler.workspace import Workspace
from nnjit.graph import Constant, Graph, Layout, Node, Ref, Value
from nnjit.ops.collective import AllReduce
from nnjit.ops.elementwise import Update
from nnjit.ops.host import HostCall
from nnjit.ops.index import Lookup
from nnjit.ops.jumps import ASSIGN, Jump, Leave
from nnjit.ops.plumbing import Fused, Transfer
from nnjit.support.interruptions import ctrl_c_delayed
from nnjit.transforms.blocks import overwritten, running_order


class Executable:
    """All that running a plan needs. A run allocates nothing on any device. It serves one caller at a time."""

    programs: list[Program]
    repeat: Callable[[int], None]  # runs it so many times; on a single device Python has no part in that
    _writers: list[tuple[int, Callable[[Array], None]]]  # each with the position of its input
    _readers: list[Callable[[], np.ndarray]]
    _outputs: list[tuple[Device, Array]]
    _kept_alive: list[Array]
    _constant_bytes: int

    @property
    def nbytes(self) -> int:
        return sum(program.nbytes for program in self.programs) + self._constant_bytes

    def __call__(self, *inputs: Array) -> list[np.ndarray]:
        return self.run(inputs)

    def run(self, inputs: Sequence[Array], targets: Sequence[Array] | None = None) -> list[Array]:
        for position, write in self._writers:
            write(inputs[position])
        self.repeat(1)
        if targets is None:
            return [*map(operator.call, self._readers)]
        for (device, output), target in zip(self._outputs, targets, strict=True):
            if isinstance(target, np.ndarray):
                target[...] = output if isinstance(output, np.ndarray) else device.read(output)
            else:
                device.write(target, output)
        return list(targets)

    def stripped(self) -> Executable:
        bare = Executable()
        vars(bare).update({name: getattr(self, name) for name in Executable.__annotations__})
        for program in self.programs:
            program.strip()
        return bare


class Plan(Executable):
    """An executable that also keeps its graph and where each value lies, for profiling, predictors and tests."""

    def __init__(
        self,
        graph: Graph,
        steps: Mapping[Node, Lowering],
        memory: MemoryPlan,
        variables: Mapping[Ref, Storage],
        settings: Settings,
        workspace: Workspace,
    ) -> None:
        self.graph, self.steps, self.memory, self.programs = graph, steps, memory, []
        self._settings, self._workspace = settings, workspace
        self._arenas = {name: workspace.arena(name, size) for name, size in memory.arena_sizes.items()}
        self._storage = self._allocate(variables)
        self._kept_alive = list({id(memory): memory for _, memory, _ in self._storage.values()}.values())
        self._constant_bytes = sum(node.op.array.nbytes for node in graph.nodes if isinstance(node.op, Constant))
        self._working = [n for n in graph.nodes if steps[n].choice.kernel or n.op.on_host or _moves_data(n)]
        written = (memory.owners[value].node.op for node in self._working for value in node.outputs)
        changed = {op for op in written if isinstance(op, Ref)}
        read = (memory.owners[x].node.op for n in self._working if not isinstance(n.op, Lookup) for x in n.inputs)
        self._read_only_bytes = sum(ref.spec.nbytes for ref in {op for op in read if isinstance(op, Ref)} - changed)
        segments = self._segments_of(self._working)
        is_one_program = len(segments) == len(self.programs) == 1
        self.repeat = self.programs[0].run if is_one_program else partial(_repeat, segments, bool(changed))
        self._inputs = list(map(self._bound, graph.inputs))
        self._outputs = list(map(self._bound, graph.outputs))
        self._writers = list(enumerate(device.writer(array) for device, array in self._inputs))
        self._readers = [device.reader(array) for device, array in self._outputs]

    @property
    def ends(self) -> tuple[list[Array], list[Array]]:
        """Where the inputs go and where the outputs appear, for a caller that runs the programs itself."""
        return [array for _, array in self._inputs], [array for _, array in self._outputs]

    def poison(self) -> None:
        """Fill the arenas with bytes that read as NaN, so that a test sees memory that a kernel did not write."""
        for name, arena in self._arenas.items():
            open_device(name).write(arena, np.full(arena.shape, 0xFF, np.uint8))

    def pieces(self) -> dict[Node, Callable[[], None]]:
        """For timing: each node that does work, with a function that runs it alone. `walk` says in which order."""
        working = (node for node in self._working if not isinstance(node.op, Jump))
        return {node: piece for node in working for piece in self._segments_of([node])}

    def walk(self, inputs: Sequence[Array]) -> Iterator[Node]:
        """Write the inputs, and give the nodes of one run on them. Each piece must run before the next is asked for."""
        for position, write in self._writers:
            write(inputs[position])
        predicates = {n.inputs[0]: self._call(n).inputs[0] for n in self._working if isinstance(n.op, Leave)}
        return running_order(self._working, lambda predicate: bool(predicates[predicate]))

    def _segments_of(self, working: list[Node]) -> list[Callable[[], None]]:
        segments: list[Callable[[], None]] = []
        # Jumps are rows of a CPU program. Where there are any, that one program also starts every other segment.
        director: Any = self._program("cpu") if any(n.op.on_host for n in working) else None
        add_segment = director.call_python if director else segments.append
        for device, nodes in itertools.groupby(working, _program_device):
            if device is None:
                for node in nodes:
                    add_segment(self._between_programs(node))
            elif director and device == "cpu":
                self._record(nodes, director)
            else:
                add_segment(self._finished(self._record(nodes, self._program(device))))
        if director:
            segments.append(self._finished(director))
        return segments

    def _program(self, device: str) -> Program:
        program = open_device(device).program(self._settings)
        program.scratch_pool, program.read_only_bytes = self._workspace.scratch[device], self._read_only_bytes
        return program

    def _allocate(self, variables: Mapping[Ref, Storage]) -> dict[Value, Storage]:
        storage = {
            value: Storage(open_device(value.node.device), self._arenas[value.node.device], offset)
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
        return self._storage[self.memory.owners[value]].array(value.spec, layout)

    def _bound(self, value: Value) -> tuple[Device, Array]:
        layouts = dict(zip(value.node.outputs, self.steps[value.node].output_layouts, strict=True))
        return open_device(value.node.device), self._array(value, layouts[value])

    def _record(self, nodes: Iterable[Node], program: Any) -> Program:
        for node in nodes:
            kernel = self.steps[node].choice.kernel
            if isinstance(node.op, Jump):
                program.jump(node.op, *self._call(node).inputs)
            elif isinstance(node.op, HostCall):
                calls_of(program.device).record(program, node.op, *self._host_arrays(node.op, node))
            elif kernel and any(value.spec.size for value in node.outputs):
                kernel.lower(program, self._call(node))
                program.end_node()
        return program

    def _finished(self, program: Program) -> Callable[[], None]:
        program.finish()
        self.programs.append(program)
        return program.run

    def _between_programs(self, node: Node) -> Callable[[], None]:
        if isinstance(node.op, HostCall):
            device = open_device(node.device)
            return partial(calls_of(device).call, device, node.op, *self._host_arrays(node.op, node))
        if isinstance(node.op, AllReduce):
            return self._all_reduce(node.op, node)
        return partial(_copy, *self._bound(node.output), *self._bound(node.inputs[0]))

    def _all_reduce(self, op: AllReduce, node: Node) -> Callable[[], None]:
        """In place, over the stretch of the arena where the sums lie. Most terms are there already."""
        offsets, call, last = self.memory.offsets, self._call(node), node.outputs[-1]
        device, arena, start = self._storage[node.outputs[0]]
        length = (offsets[last] + last.spec.nbytes - start) // last.dtype.itemsize
        add_up = calls_of(device).on_host(device, op.ranks._add_up, device.view(arena, start, (length,), last.dtype))
        copies = [
            partial(device.write, target, source)
            for term, total, source, target in zip(node.inputs, node.outputs, call.inputs, call.outputs, strict=True)
            if offsets.get(self.memory.owners[term]) != offsets[total]
        ]
        return partial(_in_turn, [*copies, add_up]) if copies else add_up

    def _host_arrays(self, op: HostCall, node: Node) -> tuple[Sequence[Array], Sequence[Array]]:
        call = self._call(node)
        return call.inputs[: len(op.signature.arguments)], call.outputs[: len(op.signature.results)]

    def _call(self, node: Node) -> Call:
        _, input_layouts, output_layouts = self.steps[node]
        inputs: Sequence[Array] = list(map(self._array, node.inputs, input_layouts))
        outputs = list(map(self._array, node.outputs, output_layouts))
        op, count = unfused(node)
        epilogue = Epilogue(node.op.epilogue, inputs[count:]) if isinstance(node.op, Fused) else None
        return Call(op, inputs[:count], outputs, [*input_layouts[:count], *output_layouts], epilogue)


def without_idle_assignments(steps: Mapping[Node, Lowering]) -> dict[Node, Lowering]:
    """Drop the kernel of each assignment whose value was already computed in place, in its target."""

    def is_idle(node: Node) -> bool:
        is_assignment = isinstance(node.op, Update) and node.op.formula == ASSIGN
        return is_assignment and overwritten(node.inputs[0]) is node.inputs[1]

    return {node: step._replace(choice=Choice(None, [])) if is_idle(node) else step for node, step in steps.items()}


def _program_device(node: Node) -> str | None:
    """The device in whose program a node is, or None if Python carries it out between programs."""
    is_python_on_a_gpu = isinstance(node.op, HostCall) and node.op.link == "cuda" and not node.op.is_compiled
    return None if is_python_on_a_gpu or _moves_data(node) else node.device


def _moves_data(node: Node) -> bool:
    return isinstance(node.op, Transfer | AllReduce)


def calls_of(device: Device) -> ModuleType:
    return importlib.import_module(f"nnjit.backends.{device.kind}.calls")


def _repeat(segments: Sequence[Callable[[], None]], changes_state: bool, times: int) -> None:
    with ctrl_c_delayed() if changes_state else nullcontext():  # or one device could be a step ahead
        for _ in range(times):
            _in_turn(segments)


def _in_turn(functions: Sequence[Callable[[], None]]) -> None:
    for function in functions:
        function()


def _copy(to_device: Device, target: Array, from_device: Device, source: Array) -> None:
    to_device.write(target, from_device.read(source))
