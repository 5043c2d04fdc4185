"""The state of the pretend GPUs: their memory, streams and graphs, and the rules that CUDA sets for them."""

import bisect
import collections
import ctypes
import math
import threading
from dataclasses import dataclass, field

import numpy as np

DEVICE_COUNT = 2
SHARED_BYTES = {(7, 5): 64 << 10, (8, 0): 163 << 10, (8, 7): 163 << 10, (9, 0): 227 << 10, (10, 0): 227 << 10}
SHARED_BYTES_ELSEWHERE = 99 << 10
SHARED_BYTES_UNASKED = 48 << 10
MAX_PARAMETER_BYTES = 4096
RESIDENT_THREADS = 2048  # on a multiprocessor


class Refusal(Exception):
    """Raised with the name of a `CUresult`, less its prefix, and the reason."""


class KernelFault(Exception):
    """A kernel did what would be an error, or undefined, on a GPU."""


@dataclass
class Settings:
    compute_capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    memory_limit: int = 4 << 30  # bytes on each device
    reverse_threads: bool = False
    driver_version: int = 13000
    visible_devices: int = DEVICE_COUNT

    @property
    def shared_bytes(self):
        return SHARED_BYTES.get(self.compute_capability, SHARED_BYTES_ELSEWHERE)


settings = Settings()
counters = collections.Counter()
traces = {}  # for the name of each kernel that is being traced, the costs of each of its lines


class Heap:
    """Allocations of host memory, which start out as NaN, or -1."""

    def __init__(self):
        self.used = 0
        self._buffers, self._starts, self._ends, self._table = {}, [], {}, None

    def allocate(self, nbytes):
        buffer = np.full(nbytes + 256, 0xFF, np.uint8)
        start = buffer.ctypes.data + -buffer.ctypes.data % 256
        self._buffers[start], self._ends[start], self._table = buffer, start + nbytes, None
        bisect.insort(self._starts, start)
        self.used += nbytes
        return start

    def free(self, start):
        if start not in self._buffers:
            raise Refusal("INVALID_VALUE", f"{start:#x} is not the start of an allocation")
        self._starts.remove(start)
        self.used -= self._ends.pop(start) - start
        self._table = None
        del self._buffers[start]

    def holds(self, start, nbytes):
        place = bisect.bisect_right(self._starts, start)
        return place > 0 and start + nbytes <= self._ends[self._starts[place - 1]]

    def require(self, start, nbytes):
        if not self.holds(start, nbytes):
            raise Refusal("INVALID_VALUE", f"the {nbytes} bytes at {start:#x} are outside every allocation")

    def table(self):
        if self._table is None:
            self._table = np.array([(start, self._ends[start]) for start in self._starts], np.uint64)
        return self._table


device_heaps = [Heap() for _ in range(DEVICE_COUNT)]
pinned_heap = Heap()


@dataclass(eq=False)
class Graph:
    device: int
    work: list = field(default_factory=list)


@dataclass(eq=False)
class Capture:
    graph: Graph
    mode: int  # 0 global, 1 thread-local, 2 relaxed
    thread: int = field(default_factory=threading.get_ident)
    invalidated: bool = False


@dataclass(eq=False)
class Stream:
    """Copies wait here until something needs them done, which exposes a missing wait or a buffer reused too soon."""

    device: int
    blocking: bool = True  # whether it keeps in order with the legacy default stream
    pending: collections.deque = field(default_factory=collections.deque)
    finished: int = 0
    capture: Capture | None = None

    def drain(self, until=math.inf):
        while self.pending and self.finished < until:
            self.finished += 1
            self.pending.popleft()()

    @property
    def end(self):
        return self.finished + len(self.pending)

    def wait_for(self, other, position):
        if other is not self and other.finished < position:
            self.pending.append(lambda: other.drain(until=position))

    def submit(self, work, *, at_once):
        if self.capture:
            if self.capture.invalidated:
                raise Refusal("STREAM_CAPTURE_INVALIDATED", "an earlier call spoiled this capture")
            self.capture.graph.work.append(work)
            return
        self.enqueue(work)
        if at_once:
            self.drain()

    def enqueue(self, work):
        self.pending.append(work)

    def forbid_capture(self, action):
        if self.capture:
            self.capture.invalidated = True
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED", f"{action} is not allowed during a capture")


class LegacyStream(Stream):
    """What is queued here waits for the blocking streams of its device, and they then wait for it."""

    def enqueue(self, work):
        others = [stream for stream in streams if stream.device == self.device and stream.blocking]
        for stream in others:
            self.wait_for(stream, stream.end)
        super().enqueue(work)
        for stream in others:
            stream.wait_for(self, self.end)


streams = []  # all but the legacy ones
legacy_streams = [LegacyStream(device) for device in range(DEVICE_COUNT)]


@dataclass(eq=False)
class Event:
    device: int
    stream: Stream | None = None
    position: int = 0


@dataclass(eq=False)
class Function:
    device: int
    code: object  # the emulator's `LoadedKernel`
    max_dynamic_shared: int

    def launch(self, grid, block, shared, parameters):
        """Check a launch and freeze its parameters, as the driver does. Returns the work."""
        kernel = self.code.kernel
        limits = (2**31 - 1, 65535, 65535, 1024, 1024, 64)
        if not all(0 < length <= limit for length, limit in zip((*grid, *block), limits, strict=True)):
            raise Refusal("INVALID_VALUE", f"grid {grid} or block {block} is out of range")
        if math.prod(block) > kernel.max_threads:
            raise Refusal("INVALID_VALUE", f"block {block} has over {kernel.max_threads} threads")
        if shared > self.max_dynamic_shared:
            raise Refusal("INVALID_VALUE", f"{shared} bytes of shared memory exceed {self.max_dynamic_shared}")
        if kernel.needs_ampere and settings.compute_capability < (8, 0):
            raise Refusal("NO_BINARY_FOR_GPU", f"{kernel.name} needs compute capability 8.0")
        arguments = b"".join(
            ctypes.string_at(parameters[place], nbytes).ljust(8, b"\0")
            for place, nbytes in enumerate(kernel.parameter_bytes)
        )
        extents = list(_extents(kernel.arrays, np.frombuffer(arguments, np.int64).tolist()))
        heap = device_heaps[self.device]

        def work():
            for number, start, nbytes in extents:
                if not heap.holds(start, nbytes):
                    raise Refusal("ILLEGAL_ADDRESS", f"{kernel.name}: array {number} is outside every allocation")
            counters["kernels"] += 1
            self.code.run(grid, block, shared, arguments, heap.table(), settings.reverse_threads)

        return work


def _extents(arrays, words):
    """The number, the lowest address and the span of each array argument that has elements."""
    for number, (first, ndim) in enumerate(arrays):
        size, itemsize, data, *axes = words[first + 2 : first + 5 + 2 * ndim]
        reaches = [(length - 1) * stride for length, stride in zip(axes[:ndim], axes[ndim:], strict=True)]
        if size:
            yield number, data + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + itemsize
