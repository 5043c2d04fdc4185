"""Where sizes choose between kernels, the first to be needed compiles them all, so that a new size compiles nothing."""

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from nnjit.backends.cpu.program import CpuProgram, compiled_variants
from nnjit.backends.device import Settings
from nnjit.backends.layouts import natural
from nnjit.backends.registry import CHAINS, Call, Kernel, Unprofitable
from nnjit.graph import Layout, Spec


def precompile(program: CpuProgram, key: Hashable, record: Callable[[CpuProgram], object]) -> None:
    """Have `program` compile the launches that `record` makes, unless that has been done for this `key`."""
    if key in compiled_variants or key in program.variants:
        return
    stage = CpuProgram(program.device, Settings(precision=program.settings.precision))
    stage.variants, program.variants[key] = program.variants, []  # first, since `record` may call this in turn
    record(stage)
    program.variants[key] = stage.launches


def precompile_variants(program: CpuProgram, call: Call) -> None:
    """Record `call`, over arrays that are never touched, with every kernel that could run it at some size."""
    device, settings, dtype = program.device, program.settings, call.inputs[0].dtype
    chain = CHAINS[type(call.op), "cpu"]
    if not (new := [kernel for kernel in chain if (kernel, dtype) not in compiled_variants]):
        return
    specs = [Spec(array.shape, array.dtype) for array in (*call.inputs, *call.outputs)]
    inputs = specs[: len(call.inputs)]

    def array(spec: Spec, layout: Layout) -> np.ndarray:
        return device.empty(tuple(spec.shape[axis] for axis in layout), spec.dtype).transpose(np.argsort(layout))

    def record(kernel: Kernel, stage: CpuProgram) -> None:
        wanted, given = kernel.layouts(call.op, inputs, [natural(spec.ndim) for spec in inputs])
        arrays = list(map(array, specs, [*wanted, *given]))
        kernel.lower(stage, Call(call.op, arrays[: len(inputs)], arrays[len(inputs) :], [*wanted, *given]))

    for kernel in new if all(spec.size for spec in specs) else ():
        reason = kernel.declines and kernel.declines(call.op, inputs, device, settings)
        if not reason or isinstance(reason, Unprofitable):
            precompile(program, (kernel, dtype), partial(record, kernel))
