"""Index arithmetic that is done while planning, so that kernels need not."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from nnjit.backends.device import Array
from nnjit.backends.registry import Call


def steps(array: Array) -> tuple[int, ...]:
    """Strides, in elements."""
    return tuple(stride // array.itemsize for stride in array.strides)


def flat(array: Array) -> Array:
    """The elements of an array without gaps, as a vector in memory order."""
    if array.ndim < 2:
        return array.reshape(-1)
    return array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis])).reshape(-1)


def offsets(shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """Where each element lies, in row-major order of `shape`."""
    table = np.zeros((), np.int64)
    for length, stride in zip(shape, strides, strict=True):
        table = np.add.outer(table, np.arange(length) * stride)
    return table.reshape(-1)


class Walk(NamedTuple):
    """The fewest nested loops, and at least one, that visit an output in memory order."""

    shape: tuple[int, ...]
    strides: list[tuple[int, ...]]  # for each operand, in elements; 0 where it is broadcast


def walk(output: Array, operands: Sequence[Array]) -> Walk:
    all_strides = []
    for operand in operands:
        own = [0 if length == 1 else step for length, step in zip(operand.shape, steps(operand), strict=True)]
        all_strides.append([0] * (output.ndim - operand.ndim) + own)
    loops: list[tuple[int, list[int]]] = []
    for axis in sorted(range(output.ndim), key=lambda axis: -output.strides[axis]):
        length, strides = output.shape[axis], [each[axis] for each in all_strides]
        if length == 1:
            continue
        if loops and loops[-1][1] == [stride * length for stride in strides]:
            length *= loops.pop()[0]
        loops.append((length, strides))
    loops = loops or [(1, [0] * len(operands))]
    return Walk(tuple(length for length, _ in loops), list(zip(*(each for _, each in loops), strict=True)))


def reduction_view(call: Call) -> tuple[Array, Array]:
    """The input of a `Reduce` as (outer, reduced, inner), and its output as (outer, inner)."""
    x, output = call.stored
    first = min((call.layouts[0].index(axis) for axis in call.op.axes), default=0)
    x = around_axes(x, first, len(call.op.axes))
    return x, output.reshape(x.shape[0], x.shape[2])


def as_matrix(array: Array) -> Array:
    """A row-major array with all axes but the last as one."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def as_rows(call: Call) -> list[Array]:
    """The inputs and outputs, with those that have the first input's rank as matrices, innermost axis across."""
    rank = call.inputs[0].ndim
    return [as_matrix(x) if x.ndim == rank else x for x in call.stored]


def places(array: Array, whole: Sequence[int]) -> Walk:
    """The loops that visit an array in memory order. Its one operand is the place in a row-major array of `whole`."""
    row_major = tuple(math.prod(whole[axis + 1 :]) for axis in range(array.ndim))
    return walk(array, [SimpleNamespace(shape=array.shape, ndim=array.ndim, strides=row_major, itemsize=1)])


def around_axes(array: Array, first: int, count: int) -> Array:
    """A row-major array as (the axes before `first`, the next `count` axes, the rest)."""
    cuts = (0, first), (first, first + count), (first + count, array.ndim)
    return array.reshape(*(math.prod(array.shape[start:stop]) for start, stop in cuts))


def matrix_starts(call: Call) -> np.ndarray:
    """For each product of a `Matmul`, a row of where its two factors and its result start."""
    columns = []
    for array in (*call.inputs, call.output):
        own = offsets(array.shape[:-2], steps(array)[:-2]).reshape(array.shape[:-2])
        columns.append(np.broadcast_to(own, call.output.shape[:-2]).reshape(-1))
    return np.column_stack(columns)
