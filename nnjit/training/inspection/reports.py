"""How a model describes itself. Nothing here compiles anything."""

from __future__ import annotations

import html
import itertools
from collections import Counter, defaultdict
from typing import Any

from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device
from nnjit.compiler.binding import Binding
from nnjit.compiler.engine import Engine, NativeEngine
from nnjit.compiler.memory import plan_memory
from nnjit.compiler.passes.place import Placer
from nnjit.compiler.plan import resident, specialized, uses_gpu
from nnjit.data.columns import Form
from nnjit.data.examples import Examples
from nnjit.display.figures import needs_matplotlib
from nnjit.display.tables import Listing, Notes, Report, Table, in_bytes
from nnjit.graph import Graph, Node, Ref
from nnjit.graph.size import Sizes, bound
from nnjit.nn.losses import Loss
from nnjit.nn.network import row_of
from nnjit.nn.optim import Optimizer
from nnjit.ops.host import HostCall
from nnjit.ops.jumps import End, Enter, Jump
from nnjit.ops.plumbing import Fused, Transfer
from nnjit.training.inspection.drawing.diagram import diagram_of
from nnjit.training.runtime import Runtime
from nnjit.training.state import USUAL_BATCH, State
from nnjit.training.tasks import Task, train

RESIDENT = "In `fit`, one block runs many steps in one launch, in full precision and with its own choice of kernels."


def summary(state: State) -> Report:
    network, placement = state.network, state.placement
    sizes = {name: network.weights[name].spec.size for name in network.parameters}
    rows, by_layer = [], defaultdict(list)
    owners = {
        name: path.removesuffix(f".{name}") for path, name in network.other_paths.items() if path not in network.aliases
    }
    for name in sizes:
        by_layer[owners.get(name) or name.rpartition(".")[0]].append(name)
    for use in network.uses:
        if not use.is_container:
            own = by_layer[use.path]
            count = f"{sum(map(sizes.__getitem__, own)):,}" + " frozen" * bool(
                own and state.updater.frozen.issuperset(own)
            )
            shapes = ", ".join(str(network.graph.outputs[position].shape) for position in use.outputs)
            shown = "" if not own else count if use.name == use.path else "shared"
            rows.append((use.name, use.description, shapes, shown, placement.get(use.path, "")))
    total, trainable = sum(sizes.values()), sum(sizes[name] for name in state.updater.trainable)
    nbytes = sum(variable.spec.nbytes for variable in network.weights.values())
    return Report(
        Table(("Path", "Layer", "Output", "Parameters", "Device"), rows, numeric=[3]),
        f"{total:,} parameters, {trainable:,} of them trainable; the weights take {in_bytes(nbytes)}.",
    )


def overview(title: str, state: State, epochs: int) -> str:
    """HTML: what a model takes, gives and trains with, and its summary folded away."""
    network, objective, optimizer = state.network, state.objective, state.updater.optimizer
    ends = (", ".join(str(value.spec) for value in values) for values in (network.graph.inputs, network.outputs))
    lines = [" → ".join(ends)]
    if objective:
        losses = ", ".join(_name_of(head.loss) for head in objective.heads)
        metrics = ", ".join(head.prefix + metric.name for head in objective.heads for metric in head.metrics)
        lines += [f"Loss: {losses}." + f" Metrics: {metrics}." * bool(metrics)]
        lines += [f"Optimizer: {_name_of(optimizer)}, lr={optimizer.lr!r}. Epochs so far: {epochs:,}."]
    return (
        f"<p><b>{html.escape(title)}</b><br>{'<br>'.join(map(html.escape, lines))}</p>"
        f"<details><summary>Layers</summary>{summary(state)._repr_html_()}</details>"
    )


def _name_of(part: Loss | Optimizer) -> str:
    """The name of a loss or an optimizer. A user's own goes by that of its function."""
    return getattr(getattr(part, "formula", None) or getattr(part, "rule", part), "name", type(part).__name__)


def drawing(state: State) -> Any:
    with needs_matplotlib():
        from nnjit.training.inspection.drawing.painting import painted
    return painted(diagram_of(state))


def usual_step(runtime: Runtime, sizes: Sizes) -> tuple[Task, Examples[Form]]:
    """A training step with the usual kind of targets, or inference if there can be none."""
    network, objective, updater = runtime.state.network, runtime.state.objective, runtime.state.updater
    inputs, heads = bound(tuple(map(row_of, network.graph.inputs)), sizes), objective.heads if objective else ()
    targets = tuple(
        head.loss._usual_target(output) for head, output in zip(heads, network.output_rows(sizes), strict=False)
    )
    task, rows = runtime.prediction(is_to_run=False), Examples(inputs)
    if objective and updater.trainable and all(targets):
        task = Task(train, runtime.setup)
        rows = Examples(inputs, targets, (None,) * len(targets))  # type: ignore[arg-type]
    return task, rows.map(lambda row: Form(row, row, None))


def explain(runtime: Runtime, batch_size: int, sizes: Sizes) -> Report:
    task, forms = usual_step(runtime, sizes)
    what = f"{'A training step' if task.function is train else 'Inference'} for a batch of {batch_size}"
    what += "".join(f", {name} = {length}" for name, length in sizes.items())
    state, traced = runtime.state, runtime.trace(task, forms, batch_size)
    return explain_graph(
        runtime.executor.engine_for(traced),
        traced.graph,
        what,
        state.forward_graph(batch_size, free=sizes),
        state.objective is not None,
    )


def explain_graph(
    engine: Engine, graph: Graph, what: str, forward: Graph | None = None, trains: bool = False
) -> Report:
    """The report of `explain`: a graph's kernels, transfers and memory.

    The estimate for "auto" is of a model's `forward` pass and whether it `trains`, or else of the graph itself.
    """
    if not isinstance(engine, NativeEngine):
        return Report("The device is 'reference': every op runs its NumPy definition in float64, with no kernels.")
    estimate = _estimate(engine.placer, forward or graph, trains)
    binding = engine.bind(graph) if engine.settings.specialize else None
    graph, steps = (binding.graph, binding.steps) if binding else engine.schedule(graph)
    listings = _listings(binding, engine.settings) if binding else {}
    rows, passed_over, depth = [], dict[str, None](), 0
    for node in graph.nodes:
        kernel, objections = steps[node].choice
        depth -= isinstance(node.op, End)
        name = "  " * depth + node.op.name
        depth += isinstance(node.op, Enter)
        if isinstance(node.op, Jump):
            rows.append((node.scope.layer, name, "", node.device, listings[node].title if node in listings else "jump"))
        elif kernel or isinstance(node.op, Transfer | HostCall):
            how = kernel.name if kernel else f"copy from {node.inputs[0].node.device}"
            if node in listings:
                how, objections = listings[node].title, []
            if isinstance(node.op, HostCall):
                how = "native call" if node.op.is_compiled else "Python call"
            outputs = str(node.outputs[0].spec) + f" and {len(node.outputs) - 1} more" * (len(node.outputs) > 1)
            rows.append((node.scope.layer, name, outputs, node.device, how))
            passed_over |= dict.fromkeys(f"{node} passed over {reason}." for reason in objections)

    kept, working = Counter[str](), plan_memory(graph).arena_sizes
    for variable in {node.op for node in graph.nodes if isinstance(node.op, Ref)}:
        kept[engine.store.locations[variable].device] += variable.spec.nbytes
    fusions, transfers = (sum(isinstance(node.op, kind) for node in graph.nodes) for kind in (Fused, Transfer))
    generated = dict.fromkeys(listings.values())
    kernels = len(generated) + sum(steps[n].choice.kernel is not None and n not in listings for n in graph.nodes)
    devices = sorted({*kept, *working})
    notes = [
        f"Kernels: {kernels}. Fusions, marked +: {fusions}. Transfers: {transfers}.",
        *(
            f"Memory on {device}: {in_bytes(kept[device])} of weights and state, and "
            f"{in_bytes(working.get(device, 0))} of intermediate values, besides the kernels' scratch."
            for device in devices
        ),
        *(
            f"{name} is Numba's simulator, not a GPU."
            for name in devices
            if getattr(open_device(name), "simulated", False)
        ),
    ]
    if binding and graph.effects and uses_gpu(binding):
        objection = resident().objection(binding, engine.settings)
        notes += [f"Each step has launches of its own: {objection}." if objection else RESIDENT]
    reasons = [*engine.placer.notes, *passed_over]
    threads, precision = engine.settings.threads, engine.settings.precision
    return Report(
        f"{what}, with precision={precision!r} and threads={threads}.",
        Table(("Layer", "Op", "Output", "Device", "Kernel"), rows),
        "\n".join(notes),
        *estimate,
        *[Notes("Why these devices and kernels", reasons)] * bool(reasons),
        *generated,
    )


def _listings(binding: Binding, settings: Settings) -> dict[Node, Listing]:
    """For each node that is specialised on the CPU, the function that it is in."""
    program, numbers, listings = open_device("cpu").program(settings), itertools.count(1), dict[Node, Listing]()
    for stretch in specialized(binding.working, binding, program):
        if not isinstance(stretch, Node):
            listings |= dict.fromkeys(stretch.nodes, Listing(f"specialised {next(numbers)}", stretch.source.text()))
    return listings


def _estimate(placer: Placer, graph: Graph, trains: bool) -> list[Table | str]:
    """The report's section on what "auto" estimated. Empty unless it had a choice."""
    if not (placer.has_choice(graph) and (estimate := placer.estimate(graph, trains)).layers):
        return []
    devices, chosen = (estimate.cpu, estimate.gpu), placer.kept or placer.choose(graph)

    def shown(seconds: float) -> str:
        return f"{1e6 * seconds:,.1f}"

    rows = [(layer, *(shown(own[name]) for name in devices), chosen(layer)) for layer, own in estimate.layers.items()]
    alone = (f"{shown(estimate.total(dict.fromkeys(estimate.layers, name)))} on {name}" for name in devices)
    placed = shown(estimate.total({layer: chosen(layer) for layer in estimate.layers}))
    what = "a training step, with the loss in the last layer" if trains else "a call"
    return [
        f"device='auto' estimates these microseconds for {what}."
        + f" It chose for a batch of {USUAL_BATCH}." * bool(placer.kept),
        Table(("Layer", *devices, "Device"), rows, numeric=(1, 2)),
        f"In all, with transfers: {', '.join(alone)}, and {placed} as chosen.",
    ]
