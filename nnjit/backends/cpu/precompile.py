"""Where sizes choose between kernels, the first to be needed compiles them all, so that a new size compiles nothing."""

from typing import Any

import numpy as np

from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.device import Settings
from nnjit.backends.layouts import natural
from nnjit.backends.registry import CHAINS, Call, Unprofitable
from nnjit.graph import Layout, Spec

_precompiled: set[tuple[Any, ...]] = set()


def precompile_variants(program: CpuProgram, call: Call) -> None:
    """Record `call`, over arrays that are never touched, with every kernel that could run it at some size."""
    specs = [Spec(array.shape, array.dtype) for array in (*call.inputs, *call.outputs)]
    inputs, device, settings = specs[: len(call.inputs)], program.device, Settings()
    if not all(spec.size for spec in specs):
        return

    def array(spec: Spec, layout: Layout) -> np.ndarray:
        return device.empty(tuple(spec.shape[axis] for axis in layout), spec.dtype).transpose(np.argsort(layout))

    for kernel in CHAINS[type(call.op), "cpu"]:
        reason = kernel.declines and kernel.declines(call.op, inputs, device, settings)
        if (kernel, specs[0].dtype) in _precompiled or (reason and not isinstance(reason, Unprofitable)):
            continue
        wanted, given = kernel.layouts(call.op, inputs, [natural(spec.ndim) for spec in inputs])
        arrays, stage = list(map(array, specs, [*wanted, *given])), CpuProgram(device, settings)
        try:
            _precompiled.add((kernel, specs[0].dtype))  # first, since `lower` calls this function in turn
            kernel.lower(stage, Call(call.op, arrays[: len(inputs)], arrays[len(inputs) :], [*wanted, *given]))
            stage.finish()
        except BaseException:  # such as Ctrl-C between two of its kernels
            _precompiled.discard((kernel, specs[0].dtype))
            raise
