"""Calling the `cuda=` link of a foreign function: a kernel inside a program, or Python between two programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from nnjit.backends.cuda.array import DeviceArray
from nnjit.backends.cuda.device import CudaDevice
from nnjit.backends.cuda.kernels.grid import ceil_divide
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS
from nnjit.ops.host import HostCall, WrongResult


def record(
    program: CudaProgram, op: HostCall, arguments: Sequence[DeviceArray], targets: Sequence[DeviceArray]
) -> None:
    """`kernel(*arguments, *targets)`, with at least a thread for each element of the largest target."""
    arrays = [array if array.ndim else array.reshape(1) for array in (*arguments, *targets)]
    program.launch(op.callee, ceil_divide(max(target.size for target in targets), THREADS), THREADS, *arrays)


def call(device: CudaDevice, op: HostCall, arguments: Sequence[DeviceArray], targets: Sequence[DeviceArray]) -> None:
    """Call a Python function on GPU arrays. It may use any stream, so the device is synchronised first."""
    device.synchronize()
    returned = op.untraced(arguments)
    for position, (result, target) in enumerate(zip(op.listed(returned), targets, strict=True)):
        if not hasattr(result, "__cuda_array_interface__"):
            raise WrongResult(f"The type of {op.result_name(position)}", "an array on the GPU", type(result).__name__)
        array = device.adopt(result)
        op.check(position, array, target)
        device.write(target, array if array.dtype == target.dtype and array.contiguous else device.read(array))
    device.synchronize()  # before what it returned is freed


def on_host(device: CudaDevice, change: Callable[[np.ndarray], None], vector: DeviceArray) -> Callable[[], None]:
    """A function that lets `change` work on `vector`, by way of a copy in the host's memory."""
    staged = np.empty(vector.shape, vector.dtype)

    def run() -> None:
        device.context.download(staged.view(np.uint8), vector.address)
        change(staged)
        device.write(vector, staged)

    return run
