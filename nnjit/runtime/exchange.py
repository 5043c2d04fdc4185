"""A call on the caller's own arrays: arguments that are on a GPU, and arrays to write the results into.

A plan has fixed addresses, so arguments are copied in and results out, on the GPU. All of that is queued on nnjit's
own stream, and events order it against the caller's streams.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.ma import MaskedArray

from nnjit import ops
from nnjit.backends.cuda.array import DeviceArray
from nnjit.backends.device import Array
from nnjit.backends.devices import open_device
from nnjit.compiler.engine import ReferenceEngine
from nnjit.errors import DataError, DeviceError, NnjitError, ShapeError
from nnjit.graph import Graph, Spec, Value, placeholder, scope
from nnjit.graph.node import detached
from nnjit.graph.trace import tracing
from nnjit.ops.elementwise import cast
from nnjit.runtime.executor import Executor, Traced

# What kernels can read, and convert with no loss. So not float16, uint64 or the other byte order.
GPU_DTYPES = frozenset(map(np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "f4", "f8")))


class Exchange:
    """Checks and borrows the caller's arrays for one call, and then runs the call.

    Args:
        device: where the call is likely to run, so that finding an array's GPU need not open another.
        stream: the caller's, besides those that the arrays name.
        may_download: whether an argument that cannot be used on its GPU is left to the caller, and not refused.

    Attributes:
        gpu: the device of the arrays so far that are on one.
    """

    def __init__(self, device: str, stream: Any = None, may_download: bool = False) -> None:
        self.gpu: Any = None
        self._likely_gpu, self._may_download = device if device.startswith("cuda") else "cuda", may_download
        self._streams = set() if stream is None else {stream_handle(stream)}
        self._targets: dict[str, Array] = {}

    def argument(self, data: Any, name: str) -> Array | None:
        """A view of an argument that is on a GPU, or None for any other."""
        if type(data) in (np.ndarray, float, int):
            return None
        data = data.detach() if getattr(data, "requires_grad", False) else data
        if (interface := getattr(data, "__cuda_array_interface__", None)) is None:
            return None
        try:
            return self._borrowed(data, interface, name)
        except NnjitError:
            if self._may_download:
                return None
            raise

    def targets(self, outs: Mapping[str, Any]) -> list[Array]:
        """Views of the arrays for the results, which are given by name. `run` checks their shapes and dtypes."""
        self._targets = {name: self._target(data, name) for name, data in outs.items()}
        for (name, array), (other_name, other) in itertools.combinations(self._targets.items(), 2):
            if overlap(array, other):
                raise DataError(f"`{name}` and `{other_name}` share memory; give each result an array of its own.")
        return list(self._targets.values())

    def run(
        self,
        executor: Executor,
        key: Hashable,
        trace: Callable[[], Traced],
        inputs: Sequence[Array],
        targets: Sequence[Array] | None = None,
    ) -> Any:
        """As `Executor.run`. `targets` are the views that `self.targets` returned, or the same rows of each."""

        def checked_trace() -> Traced:
            traced = trace()
            if targets is not None:
                self._check_targets(traced, targets, isinstance(executor.engine_for(traced), ReferenceEngine))
            return self.adapted(traced, inputs, targets)

        # The key has all that is checked, so a call that finds a plan needs no check.
        arrays = [(type(x) is DeviceArray, x.shape, x.dtype) for x in (*inputs, *(targets or ()))]
        key = key, self.gpu, *arrays
        if self.gpu is None:
            return executor.run(key, checked_trace, inputs, targets)
        flat = targets and [x.reshape(-1) if type(x) is DeviceArray else x for x in targets]
        for stream in self._streams:
            self.gpu.context.run_after(stream)
        try:
            return executor.run(key, checked_trace, inputs, flat)
        finally:
            for stream in self._streams:
                self.gpu.context.run_before(stream)

    def adapted(self, traced: Traced, inputs: Sequence[Array], targets: Sequence[Array] | None = None) -> Traced:
        """The trace, with its inputs and outputs on the GPU where these arrays are, and those outputs flat."""
        if self.gpu is None:
            return traced
        graph, gpu = traced.graph, self.gpu.name
        with detached(), tracing():
            arriving, given = [], {}
            for value, array in zip(graph.inputs, inputs, strict=True):
                is_on_gpu = type(array) is DeviceArray
                with scope(device=gpu if is_on_gpu else None):
                    arriving.append(x := placeholder(Spec(array.shape, array.dtype) if is_on_gpu else value.spec))
                    given[value.node] = [cast(_pinned(x), value.dtype) if is_on_gpu else x]
            new = graph.replay(lambda node, _: given.get(node))
            with scope(device=gpu):
                outputs = [
                    _pinned(ops.reshape(new[value], -1)) if type(target) is DeviceArray else new[value]
                    for value, target in itertools.zip_longest(graph.outputs, targets or ())
                ]
        effects = (new[node.outputs[0]].node for node in graph.effects)
        return traced._replace(graph=Graph(arriving, outputs, effects), gpu=gpu)

    def _target(self, data: Any, name: str) -> Array:
        if getattr(data, "requires_grad", False):
            raise DataError(f"`{name}` records gradients, which would miss this write; pass `{name}.detach()`.")
        interface = getattr(data, "__cuda_array_interface__", None)
        if interface is None and (not isinstance(data, np.ndarray) or isinstance(data, MaskedArray)):
            raise DataError(
                f"`{name}` must be a plain NumPy array or have `__cuda_array_interface__`, but it is a "
                f"{type(data).__name__}."
            )
        if interface["data"][1] if interface else not data.flags.writeable:
            raise DataError(f"`{name}` is read-only; pass an array that can be written.")
        if interface:
            return self._borrowed(data, interface, name)
        if data.size > 1 and 0 in data.squeeze().strides:
            raise ShapeError(f"`{name}` is broadcast, so its elements share memory; pass a copy of it.")
        return data

    def _borrowed(self, lender: object, interface: Mapping[str, Any], name: str) -> Array:
        if (dtype := np.dtype(interface["typestr"])) not in GPU_DTYPES:
            raise DataError(f"`{name}` is {dtype} on a GPU; convert it to float32, float64, int64 or bool.")
        if 0 in interface["shape"]:  # it has no address, and so no GPU
            return np.empty(interface["shape"], dtype)
        gpu: Any = self.gpu or open_device(self._likely_gpu)
        if (index := gpu.context.locate(interface["data"][0])) != gpu.index:
            if self.gpu:
                raise DeviceError(f"`{name}` is on cuda:{index}, but other arrays of this call are on {gpu}; move it.")
            gpu = open_device(f"cuda:{index}")
        array = gpu.borrow(lender, interface)
        if not array.contiguous:
            raise ShapeError(
                f"`{name}` is on a GPU, so it must be C-contiguous, but its shape {array.shape} has the strides "
                f"{array.strides}; pass a contiguous array."
            )
        self.gpu = gpu
        if interface.get("stream") is not None:
            self._streams.add(interface["stream"])
        return array

    def _check_targets(self, traced: Traced, targets: Sequence[Array], is_reference: bool) -> None:
        for (name, whole), target, output in zip(self._targets.items(), targets, traced.graph.outputs, strict=True):
            if target.shape != output.shape:
                expected = output.shape if target is whole else (len(whole), *output.shape[1:])
                raise ShapeError(f"`{name}` must have its result's shape, {expected}, but it has {whole.shape}.")
            dtype = np.dtype(np.float64) if is_reference and output.dtype.kind == "f" else output.dtype
            if target.dtype != dtype:
                raise DataError(f"`{name}` must have its result's dtype, {dtype}, but it has {target.dtype}.")


def traced_spec(array: Array) -> Spec:
    """What a trace sees of an argument. Narrow integers on a GPU are widened there."""
    return Spec(array.shape, np.int64 if array.dtype.kind in "iu" else array.dtype)


def overlap(array: Array, other: Array) -> bool:
    """Whether two arrays share memory. Those on a GPU are contiguous."""
    if type(array) is DeviceArray and type(other) is DeviceArray:
        return array.address < other.address + other.nbytes and other.address < array.address + array.nbytes
    return isinstance(array, np.ndarray) and isinstance(other, np.ndarray) and np.shares_memory(array, other)


def stream_handle(stream: Any) -> int:
    """The driver's handle for an object that has `__cuda_stream__`, for a `CUstream`, or for an integer."""
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        return int((protocol() if callable(protocol) else protocol)[1])  # it began as an attribute
    is_other_number = isinstance(stream, bool | float | np.bool_ | np.inexact | np.ndarray)
    if is_other_number or not hasattr(stream, "__int__") or not 0 <= int(stream) < 2**64:
        raise DataError(
            "`stream` must be a CUDA stream that has `__cuda_stream__`, as those of Numba and cuda-core do, or a "
            f"stream's handle as an integer, but got {stream!r}."
        )
    return int(stream)


def _pinned(value: Value) -> Value:
    """A view on the scope's device. It costs no kernel, but makes an input arrive there, and an output end there."""
    return ops.transpose(value, range(value.ndim))
