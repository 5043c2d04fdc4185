"""Contenders take turns, so that a slow minute on the machine falls on all of them."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np
from tqdm import tqdm

from benchmarks.algorithms import Batch
from benchmarks.contenders import Settings, library, variant
from benchmarks.worker import Worker
from benchmarks.workloads import Workload

# How far the contenders' losses may lie apart, as a share of the loss before training.
LOSS_TOLERANCE = {"full": 1e-5, "tf32": 1e-3, "bf16": 1e-2}
SAME_ORDER_TOLERANCE = 0.02  # Training amplifies rounding.
SHUFFLED_TOLERANCE = 0.1
# How far each of their weights may then lie apart, as a share of how far it has moved. Both are sums over
# the elements, since Adam takes a full step on a gradient that is only rounding. With batch norm there are many such:
# PyTorch's float32 then ends several per cent from its own float64.
CHECKED_STEPS, WEIGHT_TOLERANCE, WEIGHT_TOLERANCE_WITH_BATCH_NORM = 3, 0.02, 0.1

CALLING_SECONDS = 0.2  # of a round of calls from Python
HOPELESS = 1.5  # A variant that takes this many times as long as another of its library leaves the race.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC")  # NumPy and JAX have no other setting.


@dataclass
class Result:
    milliseconds: list[float] = field(default_factory=list)
    """For a step, in each round."""
    loss: float = math.nan
    variant: str = ""
    weight_gap: float = math.nan


@contextlib.contextmanager
def start(contenders: dict[str, str], settings: Settings) -> Iterator[dict[str, Worker]]:
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(settings.threads)))
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Worker(module, settings)) for name, module in contenders.items()}


def turns(names: Iterable[str], rounds: int, title: str) -> Iterable[str]:
    """Each name once a round, with the order reversed in every other round."""
    order = list(names)
    schedule = [name for index in range(rounds) for name in (order[::-1] if index % 2 else order)]
    return tqdm(schedule, title, leave=False, disable=None)


def train(workers: dict[str, Worker], workload: Workload, rounds: int, epochs: int) -> dict[str, Result]:
    """Each library's fastest variant. All take the same number of steps, and must reach the same weights and losses."""
    workers = {name: worker for name, worker in workers.items() if worker.suits(workload)}
    initial = {name: worker.load(workload) for name, worker in workers.items()}
    scale = min(initial.values())
    tolerance = LOSS_TOLERANCE[next(iter(workers.values())).settings.precision]
    require_equal(initial, tolerance * scale, f"{workload.name}, before training")

    gaps = require_same_weights(workers, workload)

    # Two epochs are not timed. The first gives all the very same batches. The second is a heat.
    in_order = {name: worker.fit(epochs=1, shuffle=False)[1] for name, worker in workers.items()}
    require_equal(in_order, SAME_ORDER_TOLERANCE * scale, f"{workload.name}, on the same batches")
    heat = {name: worker.fit(epochs=1)[0] for name, worker in workers.items()}
    finalists = [name for name in heat if heat[name] <= HOPELESS * heat[_fastest_variant(name, heat)]]

    results = {name: Result(variant=variant(name), weight_gap=gaps[name]) for name in finalists}
    for name in turns(finalists, rounds, workload.name):
        seconds, results[name].loss = workers[name].fit(epochs)
        results[name].milliseconds.append(1e3 * seconds / (epochs * workload.steps))
    final = {name: result.loss for name, result in results.items()}
    if workload.batch_size > 1:  # a row at a time, where a run ends depends too much on its shuffle
        require_equal(final, SHUFFLED_TOLERANCE * scale, f"{workload.name}, after training")
    return _by_library(results)


def require_same_weights(workers: dict[str, Worker], workload: Workload) -> dict[str, float]:
    """Take the first steps in order. Returns each contender's gap from the first, in the weight where it is widest."""
    start, steps = workload.initial_weights(), min(CHECKED_STEPS, workload.steps)
    reached = {name: worker.weights_after(steps) for name, worker in workers.items()}
    tolerance = WEIGHT_TOLERANCE_WITH_BATCH_NORM if "batch_norm" in workload.layers else WEIGHT_TOLERANCE
    first, gaps = next(iter(reached.values())), {}
    for name, weights in reached.items():
        own = {key: abs(weights[key] - first[key]).sum() / abs(first[key] - start[key]).sum() for key in start}
        if wrong := {key: f"{gap:.2g}" for key, gap in own.items() if not gap <= tolerance}:
            raise SystemExit(
                f"{workload.name}, after {steps} steps: {name} has other weights, by these shares: {wrong}"
            )
        gaps[name] = float(max(own.values()))
    return gaps


def call(workers: dict[str, Worker], batches: Sequence[Batch], rounds: int, title: str) -> dict[str, Result]:
    """Each library's fastest variant at calling its loaded function on these batches."""
    for worker in workers.values():
        worker.call_seconds(batches)  # This pass compiles.
    results = {name: Result(variant=variant(name)) for name in workers}
    for name in turns(workers, rounds, title):
        results[name].milliseconds.append(1e3 * workers[name].call_seconds(batches, CALLING_SECONDS))
    return _by_library(results)


def require_same_results(workers: dict[str, Worker], batches: Sequence[Batch], tolerance: float, title: str) -> float:
    """Returns the widest gap between two contenders' results, as a share of the largest result."""
    results = np.stack([worker.results(batches) for worker in workers.values()])
    gap = float(np.ptp(results, axis=0).max() / np.abs(results).max())
    if not gap <= tolerance:
        raise SystemExit(f"{title}: the results differ by {gap:.1e} of the largest. The limit is {tolerance}.")
    return gap


def _by_library(results: dict[str, Result]) -> dict[str, Result]:
    medians = {name: median(result.milliseconds) for name, result in results.items()}
    return {library(name): results[_fastest_variant(name, medians)] for name in results}


def _fastest_variant(name: str, times: dict[str, float]) -> str:
    return min((other for other in times if library(other) == library(name)), key=times.__getitem__)


def require_equal(losses: dict[str, float], tolerance: float, moment: str) -> None:
    lowest = min(losses.values())
    if not all(loss - lowest <= tolerance for loss in losses.values()):
        raise SystemExit(f"{moment}: the contenders' losses differ by over {tolerance:.2g}: {losses}")
