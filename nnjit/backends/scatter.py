"""Where the slices of a scatter lie in a row-major array, for the kernels of both devices."""

import math
from typing import NamedTuple

import numpy as np

from nnjit.backends.registry import Call
from nnjit.backends.strides import offsets


class SliceLayout(NamedTuple):
    """A slice is several runs of `width` adjacent elements."""

    axes: np.ndarray  # the (length, stride) of each axis that an index counts through, innermost first
    runs: np.ndarray  # where each starts, from the slice's own start
    width: int


def slice_layout(call: Call) -> SliceLayout:
    shape, indexed = call.output.shape, call.op.axes
    strides, end = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], max(indexed, default=-1) + 1
    outer = [axis for axis in range(end) if axis not in indexed]
    axes = np.array([(shape[axis], strides[axis]) for axis in reversed(indexed)], np.int64).reshape(-1, 2)
    runs = offsets([shape[axis] for axis in outer], [strides[axis] for axis in outer])
    return SliceLayout(axes, runs, math.prod(shape[end:]))


def slice_start(axes: np.ndarray, index: int) -> int:
    """Kernels compile this very function."""
    start = 0
    for axis in range(len(axes)):
        start += index % axes[axis, 0] * axes[axis, 1]
        index //= axes[axis, 0]
    return start
