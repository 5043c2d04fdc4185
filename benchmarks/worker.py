"""A contender in a process of its own, away from the others' threads, allocators and CPU flags."""

from __future__ import annotations

import importlib
import multiprocessing
import time
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Self, TypeVar

import numpy as np

from benchmarks.algorithms import Batch
from benchmarks.contenders import Settings
from benchmarks.workloads import Workload

T = TypeVar("T")

IDLE_WINDOW_SECONDS = 0.03
IDLE_TIMEOUT_SECONDS = 5


class Worker:
    """Every call returns only once the contender's threads have gone to sleep."""

    def __init__(self, module: str, settings: Settings) -> None:
        self.module, self.settings = module, settings
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.shutdown(cancel_futures=True)

    def suits(self, workload: Workload) -> bool:
        return self._call(_suits, self.module, workload)

    def load(self, workload: Workload) -> float:
        """Start a workload afresh. Returns its loss on the first batch."""
        return self._call(_load, self.module, workload, self.settings)

    def fit(self, epochs: int, shuffle: bool = True) -> tuple[float, float]:
        """The seconds that training took, and the loss that it reached."""
        return self._call(_fit, epochs, shuffle)

    def weights_after(self, steps: int) -> dict[str, np.ndarray]:
        return self._call(_weights_after, steps)

    def matmul_seconds(self, size: int, depth: int) -> float:
        """The time of a chain of `depth` square matmuls, once it has run before."""
        return self._call(_matmul_seconds, self.module, size, depth, self.settings)

    def load_imported(self, net: str) -> np.ndarray:
        """Get ready to predict with one of `imported_nets`. Returns its output."""
        return self._call(_load_imported, self.module, net, self.settings)

    def predict_seconds(self, calls: int) -> float:
        """The mean time of a call."""
        return self._call(_predict_seconds, calls)

    def load_function(self, maker: str, subject: object) -> None:
        """Make the function of arrays that the two methods below call, with the contender's `maker`."""
        self._call(_load_function, self.module, maker, subject, self.settings)

    def results(self, batches: Sequence[Batch]) -> np.ndarray:
        """All the numbers that it returns for these batches, end to end."""
        return self._call(_results, batches)

    def call_seconds(self, batches: Sequence[Batch], seconds: float = 0) -> float:
        """The mean time of a call, over whole passes through the batches that last at least `seconds` in all."""
        return self._call(_call_seconds, batches, seconds)

    def peak_bytes(self) -> int:
        return self._call(_peak_bytes)

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        result = self.process.submit(function, *arguments).result()
        self.process.submit(_wait_until_idle).result()
        return result


# The rest runs in the contender's process.

_loaded: dict[object, Any] = {}


def _suits(module: str, workload: Workload) -> bool:
    contender = importlib.import_module(module)
    return not hasattr(contender, "suits") or contender.suits(workload)


def _load(module: str, workload: Workload, settings: Settings) -> float:
    _loaded.clear()
    _loaded["trainer"] = importlib.import_module(module).Trainer(workload, settings)
    return _loaded["trainer"].first_batch_loss()


def _fit(epochs: int, shuffle: bool) -> tuple[float, float]:
    start = time.perf_counter()
    loss = _loaded["trainer"].fit(epochs, shuffle)
    return time.perf_counter() - start, loss


def _weights_after(steps: int) -> dict[str, np.ndarray]:
    return _loaded["trainer"].weights_after(steps)


def _matmul_seconds(module: str, size: int, depth: int, settings: Settings) -> float:
    if (size, depth) not in _loaded:
        _loaded[size, depth] = importlib.import_module(module).matmul_chain(size, depth, settings)
        _loaded[size, depth]()
    start = time.perf_counter()
    _loaded[size, depth]()
    return time.perf_counter() - start


def _load_imported(module: str, net: str, settings: Settings) -> np.ndarray:
    _loaded["predict"] = importlib.import_module(module).imported(net, settings)
    return _loaded["predict"]()


def _predict_seconds(calls: int) -> float:
    _loaded["predict"]()
    return timeit.timeit(_loaded["predict"], number=calls) / calls


def _load_function(module: str, maker: str, subject: object, settings: Settings) -> None:
    _loaded["function"] = getattr(importlib.import_module(module), maker)(subject, settings)


def _results(batches: Sequence[Batch]) -> np.ndarray:
    return np.concatenate([np.ravel(_loaded["function"](*batch)) for batch in batches])


def _call_seconds(batches: Sequence[Batch], seconds: float) -> float:
    function, calls, start = _loaded["function"], 0, time.perf_counter()
    while True:
        for batch in batches:
            function(*batch)
        calls += len(batches)
        if (elapsed := time.perf_counter() - start) >= seconds:
            return elapsed / calls


def _peak_bytes() -> int:
    from benchmarks.one_epoch import peak_bytes  # Late: Windows has no `resource`.

    return peak_bytes()


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their last job, which would slow the next contender's round."""
    deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        busy_before = time.process_time()
        time.sleep(IDLE_WINDOW_SECONDS)
        if time.process_time() - busy_before < 0.05 * IDLE_WINDOW_SECONDS:
            return
    raise RuntimeError("A contender's threads never stop spinning. Unset OMP_WAIT_POLICY and the like.")
