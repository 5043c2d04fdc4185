"""The CUDA back end. Importing it costs nothing and needs nothing: numba-cuda loads when a device opens."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from nnjit.errors import DeviceError
from nnjit.support.first_use import undisturbed

if TYPE_CHECKING:
    from nnjit.backends.cuda.device import CudaDevice

__all__ = ["device_count", "open_device"]

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
NOT_INITIALIZED, NO_DEVICE = 3, 100  # statuses of the driver
FORKED = (
    "CUDA was initialised before this process was forked, so it cannot be used here. Start processes with "
    'multiprocessing.get_context("spawn"), or use device="cpu".'
)

_devices: dict[int, CudaDevice | DeviceError] = {}  # a failure is kept too: it is slow to find, and lasts


class Driver(NamedTuple):
    gpus: int
    major: int  # the newest release of CUDA that it runs


def open_device(index: int = 0) -> CudaDevice:
    """The one object for GPU `index`. If it cannot be used, a `DeviceError` says why."""
    if index not in _devices:
        with undisturbed():
            if index not in _devices:  # another thread may have been first
                _devices[index] = _device_or_failure(index)
    if isinstance(device := _devices[index], DeviceError):
        raise DeviceError(*device.args) from device.__cause__
    device.context.check_process()
    return device


def device_count() -> int:
    """How many GPUs the driver sees, whatever packages are installed. Raises `DeviceError` if it will not say."""
    return _started_driver().gpus


def _device_or_failure(index: int) -> CudaDevice | DeviceError:
    driver = _started_driver()
    if not 0 <= index < driver.gpus:
        hint = "NUMBA_ENABLE_CUDASIM is set." if _is_simulated() else "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        raise DeviceError(f"There is no cuda:{index}: the driver sees {driver.gpus} GPUs. {hint}")
    try:
        return _open(index, driver)
    except DeviceError as error:
        return error


def _open(index: int, driver: Driver) -> CudaDevice:
    from nnjit.backends.cuda.stack import Proof

    proof = Proof(driver.major)
    proof.imports()
    from nnjit.backends.cuda.device import CudaDevice

    if _is_simulated():
        from nnjit.backends.cuda.simulator import SimulatedContext

        return CudaDevice(SimulatedContext())
    return CudaDevice(proof.context(index))


def _started_driver() -> Driver:
    """Initialise the driver through ctypes, since NVIDIA's bindings may be missing or broken."""
    if _is_simulated():
        return Driver(gpus=1, major=13)
    try:
        library = ctypes.CDLL(DRIVER_LIBRARY)
        status = library.cuInit(0)
    except (OSError, AttributeError) as error:
        raise DeviceError(
            f"CUDA needs NVIDIA's driver, and {DRIVER_LIBRARY} could not be loaded. "
            'Install the driver if this machine has an NVIDIA GPU, or use device="cpu".'
        ) from error
    if status == NOT_INITIALIZED:
        raise DeviceError(FORKED)
    if status not in (0, NO_DEVICE):
        raise DeviceError(f"NVIDIA's driver would not start (CUDA error {status}). See whether `nvidia-smi` works.")
    count, version = ctypes.c_int(), ctypes.c_int()
    library.cuDeviceGetCount(ctypes.byref(count))
    library.cuDriverGetVersion(ctypes.byref(version))
    return Driver(count.value, version.value // 1000)


def _is_simulated() -> bool:
    return bool(_numba_config().ENABLE_CUDASIM)


@functools.cache
def _numba_config() -> Any:
    with undisturbed():
        from numba import config

    return config
