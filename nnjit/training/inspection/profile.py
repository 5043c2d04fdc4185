"""`Model.profile`: where the time of a step goes."""

from __future__ import annotations

import time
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
    plan(*(column.take(slice(None)) for column in examples.flat))
    pieces = plan.pieces()
    medians, steps = _median_seconds([[*segments, *_waits(nodes)] for nodes, segments in pieces])
    timings = [_timing(nodes, seconds) for (nodes, _), seconds in zip(pieces, medians, strict=True)]
    total = sum(medians)
    rows = [
        (
            *each[:3],
            f"{1e6 * each.seconds:,.1f}",
            f"{each.seconds / total:.1%}",
            f"{each.gflops:.1f}" * bool(each.flops),
        )
        for each in timings
    ]
    profile = Profile(
        Table(("Layer", "Op", "Device", "Microseconds", "Share", "GFLOP/s"), rows, numeric=(3, 4, 5)),
        f"{1e3 * total:.3g} ms for a batch of {examples.rows}; medians of {steps} steps. Each time includes a call "
        "from Python, and on a GPU a wait, that a real step does without.",
    )
    profile.timings = timings
    return profile


def _waits(nodes: Sequence[Node]) -> list[Callable[[], None]]:
    gpus: list[Any] = [open_device(name) for name in {node.device for node in nodes} - {"cpu"}]
    return [gpu.synchronize for gpu in gpus]


def _median_seconds(pieces: Sequence[Sequence[Callable[[], None]]]) -> tuple[list[float], int]:
    """Each piece's median time, and the number of runs. They run in order, so the caches are as in a real step."""
    clock, deadline, steps = time.perf_counter, time.perf_counter() + SECONDS, list[list[float]]()
    while len(steps) < FEWEST_STEPS or (clock() < deadline and len(steps) < MOST_STEPS):
        steps.append([clock()])
        for calls in pieces:
            for call in calls:
                call()
            steps[-1].append(clock())
    return np.median(np.diff(steps), axis=0).tolist(), len(steps)


def _timing(nodes: Sequence[Node], seconds: float) -> Timing:
    first = nodes[0]
    if len(nodes) > 1:
        return Timing(first.scope.layer, "control flow", first.device, seconds, 0)
    return Timing(first.scope.layer, first.op.name, first.device, seconds, flops(first))
