"""Slicing and concatenation as copies between arrays that are seen as (outer, the op's axis, inner)."""

import itertools
from typing import NamedTuple

from nnjit.backends.device import Array
from nnjit.backends.registry import Call
from nnjit.backends.strides import around_axes
from nnjit.ops.slices import Slice, SliceGradient


class Places(NamedTuple):
    array: Array
    start: int = 0
    step: int = 1


class Copy(NamedTuple):
    """A copy of `length` positions along the middle axis."""

    source: Places
    target: Places
    length: int


def copies(call: Call) -> list[Copy]:
    op, axis = call.op, call.layouts[-1].index(call.op.axis)
    *inputs, output = (around_axes(array, axis, 1) for array in call.stored)
    if isinstance(op, Slice):
        return [Copy(Places(inputs[0], op.start, op.step), Places(output), op.count)]
    if isinstance(op, SliceGradient):
        return [Copy(Places(inputs[0]), Places(output, op.start, op.step), inputs[0].shape[1])]
    starts = itertools.accumulate((x.shape[1] for x in inputs), initial=0)
    return [Copy(Places(x), Places(output, start), x.shape[1]) for x, start in zip(inputs, starts, strict=False)]
