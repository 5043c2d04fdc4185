"""The lower and upper triangles of matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Value
from nnjit.ops.arithmetic import where
from nnjit.ops.creation import checked_offset, length_value, positions
from nnjit.ops.dispatch import array_function
from nnjit.ops.shape import expand_dims


@array_function("x")
def tril(x: Value, k: Any = 0) -> Value:
    """Each matrix with zeros above its `k`-th diagonal. 0 is the main one, and those above it are positive."""
    return _triangle("tril", x, k, np.less_equal)


@array_function("x")
def triu(x: Value, k: Any = 0) -> Value:
    """Each matrix with zeros below its `k`-th diagonal. 0 is the main one, and those above it are positive."""
    return _triangle("triu", x, k, np.greater_equal)


def _triangle(name: str, x: Value, k: Any, keeps: Callable[..., Any]) -> Value:
    """As in NumPy, a vector stands for the square matrix that has it in every row."""
    if not x.ndim:
        raise ShapeError(f"{name} expected matrices, but got a scalar.")
    rows, columns = (x.shape * 2)[-2:]
    k = checked_offset("k", k)
    diagonals = positions(columns) - expand_dims(positions(rows), 1)
    return where(keeps(diagonals, k if isinstance(k, Value) else length_value(k)), x, False)
