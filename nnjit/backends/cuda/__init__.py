"""The CUDA back end. Importing it costs nothing and needs nothing: numba-cuda loads when a device opens."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nnjit.errors import DeviceError

if TYPE_CHECKING:
    from nnjit.backends.cuda.device import CudaDevice

__all__ = ["device_count", "open_device"]

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
HOW_TO_INSTALL = 'run `pip install ".[cuda]"` in the nnjit checkout, or `pip install "numba-cuda[cu13]"`'

_devices: dict[int, CudaDevice] = {}
_opening = threading.Lock()


def open_device(index: int = 0) -> CudaDevice:
    """The one object for GPU `index`. If it cannot be used, a `DeviceError` says what is missing."""
    with _opening:
        if index not in _devices:
            _devices[index] = _open(index)
    _devices[index].context.check_process()
    return _devices[index]


def device_count() -> int:
    """It opens none of them, since an open GPU holds memory. Raises as `open_device` does."""
    with _importing() as is_simulated:
        if is_simulated:
            return 1
        from nnjit.backends.cuda.driver import count_devices

        return count_devices()


def _open(index: int) -> CudaDevice:
    with _importing() as is_simulated:
        from nnjit.backends.cuda.device import CudaDevice

        if is_simulated:
            from nnjit.backends.cuda.simulator import SimulatedContext

            return CudaDevice(SimulatedContext(index))
        from nnjit.backends.cuda.driver import DriverContext

        return CudaDevice(DriverContext(index))


@contextmanager
def _importing() -> Iterator[bool]:
    """For a block that loads numba-cuda. Gives whether Numba's simulator stands in for the driver."""
    from numba import config

    # Every machine without a GPU comes this way, so look for the driver before the slow imports.
    if not config.ENABLE_CUDASIM:
        try:
            ctypes.CDLL(DRIVER_LIBRARY)
        except OSError as error:
            raise DeviceError(
                f"CUDA needs NVIDIA's driver, and {DRIVER_LIBRARY} could not be loaded. "
                'Install the driver if this machine has an NVIDIA GPU, or use device="cpu".'
            ) from error
    if importlib.util.find_spec("numba_cuda") is None:
        raise DeviceError(f"CUDA needs numba-cuda, which is not installed: {HOW_TO_INSTALL}.")
    try:
        yield bool(config.ENABLE_CUDASIM)
    except ImportError as error:
        raise DeviceError(f"numba-cuda could not be imported ({error}): {HOW_TO_INSTALL}.") from error


def _reset_lock() -> None:
    """Another thread may have held the lock at the fork."""
    global _opening
    _opening = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
