"""`Model.profile`: where the time of a step goes."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.devices import open_device
from nnjit.compiler.cost import flops
from nnjit.compiler.plan import Plan
from nnjit.data.columns import Column
from nnjit.data.examples import Examples
from nnjit.display.figures import new_figure
from nnjit.display.tables import Report, Table
from nnjit.errors import DeviceError
from nnjit.graph import Node
from nnjit.training.runtime import Runtime
from nnjit.training.tasks import Task

SECONDS, FEWEST_STEPS, MOST_STEPS = 0.5, 5, 1000


class Timing(NamedTuple):
    """One kernel. In a loop, its time and its operations are summed over the iterations."""

    layer: str
    op: str
    device: str
    seconds: float
    flops: int  # of a matrix product or a convolution, and else 0

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9


class Profile(Report):
    """A table of kernels, in running order. `timings` has its rows, and `plot()` draws them."""

    timings: Sequence[Timing]

    def plot(self) -> Any:
        """A Matplotlib figure of the slowest kernels."""
        slowest = sorted(self.timings, key=lambda timing: timing.seconds)[-20:]
        figure, [panel] = new_figure(1, width=8, height=0.8 + 0.25 * len(slowest))
        labels = [f"{timing.layer}: {timing.op}".removeprefix(": ").replace("$", r"\$") for timing in slowest]
        bars = panel.barh(range(len(slowest)), [1e6 * timing.seconds for timing in slowest], tick_label=labels)
        panel.bar_label(bars, [f"{timing.gflops:.0f} GFLOP/s" * bool(timing.flops) for timing in slowest], padding=3)
        panel.set_xlabel("microseconds")
        panel.margins(x=0.25, y=0.01)
        return figure


def profiled(runtime: Runtime, task: Task, examples: Examples[Column]) -> Profile:
    plan = runtime.executor.plan(runtime.trace(task, runtime.kind_of(examples).forms, examples.rows))
    if not isinstance(plan, Plan):
        raise DeviceError("The device 'reference' has no kernels to profile.")
    steps = _timed_steps(plan, [column.take(slice(None)) for column in examples.flat])
    counts = steps[0].runs  # later steps have other weights, and so may take other turns
    timings = [_timing(node, counts[node], steps) for node in plan.graph.nodes if node in counts]
    runs, total = [counts[node] for node in plan.graph.nodes if node in counts], sum(each.seconds for each in timings)
    rows = [
        (
            *each[:3],
            f"{count:,}",
            f"{1e6 * each.seconds:,.1f}",
            f"{each.seconds / total:.1%}",
            f"{each.gflops:.1f}" * bool(each.flops),
        )
        for each, count in zip(timings, runs, strict=True)
    ]
    profile = Profile(
        Table(("Layer", "Op", "Device", "Runs", "Microseconds", "Share", "GFLOP/s"), rows, numeric=(3, 4, 5, 6)),
        f"{1e3 * total:.3g} ms for a batch of {examples.rows}; medians of {len(steps)} steps. Each run includes a "
        "call from Python, and on a GPU a wait, that a real step does without.",
    )
    profile.timings = timings
    return profile


class Step(NamedTuple):
    """How often each kernel ran in one step, and for how long in all."""

    runs: Counter[Node]
    seconds: defaultdict[Node, float]


def _timed_steps(plan: Plan, inputs: Sequence[np.ndarray]) -> list[Step]:
    """The kernels run in their true order, so the caches are as in a real step."""
    calls = {node: [piece, *_waits(node)] for node, piece in plan.pieces().items()}
    clock, deadline, steps = time.perf_counter, time.perf_counter() + SECONDS, list[Step]()
    while len(steps) < FEWEST_STEPS or (clock() < deadline and len(steps) < MOST_STEPS):
        steps.append(step := Step(Counter(), defaultdict(float)))
        for node in plan.walk(inputs):
            own, start = calls[node], clock()
            for call in own:
                call()
            elapsed = clock() - start
            step.seconds[node] += elapsed
            step.runs[node] += 1
    return steps


def _waits(node: Node) -> list[Callable[[], None]]:
    device: Any = open_device(node.device)
    return [] if node.device == "cpu" else [device.synchronize]


def _timing(node: Node, runs: int, steps: Sequence[Step]) -> Timing:
    each = statistics.median(step.seconds[node] / step.runs[node] for step in steps if node in step.runs)
    return Timing(node.scope.layer, node.op.name, node.device, runs * each, runs * flops(node))
