"""The reductions that are built from others."""

import math

import numpy as np

from nnjit import scalar
from nnjit.graph import Value, constant
from nnjit.ops import reduce
from nnjit.ops.checks import Axes, listed_axes
from nnjit.ops.creation import length_value
from nnjit.ops.dispatch import array_function
from nnjit.ops.elementwise import cast, elementwise
from nnjit.support.options import whole_number


@array_function("x")
def any(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Whether any element along `axis`, or any at all, is not zero."""
    return reduce.sum(x.astype(bool), axis, keepdims=keepdims) != 0


@array_function("x")
def all(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Whether no element along `axis`, or none at all, is zero."""
    return reduce.sum(x == 0, axis, keepdims=keepdims) == 0


@array_function("x")
def var(x: Value, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
    """sum((x - mean)²) / (count - ddof) along `axis`, or of everything."""
    squares = (x - reduce.mean(x, axis, keepdims=True)) ** 2
    if not whole_number("ddof", ddof, least=0):
        return reduce.mean(squares, axis, keepdims=keepdims)
    count = length_value(math.prod(x.shape[each] for each in listed_axes("var", axis, x.ndim)))
    freedom = cast(np.maximum(count - constant(ddof), 0), squares.dtype)
    return reduce.sum(squares, axis, keepdims=keepdims) / freedom


@array_function("x")
def std(x: Value, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
    """The square root of `var`. Where it is zero, so is its gradient."""
    variance = var(x, axis, ddof=ddof, keepdims=keepdims)
    return elementwise(lambda v: scalar.where(v == 0, 0, np.sqrt(v)), variance, name="std")
