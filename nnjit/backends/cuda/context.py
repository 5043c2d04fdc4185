"""What a `CudaDevice` needs from beneath it. The driver provides it, and so does Numba's simulator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnjit.backends.cuda.array import Memory

Kernel: TypeAlias = Any
"""A `@cuda.jit` function."""

Dimensions: TypeAlias = tuple[int, int, int]
Capability: TypeAlias = tuple[int, int]


class Launch(NamedTuple):
    kernel: Kernel
    grid: Dimensions
    block: Dimensions
    args: tuple[Any, ...]
    shared: int  # bytes of dynamic shared memory


class Context(ABC):
    """One GPU, with one queue of work that all threads share."""

    index: int
    product_name: str
    multiprocessors: int
    simulated: bool

    @abstractmethod
    def check_process(self) -> None:
        """Raise `DeviceError` if this process cannot use the context."""

    @abstractmethod
    def compute_capability(self) -> Capability: ...

    @abstractmethod
    def shared_bytes(self) -> int:
        """The most shared memory that a block can have."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def locate(self, address: int) -> int:
        """The index of the GPU that has this address, which may be another one."""

    @abstractmethod
    def borrow(self, lender: object, address: int) -> Memory:
        """Memory that `lender` keeps alive. It is held until the work on that memory is done."""

    @abstractmethod
    def run_after(self, stream: int) -> None:
        """Make what is queued from now on wait for what `stream` has now. The host does not wait."""

    @abstractmethod
    def run_before(self, stream: int) -> None:
        """Make what `stream` gets from now on wait for what is queued now. The host does not wait."""

    @abstractmethod
    def upload(self, address: int, source: np.ndarray, ahead: bool = False) -> None:
        """Queue a copy of a vector of bytes, which the caller may change as soon as this returns.

        With `ahead` it does not wait for the work before it. The work after it still waits for it.
        """

    @abstractmethod
    def download(self, target: np.ndarray, address: int) -> None:
        """Wait for the queue, and fill a vector of bytes."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def prepare(self, launch: Launch) -> Any:
        """Do all the work of a launch that can be done once, and return what `record` needs."""

    @abstractmethod
    def record(self, prepared: Sequence[Any]) -> Callable[[int], None]:
        """A function that queues these launches a given number of times."""
