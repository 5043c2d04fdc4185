"""The first k elements of each row, by a merge sort that drops all but the first k of every run that it makes.

A launch merges all pairs of runs, with a thread for each element. Its place in the merged run is its place in its own,
plus the number of elements that go before it in the other, which a binary search finds.
"""

from typing import Any, NamedTuple

from nnjit.backends import layouts
from nnjit.backends.cuda.kernels.grid import launch_over, split
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import device_function, my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import as_matrix, flat
from nnjit.ops.sorting import TopK


class Runs(NamedTuple):
    """Matrices whose rows are sorted runs of `length`, end to end. The last of a row may be shorter."""

    values: Array
    indices: Array  # not read by the first launch, where each element is still at its index
    length: int


@device_function
def _precedes(a: Any, b: Any, largest: bool) -> bool:
    low, high = (b, a) if largest else (a, b)
    return low < high or (low == low and high != high)


@cuda.jit
def merge_pairs(source: Runs, target: Runs, largest: bool, is_first: bool) -> None:
    width = source.values.shape[1]
    for index in my_share(source.values.size):
        row, column = split(index, width)
        run, place = split(column, source.length)
        value, other = source.values[row, column], min((run ^ 1) * source.length, width)
        start, stop = other, min(other + source.length, width)
        while start < stop:
            middle = (start + stop) >> 1
            rival = source.values[row, middle]
            # In a tie the earlier run wins.
            is_ahead = not _precedes(value, rival, largest) if run & 1 else _precedes(rival, value, largest)
            start, stop = (middle + 1, stop) if is_ahead else (start, middle)
        place += start - other
        if place < target.length:
            place += (run >> 1) * target.length
            target.values[row, place] = value
            target.indices[row, place] = column if is_first else source.indices[row, column]


@kernel(TopK, "cuda", layouts=layouts.axis_last)
def portable_top_k(program: CudaProgram, call: Call) -> None:
    x, *outputs = map(as_matrix, call.stored)
    rows, source = len(x), Runs(x, outputs[1], 1)
    buffers = [[program.scratch((x.size,), output.dtype) for output in outputs] for _ in range(2)]
    levels = max((x.shape[1] - 1).bit_length(), 1)
    for level in range(levels):
        length, (pairs, rest) = min(2 * source.length, call.op.k), divmod(source.values.shape[1], 2 * source.length)
        width = pairs * length + min(rest, length)
        arrays = outputs if level == levels - 1 else buffers[level % 2]
        values, indices = (flat(array)[: rows * width].reshape(rows, width) for array in arrays)
        target = Runs(values, indices, length)
        launch_over(program, merge_pairs, source.values.size, source, target, call.op.largest, level == 0)
        source = target
