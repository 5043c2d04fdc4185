"""Copying an array into another layout, or a larger shape."""

import math

from nnjit.backends import layouts
from nnjit.backends.cuda.kernels.elementwise import apply_formula
from nnjit.backends.cuda.kernels.grid import ceil_divide, unravel3
from nnjit.backends.cuda.kernels.team import WARP, needs_whole_gpu
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat, walk
from nnjit.ops.elementwise import IDENTITY
from nnjit.ops.plumbing import Relayout
from nnjit.ops.reduce import Broadcast

TILE = WARP
TILE_SHAPE = (TILE, TILE + 1)  # the spare column puts the cells of a column in different banks
ROWS_AT_ONCE = THREADS // TILE
THINNEST = 8  # a thinner matrix, such as three colour channels, leaves most of a tile's threads idle


@kernel(Broadcast, "cuda", layouts=layouts.copying)
@kernel(Relayout, "cuda", layouts=layouts.copying)
def portable_copy(program: CudaProgram, call: Call) -> None:
    apply_formula(program, IDENTITY, call.output.dtype, call.inputs, call.outputs)


@cuda.jit
def transpose_tiles(x: Array, y: Array, tiles: tuple[int, int, int]) -> None:
    """y[n] = x[n].T. A block turns its tile in shared memory, so that both reads and writes run along rows."""
    tile = cuda.shared.array(TILE_SHAPE, x.dtype)
    matrix, tile_row, tile_column = unravel3(cuda.blockIdx.x, tiles)
    top, left, lane = tile_row * TILE, tile_column * TILE, cuda.threadIdx.x
    for row in range(cuda.threadIdx.y, TILE, ROWS_AT_ONCE):
        if top + row < x.shape[1] and left + lane < x.shape[2]:
            tile[row, lane] = x[matrix, top + row, left + lane]
    cuda.syncthreads()
    for column in range(cuda.threadIdx.y, TILE, ROWS_AT_ONCE):
        if top + lane < x.shape[1] and left + column < x.shape[2]:
            y[matrix, left + column, top + lane] = tile[lane, column]


@kernel(Relayout, "cuda", layouts=layouts.copying, declines=needs_whole_gpu, tuned=True)
def tiled_relayout(program: CudaProgram, call: Call) -> None:
    """Tiles serve a stack of transposes, as between channels-first and channels-last. The rest goes by strides."""
    shape, [steps] = walk(call.output, call.inputs)
    if len(shape) not in (2, 3) or steps[-2:] != (1, shape[-2]) or min(shape[-2:]) < THINNEST:
        portable_copy(program, call)
        return
    columns, rows = shape[-2:]
    x, y = flat(call.inputs[0]).reshape(-1, rows, columns), flat(call.output).reshape(-1, columns, rows)
    tiles = (len(x), ceil_divide(rows, TILE), ceil_divide(columns, TILE))
    program.launch(transpose_tiles, math.prod(tiles), (TILE, ROWS_AT_ONCE), x, y, tiles)
