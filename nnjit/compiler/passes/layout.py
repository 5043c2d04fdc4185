"""Choosing each node's kernel, and reconciling the layouts that the kernels ask for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device
from nnjit.backends.layouts import BATCH_LAST, CHANNELS_LAST, Layouts, natural
from nnjit.backends.registry import Choice, choose, needs_kernel, unfused
from nnjit.compiler.passes.hoist import hoisted_order
from nnjit.compiler.passes.place import Location
from nnjit.errors import DeviceError
from nnjit.graph import Constant, Graph, Layout, Node, Ref, Value, scope
from nnjit.graph.trace import tracing
from nnjit.ops.collective import AllReduce
from nnjit.ops.jumps import Slot
from nnjit.ops.plumbing import Relayout
from nnjit.ops.shape import Reshape, Transpose
from nnjit.transforms.blocks import Copies, loops

SLOT_ROUNDS = 3


class Lowering(NamedTuple):
    """How a node is carried out."""

    choice: Choice
    input_layouts: Sequence[Layout]
    output_layouts: Sequence[Layout]


def lay_out(graph: Graph, locations: Mapping[Ref, Location], settings: Settings) -> tuple[Graph, dict[Node, Lowering]]:
    """Insert a `Relayout` wherever a value does not lie as its reader needs."""
    slots: dict[Slot, Layout] = {}
    laid_out, steps = _lay_out(graph, locations, slots, settings)
    if not loops(graph):
        return laid_out, steps
    # A loop's state lies as its body leaves it. Each round settles the states that depend on those of the last.
    for _ in range(SLOT_ROUNDS):
        if not (better := _as_last_written(laid_out, steps)):
            break
        slots |= better
        laid_out, steps = _lay_out(graph, locations, slots, settings)
    with tracing():
        new = laid_out.replay(lambda node, inputs: None, hoisted_order(laid_out))
    return laid_out.image(new), {new[node.outputs[0]].node: steps[node] for node in laid_out.nodes}


def _as_last_written(graph: Graph, steps: Mapping[Node, Lowering]) -> dict[Slot, Layout]:
    """For each slot whose last assignment needs a copy, the layout that would spare it."""
    pairs = (node.inputs[-2:] for node in graph.nodes if node.has_effect and len(node.inputs) > 1)
    last = {slot.node.op: value.node for value, slot in pairs if isinstance(slot.node.op, Slot)}
    return {slot: steps[node].input_layouts[0] for slot, node in last.items() if isinstance(node.op, Relayout)}


def _lay_out(
    graph: Graph, locations: Mapping[Ref, Location], slots: Mapping[Slot, Layout], settings: Settings
) -> tuple[Graph, dict[Node, Lowering]]:
    steps: dict[Node, Lowering] = {}
    layouts: dict[Value, Layout] = {}
    copies = Copies[tuple[Value, Layout]]()

    def record(node: Node, step: Lowering) -> tuple[Value, ...]:
        steps[node] = step
        layouts.update(zip(node.outputs, step.output_layouts, strict=True))
        return node.outputs

    def lying(value: Value, wanted: Layout) -> Value:
        if wanted == layouts[value] or _long_axes(value, wanted) == _long_axes(value, layouts[value]):
            return value
        if (value, wanted) not in copies:
            if isinstance(value.node.op, Constant):  # it is written once, when the plan is made
                copy, step = Node(value.node.op, []), Lowering(Choice(None, []), [], [wanted])
            else:
                step = _step(copy := Node(Relayout(wanted), [value]), [layouts[value]], settings)
            [copies[value, wanted]] = record(copy, step)
        return copies[value, wanted]

    def rule(node: Node, inputs: list[Value]) -> tuple[Value, ...]:
        copies.reach(node)
        step = _step(node, [layouts[value] for value in inputs], settings)
        if isinstance(node.op, Ref):
            step = step._replace(output_layouts=[locations[node.op].layout])
        elif isinstance(node.op, Slot) and node.op in slots:
            step = step._replace(output_layouts=[slots[node.op]])
        return record(Node(node.op, list(map(lying, inputs, step.input_layouts)), like=node), step)

    def for_the_caller(output: Value) -> Value:
        """Callers get row-major arrays, and NumPy is many times slower than a kernel at reordering images."""
        is_reordered = layouts[output] in (CHANNELS_LAST, (0, 2, 1), BATCH_LAST, (1, 2, 0))
        if not (is_reordered and output.node.device == "cpu" and output.dtype.kind == "f"):
            return output
        with scope(*output.node.scope):
            return lying(output, natural(output.ndim))

    with tracing():
        new = graph.replay(rule)
        return graph.image(new | {output: for_the_caller(new[output]) for output in graph.outputs}), steps


def preferred_location(value: Value, graph: Graph, settings: Settings) -> Location:
    """Where to keep a variable so that its first reader needs no copy."""
    for reader in graph.consumers[value][:1]:
        step = _step(reader, [natural(operand.ndim) for operand in reader.inputs], settings)
        return Location(reader.device, dict(zip(reader.inputs, step.input_layouts, strict=True))[value])
    return Location(value.node.device, natural(value.ndim))


def _step(node: Node, given: list[Layout], settings: Settings) -> Lowering:
    if not needs_kernel(node):
        return Lowering(Choice(None, []), *_layouts_without_kernel(node, given))
    choice = choose(node, open_device(node.device), settings)
    if choice.kernel is None:
        raise DeviceError(f"{node} cannot run on {node.device}: {'; '.join(choice.passed_over)}.")
    op, count = unfused(node)
    inputs, outputs = choice.kernel.layouts(op, [value.spec for value in node.inputs[:count]], given[:count])
    return Lowering(choice, [*inputs, *(outputs[0] for _ in given[count:])], outputs)


def _layouts_without_kernel(node: Node, given: list[Layout]) -> Layouts:
    if not given or node.op.on_host:
        return [natural(x.ndim) for x in node.inputs], [natural(y.ndim) for y in node.outputs]
    if isinstance(node.op, AllReduce):
        return node.op.layouts, node.op.layouts
    if isinstance(node.op, Transpose):
        return given, [tuple(node.op.axes.index(axis) for axis in given[0])]
    if isinstance(node.op, Reshape):
        return _reshaped(node.inputs[0], node.output, given[0])
    return given, given


def _reshaped(x: Value, y: Value, layout: Layout) -> Layouts:
    """A reshape needs row-major order, unless it only adds or removes axes of length 1."""
    before, after = _long_axes(x, natural(x.ndim)), _long_axes(y, natural(y.ndim))
    if [x.shape[axis] for axis in before] != [y.shape[axis] for axis in after]:
        return [natural(x.ndim)], [natural(y.ndim)]
    reordered = iter(after[before.index(axis)] for axis in _long_axes(x, layout))
    return [layout], [tuple(next(reordered) if axis in after else axis for axis in range(y.ndim))]


def _long_axes(value: Value, layout: Layout) -> list[int]:
    """The layout without its axes of length 1. Layouts that agree on the rest are the same bytes."""
    return [axis for axis in layout if value.shape[axis] != 1]
