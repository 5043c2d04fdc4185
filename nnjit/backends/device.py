"""What a back end provides: memory on a `Device`, and a `Program` in which kernels record their launches."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from nnjit.backends.prepared import PreparedWeights

Array: TypeAlias = Any
"""A view of a device's memory: a NumPy array on the CPU, a `DeviceArray` on a GPU.

Both have `shape`, `strides` (in bytes), `dtype`, `ndim`, `size`, `itemsize`, `nbytes`, `reshape`, `transpose`
and basic slicing. A view keeps its memory alive.
"""

ALIGNMENT = 256  # bytes; what CUDA gives an allocation, and a multiple of every cache line


@dataclass(frozen=True)
class Settings:
    """The choices of a model that bear on its kernels."""

    threads: int = 1
    precision: str = "full"
    specialize: bool = False
    prepared: PreparedWeights | None = None  # for inference on weights that seldom change
    one_block: bool = False  # whether a GPU's kernels must be able to run within one block of another kernel


class Work(NamedTuple):
    """What one kernel has to do."""

    flops: int  # in matrix products and convolutions
    nbytes: int  # read and written
    dtype: np.dtype


class Device(ABC):
    """A place to keep arrays and run kernels."""

    kind: str  # "cpu" or "cuda": the key under which kernels are registered
    name: str  # "cpu", "cuda", "cuda:1"

    @abstractmethod
    def allocate(self, nbytes: int) -> Array:
        """Uninitialised, aligned memory as a vector of bytes. Raises `DeviceError` if there is not enough."""

    @abstractmethod
    def view(self, memory: Array, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """A C-contiguous array that starts `offset` bytes into `memory`."""

    @abstractmethod
    def write(self, target: Array, source: np.ndarray) -> None:
        """Copy from the host. `target` has the shape of `source` and no gaps, in any order of axes."""

    @abstractmethod
    def read(self, source: Array) -> np.ndarray:
        """A new C-contiguous host copy of an array without gaps, once the work before it is done."""

    def writer(self, target: Array) -> Callable[[Array], None]:
        """`write` for a target that is written often."""
        return partial(self.write, target)

    def reader(self, source: Array) -> Callable[[], np.ndarray]:
        """`read` for a source that is read often."""
        return partial(self.read, source)

    @abstractmethod
    def program(self, settings: Settings) -> Program:
        """An empty program for this device."""

    @abstractmethod
    def estimate(self, work: Work, settings: Settings) -> float:
        """Roughly how many seconds a kernel takes, as one of many in a program."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self.view(self.allocate(math.prod(shape) * np.dtype(dtype).itemsize), 0, shape, dtype)

    def __repr__(self) -> str:
        return self.name


class Scratch:
    """Working memory that a kernel has only while it runs, and so shares with those of other nodes and programs."""

    def __init__(self) -> None:
        self._idle: list[Array] = []
        self._busy: list[Array] = []

    def take(self, device: Device, nbytes: int) -> Array:
        """A piece of at least `nbytes`.

        One that is outgrown is replaced by one at least twice as large, so few accumulate.
        """
        fitting = [index for index, memory in enumerate(self._idle) if memory.nbytes >= nbytes]
        if fitting:
            self._busy.append(self._idle.pop(fitting[0]))
        else:
            self._busy.append(device.allocate(max(nbytes, 2 * self._idle.pop().nbytes if self._idle else 0)))
        return self._busy[-1]

    def release(self) -> None:
        """Let later nodes reuse all that has been taken."""
        self._idle, self._busy = sorted(self._idle + self._busy, key=lambda memory: memory.nbytes), []


class Program(ABC):
    """A sequence of kernel launches over fixed addresses: recorded once, then run any number of times.

    Each back end adds its own way to record a launch. A program keeps alive all that its launches refer to.
    """

    def __init__(self, device: Device, settings: Settings) -> None:
        self.device, self.settings = device, settings
        self.nbytes = 0  # of its constants and tables
        self.read_only_bytes = 0  # of the weights that its plan reads whole and never changes
        self.steady_weights: Collection[Array] = ()  # the memory of each that may be prepared once
        self.runs_unattended = False  # whether its plan takes and gives nothing, and so is run many times over
        self.scratch_pool = Scratch()

    def constant(self, values: np.ndarray) -> Array:
        """A copy on the device of a table that was worked out while planning."""
        array = self.device.empty(values.shape, values.dtype)
        self.device.write(array, values)
        self.nbytes += values.nbytes
        return array

    def scratch(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Uninitialised working memory, which is the current node's until `end_node`."""
        memory = self.scratch_pool.take(self.device, math.prod(shape) * np.dtype(dtype).itemsize)
        return self.device.view(memory, 0, shape, dtype)

    def end_node(self) -> None:
        """Let later nodes reuse the scratch handed out so far."""
        self.scratch_pool.release()

    def strip(self) -> None:  # noqa: B027 (a back end need not)
        """Forget what a finished program does not need in order to run."""

    @abstractmethod
    def finish(self) -> None:
        """Stop recording, and make the program ready to run."""

    @abstractmethod
    def run(self, repeats: int = 1) -> None:
        """Run the launches `repeats` times over. It may return before they end; `Device.read` waits."""
