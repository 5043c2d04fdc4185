"""Specialisation on a GPU: a plan that is small enough becomes a resident step, which is one launch for many runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nnjit.backends.cuda.kernels.elementwise import apply_epilogue
from nnjit.backends.cuda.resident import ResidentProgram, room
from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device
from nnjit.backends.registry import choose
from nnjit.compiler.binding import Binding
from nnjit.compiler.cost import work_of
from nnjit.graph import Node, Ref, Value
from nnjit.ops.feed import Record, TakeBatch

# Past these, one multiprocessor is estimated to take longer than the launches that it would spare.
MOST_MULTIPLY_ADDS, MOST_BYTES_MOVED = 2**21, 2**22
MOST_NODES = 100  # to bound the time that it takes to compile


def objection(binding: Binding, settings: Settings) -> str | None:
    """Why a plan with some work on a GPU cannot be resident, or None."""
    nodes = binding.working
    if len({node.device for node in nodes}) > 1 or not all(binding.steps[node].choice.kernel for node in nodes):
        return "part of it runs on the host or on another device"
    device: Any = open_device(nodes[0].device)
    if device.simulated:
        return "Numba's simulator runs only portable kernels"
    for node in nodes:
        kernel, _ = choose(node, device, replace(settings, one_block=True))
        if not (kernel and kernel.is_built_in):
            return f"{node} has no kernel that one block can run"
    own = _without_the_feed(nodes)  # so that the answer is the same for the step alone, as `explain` has it
    works = list(map(work_of, own))
    for amount, limit, what in (
        (sum(value.spec.nbytes for value in _written(binding, own)), room(device), "bytes of weights and state"),
        (sum(work.flops for work in works) // 2, MOST_MULTIPLY_ADDS, "multiply-adds"),
        (sum(work.nbytes for work in works), MOST_BYTES_MOVED, "bytes read and written"),
        (len(own), MOST_NODES, "ops"),
    ):
        if amount > limit:
            return f"it has {amount:,} {what}, and one block takes {limit:,}"
    return None


def resident_program(binding: Binding, settings: Settings) -> ResidentProgram:
    """The whole plan, recorded. It has no inputs or outputs, and there is no `objection`."""
    device: Any = open_device(binding.working[0].device)
    records = [node for node in binding.working if isinstance(node.op, Record)]
    others = [node for node in binding.working if node not in records]
    state, logs = ([binding.bound(value)[1] for value in _written(binding, nodes)] for nodes in (others, records))
    program = ResidentProgram(device, settings, binding.arenas.get(device.name, device.allocate(0)), state, logs)
    for node in binding.working:
        (kernel, _), call = choose(node, device, program.settings), binding.call(node)
        assert kernel
        if any(array.size for array in call.outputs):
            apart = call.epilogue if call.epilogue and not kernel.fuses else None
            kernel.lower(program, replace(call, epilogue=None) if apart else call)
            if apart:
                apply_epilogue(program, apart, call.output)
            program.end_node()
    return program


def _without_the_feed(nodes: Sequence[Node]) -> list[Node]:
    """All but those that fetch a batch, log a result or count the steps of a chunk."""
    counters = {node.inputs[-1] for node in nodes if isinstance(node.op, TakeBatch)}
    return [node for node in nodes if not (isinstance(node.op, Record) or node.inputs[-1] in counters)]


def _written(binding: Binding, nodes: Sequence[Node]) -> list[Value]:
    """A value for each variable that these nodes write."""
    owners = (binding.memory.owners[value] for node in nodes for value in node.outputs)
    return list({owner.node.op: owner for owner in owners if isinstance(owner.node.op, Ref)}.values())
