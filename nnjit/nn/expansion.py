"""Replaying a traced net in a mode.

A batch norm in a branch or a loop moves its running statistics each time that it runs. So they become part of the
loop's state, or of the branch's results, and the step then stores what comes out.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from nnjit.errors import TraceError
from nnjit.graph import Graph, Node, Value, Variable, placeholder
from nnjit.graph.trace import tracing
from nnjit.nn.modal import Average, Modal, Mode, Normalizing
from nnjit.ops.control import Cond, Loop
from nnjit.ops.random import Draw


def expanded(graph: Graph, inputs: Sequence[Value], mode: Mode) -> dict[Value, Value]:
    """What becomes of each value when `graph` is applied to `inputs`, with ordinary ops for the modal ones."""
    given = {value.node: [argument] for value, argument in zip(graph.inputs, inputs, strict=True)}

    def rule(node: Node, operands: list[Value]) -> Sequence[Value] | None:
        if isinstance(node.op, Modal):
            return [node.op.expand(mode, node.inputs[0].spec, *operands)]
        if isinstance(node.op, Draw):
            return [mode.drawing(node.op, node.inputs[0].spec)(*operands)]
        inside = (inner.op for own in node.op.graphs for inner in own.all_nodes())
        if mode.training and any(isinstance(op, Normalizing) for op in inside):
            assert isinstance(node.op, Cond | Loop), "a batch norm refuses to be traced anywhere else"
            return _cond(node.op, operands, mode) if isinstance(node.op, Cond) else _loop(node.op, operands, mode)
        return given.get(node)

    return graph.replay(rule)


class Inside(NamedTuple):
    """A branch or a body, replayed in a mode of its own."""

    inputs: list[Value]
    outputs: list[Value]
    effects: list[Node]
    mode: Mode

    @classmethod
    def of(cls, op: Cond | Loop, graph: Graph, operands: Sequence[Value], outer: Mode) -> Inside:
        with tracing() as trace:
            inputs = list(map(placeholder, op.parameters([value.spec for value in operands])))
            pairs = zip(reversed(inputs), reversed(operands), strict=False)  # what is captured comes last in both
            captured = {value: variable for value, given in pairs if (variable := outer.variable_behind(given))}
            starts = {variable: placeholder(variable.spec) for variable in captured.values()}
            mode = replace(outer, observed=[], captured=captured, starts=starts)
            new = expanded(graph, inputs, mode)
        return cls(inputs, [new[value] for value in graph.outputs], trace.effects, mode)

    def carrying(self, variables: Sequence[Variable], input_place: int, output_place: int) -> Graph:
        """Its graph, which also takes the values of `variables` and gives their new ones."""
        inputs, outputs = list(self.inputs), list(self.outputs)
        inputs[input_place:input_place] = map(self.mode.starts.__getitem__, variables)
        outputs[output_place:output_place] = map(self.mode.so_far, variables)
        return Graph(inputs, outputs, self.effects)


def _cond(op: Cond, operands: list[Value], mode: Mode) -> Sequence[Value]:
    branches, count = [Inside.of(op, graph, operands, mode) for graph in op.graphs], len(op.if_true.outputs)
    moving = _moving(branches)
    _refuse_in_group(moving, mode, "a `cond`")
    graphs = (branch.carrying(moving, len(branch.inputs), count) for branch in branches)
    outputs = Node(Cond(*graphs), [*operands, *map(mode.so_far, moving)]).outputs
    _store(moving, outputs[1 + count :], mode)
    return outputs[: 1 + count]


def _loop(op: Loop, operands: list[Value], mode: Mode) -> Sequence[Value]:
    body, *tests = (Inside.of(op, graph, operands, mode) for graph in op.graphs)
    moving, end = _moving([body]), 1 + op.states
    if tests:
        _refuse_in_group(moving + _moving(tests), mode, "a `while_loop`")
    graphs = [body.carrying(moving, end, op.states)]
    for test in tests:
        graph = test.carrying(moving, end, 1)
        graphs.append(Graph(graph.inputs, test.outputs, graph.effects))
    longer = replace(op.with_graphs(*graphs), states=op.states + len(moving))
    outputs = Node(longer, [*operands[:end], *map(mode.so_far, moving), *operands[end:]]).outputs
    _store(moving, outputs[end:], mode)
    return [*outputs[:end], *outputs[end + len(moving) : 1 + len(longer.body.outputs)]]


def _moving(insides: Iterable[Inside]) -> list[Variable]:
    return list(dict.fromkeys(average.variable for inside in insides for average, _ in inside.mode.observed))


def _refuse_in_group(moving: Sequence[Variable], mode: Mode, where: str) -> None:
    if moving and mode.shard:
        raise TraceError(
            f"The batch norm '{moving[0].path.rpartition('.')[0]}' is in {where}, so a group cannot train it: it needs "
            "every rank, and they may go different ways. Freeze it, move it outside, or use `LayerNorm` there."
        )


def _store(variables: Sequence[Variable], values: Sequence[Value], mode: Mode) -> None:
    """An average with a momentum of 1 takes the value as it is."""
    mode.observed += [(Average(variable, 1.0), value) for variable, value in zip(variables, values, strict=False)]
