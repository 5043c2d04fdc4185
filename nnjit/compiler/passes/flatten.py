"""Branches and loops become blocks, jumps and slots in one flat graph, which the later passes can work on.

cond                          loop
----                          ----
enter                         state = first state; iteration = 0
  leave unless predicate      enter, repeating
  results = if_true()           leave unless iteration < limit
end                             leave unless test(state)
enter                           state, stacks[iteration] = body(state, sequences[iteration])
  leave if predicate            iteration += 1
  results = if_false()        end
end
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from nnjit.compiler.passes.gate_scatters import gate_scatters
from nnjit.compiler.passes.in_place import with_copies
from nnjit.graph import Constant, Graph, Input, Node, Value, constant, scope
from nnjit.graph.trace import TRACE, tracing
from nnjit.ops.control import NO_LIMIT, Cond, Control, Loop
from nnjit.ops.elementwise import IDENTITY, Map, Update, elementwise, update
from nnjit.ops.feed import Record
from nnjit.ops.host import Chain
from nnjit.ops.index import Take
from nnjit.ops.jumps import ASSIGN, End, Enter, Jump, Leave, Slot
from nnjit.transforms.blocks import overwritten, owner


def flatten(graph: Graph, device_for: Callable[[Node], str], notes: dict[str, None]) -> Graph:
    """Turn branches and loops into jumps, and each foreign function into its device's link, as `notes` records."""
    if not any(isinstance(node.op, Control) for node in graph.nodes):
        return graph
    flattener = Flattener(device_for, notes)
    with tracing() as trace:
        new = graph.replay(flattener.rule)
    outputs = [new[value] for value in graph.outputs]
    updates = [new[node.outputs[0]].node for node in graph.effects if not node.op.impure]
    effects = [*updates, *(node for node in trace.effects if not isinstance(node.op, Jump))]
    needed = flattener.needed([*effects, *(value.node for value in outputs)])
    return Graph(map(new.__getitem__, graph.inputs), outputs, [node for node in needed if node.has_effect])


class Flattener:
    def __init__(self, device_for: Callable[[Node], str], notes: dict[str, None]) -> None:
        self.device_for, self.notes = device_for, notes
        self._needs: defaultdict[Node, list[Node]] = defaultdict(list)  # besides its inputs: writers, and jumps
        self._entered: list[Node] = []

    def rule(self, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        match node.op:
            case Cond():
                return self._cond(node.op, node, inputs)
            case Loop():
                return self._loop(node.op, node, inputs)
            case Chain():
                return self._chain(node.op, node, inputs)
        return None

    def needed(self, roots: list[Node]) -> set[Node]:
        """The nodes to keep: a write only if its slot is kept, and a block only for a write or an effect inside it."""
        found, pending = set(roots), list(roots)
        while pending:
            node = pending.pop()
            more = {*(value.node for value in node.inputs), *self._needs[node]} - found
            found |= more
            pending += more
        return found

    def _inline(self, graph: Graph, arguments: Sequence[Value], writable: slice = slice(0)) -> list[Value]:
        graph = gate_scatters(graph)
        graph = with_copies(graph, set(graph.inputs[writable]))
        given = {value.node: [argument] for value, argument in zip(graph.inputs, arguments, strict=True)}
        new = graph.replay(lambda node, inputs: given[node] if isinstance(node.op, Input) else self.rule(node, inputs))
        return [new[value] for value in graph.outputs]

    @contextmanager
    def _block(self, repeats: bool) -> Iterator[None]:
        trace = TRACE.get()
        assert trace is not None
        before, enter = len(trace.effects), Node(Enter(repeats), ())
        self._needs[enter] += self._entered[-1:]
        self._entered.append(enter)
        yield
        self._needs[self._entered.pop()].append(Node(End(), ()))
        for node in trace.effects[before:]:
            if not isinstance(node.op, Jump):
                self._needs[node].append(enter)

    def _leave(self, predicate: Value, when: bool) -> None:
        self._needs[self._entered[-1]].append(Node(Leave(when), [predicate]))

    def _written(self, slot: Value, write: Node) -> None:
        self._needs[slot.node].append(write)
        self._needs[write] += self._entered[-1:]

    def _assign(self, slot: Value, value: Value) -> None:
        self._written(slot, Node(Update(ASSIGN, slot.dtype, 0), [value, slot]))

    def _slot(self, first: Value) -> Value:
        slot = Slot(first.spec)()
        self._assign(slot, first)
        return slot

    def _cond(self, op: Cond, node: Node, inputs: list[Value]) -> list[Value]:
        predicate, *captured = inputs
        results = [Slot(value.spec)() for value in op.if_true.outputs]
        for graph, is_first in zip(op.graphs, (True, False), strict=True):
            with self._block(repeats=False):
                self._leave(predicate, when=not is_first)
                for slot, old, new in zip(results, graph.outputs, self._inline(graph, captured), strict=True):
                    if not isinstance(old.node.op, Slot):  # which stands for a residual of the other branch
                        self._assign(slot, new)
        return [predicate, *results]

    def _loop(self, op: Loop, node: Node, inputs: list[Value]) -> list[Value]:
        limit, first_state, sequences, captured = op.split(inputs)
        limit = _at_most(limit, op.row_count(inputs))
        last_state = list(map(self._slot, first_state))
        # What never changes is read where it lies, so it is copied only if the loop's result is needed.
        state = [inputs[n] if n in op.unchanged else slot for n, slot in enumerate(last_state, 1)]
        stacks = [Slot(value.spec)() for value in node.outputs[1 + op.states : op.result_count]]
        # The host counts iterations for itself, so that a scan on a GPU never waits for the GPU.
        counters = {}
        for device in dict.fromkeys([self.device_for(node), "cpu"]):
            with scope(device=device):
                counters[device] = self._slot(limit - 1 if op.reverse else constant(0))
        iteration = counters[self.device_for(node)]

        with self._block(repeats=True):
            if op.reverse or _known(limit) != NO_LIMIT:
                with scope(device="cpu"):
                    self._leave(constant(-1) < counters["cpu"] if op.reverse else counters["cpu"] < limit, when=False)
            arguments = [iteration, *state, *(Take(0)(sequence, iteration) for sequence in sequences), *captured]
            if op.test:
                self._leave(self._inline(op.test, arguments)[0], when=False)
            results = self._inline(op.body, arguments, writable=slice(1, 1 + op.states))
            for stack, row in zip(stacks, results[op.states :], strict=True):
                self._written(stack, Node(Record(), [stack, iteration, row]))
            self._assign_together(state, results[: op.states])
            for device, counter in counters.items():
                with scope(device=device):
                    step = update(
                        lambda iteration: iteration + (-1 if op.reverse else 1), [], [counter], name="next iteration"
                    )
                self._written(counter, step)
        return [counters["cpu"] if op.test else limit, *last_state, *stacks]

    def _assign_together(self, slots: list[Value], values: list[Value]) -> None:
        """A value that lies in one of the slots is set aside before any of them changes."""
        changing = {slot: value for slot, value in zip(slots, values, strict=True) if value is not slot}
        safe = [
            Map(IDENTITY, x.dtype)(x) if owner(x) in changing and overwritten(x) is not slot else x
            for slot, x in changing.items()
        ]
        for slot, value in zip(changing, safe, strict=True):
            self._assign(slot, value)

    def _chain(self, op: Chain, node: Node, inputs: list[Value]) -> Sequence[Value]:
        device, links = self.device_for(node), op.function.links
        if op.fallback and device.partition(":")[0] not in links:
            self.notes[f"{node} has no link for {device}, and uses its fallback."] = None
            return self._inline(op.fallback, inputs)
        call = op.by("cuda" if device.startswith("cuda") else "cpu")
        self.notes[f"{node} uses its `{call.link}=` link."] = None
        with scope(device=device):
            return Node(call, inputs[: max(1, len(op.signature.arguments))]).outputs


def _known(count: Value) -> int | None:
    return int(count.node.op.array) if isinstance(count.node.op, Constant) else None


def _at_most(limit: Value, rows: int | None) -> Value:
    if rows is None:
        return limit
    if (known := _known(limit)) is not None:
        return constant(min(known, rows))
    with scope(device="cpu"):
        return elementwise(np.minimum, limit, constant(rows), name="limit")
