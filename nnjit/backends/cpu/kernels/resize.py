"""Resizing channels-last images a line at a time: input lines blend into one, and then its cells blend."""

from collections.abc import Iterator

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.kernels.elementwise import any_formula, epilogue
from nnjit.backends.cpu.program import CACHED_BYTES, CpuProgram, Launch, chunks, streaming
from nnjit.backends.cpu.simd import filled, lanes_of, load, store
from nnjit.backends.layouts import CHANNELS_LAST, fixed
from nnjit.backends.registry import Call, kernel
from nnjit.backends.resize import SparseRows, sparse_rows
from nnjit.ops.resize import Resize, ResizeGradient


@njit
def _blend(source: np.ndarray, matrix: SparseRows, row: int, width: int, target: np.ndarray, start: int) -> None:
    """One row of `matrix` times `source`, whose cells are `width` elements each, into `target` from `start`."""
    first, end = np.uint64(matrix.starts[np.uint64(row)]), np.uint64(matrix.starts[np.uint64(row + 1)])
    for i in range(0, width, lanes_of(source)):
        total = filled(source, 0)
        for tap in range(first, end):
            total = total + load(source, matrix.cells[tap] * width + i, width - i) * filled(source, matrix.weights[tap])
        store(target, start + i, width - i, total)


@njit
def resize_lines(
    x: np.ndarray, down: SparseRows, across: SparseRows, lines: tuple[int, int], blended: np.ndarray, y: np.ndarray
) -> None:
    """Write a range of the lines of `y`, counted over all its images."""
    _, height, width, channels = y.shape
    for line in range(*lines):
        image, row = divmod(line, height)
        _blend(x[image], down, row, len(blended), blended, 0)
        for column in range(width):
            _blend(blended, across, column, channels, y, (line * width + column) * channels)


@kernel(Resize, "cpu", layouts=fixed(CHANNELS_LAST, output=CHANNELS_LAST), fuses=any_formula)
@kernel(ResizeGradient, "cpu", layouts=fixed(CHANNELS_LAST, output=CHANNELS_LAST), fuses=any_formula)
def vector_resize(program: CpuProgram, call: Call) -> None:
    x, y = call.stored
    down, across, line = sparse_rows(program, call, 0), sparse_rows(program, call, 1), y[0, 0]

    def shard(part: slice) -> Iterator[Launch]:
        blended = program.scratch((x[0, 0].size,), x.dtype)
        for lines in chunks(part, max(1, CACHED_BYTES // line.nbytes)):
            yield resize_lines, x, down, across, (lines.start, lines.stop), blended, y
            yield from epilogue(call, slice(lines.start * line.size, lines.stop * line.size))

    program.launch_shards(map(shard, program.split(y.size // line.size, 2 * streaming(x, y))))
