"""Running sums along the middle of three axes, with a thread for each chunk of each line.

A chunk starts from the sum of the chunks before it. Those sums are the same problem, `CHUNK` times smaller.
"""

from nnjit.backends import layouts
from nnjit.backends.cuda.kernels.grid import ceil_divide, launch_over, unravel3
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import device_function, my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import around_axes
from nnjit.ops.cumulative import Cumsum

CHUNK = 32


@device_function
def _place(step: int, length: int, reverse: bool) -> int:
    return length - 1 - step if reverse else step


@cuda.jit
def sum_chunks(x: Array, reverse: bool, totals: Array) -> None:
    for index in my_share(totals.size):
        outer, chunk, inner = unravel3(index, totals.shape)
        total = x.dtype.type(0)
        for step in range(chunk * CHUNK, (chunk + 1) * CHUNK):
            total += x[outer, _place(step, x.shape[1], reverse), inner]
        totals[outer, chunk, inner] = total


@cuda.jit
def scan_chunks(x: Array, reverse: bool, earlier: Array, shape: tuple[int, int, int], sums: Array) -> None:
    for index in my_share(shape[0] * shape[1] * shape[2]):
        outer, chunk, inner = unravel3(index, shape)
        start, total = earlier[outer, chunk - 1, inner] if chunk else x.dtype.type(0), x.dtype.type(0)
        for step in range(chunk * CHUNK, min((chunk + 1) * CHUNK, x.shape[1])):
            place = _place(step, x.shape[1], reverse)
            total += x[outer, place, inner]
            sums[outer, place, inner] = start + total


def launch_scan(program: CudaProgram, x: Array, reverse: bool, sums: Array) -> None:
    outer, length, inner = x.shape
    chunks = ceil_divide(length, CHUNK)
    totals, earlier = (program.scratch((outer, chunks - 1, inner), x.dtype) for _ in range(2))  # none needs the last
    launch_over(program, sum_chunks, totals.size, x, reverse, totals)
    if chunks > 1:
        launch_scan(program, totals, False, earlier)
    launch_over(program, scan_chunks, outer * chunks * inner, x, reverse, earlier, (outer, chunks, inner), sums)


@kernel(Cumsum, "cuda", layouts=layouts.like_first)
def portable_cumsum(program: CudaProgram, call: Call) -> None:
    x, sums = (around_axes(array, call.layouts[0].index(call.op.axis), 1) for array in call.stored)
    launch_scan(program, x, call.op.reverse, sums)
