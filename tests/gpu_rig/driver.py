"""The stand-in driver: the calls of CUDA's driver API that nnjit, numba-cuda and cuda-core make, and no others.

Unlike the real one, it reports a kernel's fault from the launch itself, with the reason, and then goes on working.
"""

import ctypes
import functools
import itertools
import os
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from cuda.bindings.driver import CUdevice_attribute, CUfunction_attribute, CUpointer_attribute

from . import machine
from .entry_points import entry_point, last_refusal
from .machine import Capture, Event, Function, Graph, Refusal, Stream, counters, device_heaps, settings

Handle = Address = c_uint64
IntOut, WordOut = POINTER(c_int), POINTER(c_uint64)

FIRST_CONTEXT = 0x1000  # device n's primary context is this plus n
LEGACY_STREAMS, PER_THREAD_STREAM = (0, 1), 2
NON_BLOCKING = 1
GLOBAL_CAPTURE, RELAXED_CAPTURE = 0, 2

_objects = {}
_handles = itertools.count(0x10000, 0x10)
_thread = threading.local()
_initialised_by = None


def _register(thing):
    handle = next(_handles)
    _objects[handle] = thing
    return handle


def _find(handle, kind, any_context=False):
    """The object behind a handle, which must belong to the current context."""
    thing = _objects.get(handle)
    if not isinstance(thing, kind):
        raise Refusal("INVALID_HANDLE", f"{handle:#x} is not a {kind.__name__}")
    if not any_context and getattr(thing, "device", None) not in (None, _current_device()):
        raise Refusal("INVALID_CONTEXT", f"this {kind.__name__} belongs to another context")
    return thing


def _stream(handle):
    if handle in LEGACY_STREAMS:
        return machine.legacy_streams[_current_device()]
    if handle != PER_THREAD_STREAM:
        return _find(handle, Stream)
    own = vars(_thread).setdefault("streams", {})
    if _current_device() not in own:
        own[_current_device()] = _new_stream(blocking=True)
    return own[_current_device()]


def _new_stream(blocking):
    machine.streams.append(Stream(_current_device(), blocking))
    return machine.streams[-1]


def _contexts():
    if _initialised_by != os.getpid():
        raise Refusal("NOT_INITIALIZED", "cuInit has not succeeded in this process")
    return vars(_thread).setdefault("contexts", [])


def _current_device():
    if not _contexts():
        raise Refusal("INVALID_CONTEXT", "this thread has no current context")
    return _contexts()[-1] - FIRST_CONTEXT


def _forbid_during_capture(action):
    """For calls that CUDA deems unsafe. It lets them pass in a relaxed capture; this is stricter."""
    for stream in machine.streams:
        capture = stream.capture
        if capture and (capture.mode == GLOBAL_CAPTURE or capture.thread == threading.get_ident()):
            stream.forbid_capture(action)


# Devices and contexts.


@entry_point
def cuInit(flags: c_uint):
    global _initialised_by
    _initialised_by = _initialised_by or os.getpid()
    _contexts()


@entry_point
def cuGetErrorName(status: c_int, name: POINTER(c_char_p)):
    name[0] = getattr(last_refusal, "name", b"")


@entry_point
def cuGetErrorString(status: c_int, reason: POINTER(c_char_p)):
    reason[0] = getattr(last_refusal, "reason", b"")


@entry_point
def cuDriverGetVersion(version: IntOut):
    version[0] = settings.driver_version


@entry_point
def cuDeviceGetCount(count: IntOut):
    count[0] = settings.visible_devices


@entry_point
def cuDeviceGet(device: IntOut, index: c_int):
    if not 0 <= index < machine.DEVICE_COUNT:
        raise Refusal("INVALID_DEVICE", f"there is no device {index}")
    device[0] = index


@entry_point
def cuDeviceGetName(name: c_void_p, length: c_int, device: c_int):
    ctypes.memmove(name, b"Stand-in GPU\0", min(length, 13))


@entry_point
def cuDeviceGetUuid(uuid: c_void_p, device: c_int):
    ctypes.memset(uuid, device, 16)


@entry_point
def cuDeviceGetAttribute(value: IntOut, attribute: c_int, device: c_int):
    name = CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
    known = {
        "COMPUTE_CAPABILITY_MAJOR": settings.compute_capability[0],
        "COMPUTE_CAPABILITY_MINOR": settings.compute_capability[1],
        "MULTIPROCESSOR_COUNT": settings.multiprocessors,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": settings.shared_bytes,
        "MEMORY_POOLS_SUPPORTED": 0,
    }
    if name not in known:
        raise Refusal("NOT_SUPPORTED", f"the stand-in driver has no attribute {name}")
    value[0] = known[name]


@entry_point
def cuDevicePrimaryCtxRetain(context: WordOut, device: c_int):
    counters["contexts"] += 1
    context[0] = FIRST_CONTEXT + device


@entry_point
def cuCtxPushCurrent(context: Handle):
    if not 0 <= context - FIRST_CONTEXT < machine.DEVICE_COUNT:
        raise Refusal("INVALID_CONTEXT", f"{context:#x} is not a context")
    _contexts().append(context)


@entry_point
def cuCtxPopCurrent(context: WordOut):
    popped = FIRST_CONTEXT + _current_device()
    _contexts().pop()
    if context:
        context[0] = popped


@entry_point
def cuCtxSetCurrent(context: Handle):
    _contexts()[-1:] = [context] if context else []


@entry_point
def cuCtxGetCurrent(context: WordOut):
    context[0] = _contexts()[-1] if _contexts() else 0


@entry_point
def cuCtxGetDevice(device: IntOut):
    device[0] = _current_device()


# Memory.


@entry_point
def cuMemGetInfo(free: WordOut, total: WordOut):
    free[0] = max(settings.memory_limit - device_heaps[_current_device()].used, 0)
    total[0] = settings.memory_limit


@entry_point
def cuMemAlloc(address: WordOut, nbytes: c_size_t):
    heap = device_heaps[_current_device()]
    _forbid_during_capture("allocating")
    if nbytes == 0:
        raise Refusal("INVALID_VALUE", "an allocation cannot be empty")
    if heap.used + nbytes > settings.memory_limit:
        raise Refusal("OUT_OF_MEMORY", "out of memory")
    counters["allocations"] += 1
    address[0] = heap.allocate(nbytes)


@entry_point
def cuMemFree(address: Address):
    """CUDA does not promise that this waits for work in flight, so here it does not."""
    _forbid_during_capture("freeing")
    device_heaps[_current_device()].free(address)
    counters["frees"] += 1


@entry_point
def cuMemHostAlloc(address: WordOut, nbytes: c_size_t, flags: c_uint):
    _current_device()
    _forbid_during_capture("allocating")
    counters["pinned allocations"] += 1
    address[0] = machine.pinned_heap.allocate(nbytes)


@entry_point
def cuPointerGetAttribute(value: IntOut, attribute: c_int, address: Address):
    if attribute != CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        raise Refusal("NOT_SUPPORTED", f"the stand-in driver has no pointer attribute {attribute}")
    homes = [device for device, heap in enumerate(device_heaps) if heap.holds(address, 1)]
    if not homes:
        raise Refusal("INVALID_VALUE", f"{address:#x} is not in a GPU's memory")
    value[0] = homes[0]


def _copy(kind, target, source, nbytes, stream, *, on_device, on_host=None):
    stream = _stream(stream)

    def check():
        for address in on_device:
            device_heaps[stream.device].require(address, nbytes)

    def work():
        check()
        counters.update(("copies", kind))
        ctypes.memmove(target, source, nbytes)

    check()
    pageable = on_host is not None and not machine.pinned_heap.holds(on_host, nbytes)
    if pageable:
        stream.forbid_capture("copying pageable memory")
    stream.submit(work, at_once=pageable)


@entry_point
def cuMemcpyHtoDAsync(target: Address, source: Address, nbytes: c_size_t, stream: Handle):
    _copy("uploads", target, source, nbytes, stream, on_device=[target], on_host=source)


@entry_point
def cuMemcpyDtoHAsync(target: Address, source: Address, nbytes: c_size_t, stream: Handle):
    _copy("downloads", target, source, nbytes, stream, on_device=[source], on_host=target)


@entry_point
def cuMemcpyDtoDAsync(target: Address, source: Address, nbytes: c_size_t, stream: Handle):
    _copy("device copies", target, source, nbytes, stream, on_device=[target, source])


@entry_point
def cuMemcpyHtoD(target: Address, source: Address, nbytes: c_size_t):
    _copy("uploads", target, source, nbytes, 0, on_device=[target], on_host=source)
    _stream(0).drain()


@entry_point
def cuMemcpyDtoH(target: Address, source: Address, nbytes: c_size_t):
    _copy("downloads", target, source, nbytes, 0, on_device=[source], on_host=target)
    _stream(0).drain()


# Streams and events.


@entry_point
def cuStreamCreate(stream: WordOut, flags: c_uint):
    stream[0] = _register(_new_stream(blocking=not flags & NON_BLOCKING))


@entry_point
def cuCtxGetStreamPriorityRange(least: IntOut, greatest: IntOut):
    least[0] = greatest[0] = 0


@entry_point
def cuStreamCreateWithPriority(stream: WordOut, flags: c_uint, priority: c_int):
    cuStreamCreate(stream, flags)


@entry_point
def cuStreamDestroy(handle: Handle):
    """The work that it has is still done."""
    stream = _find(handle, Stream)
    stream.drain()
    machine.streams.remove(stream)
    del _objects[handle]


@entry_point
def cuStreamSynchronize(handle: Handle):
    counters["synchronisations"] += 1
    stream = _stream(handle)
    stream.forbid_capture("synchronising")
    stream.submit(_nothing, at_once=True)


@entry_point
def cuStreamQuery(handle: Handle):
    stream = _stream(handle)
    stream.forbid_capture("querying")
    if stream.pending:
        raise Refusal("NOT_READY", "the stream has work pending")


@entry_point
def cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint):
    """It waits for what the event holds now, whatever that records later. The event may be another device's."""
    stream, event = _uncaptured(stream), _find(event, Event, any_context=True)
    if flags:
        raise Refusal("INVALID_VALUE", "a wait takes flags only during a capture")
    counters["stream waits"] += 1
    if earlier := event.stream:
        stream.enqueue(functools.partial(earlier.drain, until=event.position))


@entry_point
def cuEventCreate(event: WordOut, flags: c_uint):
    counters["events"] += 1
    event[0] = _register(Event(_current_device()))


@entry_point
def cuEventRecord(event: Handle, stream: Handle):
    event, stream = _find(event, Event), _uncaptured(stream)
    if isinstance(stream, machine.LegacyStream):
        stream.enqueue(_nothing)  # so that the event has the blocking streams' work too
    event.stream, event.position = stream, stream.end


@entry_point
def cuEventQuery(event: Handle):
    event = _find(event, Event, any_context=True)
    if event.stream and event.stream.finished < event.position:
        raise Refusal("NOT_READY", "the event has work pending")


def _uncaptured(handle):
    if (stream := _stream(handle)).capture:
        raise Refusal("NOT_SUPPORTED", "the stand-in driver does not capture events")
    return stream


def _nothing():
    pass


@entry_point
def cuEventSynchronize(event: Handle):
    event = _find(event, Event)
    _forbid_during_capture("synchronising")
    counters["synchronisations"] += 1
    if event.stream:
        event.stream.drain(until=event.position)


# Kernels.


@entry_point
def cuModuleLoadData(module: WordOut, image: Address):
    from . import emulator  # only here, since the rest must work beside a numba-cuda that does not

    _forbid_during_capture("loading a module")
    if ctypes.string_at(image, len(emulator.MAGIC)) != emulator.MAGIC:
        raise Refusal("INVALID_IMAGE", "the stand-in driver loads only what the emulator has built")
    code = emulator.LoadedKernel(image)
    if (static := code.kernel.static_shared) > machine.SHARED_BYTES_UNASKED:
        raise Refusal("INVALID_IMAGE", f"{code.kernel.name} has {static} bytes of static shared memory")
    if (nbytes := sum(code.kernel.parameter_bytes)) > machine.MAX_PARAMETER_BYTES:
        raise Refusal("INVALID_IMAGE", f"{code.kernel.name} has {nbytes} bytes of parameters")
    module[0] = _register(Function(_current_device(), code, machine.SHARED_BYTES_UNASKED - static))


@entry_point
def cuModuleGetFunction(function: WordOut, module: Handle, name: c_char_p):
    if _find(module, Function).code.kernel.entry != name.decode():
        raise Refusal("NOT_FOUND", f"the module has no {name.decode()}")
    function[0] = module


@entry_point
def cuFuncGetAttribute(value: IntOut, attribute: c_int, function: Handle):
    kernel = _find(function, Function).code.kernel
    value[0] = {
        CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: kernel.max_threads,
        CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: kernel.static_shared,
    }[attribute]


@entry_point
def cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int):
    function = _find(function, Function)
    if attribute != CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
        raise Refusal("NOT_SUPPORTED", f"the stand-in driver cannot set attribute {attribute}")
    if not 0 <= value <= settings.shared_bytes - function.code.kernel.static_shared:
        raise Refusal("INVALID_VALUE", f"a block cannot have {value} bytes of dynamic shared memory")
    function.max_dynamic_shared = value


@entry_point
def cuLaunchKernel(
    function: Handle,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    shared: c_uint,
    stream: Handle,
    parameters: POINTER(c_void_p),
):
    grid, block = (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
    if _find(function, Function).code.kernel.is_cooperative:
        raise Refusal("LAUNCH_FAILED", "a kernel that synchronises its grid needs a cooperative launch")
    _launch(function, grid, block, shared, stream, parameters)


@entry_point
def cuLaunchCooperativeKernel(
    function: Handle,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    shared: c_uint,
    stream: Handle,
    parameters: POINTER(c_void_p),
):
    _launch(function, (grid_x, grid_y, grid_z), (block_x, block_y, block_z), shared, stream, parameters)


def _launch(function, grid, block, shared, stream, parameters):
    work = _find(function, Function).launch(grid, block, shared, parameters)
    counters["launches"] += 1
    _stream(stream).submit(work, at_once=True)


@entry_point
def cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: IntOut, function: Handle, threads: c_int, shared: c_size_t):
    _find(function, Function)
    blocks[0] = machine.RESIDENT_THREADS // threads


# Graphs.


class ExecutableGraph(Graph):
    pass


@entry_point
def cuStreamBeginCapture(stream: Handle, mode: c_int):
    stream = _find(stream, Stream)
    if stream.capture:
        raise Refusal("ILLEGAL_STATE", "the stream is already capturing")
    stream.capture = Capture(Graph(stream.device), mode)


@entry_point
def cuStreamEndCapture(stream: Handle, graph: WordOut):
    stream = _find(stream, Stream)
    if not stream.capture:
        raise Refusal("ILLEGAL_STATE", "the stream is not capturing")
    if stream.capture.mode != RELAXED_CAPTURE and stream.capture.thread != threading.get_ident():
        raise Refusal("STREAM_CAPTURE_WRONG_THREAD", "another thread began this capture")
    capture, stream.capture = stream.capture, None
    if capture.invalidated:
        raise Refusal("STREAM_CAPTURE_INVALIDATED", "a forbidden call spoiled this capture")
    graph[0] = _register(capture.graph)


@entry_point
def cuGraphInstantiateWithFlags(executable: WordOut, graph: Handle, flags: c_uint64):
    graph = _find(graph, Graph)
    counters["graphs"] += 1
    executable[0] = _register(ExecutableGraph(graph.device, list(graph.work)))


@entry_point
def cuGraphDestroy(graph: Handle):
    _find(graph, Graph)
    del _objects[graph]


@entry_point
def cuGraphExecDestroy(executable: Handle):
    _find(executable, ExecutableGraph)
    counters["destroyed graphs"] += 1
    del _objects[executable]


@entry_point
def cuGraphLaunch(executable: Handle, stream: Handle):
    graph, stream = _find(executable, ExecutableGraph), _stream(stream)
    stream.forbid_capture("launching a graph")
    counters["replays"] += 1
    for work in graph.work:
        stream.submit(work, at_once=True)
