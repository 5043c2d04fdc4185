"""Resizing images (batch, height, width, channels), with a thread for each result."""

from nnjit.backends.cuda.kernels.grid import launch_over, unravel4
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.layouts import CHANNELS_LAST, fixed
from nnjit.backends.registry import Call, kernel
from nnjit.backends.resize import SparseRows, sparse_rows
from nnjit.ops.resize import Resize, ResizeGradient


@cuda.jit
def resize(x: Array, y: Array, down: SparseRows, across: SparseRows) -> None:
    zero = y.dtype.type(0)
    for index in my_share(y.size):
        image, row, column, channel = unravel4(index, y.shape)
        total = zero
        for i in range(down.starts[row], down.starts[row + 1]):
            line = zero
            for j in range(across.starts[column], across.starts[column + 1]):
                line += x[image, down.cells[i], across.cells[j], channel] * across.weights[j]
            total += line * down.weights[i]
        y[image, row, column, channel] = total


@kernel(Resize, "cuda", layouts=fixed(CHANNELS_LAST, output=CHANNELS_LAST))
@kernel(ResizeGradient, "cuda", layouts=fixed(CHANNELS_LAST, output=CHANNELS_LAST))
def portable_resize(program: CudaProgram, call: Call) -> None:
    down, across = sparse_rows(program, call, 0), sparse_rows(program, call, 1)
    launch_over(program, resize, call.output.size, *call.stored, down, across)
