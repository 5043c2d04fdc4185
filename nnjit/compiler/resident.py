"""Specialisation on a GPU: a plan that is small enough becomes a resident step, which is one launch for many runs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from nnjit.backends.cuda.kernels.elementwise import apply_formula
from nnjit.backends.cuda.resident import ResidentProgram, room
from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device
from nnjit.backends.registry import choose
from nnjit.compiler.binding import Binding
from nnjit.compiler.cost import work_of
from nnjit.graph import Ref, Value
from nnjit.ops.feed import Record, TakeBatch

# Past these, one multiprocessor is estimated to take longer than the launches that it would spare.
MOST_MULTIPLY_ADDS, MOST_BYTES_MOVED = 2**21, 2**22
MOST_NODES = 100  # which take about half a minute to compile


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
    works = [work_of(node) for node in nodes if not isinstance(node.op, TakeBatch | Record)]
    for amount, limit, what in (
        (sum(value.spec.nbytes for value in _changed(binding, logs=False)), room(device), "bytes of weights and state"),
        (sum(work.flops for work in works) // 2, MOST_MULTIPLY_ADDS, "multiply-adds"),
        (sum(work.nbytes for work in works), MOST_BYTES_MOVED, "bytes read and written"),
        (len(nodes), MOST_NODES, "ops"),
    ):
        if amount > limit:
            return f"it has {amount:,} {what}, and one block takes {limit:,}"
    return None


def resident_program(binding: Binding, settings: Settings) -> ResidentProgram:
    """The whole plan, recorded. It has no inputs or outputs, and there is no `objection`."""
    device: Any = open_device(binding.working[0].device)
    changed = [binding.bound(value)[1] for logs in (False, True) for value in _changed(binding, logs)]
    program = ResidentProgram(device, settings, binding.arenas.get(device.name, device.allocate(0)), changed)
    for node in binding.working:
        (kernel, _), call = choose(node, device, program.settings), binding.call(node)
        assert kernel
        if any(array.size for array in call.outputs):
            apart = call.epilogue if call.epilogue and not kernel.fuses else None
            kernel.lower(program, replace(call, epilogue=None) if apart else call)
            if apart:
                apply_formula(program, apart.formula, call.output.dtype, [call.output, *apart.operands], call.outputs)
            program.end_node()
    return program


def _changed(binding: Binding, logs: bool) -> list[Value]:
    """A value for each variable that the plan writes: either the logs of its results, or the others."""
    written = (value for node in binding.working if isinstance(node.op, Record) == logs for value in node.outputs)
    owners = map(binding.memory.owners.__getitem__, written)
    return list({owner.node.op: owner for owner in owners if isinstance(owner.node.op, Ref)}.values())
