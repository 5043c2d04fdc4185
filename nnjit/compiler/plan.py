"""A plan: a graph bound to memory, as single-device programs with transfers and all-reduces between them."""

from __future__ import annotations

import importlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from nnjit.backends.device import Array, Device, Program, Settings
from nnjit.backends.devices import open_device
from nnjit.backends.registry import Choice
from nnjit.compiler.binding import Binding, moves_data
from nnjit.compiler.memory import MemoryPlan
from nnjit.compiler.passes.layout import Lowering
from nnjit.compiler.store import Changes, Storage
from nnjit.compiler.workspace import Workspace
from nnjit.graph import Constant, Graph, Node, Ref
from nnjit.ops.collective import AllReduce
from nnjit.ops.elementwise import Update
from nnjit.ops.host import HostCall
from nnjit.ops.index import Lookup
from nnjit.ops.jumps import ASSIGN, Jump, Leave
from nnjit.support.first_use import undisturbed
from nnjit.support.interruptions import ctrl_c_delayed
from nnjit.transforms.blocks import overwritten, running_order

if TYPE_CHECKING:
    from nnjit.compiler.specialize import Stretch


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


class Plan(Executable, Binding):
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
        super().__init__(graph, steps, memory, variables, workspace)
        self._settings, self._workspace, self.programs = settings, workspace, []
        self._kept_alive = list({id(memory): memory for _, memory, _ in self.storage.values()}.values())
        self._constant_bytes = sum(node.op.array.nbytes for node in graph.nodes if isinstance(node.op, Constant))
        written = (memory.owners[value].node.op for node in self.working for value in node.outputs)
        changed = {op for op in written if isinstance(op, Ref)}
        read = (memory.owners[x].node.op for n in self.working if not isinstance(n.op, Lookup) for x in n.inputs)
        self._read_only_bytes = sum(ref.spec.nbytes for ref in {op for op in read if isinstance(op, Ref)} - changed)
        steady = {node.op for node in graph.nodes if isinstance(node.op, Ref)} - changed if settings.prepared else ()
        self._steady_weights = [variables[ref].memory[variables[ref].offset :] for ref in steady]
        self._runs_unattended = not (graph.inputs or graph.outputs)
        if (
            self._runs_unattended
            and settings.specialize
            and uses_gpu(self)
            and not resident().objection(self, settings)
        ):
            segments = [self._finished(resident().resident_program(self, settings))]
        else:
            segments = self._segments_of(self.working, settings.specialize)
        is_one_program = len(segments) == len(self.programs) == 1
        self.repeat = self.programs[0].run if is_one_program else partial(_repeat, segments, bool(changed))
        self.changes = Changes.of(changed)
        for changes in self.changes:
            self.repeat = partial(_noting, changes, self.repeat)
        self._inputs = list(map(self.bound, graph.inputs))
        self._outputs = list(map(self.bound, graph.outputs))
        self._writers = list(enumerate(device.writer(array) for device, array in self._inputs))
        self._readers = [device.reader(array) for device, array in self._outputs]

    @property
    def ends(self) -> tuple[list[Array], list[Array]]:
        """Where the inputs go and where the outputs appear, for a caller that runs the programs itself."""
        return [array for _, array in self._inputs], [array for _, array in self._outputs]

    def poison(self) -> None:
        """Fill the arenas with bytes that read as NaN, so that a test sees memory that a kernel did not write."""
        for name, arena in self.arenas.items():
            open_device(name).write(arena, np.full(arena.shape, 0xFF, np.uint8))

    def pieces(self) -> dict[Node, Callable[[], None]]:
        """For timing: each node that does work, with a function that runs its kernel. `walk` gives the order."""
        working = (node for node in self.working if not isinstance(node.op, Jump))
        return {node: piece for node in working for piece in self._segments_of([node])}

    def walk(self, inputs: Sequence[Array]) -> Iterator[Node]:
        """Write the inputs, and give the nodes of one run on them. Each piece must run before the next is asked for."""
        for position, write in self._writers:
            write(inputs[position])
        predicates = {n.inputs[0]: self.call(n).inputs[0] for n in self.working if isinstance(n.op, Leave)}
        return running_order(self.working, lambda predicate: bool(predicates[predicate]))

    def _segments_of(self, working: list[Node], specialize: bool = False) -> list[Callable[[], None]]:
        segments: list[Callable[[], None]] = []
        # Jumps are rows of a CPU program. Where there are any, that one program also starts every other segment.
        director: Any = self._program("cpu") if any(n.op.on_host for n in working) else None
        add_segment = director.call_python if director else segments.append
        for device, nodes in itertools.groupby(working, _program_device):
            if device is None:
                for node in nodes:
                    add_segment(self._between_programs(node))
            elif director and device == "cpu":
                self._record(nodes, director, specialize)
            else:
                add_segment(self._finished(self._record(nodes, self._program(device), specialize)))
        if director:
            segments.append(self._finished(director))
        return segments

    def _program(self, device: str) -> Program:
        program = open_device(device).program(self._settings)
        program.scratch_pool, program.read_only_bytes = self._workspace.scratch[device], self._read_only_bytes
        program.steady_weights, program.runs_unattended = self._steady_weights, self._runs_unattended
        return program

    def _record(self, nodes: Iterable[Node], program: Any, specialize: bool) -> Program:
        for node in specialized(list(nodes), self, program) if specialize and program.device.kind == "cpu" else nodes:
            if not isinstance(node, Node):
                node.record(program)
                continue
            kernel = self.steps[node].choice.kernel
            if isinstance(node.op, Jump):
                program.jump(node.op, *self.call(node).inputs)
            elif isinstance(node.op, HostCall):
                calls_of(program.device).record(program, node.op, *self._host_arrays(node.op, node))
            elif kernel and any(value.spec.size for value in node.outputs):
                kernel.lower(program, self.call(node))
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
        return partial(_copy, *self.bound(node.output), *self.bound(node.inputs[0]))

    def _all_reduce(self, op: AllReduce, node: Node) -> Callable[[], None]:
        """In place, over the stretch of the arena where the sums lie. Most terms are there already."""
        offsets, call, last = self.memory.offsets, self.call(node), node.outputs[-1]
        device, arena, start = self.storage[node.outputs[0]]
        length = (offsets[last] + last.spec.nbytes - start) // last.dtype.itemsize
        add_up = calls_of(device).on_host(device, op.ranks._add_up, device.view(arena, start, (length,), last.dtype))
        copies = [
            partial(device.write, target, source)
            for term, total, source, target in zip(node.inputs, node.outputs, call.inputs, call.outputs, strict=True)
            if offsets.get(self.memory.owners[term]) != offsets[total]
        ]
        return partial(_in_turn, [*copies, add_up]) if copies else add_up

    def _host_arrays(self, op: HostCall, node: Node) -> tuple[Sequence[Array], Sequence[Array]]:
        call = self.call(node)
        return call.inputs[: len(op.signature.arguments)], call.outputs[: len(op.signature.results)]


def without_idle_assignments(steps: Mapping[Node, Lowering]) -> dict[Node, Lowering]:
    """Drop the kernel of each assignment whose value was already computed in place, in its target."""

    def is_idle(node: Node) -> bool:
        is_assignment = isinstance(node.op, Update) and node.op.formula == ASSIGN
        return is_assignment and overwritten(node.inputs[0]) is node.inputs[1]

    return {node: step._replace(choice=Choice(None, [])) if is_idle(node) else step for node, step in steps.items()}


def _program_device(node: Node) -> str | None:
    """The device in whose program a node is, or None if Python carries it out between programs."""
    is_python_on_a_gpu = isinstance(node.op, HostCall) and node.op.link == "cuda" and not node.op.is_compiled
    return None if is_python_on_a_gpu or moves_data(node) else node.device


def specialized(nodes: Sequence[Node], binding: Binding, program: Any) -> Iterator[Node | Stretch]:
    with undisturbed():
        from nnjit.compiler import specialize  # it loads Numba
    return specialize.specialized(nodes, binding, program)


def uses_gpu(binding: Binding) -> bool:
    return any(node.device != "cpu" for node in binding.working)


def resident() -> ModuleType:
    with undisturbed():
        return importlib.import_module("nnjit.compiler.resident")  # it loads numba-cuda


def calls_of(device: Device) -> ModuleType:
    return importlib.import_module(f"nnjit.backends.{device.kind}.calls")


def _repeat(segments: Sequence[Callable[[], None]], changes_state: bool, times: int) -> None:
    with ctrl_c_delayed() if changes_state else nullcontext():  # or one device could be a step ahead
        for _ in range(times):
            _in_turn(segments)


def _noting(changes: Changes, repeat: Callable[[int], None], times: int) -> None:
    try:
        repeat(times)
    finally:
        changes.note()


def _in_turn(functions: Sequence[Callable[[], None]]) -> None:
    for function in functions:
        function()


def _copy(to_device: Device, target: Array, from_device: Device, source: Array) -> None:
    to_device.write(target, from_device.read(source))
