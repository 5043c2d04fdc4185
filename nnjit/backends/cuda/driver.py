"""A real GPU, through NVIDIA's bindings to the driver. No other module calls the driver."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import gc
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from nnjit.backends.cuda import FORKED, compile
from nnjit.backends.cuda.arguments import numba_type, pack
from nnjit.backends.cuda.array import Memory
from nnjit.backends.cuda.context import Capability, Context, Kernel, Launch
from nnjit.errors import DeviceError
from nnjit.support.first_use import undisturbed

OLDEST_CAPABILITY = (7, 5)
STAGING_BUFFERS = 4
STAGING_BYTES = 4 << 20
LEGACY_STREAMS = 0, 1  # the two handles of the legacy default stream


def call(function: Any, *args: Any) -> Any:
    """Call the driver, and return what it gives besides its status."""
    status, *results = function(*args)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise _failure(function, status)
    return results[0] if len(results) == 1 else results


def _failure(function: Any, status: Any) -> DeviceError:
    reason = cu.cuGetErrorString(status)[1] or b"no reason given"
    return DeviceError(f"{function.__name__} failed with {status.name}: {reason.decode()}")


class LoadedKernel(NamedTuple):
    """A loaded kernel, with the limits that its registers, launch bounds and static arrays set."""

    handle: Any
    max_threads: int
    max_dynamic_shared: int
    is_cooperative: bool
    keeps_alive: object  # the arrays whose addresses are in its code


class PackedLaunch(NamedTuple):
    function: LoadedKernel
    launch: Launch
    words: np.ndarray
    pointers: np.ndarray  # to each of the words, as the driver wants them


class Staging(NamedTuple):
    """Pinned host memory, from which the GPU can copy while the host goes on."""

    buffer: np.ndarray
    copied: Any  # an event, after which the buffer may be filled again


class Loan(NamedTuple):
    """Other libraries' arrays that nothing of ours refers to any more, but that queued work may still use."""

    lenders: list[object]
    done: Any  # an event


class DriverContext(Context):
    """The GPU's primary context, which PyTorch, CuPy and Numba share, and a stream of our own.

    Both are made at their first use. A context takes hundreds of megabytes, and "auto" may only look at the GPU.
    """

    simulated = False

    def __init__(self, index: int) -> None:
        self.index = index
        self._process = os.getpid()
        self._device = call(cu.cuDeviceGet, index)
        self.product_name = call(cu.cuDeviceGetName, 256, self._device).partition(b"\0")[0].decode()
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        if (capability := self.compute_capability()) < OLDEST_CAPABILITY:
            raise DeviceError(
                "cuda:{} ({}) has compute capability {}.{}, and nnjit needs {}.{} or later. ".format(
                    index, self.product_name, *capability, *OLDEST_CAPABILITY
                )
                + 'Use a newer card, or device="cpu".'
            )
        self._context: Any = None
        self._functions: dict[tuple[Kernel | str, str], LoadedKernel] = {}
        self._staging: collections.deque[Staging] = collections.deque()
        self._releases: collections.deque[Callable[[], object]] = collections.deque()
        self._returned: collections.deque[object] = collections.deque()  # lenders that are not yet in a `Loan`
        self._loans: collections.deque[Loan] = collections.deque()
        self._idle_events: list[Any] = []
        self._lock, self._starting = threading.Lock(), threading.Lock()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(FORKED)

    def compute_capability(self) -> Capability:
        return self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")

    def shared_bytes(self) -> int:
        return self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")

    def free_bytes(self) -> int:
        with self._current():
            return call(cu.cuMemGetInfo)[0]

    def allocate(self, nbytes: int) -> Memory:
        if nbytes == 0:
            return Memory(0, self.index, None)
        address = self._try_allocate(nbytes)
        if address is None:
            gc.collect()  # dead models may still hold memory through reference cycles
            self.synchronize()  # and so may loans
            address = self._try_allocate(nbytes)
        if address is None:
            raise DeviceError(
                f"cuda:{self.index} is out of memory: {_in_words(nbytes)} are needed, and "
                f"{_in_words(self.free_bytes())} are free. Use a smaller batch, or free other models."
            )
        memory = Memory(address, self.index, int(self._stream))
        self._release_after(memory, functools.partial(cu.cuMemFree, address))
        return memory

    def locate(self, address: int) -> int:
        self.check_process()
        status, index = cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        if status == cu.CUresult.CUDA_ERROR_INVALID_VALUE:
            raise DeviceError(f"An array's address, {address:#x}, is not in a GPU's memory. It may have been freed.")
        if status != cu.CUresult.CUDA_SUCCESS:
            raise _failure(cu.cuPointerGetAttribute, status)
        return int(index)

    def borrow(self, lender: object, address: int) -> Memory:
        if self._context is None:
            self._start()
        if (home := self.locate(address)) != self.index:
            raise DeviceError(f"Expected an array on cuda:{self.index}, not cuda:{home}. Move it first.")
        memory = Memory(address, self.index, int(self._stream))
        weakref.finalize(memory, self._queue_cleanup, self._returned, lender).atexit = False
        return memory

    def run_after(self, stream: int) -> None:
        self._order(stream, ours_waits=True)

    def run_before(self, stream: int) -> None:
        self._order(stream, ours_waits=False)

    def _order(self, stream: int, ours_waits: bool) -> None:
        if stream in LEGACY_STREAMS:  # CUDA keeps that one and ours in order
            return
        with self._current():
            if stream != int(self._stream):
                earlier, later = (stream, self._stream) if ours_waits else (self._stream, stream)
                event = self._recorded_event(earlier)
                call(cu.cuStreamWaitEvent, later, event, 0)
                self._idle_events.append(event)  # a wait is not affected by what its event records later

    def _recorded_event(self, stream: Any) -> Any:
        """An event that no other thread holds, for the work that `stream` has now."""
        try:
            event = self._idle_events.pop()
        except IndexError:
            event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        try:
            call(cu.cuEventRecord, event, stream)
        except DeviceError as error:
            self._idle_events.append(event)
            raise DeviceError(f"{int(stream):#x} is not a usable stream of cuda:{self.index}. {error}") from None
        return event

    def upload(self, address: int, source: np.ndarray, ahead: bool = False) -> None:
        with self._exclusive():
            stream = self._copy_stream if ahead else self._stream
            for start in range(0, source.size, STAGING_BYTES):
                chunk = source[start : start + STAGING_BYTES]
                buffer, copied = self._idle_staging()
                buffer[: chunk.size] = chunk
                call(cu.cuMemcpyHtoDAsync, address + start, buffer.ctypes.data, chunk.size, stream)
                call(cu.cuEventRecord, copied, stream)
                if ahead:
                    call(cu.cuStreamWaitEvent, self._stream, copied, 0)

    def download(self, target: np.ndarray, address: int) -> None:
        with self._current():
            call(cu.cuMemcpyDtoHAsync, target.ctypes.data, address, target.size, self._stream)
            call(cu.cuStreamSynchronize, self._stream)
        self._clean_up()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        with self._current():
            call(cu.cuMemcpyDtoDAsync, target, source, nbytes, self._stream)

    def synchronize(self) -> None:
        with self._current():
            call(cu.cuStreamSynchronize, self._stream)
        self._clean_up()

    def prepare(self, launch: Launch) -> PackedLaunch:
        function = self._function(launch)
        _require(launch, math.prod(launch.block), "threads in a block", function.max_threads)
        _require(launch, launch.shared, "bytes of dynamic shared memory", function.max_dynamic_shared)
        if function.is_cooperative:
            _require(
                launch, math.prod(launch.grid), "blocks that wait for each other", self._resident(function, launch)
            )
        words = pack(launch.args)
        pointers = words.ctypes.data + words.itemsize * np.arange(words.size, dtype=np.uintp)
        return PackedLaunch(function, launch, words, pointers)

    def record(self, prepared: Sequence[PackedLaunch]) -> Callable[[int], None]:
        if not prepared:
            return lambda repeats: None
        with self._exclusive():
            with _clean_ups_delayed():
                graph = self._capture(prepared)
            try:
                executable = call(cu.cuGraphInstantiate, graph, 0)
            finally:
                cu.cuGraphDestroy(graph)

        def replay(repeats: int) -> None:
            with self._current():
                for _ in range(repeats):
                    call(cu.cuGraphLaunch, executable, self._stream)

        self._release_after(replay, functools.partial(cu.cuGraphExecDestroy, executable))
        return replay

    def _capture(self, prepared: Sequence[PackedLaunch]) -> Any:
        stream = self._capture_stream
        # Relaxed, because the garbage collector may free another library's GPU memory at any moment.
        call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            for function, launch, _, pointers in prepared:
                shape = (*launch.grid, *launch.block, launch.shared)
                if function.is_cooperative:
                    call(cu.cuLaunchCooperativeKernel, function.handle, *shape, stream, pointers.ctypes.data)
                else:
                    call(cu.cuLaunchKernel, function.handle, *shape, stream, pointers.ctypes.data, 0)
        except BaseException:
            status, graph = cu.cuStreamEndCapture(stream)
            if status == cu.CUresult.CUDA_SUCCESS:
                cu.cuGraphDestroy(graph)
            raise
        return call(cu.cuStreamEndCapture, stream)

    def _function(self, launch: Launch) -> LoadedKernel:
        signature = tuple(map(numba_type, launch.args))
        identity = compile.identity(launch.kernel, signature)
        own_key = launch.kernel, identity[1]  # for one with dependencies, in which equal kernels may differ

        def loaded() -> LoadedKernel | None:
            return self._functions.get(identity) or self._functions.get(own_key)

        if function := loaded():
            return function
        with undisturbed():
            if function := loaded():  # another thread was first
                return function
            with self._current():  # Numba asks the current context what to compile device functions for
                image = compile.image(launch.kernel, signature, self.compute_capability())
            with self._exclusive():
                function = self._functions[own_key if image.dependencies else identity] = self._load(image)
        return function

    def _load(self, image: compile.Image) -> LoadedKernel:
        handle = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, image.code), image.entry.encode())
        attribute = cu.CUfunction_attribute
        max_threads = call(cu.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle)
        static = call(cu.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
        # A kernel gets over 48 KB only by asking. This is a ceiling: each launch takes just what it needs.
        dynamic = self.shared_bytes() - static
        call(cu.cuFuncSetAttribute, handle, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)
        return LoadedKernel(handle, max_threads, dynamic, image.is_cooperative, image.dependencies)

    def _resident(self, function: LoadedKernel, launch: Launch) -> int:
        """How many blocks of this launch the GPU can run at the same time."""
        with self._current():
            block = math.prod(launch.block), launch.shared
            return self.multiprocessors * call(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor, function.handle, *block)

    def _try_allocate(self, nbytes: int) -> int | None:
        with self._exclusive():
            status, address = cu.cuMemAlloc(nbytes)
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            return None
        if status != cu.CUresult.CUDA_SUCCESS:
            raise _failure(cu.cuMemAlloc, status)
        return int(address)

    def _idle_staging(self) -> Staging:
        """The next of a ring of buffers, so that the host fills one while the GPU drains the others."""
        if len(self._staging) < STAGING_BUFFERS:
            memory = (ctypes.c_uint8 * STAGING_BYTES).from_address(int(call(cu.cuMemHostAlloc, STAGING_BYTES, 0)))
            event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            self._staging.append(Staging(np.ctypeslib.as_array(memory), event))
        else:
            call(cu.cuEventSynchronize, self._staging[0].copied)
            self._staging.rotate(-1)
        return self._staging[-1]

    def _attribute(self, name: str) -> int:
        self.check_process()
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return call(cu.cuDeviceGetAttribute, attribute, self._device)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Make this the calling thread's context, and leave the thread as it was found."""
        self.check_process()
        with _pushed(self._start() if self._context is None else self._context):
            yield

    def _start(self) -> Any:
        with self._starting:
            if self._context is None:
                context = call(cu.cuDevicePrimaryCtxRetain, self._device)
                with _pushed(context):
                    # This stream keeps in order with the default one, on which other libraries leave their results.
                    self._stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_DEFAULT)
                    self._capture_stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
                    self._copy_stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
                self._context = context
        return self._context

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """As `_current`, with no other capture, allocation, upload or release under way."""
        try:
            with self._current(), self._lock:
                yield
        finally:
            self._clean_up()

    def _release_after(self, owner: object, release: Callable[[], object]) -> None:
        """Call `release` when `owner` is gone and the work that may use it is done."""
        weakref.finalize(owner, self._queue_cleanup, self._releases, release).atexit = False

    def _queue_cleanup(self, queue: collections.deque[Any], item: object) -> None:
        queue.append(item)
        self._clean_up()

    def _clean_up(self) -> None:
        # The garbage collector calls this at any moment, so it never waits for the lock: its holder comes
        # here afterwards. Statuses are ignored, since a fault is reported by the next call that can raise.
        if _this_thread.delayed is not None:
            _this_thread.delayed.add(self)
            return
        is_due = bool(self._releases or self._returned or self._loans)
        while is_due and os.getpid() == self._process and self._lock.acquire(blocking=False):
            try:
                releases, lenders = _emptied(self._releases), _emptied(self._returned)
                with contextlib.suppress(DeviceError), self._current():
                    if releases:
                        cu.cuStreamSynchronize(self._stream)
                    for release in releases:
                        release()
                    self._end_loans(lenders)
            finally:
                self._lock.release()
            is_due = bool(self._releases or self._returned)

    def _end_loans(self, lenders: list[object]) -> None:
        """Let go of each lender whose work is done, and keep the others for a later look. The host does not wait."""
        if lenders and _is_pending(cu.cuStreamQuery, self._stream):
            self._loans.append(Loan(lenders, self._recorded_event(self._stream)))
        while self._loans and not _is_pending(cu.cuEventQuery, self._loans[0].done):
            self._idle_events.append(self._loans.popleft().done)


class _ThreadState(threading.local):
    delayed: set[DriverContext] | None = None


_this_thread = _ThreadState()


@contextlib.contextmanager
def _clean_ups_delayed() -> Iterator[None]:
    """For a capture, which the garbage collector would spoil by freeing the memory of another GPU."""
    _this_thread.delayed = delayed = set[DriverContext]()
    try:
        yield
    finally:
        _this_thread.delayed = None
        for context in delayed:
            context._clean_up()


def _emptied(queue: collections.deque[Any]) -> list[Any]:
    return [queue.popleft() for _ in range(len(queue))]


def _is_pending(query: Any, handle: Any) -> bool:
    return query(handle)[0] == cu.CUresult.CUDA_ERROR_NOT_READY


@contextlib.contextmanager
def _pushed(context: Any) -> Iterator[None]:
    call(cu.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


def _require(launch: Launch, asked: int, what: str, limit: int) -> None:
    if asked > limit:
        raise DeviceError(f"Cannot launch {launch.kernel.__name__} with {asked} {what}: its limit is {limit}.")


def _in_words(nbytes: int) -> str:
    return f"{nbytes:,} bytes ({nbytes / 2**20:,.1f} MiB)"
