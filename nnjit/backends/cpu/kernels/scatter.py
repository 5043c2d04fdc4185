"""Writing slices by indices, one after another. Threads share out the runs of a slice, so that order is kept."""

import numpy as np

from nnjit.backends import scatter
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.kernels.elementwise import CACHE_LINE
from nnjit.backends.cpu.program import CpuProgram, streaming
from nnjit.backends.registry import Call, kernel
from nnjit.backends.scatter import SliceLayout, slice_layout
from nnjit.backends.strides import flat
from nnjit.ops.scatter import Scatter, ScatterInPlace

Range = tuple[int, int]

slice_start = njit(scatter.slice_start)


@njit
def copy_vector(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@njit
def write_slices(
    x: np.ndarray, at: SliceLayout, runs: Range, indices: np.ndarray, valid: Range, slices: np.ndarray, adds: bool
) -> None:
    for n in range(len(indices)):
        if valid[0] <= indices[n] < valid[1]:
            start = slice_start(at.axes, indices[n] + valid[1] * (indices[n] < 0))
            for run in range(*runs):
                source, target = slices[(n * len(at.runs) + run) * at.width :], x[start + at.runs[run] :]
                for i in range(at.width):
                    target[i] = target[i] + source[i] if adds else source[i]


@kernel(Scatter, "cpu")
@kernel(ScatterInPlace, "cpu")
def scatter_slices(program: CpuProgram, call: Call) -> None:
    op, (x, indices, slices), y, at = call.op, map(flat, call.inputs), flat(call.output), slice_layout(call)
    if isinstance(op, Scatter):
        parts = program.split(len(y), streaming(x, y), CACHE_LINE)
        program.launch_shards([(copy_vector, x[part], y[part])] for part in parts)
    length = op.length(call.output.shape)
    program.launch_shards(
        [(write_slices, y, at, (part.start, part.stop), indices, (-length * op.wraps, length), slices, op.adds)]
        for part in program.split(len(at.runs), streaming(slices, slices))
    )
