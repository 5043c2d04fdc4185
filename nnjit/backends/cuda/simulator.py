"""Numba's CUDA simulator (`NUMBA_ENABLE_CUDASIM=1`) as a GPU: kernels run as Python, on host memory."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from nnjit.backends.cuda.array import DeviceArray, Memory
from nnjit.backends.cuda.context import Capability, Context, Launch
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import ALIGNMENT
from nnjit.errors import DeviceError

NOMINAL_FREE_BYTES = 1 << 30


@dataclass(eq=False)
class HostMemory(Memory):
    keeper: object


class SimulatedContext(Context):
    """The simulator as a context. It reports the oldest card that nnjit supports, with a single multiprocessor."""

    index = 0
    product_name = "Numba's CUDA simulator"
    multiprocessors = 1
    simulated = True

    def __init__(self) -> None:
        self._one_kernel_at_a_time = threading.Lock()

    def check_process(self) -> None:
        """Host memory survives a fork."""

    def compute_capability(self) -> Capability:
        return 7, 5

    def shared_bytes(self) -> int:
        return 64 << 10

    def free_bytes(self) -> int:
        return NOMINAL_FREE_BYTES

    def allocate(self, nbytes: int) -> Memory:
        try:
            buffer = np.empty(nbytes + ALIGNMENT, np.uint8)
        except MemoryError as error:
            raise DeviceError(f"The CUDA simulator is out of memory: {nbytes:,} bytes are needed.") from error
        return HostMemory(buffer.ctypes.data + -buffer.ctypes.data % ALIGNMENT, self.index, None, buffer)

    def locate(self, address: int) -> int:
        return self.index

    def borrow(self, lender: object, address: int) -> Memory:
        if not isinstance(lender, DeviceArray):
            raise DeviceError("NUMBA_ENABLE_CUDASIM is set, and the simulator cannot read a real GPU's arrays.")
        return HostMemory(address, self.index, None, lender)

    def run_after(self, stream: int) -> None:
        """The simulator's streams never have work pending."""

    def run_before(self, stream: int) -> None:
        """Work is done by the time that it is queued."""

    def upload(self, address: int, source: np.ndarray, ahead: bool = False) -> None:
        self.copy(address, source.ctypes.data, source.size)

    def download(self, target: np.ndarray, address: int) -> None:
        self.copy(target.ctypes.data, address, target.size)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def synchronize(self) -> None:
        """Work is done by the time that it is queued."""

    def prepare(self, launch: Launch) -> Callable[[], None]:
        # The simulator copies the arrays given to a kernel, which would part views of the same memory.
        args = _on_host(launch.args)

        def thread() -> None:
            with np.errstate(all="ignore"):  # a GPU overflows in silence
                launch.kernel(*args)

        return cuda.jit(thread)[launch.grid, launch.block, 0, launch.shared]

    def record(self, prepared: Sequence[Callable[[], None]]) -> Callable[[int], None]:
        def replay(repeats: int) -> None:
            with self._one_kernel_at_a_time:
                for _ in range(repeats):
                    for launch in prepared:
                        launch()

        return replay


def array_at(address: int, length: int, like: np.ndarray) -> np.ndarray:
    """The simulator's twin of `ptx.array_at`."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * (length * like.itemsize)).from_address(int(address))).view(
        like.dtype
    )


def _on_host(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return getattr(type(argument), "_make", tuple)(map(_on_host, argument))
    if not isinstance(argument, DeviceArray):
        return argument
    if not argument.size:
        return np.empty(argument.shape, argument.dtype)
    return np.asarray(SimpleNamespace(__array_interface__=argument.__cuda_array_interface__, base=argument))
