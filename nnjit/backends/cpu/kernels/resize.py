"""Resizing channels-last images one axis at a time, in bands that stay in cache between the two passes."""

import math
from collections.abc import Iterator

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.kernels.elementwise import epilogue_of_lines
from nnjit.backends.cpu.kernels.images import Band, each_threads_bands
from nnjit.backends.cpu.program import CpuProgram, Launch, streaming
from nnjit.backends.cpu.simd import filled, lanes_of, load, store
from nnjit.backends.layouts import CHANNELS_LAST, fixed
from nnjit.backends.registry import Call, any_formula, kernel
from nnjit.backends.resize import SparseRows, sparse_rows
from nnjit.backends.strides import around_axes
from nnjit.ops.resize import Resize, ResizeGradient


@njit
def blend(x: np.ndarray, matrix: SparseRows, first_cell: int, y: np.ndarray) -> None:
    """Apply `matrix` along the middle one of three axes. `x` holds the cells from `first_cell` on."""
    _, rows, width = y.shape
    for outer in range(len(y)):
        source, target = x[outer], y[outer]
        for row in range(rows):
            first, end = np.uint64(matrix.starts[row]), np.uint64(matrix.starts[row + 1])
            if end - first == 1:  # as in "nearest". A loop of one tap would cost more than its work.
                start, weight = (matrix.cells[first] - first_cell) * width, filled(x, matrix.weights[first])
                for i in range(0, width, lanes_of(x)):
                    store(target, row * width + i, width - i, load(source, start + i, width - i) * weight)
                continue
            for i in range(0, width, lanes_of(x)):
                total = filled(x, 0)
                for tap in range(first, end):
                    cell = load(source, (matrix.cells[tap] - first_cell) * width + i, width - i)
                    total = total + cell * filled(x, matrix.weights[tap])
                store(target, row * width + i, width - i, total)


@kernel(Resize, "cpu", layouts=fixed(CHANNELS_LAST, output=CHANNELS_LAST), fuses=any_formula)
@kernel(ResizeGradient, "cpu", layouts=fixed(CHANNELS_LAST, output=CHANNELS_LAST), fuses=any_formula)
def vector_resize(program: CpuProgram, call: Call) -> None:
    """The pass across is the slower, since its runs are short, so it goes where there are fewer lines."""
    x, y = call.stored
    down, across = sparse_rows(program, call, 0), sparse_rows(program, call, 1)
    is_taller = y.shape[1] >= x.shape[1]

    def source_lines(lines: slice) -> slice:
        if lines == slice(0, y.shape[1]):  # several images are contiguous only if they are whole
            return slice(0, x.shape[1])
        cells = down.cells[down.starts[lines.start] : down.starts[lines.stop]]
        return slice(int(cells.min()), int(cells.max()) + 1) if len(cells) else slice(0, 0)

    def halfway_shape(band: Band) -> tuple[int, ...]:
        source, target = x[band.images, source_lines(band.lines)], y[band]
        return (*source.shape[:2], *target.shape[2:]) if is_taller else (*target.shape[:2], *source.shape[2:])

    def blend_down(source: np.ndarray, lines: slice, target: np.ndarray) -> Launch:
        rows = down._replace(starts=down.starts[lines.start :])
        return blend, around_axes(source, 1, 1), rows, source_lines(lines).start, around_axes(target, 1, 1)

    def blend_across(source: np.ndarray, target: np.ndarray) -> Launch:
        return blend, around_axes(source, 2, 1), across, 0, around_axes(target, 2, 1)

    def shard(bands: list[Band]) -> Iterator[Launch]:
        shapes = list(map(halfway_shape, bands))
        scratch = program.scratch((max(map(math.prod, shapes)),), x.dtype)
        for band, shape in zip(bands, shapes, strict=True):
            source, halfway = x[band.images, source_lines(band.lines)], scratch[: math.prod(shape)].reshape(shape)
            if is_taller:
                yield from (blend_across(source, halfway), blend_down(halfway, band.lines, y[band]))
            else:
                yield from (blend_down(source, band.lines, halfway), blend_across(halfway, y[band]))
            yield from epilogue_of_lines(call, *band)

    program.launch_shards(map(shard, each_threads_bands(program, y, 2 * streaming(x, y))))
