"""Clearing an array, and copies that change how one lies in memory."""

import numpy as np

from nnjit.backends import layouts
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import lanes
from nnjit.backends.cpu.program import CpuProgram, streaming
from nnjit.backends.cpu.simd import lanes_of
from nnjit.backends.cpu.tile import transpose_square
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat, offsets, walk
from nnjit.ops.plumbing import Relayout
from nnjit.ops.reduce import Broadcast


@njit
def clear(vector: np.ndarray) -> None:
    for i in range(len(vector)):
        vector[i] = 0


@njit
def copy_rows(source: np.ndarray, target: np.ndarray, starts: np.ndarray, steps: tuple[int, int], width: int) -> None:
    """`starts` has a (source, target) offset for each row, and `steps` the same between elements."""
    source_step, target_step = np.uint64(steps[0]), np.uint64(steps[1])
    for row in range(len(starts)):
        source_row, target_row = source[starts[row, 0] :], target[starts[row, 1] :]
        if source_step == target_step == 1:
            for i in range(width):
                target_row[i] = source_row[i]
        else:
            for j in range(np.uint64(width)):
                target_row[j * target_step] = source_row[j * source_step]


@njit
def transpose_matrices(
    source: np.ndarray, target: np.ndarray, starts: np.ndarray, steps: tuple[int, int], size: tuple[int, int]
) -> None:
    """`starts` has a (source, target) offset for each matrix, and `steps` the same between its rows."""
    for matrix in range(len(starts)):
        for i in range(0, size[0], lanes_of(source)):
            for j in range(0, size[1], lanes_of(source)):
                source_at = (starts[matrix, 0] + i * steps[0] + j, steps[0])
                target_at = (starts[matrix, 1] + j * steps[1] + i, steps[1])
                transpose_square(source, source_at, target, target_at, (size[0] - i, size[1] - j))


@kernel(Broadcast, "cpu", layouts=layouts.copying)
@kernel(Relayout, "cpu", layouts=layouts.copying)
def strided_copy(program: CpuProgram, call: Call) -> None:
    launch_copy(program, call.inputs[0], call.output)


def launch_copy(program: CpuProgram, x: np.ndarray, y: np.ndarray) -> None:
    """y[...] = x, where each lies in any order."""
    shape, strides = walk(y, [x, y])
    source, target, cost = flat(x), flat(y), streaming(y, y)

    def starts(*inner_axes: int) -> np.ndarray:
        outer = [axis for axis in range(len(shape) - 1) if axis not in inner_axes]
        return np.column_stack([offsets([shape[a] for a in outer], [own[a] for a in outer]) for own in strides])

    if y.dtype.kind == "f" and strides[0][-1] > 1 and 1 in strides[0]:
        across = strides[0].index(1)  # the source's innermost axis
        matrices, steps = starts(across), (strides[0][-1], strides[1][across])
        height, width = shape[-1], shape[across]
        if len(matrices) > 1:
            parts = [(matrices[part], height) for part in program.split(len(matrices), cost)]
        else:
            bands = program.split(height, cost, lanes(y.dtype))
            parts = [(np.array([[band.start * steps[0], band.start]]), band.stop - band.start) for band in bands]
        program.launch_shards([(transpose_matrices, source, target, at, steps, (rows, width))] for at, rows in parts)
    else:
        rows, steps = starts(), (strides[0][-1], strides[1][-1])
        parts = [(rows[part], shape[-1]) for part in program.split(len(rows), cost)]
        program.launch_shards([(copy_rows, source, target, at, steps, width)] for at, width in parts)
