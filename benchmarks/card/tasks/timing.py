"""Timing one contender, for about as long on a slow card as on a fast one."""

import importlib
import importlib.util
import time
import timeit
from collections.abc import Callable
from statistics import median
from types import ModuleType
from typing import NamedTuple

import numpy as np

from benchmarks import contenders, race
from benchmarks.card.outcome import Outcome, Status, Task
from benchmarks.card.sizes import Sizes
from benchmarks.card.tasks.packing import packing
from benchmarks.contenders import CudaTrainer, Settings
from benchmarks.workloads import Workload, matmul_operands

ROUNDS = 5
LEAST_DEPTH, MOST_DEPTH = 16, 256  # of a timed chain of matmuls
MATMUL_TOLERANCE = {"full": 1e-5, "tf32": 2e-3, "bf16": 1e-2}  # for the norm of the error, over that of the product


class Training(NamedTuple):
    milliseconds: list[float]  # for a step, in each round
    initial_loss: float
    first_epoch_loss: float  # over the batches in order


class Matmul(NamedTuple):
    milliseconds: list[float]  # in each round
    error: float
    packing: float = 0  # the milliseconds of each that nnjit spends on copies of its operands


def with_pytorch(task: Task) -> Outcome:
    """Run a task, unless PyTorch cannot use the card."""
    if importlib.util.find_spec("torch") is None:
        return Outcome(Status.NOT_RUN, "PyTorch is not installed")
    import torch

    if not torch.cuda.is_available():
        return Outcome(Status.NOT_RUN, f"PyTorch {torch.__version__} cannot use CUDA")
    return task()


def compile_training(workload: Workload, settings: Settings) -> Outcome:
    _warm_up(contenders.NNJIT, workload, settings)
    return Outcome(Status.PASSED)


def compile_matmul(settings: Settings, sizes: Sizes) -> Outcome:
    _module(contenders.NNJIT).matmul_chain(sizes.matmul_size, 1, settings)()
    return Outcome(Status.PASSED)


def time_training(contender: str, workload: Workload, settings: Settings, sizes: Sizes) -> Outcome:
    trainer, *losses = _warm_up(contender, workload, settings)
    ends: list[float] = []  # of epochs. The clock starts after the first, which may also upload the data.

    def is_done() -> bool:
        ends.append(time.perf_counter())
        return len(ends) > ROUNDS and ends[-1] - ends[0] >= ROUNDS * sizes.round_seconds

    trainer.fit_until(is_done)
    milliseconds = [1e3 * float(epochs.mean()) / workload.steps for epochs in np.array_split(np.diff(ends), ROUNDS)]
    text = f"{median(milliseconds):.3g} ms a step over {len(ends) - 1} epochs, losses {losses}"
    return Outcome(Status.PASSED, text, Training(milliseconds, *losses))


def compare_losses(trainings: dict[str, Training], precision: str) -> Outcome:
    """Contenders that start from the same weights and take the same batches must have the same losses."""
    if len(trainings) < 2:
        return Outcome(Status.NOT_RUN, "fewer than two contenders trained")
    initial = {name: training.initial_loss for name, training in trainings.items()}
    in_order = {name: training.first_epoch_loss for name, training in trainings.items()}
    scale = min(initial.values())
    race.require_equal(initial, race.LOSS_TOLERANCE[precision] * scale, "before training")
    race.require_equal(in_order, race.SAME_ORDER_TOLERANCE * scale, "on the same batches")
    return Outcome(Status.PASSED, f"{initial} before training, {in_order} on the same batches")


def find_placement(workload: Workload, settings: Settings) -> Outcome:
    """Where the layers are. A model chooses as it is built, for 32 rows, whatever the workload's batch size."""
    trainer = _module(contenders.NNJIT).Trainer(workload, settings)
    devices = " and ".join(sorted(set(trainer.model.placement.values())))
    return Outcome(Status.PASSED, devices, devices)


def time_matmul(contender: str, settings: Settings, sizes: Sizes) -> Outcome:
    """A long chain of matmuls less a chain of one: copies to and from the host are in both, and cancel."""
    chain_of = _module(contender).matmul_chain
    short = chain_of(sizes.matmul_size, 1, settings)
    x, weight = matmul_operands(sizes.matmul_size)
    expected = weight.astype(np.float64) @ x[-1]
    error = float(np.linalg.norm(short() - expected) / np.linalg.norm(expected))
    if not error <= (tolerance := MATMUL_TOLERANCE[settings.precision]):
        return Outcome(Status.FAILED, f"the product is off by {error:.1e}, and the limit is {tolerance:.0e}")

    def seconds_each(depth: int, rounds: int) -> list[float]:
        long = chain_of(sizes.matmul_size, 1 + depth, settings)
        long()
        return [(_seconds(long) - _seconds(short)) / depth for _ in range(rounds)]

    [guess] = seconds_each(LEAST_DEPTH, rounds=1)
    depth = max(LEAST_DEPTH, round(sizes.round_seconds / max(guess, sizes.round_seconds / MOST_DEPTH)))
    milliseconds = [1e3 * seconds for seconds in seconds_each(depth, ROUNDS)]
    measured = Matmul(milliseconds, error)
    if contender == contenders.NNJIT:
        pack = packing(sizes.matmul_size, settings.precision)
        measured = measured._replace(packing=1e3 * median(_seconds(lambda: pack(depth)) for _ in range(ROUNDS)) / depth)
    return Outcome(Status.PASSED, f"{median(milliseconds):.3g} ms, in chains of {depth}", measured)


def _warm_up(contender: str, workload: Workload, settings: Settings) -> tuple[CudaTrainer, float, float]:
    """A trainer that has nothing left to compile, its loss before training, and that of an epoch in order."""
    trainer = _module(contender).Trainer(workload, settings)
    return trainer, trainer.first_batch_loss(), trainer.fit(epochs=1, shuffle=False)


def _module(contender: str) -> ModuleType:
    return importlib.import_module(contenders.ON_CUDA[contender])


def _seconds(function: Callable[[], object]) -> float:
    return timeit.timeit(function, number=1)
