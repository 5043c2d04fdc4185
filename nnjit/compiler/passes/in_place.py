"""Updates in place: the copies that keep a pure graph right when its kernels overwrite their operands.

An op such as `Update` gives new values, but its kernels write them over the old ones. That is safe where the old value
has memory of its own and is not read again. Any other is copied first. A `Scatter` is pure, and makes its own copy
unless that is just as safe to leave out.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence

from nnjit.graph import Commit, Graph, Node, Ref, Scope, Value, scope
from nnjit.graph.trace import tracing
from nnjit.ops.control import Control
from nnjit.ops.elementwise import IDENTITY, Map, Update
from nnjit.ops.host import Chain
from nnjit.ops.jumps import ASSIGN
from nnjit.ops.scatter import Scatter, ScatterInPlace
from nnjit.transforms.blocks import overwritten, owner, viewed
from nnjit.transforms.decompose import has_decomposition


def with_copies(graph: Graph, writable: Container[Value] = ()) -> Graph:
    """`graph` with a copy ahead of each overwrite that needs one, and each scatter in place that needs none.

    Of its inputs, only the `writable` may be lost.
    """
    overwriting = {node: positions for node in graph.nodes if (positions := node.op.overwrites(len(node.inputs)))}
    scatters = {node for node in graph.nodes if isinstance(node.op, Scatter)}
    last_reads = _last_reads(graph) if overwriting or scatters else {}
    committed = {node.op.ref for node in graph.effects if isinstance(node.op, Commit)}

    def may_be_lost(value: Value, node: Node) -> bool:
        source = value.node.op
        if isinstance(source, Ref):
            return node in overwriting or source in committed
        # A loop or a decomposition may pass on what it was given.
        is_computed = value.node.inputs and not (source.is_view or source.on_host or isinstance(source, Control))
        return value in writable or bool(is_computed and not has_decomposition(source))

    def needs_copy(node: Node, position: int, uses: Counter[Value | Ref]) -> bool:
        value = node.inputs[position]
        is_last_read = last_reads[_memory(value)] == node.serial and uses[_memory(viewed(value))] == 1
        return not (is_last_read and may_be_lost(value, node))

    copied = {}
    for node, positions in (overwriting | {node: {0: 0} for node in scatters}).items():
        uses = Counter(_memory(viewed(value)) for value in node.inputs)
        copied[node] = {n for n in positions.values() if needs_copy(node, n, uses)}

    def rule(node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node in scatters:
            return None if copied[node] else [ScatterInPlace(**vars(node.op))(*inputs)]
        if not copied.get(node):
            return None
        return Node(node.op, [_copy(x) if n in copied[node] else x for n, x in enumerate(inputs)]).outputs

    return graph.rewrite(rule) if scatters or any(copied.values()) else graph


def lower_commits(graph: Graph, devices: Mapping[Ref, str | None]) -> Graph:
    """Each `Commit` becomes an assignment at the end, on the device of its variable.

    One whose value already lies in the variable's memory costs nothing: the plan leaves it out.
    """
    commits = {node.op.ref: node.inputs[0] for node in graph.effects if isinstance(node.op, Commit)}
    if not commits:
        return graph

    def set_aside(value: Value, unless: Ref | None = None) -> Value:
        """A copy, if an assignment would change it."""
        source = owner(value).node.op
        if not (isinstance(source, Ref) and source in commits) or (source is unless and not _is_view(value)):
            return value
        with scope(*value.node.scope):
            return _copy(value)

    reads = {node.op: node for node in graph.nodes if isinstance(node.op, Ref)}
    with tracing():
        outputs, values = list(map(set_aside, graph.outputs)), list(map(set_aside, commits.values(), commits))
        assignments = []
        for ref, value in zip(commits, values, strict=True):
            where = Scope(value.node.scope.layer, devices[ref])
            target = owner(value) if owner(value).node.op is ref else reads.get(ref, Node(ref, (), where)).output
            assignments.append(Node(Update(ASSIGN, value.dtype, 0), [value, target], where))
    others = (node for node in graph.effects if not isinstance(node.op, Commit))
    return Graph(graph.inputs, outputs, [*others, *assignments])


def _copy(value: Value) -> Value:
    return Map(IDENTITY, value.dtype)(value)


def _is_view(value: Value) -> bool:
    return overwritten(value) is not owner(value)


def _memory(value: Value) -> Value | Ref:
    """What identifies a value's memory. All the nodes of one `Ref` read the same array."""
    return value.node.op if isinstance(value.node.op, Ref) else value


def _last_reads(graph: Graph) -> dict[Value | Ref, float]:
    """The serial of the last node that reads each value, directly or through what may be the same memory."""
    last: dict[Value | Ref, float] = dict.fromkeys(map(_memory, graph.outputs), math.inf)
    for node in reversed(graph.nodes):
        until = math.inf if isinstance(node.op, Commit) else node.serial
        if node.op.is_view or isinstance(node.op, Chain):  # a fallback may return its argument
            until = max(last.get(value, until) for value in node.outputs)
        for memory in map(_memory, node.inputs):
            last[memory] = max(last.get(memory, 0), until)
    return last
