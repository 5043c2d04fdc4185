"""The CPU back end: `@njit` kernels, generic over shapes, run from a table by a small native loop."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from nnjit.backends import host_memory
from nnjit.backends.cpu import host
from nnjit.backends.cpu.program import BYTES_PER_NANOSECOND, SMALLEST_SHARD, CpuProgram
from nnjit.backends.device import Device, Settings, Work

__all__ = ["open_device"]

CALL_NANOSECONDS = 100
LANE_FLOPS_PER_NANOSECOND = 9  # two fused multiply-adds a cycle, at three quarters of a 3 GHz core's peak
SCALING = 0.75  # n threads are n ** SCALING times as fast as one


class CpuDevice(Device):
    kind = name = "cpu"

    def allocate(self, nbytes: int) -> np.ndarray:
        return host_memory.allocate(nbytes)

    def view(self, memory: np.ndarray, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.ndarray(shape, dtype, memory, offset)

    def write(self, target: np.ndarray, source: np.ndarray) -> None:
        target[...] = source

    def read(self, source: np.ndarray) -> np.ndarray:
        return source.copy()

    def writer(self, target: np.ndarray) -> Callable[[np.ndarray], None]:
        return partial(operator.setitem, target, ...)

    def reader(self, source: np.ndarray) -> Callable[[], np.ndarray]:
        return source.copy

    def program(self, settings: Settings) -> CpuProgram:
        return CpuProgram(self, settings)

    def estimate(self, work: Work, settings: Settings) -> float:
        rate = LANE_FLOPS_PER_NANOSECOND * host.lanes(work.dtype)
        alone = max(work.flops / rate, work.nbytes / BYTES_PER_NANOSECOND)
        threads = min(max(alone // SMALLEST_SHARD, 1), settings.threads)
        return 1e-9 * (CALL_NANOSECONDS + alone / threads**SCALING)


_device = CpuDevice()


def open_device(index: int = 0) -> CpuDevice:
    return _device
