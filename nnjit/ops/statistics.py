"""The reductions that are built from others."""

import math
import typing

import numpy as np

from nnjit import scalar
from nnjit.graph import Value, constant
from nnjit.graph.trace import net_floats
from nnjit.ops import reduce
from nnjit.ops.arithmetic import where
from nnjit.ops.checks import Axes, listed_axes
from nnjit.ops.creation import length_value
from nnjit.ops.dispatch import array_function
from nnjit.ops.elementwise import cast, elementwise
from nnjit.ops.shape import squeeze
from nnjit.ops.stop_gradient import stop_gradient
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


@array_function("x", "b")
def logsumexp(x: Value, axis: Axes = None, *, b: Value | None = None, keepdims: bool = False) -> Value:
    """log(sum(b * exp(x))) along `axis`, or of everything, without overflow. The weights `b` default to 1.

    An element that is -inf, or whose weight is 0, adds nothing and gets no gradient. With no other, the result is -inf.
    """
    x = x if x.dtype.kind == "f" else cast(x, net_floats())
    x = x if b is None else where(b != 0, x, -math.inf)
    axes = listed_axes("logsumexp", axis, x.ndim)
    is_empty = 0 in (x.shape[each] for each in axes)
    largest = stop_gradient((reduce.sum if is_empty else reduce.max)(x, axes, keepdims=True))
    terms = elementwise(lambda x, largest: np.exp(x - _shift(largest)), x, largest, name="shifted exp")
    total = reduce.sum(terms if b is None else b * terms, axes, keepdims=True)
    result = elementwise(_shifted_log, total, largest, name="logsumexp")
    return result if keepdims else squeeze(result, axes)


def _shift(largest: typing.Any) -> typing.Any:
    return scalar.where(np.isfinite(largest), largest, 0)


def _shifted_log(total: typing.Any, largest: typing.Any) -> typing.Any:
    """The logarithm never sees a 0, where its slope would be infinite."""
    return scalar.where(total == 0, -math.inf, np.log(scalar.where(total == 0, 1, total)) + _shift(largest))
