"""Running sums."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from nnjit.graph import Node, Op, Spec, Value
from nnjit.ops.checks import normal_axis, require_axes, require_numbers
from nnjit.ops.creation import astype
from nnjit.ops.dispatch import array_function
from nnjit.ops.shape import reshape


@dataclass(frozen=True)
class Cumsum(Op, saved_as="op.cumsum"):
    """Each element plus all before it along `axis` or, with `reverse`, all after it."""

    axis: int
    reverse: bool

    def infer(self, x: Spec) -> Spec:
        require_numbers(x)
        require_axes(x, self.axis)
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.flip(np.flip(x, self.axis).cumsum(self.axis), self.axis) if self.reverse else x.cumsum(self.axis)

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        return [Cumsum(self.axis, not self.reverse)(cotangent)]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return self.axis != 0


@array_function("x")
def cumsum(x: Value, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
    """The running sum along `axis`, or of the flattened array, in `dtype` if it is given. Booleans are counted."""
    x = x if dtype is None else astype(x, dtype)
    if axis is None or not x.ndim:
        x = reshape(x, -1)
    op = Cumsum(0 if axis is None else normal_axis(axis, x.ndim), reverse=False)
    sums = op(astype(x, np.int64) if x.dtype.kind == "b" else x)
    return sums if dtype is None else astype(sums, dtype)
