"""A GPU as a `Device`: arrays, and copies to, from and within it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnjit.backends.cuda.array import DeviceArray, IndirectMemory, contiguous_strides
from nnjit.backends.cuda.context import Capability, Context
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.device import Device, Settings, Work
from nnjit.errors import DataError, DeviceError, ShapeError

# From data sheets. No card has timed these kernels yet.
LAUNCH_SECONDS = 3e-6  # the time of a kernel with little to do, within a graph
MULTIPROCESSOR_FLOPS = 100e9  # half the float32 peak of a T4's, and a fifth of an H100's
MULTIPROCESSOR_BYTES_PER_SECOND = 6e9  # most of a T4's share of its memory's bandwidth
FLOAT64_SLOWDOWN, DATA_CENTRE_FLOAT64_SLOWDOWN = 32, 8  # the A100, H100 and B200 have many float64 units


class CudaDevice(Device):
    """Copies and programs run in the order in which they were asked for, from whichever thread."""

    kind = "cuda"

    def __init__(self, context: Context) -> None:
        self.context = context
        self.index = context.index
        self.name = f"cuda:{self.index}" if self.index else "cuda"
        self.product_name = context.product_name
        self.multiprocessors = context.multiprocessors
        self.simulated = context.simulated

    @property
    def compute_capability(self) -> Capability:
        return self.context.compute_capability()

    @property
    def shared_bytes(self) -> int:
        """The most shared memory, static and dynamic together, that a block can have."""
        return self.context.shared_bytes()

    def free_bytes(self) -> int:
        return self.context.free_bytes()

    def synchronize(self) -> None:
        """Wait for all the work queued so far."""
        self.context.synchronize()

    def allocate(self, nbytes: int) -> DeviceArray:
        memory = self.context.allocate(int(nbytes))
        return DeviceArray(memory, memory.address, (int(nbytes),), (1,), np.dtype(np.uint8))

    def view(self, memory: DeviceArray, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        dtype, shape = np.dtype(dtype), tuple(map(int, shape))
        if not 0 <= offset <= memory.nbytes - math.prod(shape) * dtype.itemsize:
            raise ShapeError(f"{dtype} {shape} at offset {offset} does not fit in {memory.nbytes} bytes.")
        strides = contiguous_strides(shape, dtype.itemsize)
        return DeviceArray(memory.owner, memory.address + int(offset), shape, strides, dtype)

    def adopt(self, foreign: Any) -> DeviceArray:
        """A view, with no copy, of an object on this GPU that has `__cuda_array_interface__`.

        Later work on this device waits for the stream that the interface names.
        """
        interface = foreign.__cuda_array_interface__
        array = self.borrow(foreign, interface)
        if array.size and interface.get("stream") is not None:
            self.context.run_after(interface["stream"])
        return array

    def borrow(self, lender: object, interface: Mapping[str, Any]) -> DeviceArray:
        """As `adopt`, for a caller that has read the interface and will see to its stream."""
        if interface.get("mask") is not None:
            raise DataError("Expected a GPU array without a mask. Fill in the masked values first.")
        dtype, shape = np.dtype(interface["typestr"]), tuple(map(int, interface["shape"]))
        if 0 in shape:
            return self.empty(shape, dtype)
        strides = tuple(map(int, interface.get("strides") or contiguous_strides(shape, dtype.itemsize)))
        memory = self.context.borrow(lender, interface["data"][0])
        return DeviceArray(memory, memory.address, shape, strides, dtype)

    def indirect(self, nbytes: int) -> DeviceArray:
        """A stand-in for the bytes of whichever array `redirect` last gave it. Its own length is only nominal."""
        memory = IndirectMemory(0, self.index, None, self.empty((2,), np.int64))
        return DeviceArray(memory, 0, (nbytes,), (1,), np.dtype(np.uint8))

    def redirect(self, indirect: DeviceArray, array: DeviceArray) -> None:
        """Point `indirect` at a C-contiguous `array`, which the caller keeps alive for as long as kernels read it."""
        assert isinstance(indirect.owner, IndirectMemory)
        self.check_resident(array)
        self.write(indirect.owner.pointer, np.array([array.address, array.size]))

    def write(self, target: DeviceArray, source: np.ndarray | DeviceArray, ahead: bool = False) -> None:
        """With `ahead`, a copy from the host runs beside the work that is queued, which must not use `target`."""
        if isinstance(source, DeviceArray):
            self.copy(target, source)
            return
        if source.shape != target.shape:
            raise ShapeError(f"Cannot write an array of shape {source.shape} to one of shape {target.shape}.")
        packed = np.ascontiguousarray(source.transpose(self._memory_order(target)), target.dtype)
        if target.size:
            self.context.upload(target.address, packed.reshape(-1).view(np.uint8), ahead)

    def read(self, source: DeviceArray) -> np.ndarray:
        order = self._memory_order(source)
        packed = np.empty([source.shape[axis] for axis in order], source.dtype)
        if source.size:
            self.context.download(packed.reshape(-1).view(np.uint8), source.address)
        return np.asarray(packed.transpose(np.argsort(order)), order="C")

    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        """Copy between arrays on this GPU that are laid out alike, with no gaps, and do not overlap."""
        self.check_resident(source)
        self.check_resident(target)
        alike = (source.shape, source.dtype) == (target.shape, target.dtype)
        are_row_major = source.contiguous and target.contiguous
        if not (alike and (are_row_major or source.transpose(self._memory_order(target)).contiguous)):
            raise ShapeError(f"Cannot copy {source} to {target}: their shapes, types and layouts must match.")
        if 0 < abs(target.address - source.address) < target.nbytes:
            raise ShapeError(f"Cannot copy {source} to {target}: they overlap.")
        if target.size and target.address != source.address:
            self.context.copy(target.address, source.address, target.nbytes)

    def program(self, settings: Settings) -> CudaProgram:
        return CudaProgram(self, settings)

    def estimate(self, work: Work, settings: Settings) -> float:
        flops = work.flops * (self._float64_slowdown if work.dtype == np.float64 else 1)
        alone = max(flops / MULTIPROCESSOR_FLOPS, work.nbytes / MULTIPROCESSOR_BYTES_PER_SECOND)
        return LAUNCH_SECONDS + alone / self.multiprocessors

    @property
    def _float64_slowdown(self) -> int:
        return (
            DATA_CENTRE_FLOAT64_SLOWDOWN if self.compute_capability in ((8, 0), (9, 0), (10, 0)) else FLOAT64_SLOWDOWN
        )

    def check_resident(self, array: DeviceArray) -> None:
        if array.owner.device_index != self.index:
            raise DeviceError(f"Expected an array on cuda:{self.index}, not cuda:{array.owner.device_index}.")

    def _memory_order(self, array: DeviceArray) -> list[int]:
        """The order of axes in which a gap-free array on this GPU is contiguous."""
        self.check_resident(array)
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        if not array.transpose(order).contiguous:
            raise ShapeError(f"Only an array without gaps can be copied, but got {array}.")
        return order
