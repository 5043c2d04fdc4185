"""Finishing sums and storing them: the bias, and the fused epilogue."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from numpy import uint32

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.kernels.epilogue import Finish
from nnjit.backends.cuda.kernels.gemm.inner import written_out
from nnjit.backends.cuda.kernels.gemm.staging import QUAD
from nnjit.backends.cuda.threads import inline
from nnjit.backends.device import Array

NO_ROW = uint32(2**31)  # the start of a row that only fills out a tile


class Output(NamedTuple):
    """Where a product goes. Within a row, the groups' columns lie side by side."""

    data: Array
    starts: Array  # the offset of each row
    columns: uint32  # in one group
    in_quads: bool
    bias: Array  # one for each column of each group, or empty
    extras: tuple  # of the epilogue


class Patch(NamedTuple):
    """Where a thread's sums go: `sums[i, j]` to `starts[i] + column + j`."""

    starts: Array
    column: uint32
    last_column: uint32


@functools.cache
def storing(finish: Finish, height: int) -> Callable[[Output, Patch, Array], None]:
    """A device function that adds the bias to so many rows of sums, finishes them and stores them.

    Its loads are clamped, not skipped, and come before its stores, so that they all overlap.
    """

    @inline
    def finish_row(output: Output, patch: Patch, sums: Array, i: int) -> None:
        for j in range(sums.shape[1]):
            index = min(uint32(patch.starts[i] + patch.column + j), uint32(output.data.size - 1))
            sums[i, j] = finish(sums[i, j], index, output.extras)

    finish_rows, store_rows = written_out(height, finish_row), written_out(height, _store_row)

    @inline
    def store(output: Output, patch: Patch, sums: Array) -> None:
        if output.bias.size:
            for j in range(sums.shape[1]):
                bias = output.bias[min(uint32(patch.column + j), patch.last_column)]
                for i in range(height):
                    sums[i, j] += bias
        finish_rows(output, patch, sums, 0)
        store_rows(output, patch, sums, 0)

    return store


@inline
def _store_row(output: Output, patch: Patch, sums: Array, i: int) -> None:
    starts, column, last_column = patch
    if starts[i] == NO_ROW:
        return
    first = uint32(starts[i] + column)
    if output.in_quads:
        for j in range(0, sums.shape[1], QUAD):
            if uint32(column + j) <= last_column:
                ptx.store4(output.data, first + j, (sums[i, j], sums[i, j + 1], sums[i, j + 2], sums[i, j + 3]))
    else:
        for j in range(sums.shape[1]):
            if uint32(column + j) <= last_column:
                output.data[first + j] = sums[i, j]
