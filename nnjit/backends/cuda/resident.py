"""A step that stays on one multiprocessor: one block runs all its kernels, step after step, in shared memory.

The kernels are the ordinary ones. Their arguments become constants, so sizes fold into the code.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from llvmlite import ir

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.arguments import leaves, numba_type
from nnjit.backends.cuda.array import DeviceArray, Memory
from nnjit.backends.cuda.context import Kernel, Launch
from nnjit.backends.cuda.one_block import in_one_block, kernel_from
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.ptx import VECTOR_BYTES
from nnjit.backends.cuda.threads import THREADS, inline
from nnjit.backends.cuda.toolkit import cuda, intrinsic
from nnjit.backends.device import Array, Settings

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from nnjit.backends.cuda.device import CudaDevice

WORD = 4  # bytes
TURN_BYTES = THREADS * WORD  # at the start of shared memory: the thread of a larger grid that each one now plays
STATIC_BYTES = 24 << 10  # left for the kernels' own shared arrays


def room(device: CudaDevice) -> int:
    """The bytes of shared memory that a resident step's arrays can have."""
    return device.shared_bytes - STATIC_BYTES - TURN_BYTES


@dataclass
class Region:
    """A stretch of memory that overlapping arrays cover."""

    start: int
    end: int
    is_temporary: bool
    offset: int | None = None  # in shared memory, if it lies there

    def holds(self, array: DeviceArray) -> bool:
        return self.start <= array.address < self.end


class ResidentProgram(CudaProgram):
    """One launch, however many times it is run.

    Args:
        arena: the memory of intermediate values, which need not outlast a step.
        state: the variables that a step reads and writes, which have the first claim to shared memory.
        logs: those that it only writes a row of, which stay where they are.
    """

    def __init__(
        self, device: CudaDevice, settings: Settings, arena: Array, state: Sequence[Array], logs: Sequence[Array]
    ) -> None:
        super().__init__(device, replace(settings, one_block=True))
        self._temporary, self._state, self._logs = {arena.owner}, [array for array in state if array.size], logs
        self._parts: list[Launch] = []  # these keep the arrays alive
        self._steps = self.constant(np.zeros(1, np.int64))

    def scratch(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        array = super().scratch(shape, dtype)
        self._temporary.add(array.owner)
        return array

    def launch_blocks(self, kernel: Kernel, blocks: int, *args: Any, may_follow: bool = False) -> None:
        if blocks:
            self._parts.append(Launch(kernel, (blocks, 1, 1), (THREADS, 1, 1), args, 0))

    def finish(self) -> None:
        assert not self.launches, f"{self.launches[0].kernel.__name__} should have declined `one_block`"
        arrays = [x for part in self._parts for x in leaves(part.args) if isinstance(x, DeviceArray) and x.size]
        regions = _regions([*arrays, *self._state], self._temporary)
        state = [region for region in regions if any(map(region.holds, self._state))]
        movable = (region for region in regions if not any(map(region.holds, self._logs)))
        shared = _place([*state, *sorted(movable, key=lambda region: region.end - region.start)], room(self.device))
        kept = [region for region in regions if region.offset is not None and not region.is_temporary]
        parts = tuple(Part(part.kernel, part.grid[0], _described(part.args, regions)) for part in self._parts)
        addresses = self.constant(np.array([region.start for region in regions], np.int64))
        copies = self._copies(kept), self._copies(region for region in kept if region in state)
        self.launch(_resident_kernel(parts), 1, THREADS, self._steps, addresses, *copies, shared=shared)
        super().finish()

    def _copies(self, regions: Iterable[Region]) -> Array:
        """A row for each region: its address, its first word in shared memory, and its number of words."""
        rows = [(each.start, (each.offset or 0) // WORD, (each.end - each.start) // WORD) for each in regions]
        return self.constant(np.array(rows, np.int64).reshape(-1, 3))

    def run(self, repeats: int = 1) -> None:
        self.device.write(self._steps, np.array([repeats]))
        super().run()


def _regions(arrays: Iterable[DeviceArray], temporary: Collection[Memory]) -> list[Region]:
    """In the order of their first use, which unlike their addresses is the same in every process."""
    arrays, regions = list(arrays), list[Region]()
    for array in sorted(arrays, key=lambda array: array.address):
        end = array.address + array.itemsize + int(np.dot(np.subtract(array.shape, 1), array.strides))
        if regions and regions[-1].holds(array):
            regions[-1].end = max(regions[-1].end, end)
        else:
            regions.append(Region(array.address, end, array.owner in temporary))
    return sorted(regions, key=lambda region: next(n for n, array in enumerate(arrays) if region.holds(array)))


def _place(regions: Iterable[Region], room: int) -> int:
    """Give shared memory to each region that still fits and can be copied in words. Returns the bytes needed."""
    used = 0
    for region in regions:
        start, size = used + (region.start - used) % VECTOR_BYTES, region.end - region.start
        is_movable = region.is_temporary or region.start % WORD == size % WORD == 0
        if region.offset is None and is_movable and start + size <= room:
            region.offset, used = TURN_BYTES + start, start + size
    return TURN_BYTES + used + -used % WORD


# Arguments as constants.


class Place(NamedTuple):
    """An array, `offset` bytes into shared memory or else into a region in global memory."""

    type: Any
    region: int | None
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Number(NamedTuple):
    type: Any
    dtype: np.dtype
    bytes: bytes  # since equal floats may differ, as 0 and -0 do


class Group(NamedTuple):
    type: Any
    items: tuple[Any, ...]


class Part(NamedTuple):
    kernel: Kernel
    blocks: int
    args: Group


def _described(argument: Any, regions: Sequence[Region]) -> Any:
    kind = numba_type(argument)
    if isinstance(argument, tuple):
        return Group(kind, tuple(_described(item, regions) for item in argument))
    [leaf] = leaves(argument)
    if not isinstance(leaf, DeviceArray):
        return Number(kind, leaf.dtype, leaf.tobytes())
    if not leaf.size:
        return Place(kind, None, 0, leaf.shape, leaf.strides)
    [(number, region)] = [(n, region) for n, region in enumerate(regions) if region.holds(leaf)]
    offset = leaf.address - region.start + (region.offset or 0)
    return Place(kind, number if region.offset is None else None, offset, leaf.shape, leaf.strides)


def _maker(arguments: Group) -> Any:
    """An intrinsic that gives these arguments, from shared memory as bytes and the table of regions' addresses."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, given: Any) -> ir.Value:
        shared, addresses = (
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip(signature.args, given, strict=True)
        )

        def made(item: Any) -> ir.Value:
            if isinstance(item, Group):
                return context.make_tuple(builder, item.type, list(map(made, item.items)))
            if isinstance(item, Number):
                return context.get_constant(item.type, np.frombuffer(item.bytes, item.dtype).item())
            memory = shared
            if item.region is not None:
                memory = builder.inttoptr(builder.load(builder.gep(addresses, [ptx.I64(item.region)])), shared.type)
            array, element = context.make_array(item.type)(context, builder), context.get_data_type(item.type.dtype)
            data = builder.bitcast(builder.gep(memory, [ptx.I64(item.offset)]), element.as_pointer())
            shape, strides = (list(map(ptx.I64, numbers)) for numbers in (item.shape, item.strides))
            itemsize = ptx.I64(context.get_abi_sizeof(element))
            context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
            return array._getvalue()

        return made(arguments)

    return intrinsic(lambda typing_context, shared, addresses: (arguments.type(shared, addresses), generate))


# The kernel.


@inline
def _played_thread() -> np.int64:
    return np.int64(cuda.shared.array(0, np.uint32, alignment=VECTOR_BYTES)[cuda.threadIdx.x])


@inline
def _play(block: int) -> None:
    cuda.shared.array(0, np.uint32, alignment=VECTOR_BYTES)[cuda.threadIdx.x] = block * THREADS + cuda.threadIdx.x


@inline
def _copy(copies: Array, inward: bool) -> None:
    shared = cuda.shared.array(0, np.uint32, alignment=VECTOR_BYTES)
    for row in range(len(copies)):
        home, first = ptx.array_at(copies[row, 0], copies[row, 2], shared), copies[row, 1]
        for word in range(cuda.threadIdx.x, len(home), THREADS):
            if inward:
                shared[first + word] = home[word]
            else:
                home[word] = shared[first + word]
    cuda.syncthreads()


@functools.cache
def _resident_kernel(parts: tuple[Part, ...]) -> Kernel:
    lines = [
        "def resident_steps(steps, addresses, loaded, stored):",
        f"    shared = cuda.shared.array(0, uint8, alignment={VECTOR_BYTES})",
        "    copy(loaded, True)",
        "    for _ in range(steps[0]):",
        *([f"        {line}" for n, part in enumerate(parts) for line in _calling(n, part.blocks)] or ["        pass"]),
        "    copy(stored, False)",
    ]
    functions = [in_one_block(p.kernel, _played_thread) if p.blocks > 1 else in_one_block(p.kernel) for p in parts]
    makers = {f"args{n}": _maker(part.args) for n, part in enumerate(parts)}
    return kernel_from(lines, functions, (THREADS, 1), copy=_copy, play=_play, uint8=np.uint8, **makers)


def _calling(n: int, blocks: int) -> Iterator[str]:
    call = f"part{n}(*args{n}(shared, addresses))"
    yield call if blocks == 1 else f"for block{n} in range({blocks}): play(block{n}); {call}"
    yield "cuda.syncthreads()"
