"""The stages in order: the tasks of each, and its share of the time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from benchmarks.card.outcome import StageResult, Task
from benchmarks.card.sizes import Sizes
from benchmarks.card.tasks import correctness, sanitizer, timing
from benchmarks.card.tasks.probe import Card
from benchmarks.contenders import GRAPHS, NNJIT, PYTORCH, Settings
from nnjit.compiler.settings import usable_cores

LANE_BYTES = 2**30  # of the card's memory, for a process with its CUDA context

# For each stage that times something: its name in the tables, its contender and its device.
TRAINERS = {
    "train-gpu": (NNJIT, NNJIT, "cuda"),
    "train-cpu": (f"{NNJIT} on the CPU", NNJIT, "cpu"),
    "train-core": (f"{NNJIT} on one core", NNJIT, "cpu"),
    "torch-eager": (PYTORCH, PYTORCH, "cuda"),
    "torch-graphs": (GRAPHS, GRAPHS, "cuda"),
}
MULTIPLIERS = {"matmul": (NNJIT, NNJIT, "cuda"), "cublas": ("cuBLAS", PYTORCH, "cuda")}


@dataclass
class Run:
    """What the stages of one command share."""

    card: Card
    sizes: Sizes
    precision: str  # of the training race
    results: dict[str, StageResult]  # of the chosen stages, by name. Those still to come are empty.

    @property
    def lanes(self) -> int:
        return max(1, min(usable_cores(), self.card.free_bytes // LANE_BYTES, self.sizes.most_lanes))

    @property
    def matmul_precisions(self) -> list[str]:
        return ["full", "tf32", "bf16"] if self.card.has_tensor_cores else ["full"]

    def settings(self, device: str, precision: str | None = None) -> Settings:
        return Settings(device, usable_cores(), precision or self.precision)

    def measured(self, stages: dict[str, tuple[str, str, str]], task: str) -> dict:
        """What those of `TRAINERS` or `MULTIPLIERS` that passed a task measured, by their names in the tables."""
        values = {title: self.results[stage].values for stage, (title, *_) in stages.items() if stage in self.results}
        return {title: by_task[task] for title, by_task in values.items() if task in by_task}


class Stage(NamedTuple):
    tasks: Callable[[Run], dict[str, Task]]
    share: int  # of the time limit, in per cent when all stages run
    unit: str  # what its tasks count, or nothing where it has just one
    is_parallel: bool = False
    is_sanitizer: bool = False


def _kernels(run: Run) -> dict[str, Task]:
    return {name: partial(correctness.check_kernel, name, run.sizes) for name in run.card.checks}


def _compile(run: Run) -> dict[str, Task]:
    tasks: dict[str, Task] = {
        f"{workload.name} on {device}": partial(timing.compile_training, workload, Settings(device, 1, run.precision))
        for device in ("cuda", "cpu")
        for workload in run.sizes.workloads
    }
    return tasks | {
        f"matmul in {precision}": partial(timing.compile_matmul, run.settings("cuda", precision), run.sizes)
        for precision in run.matmul_precisions
    }


def _demo(run: Run) -> dict[str, Task]:
    return {"digits": partial(correctness.train_demo, run.sizes)}


def _training(stage: str, run: Run) -> dict[str, Task]:
    _, contender, device = TRAINERS[stage]
    settings = replace(run.settings(device), threads=1) if stage == "train-core" else run.settings(device)
    return {
        workload.name: _if_usable(contender, timing.time_training, workload, settings, run.sizes)
        for workload in run.sizes.workloads
    }


def _losses(run: Run) -> dict[str, Task]:
    return {
        workload.name: partial(timing.compare_losses, run.measured(TRAINERS, workload.name), run.precision)
        for workload in run.sizes.workloads
    }


def _auto(run: Run) -> dict[str, Task]:
    return {each.name: partial(timing.find_placement, each, run.settings("auto")) for each in run.sizes.workloads}


def _matmul(stage: str, run: Run) -> dict[str, Task]:
    _, contender, device = MULTIPLIERS[stage]
    return {
        precision: _if_usable(contender, timing.time_matmul, run.settings(device, precision), run.sizes)
        for precision in run.matmul_precisions
    }


def _if_usable(contender: str, function: Callable, *arguments: object) -> Task:
    task = partial(function, contender, *arguments)
    return task if contender == NNJIT else partial(timing.with_pytorch, task)


def _sanitizer(tool: str, run: Run) -> dict[str, Task]:
    sanitize = partial(sanitizer.sanitize, tool, run.sizes.sanitized_tests, run.card.has_tensor_cores)
    return {f"shard {shard}": partial(sanitize, shard, run.lanes) for shard in range(run.lanes)}


STAGES = {
    "kernels": Stage(_kernels, 13, "checks", is_parallel=True),
    "compile": Stage(_compile, 9, "nets", is_parallel=True),
    "demo": Stage(_demo, 5, ""),
    "train-gpu": Stage(partial(_training, "train-gpu"), 8, "workloads"),
    "train-cpu": Stage(partial(_training, "train-cpu"), 4, "workloads"),
    "train-core": Stage(partial(_training, "train-core"), 5, "workloads"),
    "torch-eager": Stage(partial(_training, "torch-eager"), 8, "workloads"),
    "torch-graphs": Stage(partial(_training, "torch-graphs"), 7, "workloads"),
    "losses": Stage(_losses, 2, "workloads"),
    "auto": Stage(_auto, 3, "workloads"),
    "matmul": Stage(partial(_matmul, "matmul"), 8, "precisions"),
    "cublas": Stage(partial(_matmul, "cublas"), 6, "precisions"),
    # The slowest tool is last, where it can also have the time that the others save.
    **{
        tool: Stage(partial(_sanitizer, tool), share, "tests", is_parallel=True, is_sanitizer=True)
        for tool, share in {"memcheck": 7, "synccheck": 5, "initcheck": 5, "racecheck": 5}.items()
    },
}
