"""Slicing and concatenation."""

import numpy as np

from nnjit.backends import layouts
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.kernels.copy import clear
from nnjit.backends.cpu.kernels.elementwise import CACHE_LINE
from nnjit.backends.cpu.program import CpuProgram, Launch, streaming
from nnjit.backends.registry import Call, kernel
from nnjit.backends.slices import Copy, Places, copies
from nnjit.backends.strides import flat
from nnjit.ops.slices import Concatenate, Slice, SliceGradient


@njit
def copy_places(source: Places, target: Places, length: int, inner: int) -> None:
    """The arrays are (outer, places * inner). Adjacent places are copied as one run."""
    runs, width = (1, length * inner) if source.step == target.step == 1 else (length, inner)
    for outer in range(len(target.array)):
        for run in range(runs):
            source_run = source.array[outer, np.uint64((source.start + run * source.step) * inner) :]
            target_run = target.array[outer, np.uint64((target.start + run * target.step) * inner) :]
            for i in range(width):
                target_run[i] = source_run[i]


def _share(copy: Copy, shard: int, shards: int) -> Launch:
    """One thread's part of the outer axis or, if that is too short, of the places."""
    outer, _, inner = copy.target.array.shape
    rows, places = slice(0, outer), slice(0, copy.length)
    if outer >= shards:
        rows = slice(outer * shard // shards, outer * (shard + 1) // shards)
    else:
        places = slice(copy.length * shard // shards, copy.length * (shard + 1) // shards)

    def part(whole: Places) -> Places:
        matrix = whole.array.reshape(outer, whole.array.shape[1] * inner)
        return Places(matrix[rows], whole.start + places.start * whole.step, whole.step)

    return copy_places, part(copy.source), part(copy.target), places.stop - places.start, inner


@kernel(Slice, "cpu", layouts=layouts.all_alike)
@kernel(SliceGradient, "cpu", layouts=layouts.all_alike)
@kernel(Concatenate, "cpu", layouts=layouts.all_alike)
def copy_slices(program: CpuProgram, call: Call) -> None:
    output = flat(call.output)
    if isinstance(call.op, SliceGradient):
        program.launch_shards([(clear, output[p])] for p in program.split(len(output), streaming(output), CACHE_LINE))
    shards, planned = program.shard_count(streaming(output, output)), copies(call)
    program.launch_shards([_share(copy, shard, shards) for copy in planned] for shard in range(shards))
