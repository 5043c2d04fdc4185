"""The memory planner: values whose lives do not overlap share a stretch of their device's arena."""

import bisect
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from nnjit.backends.device import ALIGNMENT
from nnjit.backends.registry import unfused
from nnjit.compiler.passes.layout import Lowering
from nnjit.graph import Constant, Graph, Node, Ref, Value
from nnjit.ops.collective import AllReduce
from nnjit.transforms.blocks import outlive_loops


class MemoryPlan(NamedTuple):
    owners: dict[Value, Value]  # whose memory each value is in: its own, or that of what it views or overwrites
    offsets: dict[Value, int]  # for the owners that live in an arena, so not for variables and constants
    arena_sizes: dict[str, int]  # by device


class Arena:
    """A first-fit allocator of offsets, which grows as needed."""

    def __init__(self) -> None:
        self.size = 0
        self._taken: dict[int, int] = {}  # start: end
        self._gaps: list[tuple[int, float]] = [(0, math.inf)]  # in order; a deep net has many values but few gaps

    def take(self, nbytes: int) -> int:
        length = -(-max(nbytes, 1) // ALIGNMENT) * ALIGNMENT
        index = next(index for index, (start, end) in enumerate(self._gaps) if end - start >= length)
        start, end = self._gaps[index]
        self._gaps[index : index + 1] = [(start + length, end)] if start + length < end else []
        self._taken[start] = start + length
        self.size = max(self.size, start + length)
        return start

    def release(self, start: int) -> None:
        end: float = self._taken.pop(start)
        first = last = bisect.bisect(self._gaps, (start, end))
        if first and self._gaps[first - 1][1] == start:
            first, start = first - 1, self._gaps[first - 1][0]
        if self._gaps[last][0] == end:
            last, end = last + 1, self._gaps[last][1]
        self._gaps[first:last] = [(start, end)]


def plan_memory(graph: Graph, reuse: bool = True, steps: Mapping[Node, Lowering] = {}) -> MemoryPlan:
    """Give each value an offset in its device's arena.

    Without `reuse` every value has its own memory, which tells a planner's fault from a kernel's. Given the `steps`, a
    kernel that can do so writes over an input that nothing needs later, which is likely to be in cache.
    """
    owners = _owners(graph)
    last_use = {owners[value]: node for node in graph.nodes for value in (*node.inputs, *node.outputs)}
    for value in (*graph.inputs, *graph.outputs):
        last_use.pop(owners[value], None)
    last_use = outlive_loops(graph, last_use)

    arenas: defaultdict[str, Arena] = defaultdict(Arena)
    # The inputs are all written before the first node runs.
    offsets = {value: arenas[value.node.device].take(value.spec.nbytes) for value in graph.inputs}
    for node in graph.nodes:
        if isinstance(node.op, AllReduce):
            _reserve_vector(node, arenas[node.device], offsets, owners, last_use if reuse else {})
    dying: defaultdict[Node, dict[Value, None]] = defaultdict(dict)
    for value, node in last_use.items():
        if value not in offsets:
            dying[node][value] = None

    for node in graph.nodes:
        spent = [x for x in _reusable(node, steps, owners) if x in dying[node] and x in offsets]
        if reuse and spent and node.output not in offsets:
            offsets[node.output] = offsets[spent[0]]
            del dying[node][spent[0]]
        for value in node.outputs:
            if owners[value] is value and value not in offsets and _lives_in_arena(value):
                offsets[value] = arenas[node.device].take(value.spec.nbytes)
        for value in dying[node]:
            if reuse and value in offsets:
                arenas[value.node.device].release(offsets[value])
    return MemoryPlan(owners, offsets, {device: arena.size for device, arena in arenas.items()})


def _reusable(node: Node, steps: Mapping[Node, Lowering], owners: Mapping[Value, Value]) -> list[Value]:
    """The owners of those inputs that lie just as the output does, and that the kernel can write it over."""
    if not (node in steps and (kernel := steps[node].choice.kernel) and kernel.reuses):
        return []
    (op, count), (_, layouts, [layout]) = unfused(node), steps[node]
    allowed, fits = kernel.reuses(op), dict[Value, bool]()
    for position, value in enumerate(node.inputs):
        is_alike = (value.spec, layouts[position]) == (node.output.spec, layout)
        fits[owners[value]] = fits.get(owners[value], True) and position < count and position in allowed and is_alike
    return [owner for owner in fits if fits[owner]]


def _lives_in_arena(owner: Value) -> bool:
    return not isinstance(owner.node.op, Ref | Constant)


def _reserve_vector(
    node: Node, arena: Arena, offsets: dict[Value, int], owners: Mapping[Value, Value], last_use: Mapping[Value, Node]
) -> None:
    """An all-reduce's sums lie end to end, for good. A term that nothing needs later is computed where its sum goes."""
    for term, total in zip(node.inputs, node.outputs, strict=True):
        offsets[total], owner = arena.take(total.spec.nbytes), owners[term]
        if last_use.get(owner) is node and _lives_in_arena(owner):
            offsets.setdefault(owner, offsets[total])


def _owners(graph: Graph) -> dict[Value, Value]:
    owners: dict[Value, Value] = {}
    for node in graph.nodes:
        shared = {node.output: node.inputs[0]} if node.op.is_view else node.overwritten
        for value in node.outputs:
            owners[value] = owners[shared[value]] if value in shared else value
    return owners
