"""Specialisation: each stretch of small ops, with the branches and loops that lie wholly in it, becomes one kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.cpu.specialized import CpuSource
from nnjit.backends.specialized import FORMS, Source
from nnjit.backends.specialized.elementwise import apply_formula, cost_of_formula
from nnjit.compiler.binding import Binding
from nnjit.graph import Node
from nnjit.ops.jumps import End, Enter, Jump, Leave

MOST_COST = 2**14  # of an op, in elements: some microseconds, which is where its kernel begins to share out work
MOST_NODES = 64  # in a function, since Numba's time to compile one grows faster than its length
LEAST_COST, COST_OF_A_CHUNK = 16, 2**20  # of any op; and of a loop's iterations between two returns to the runner


class Stretch(NamedTuple):
    """Nodes that one generated kernel runs. If they are a loop, it runs a chunk of it and sets `has_ended`."""

    nodes: Sequence[Node]
    source: CpuSource
    has_ended: np.ndarray | None = None

    def record(self, program: CpuProgram) -> None:
        if self.has_ended is None:
            program.launch(*self.source.launch())
            return
        program.jump(Enter(repeats=True))
        program.launch(*self.source.launch())
        program.jump(Leave(when=True), self.has_ended)
        program.jump(End())


def specialized(nodes: Sequence[Node], binding: Binding, program: CpuProgram) -> Iterator[Node | Stretch]:
    """The nodes, with a `Stretch` in place of those on the CPU that have loop forms and are small."""
    costs = {node: _cost(node, binding) for node in nodes}
    on_host = (each for each in binding.storage.values() if each.device.kind == "cpu")
    places = {memory.ctypes.data + start: memory for _, memory, start in on_host if memory.size}

    def stretch(own: list[Node]) -> Iterator[Stretch]:
        if own:
            write_nodes(source := CpuSource(program, places), own, binding)
            yield Stretch(own, source)

    def loop(own: Sequence[Node]) -> Stretch:
        source = CpuSource(program, places)
        has_ended = source.owned(program.constant(np.zeros((), bool)))
        iterations = math.ceil(COST_OF_A_CHUNK / sum(max(costs[node], LEAST_COST) for node in own))
        source.line(f"{source.at(has_ended)} = True")
        write_nodes(source, own, binding, loop=f"for _ in range({iterations})")
        with source.block("else"):
            source.line(f"{source.at(has_ended)} = False")
        return Stretch(own, source, has_ended)

    position, waiting = 0, list[Node]()
    while position < len(nodes):
        unit = _small_unit(nodes[position : position + MOST_NODES], costs)
        if not unit or _repeats(unit[0]) or len(waiting) + len(unit) > MOST_NODES:
            yield from stretch(waiting)
            waiting = []
        if not unit:
            yield nodes[position]
        elif _repeats(unit[0]):
            yield loop(unit)
        else:
            waiting += unit
        position += len(unit) or 1
    yield from stretch(waiting)


def write_nodes(source: Source, nodes: Sequence[Node], binding: Binding, loop: str = "while True") -> None:
    """Write nodes that have loop forms, and whole blocks of them. `loop` is the header of each block that repeats."""
    blocks: list[tuple[bool, ExitStack]] = []
    for node in nodes:
        call = binding.call(node)
        if isinstance(node.op, Enter):
            blocks.append((node.op.repeats, ExitStack()))
            if node.op.repeats:
                blocks[-1][1].enter_context(source.block(loop))
        elif isinstance(node.op, Leave):
            (repeats, block), predicate = blocks[-1], source.at(call.inputs[0])
            if repeats:
                with source.block(f"if {'not ' * (not node.op.when)}{predicate}"):
                    source.line("break")
            else:
                block.enter_context(source.block(f"if {'not ' * node.op.when}{predicate}"))
        elif isinstance(node.op, End):
            blocks.pop()[1].close()
        elif any(array.size for array in call.outputs):
            source.line("# " + " ".join(f"{node.scope.layer}: {node.op.name}".removeprefix(": ").split()))
            head = replace(call, outputs=[source.draft_of(call.output)]) if call.epilogue else call
            FORMS[type(call.op)].write(source, head)
            if call.epilogue:
                formula, operands = call.epilogue
                apply_formula(source, formula, call.output.dtype, [head.output, *operands], call.outputs)
            source.end_node()


def _cost(node: Node, binding: Binding) -> float:
    """Infinite for a node that must keep its kernel, as it does if that is a user's."""
    if isinstance(node.op, Jump):
        return 0
    kernel = binding.steps[node].choice.kernel
    if not (kernel and kernel.is_built_in and node.device == "cpu"):
        return math.inf
    call = binding.call(node)
    if type(call.op) not in FORMS or not all(array.size for array in (*call.inputs, *call.outputs)):
        return math.inf
    epilogue = cost_of_formula(call.epilogue.formula, call.output.size) if call.epilogue else 0
    return max(FORMS[type(call.op)].cost(call), epilogue)


def _small_unit(nodes: Sequence[Node], costs: dict[Node, float]) -> Sequence[Node]:
    """The first node or, if it starts a block, the whole block. Empty unless that is small and has no inner loop.

    An inner loop might never end, so it must be able to return to the runner by itself.
    """
    depth = 0
    for count, node in enumerate(nodes, 1):
        is_stray = isinstance(node.op, Leave | End) and not depth
        if is_stray or costs[node] > MOST_COST or (depth and _repeats(node)):
            break
        depth += isinstance(node.op, Enter) - isinstance(node.op, End)
        if not depth:
            return nodes[:count]
    return ()


def _repeats(node: Node) -> bool:
    return isinstance(node.op, Enter) and node.op.repeats
