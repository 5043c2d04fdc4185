"""Arrays of a given shape or dtype. A shape may hold symbolic sizes."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnjit.errors import DataError, ShapeError
from nnjit.graph import Size, Spec, Value, constant
from nnjit.graph.conditions import stretches
from nnjit.graph.node import Alias
from nnjit.graph.places import writes_ignored
from nnjit.graph.size import Length, has_batch
from nnjit.graph.sources import Arange
from nnjit.graph.spec import Shape, broadcast_shapes
from nnjit.ops import reduce
from nnjit.ops.dispatch import DTYPES, Eager, array_function, as_array, as_value, constant_beside, gives_view
from nnjit.ops.elementwise import Map, cast
from nnjit.ops.shape import reshape
from nnjit.scalar import Formula
from nnjit.support.options import whole_length

FIRST = Formula.trace(lambda x, shape_giver: x, 2, "broadcast")


def checked_dtype(dtype: DTypeLike, allowed: Sequence[np.dtype] = DTYPES) -> np.dtype:
    try:
        if dtype is not None and np.dtype(dtype) in allowed:
            return np.dtype(dtype)
    except TypeError:
        pass
    raise DataError(f"`dtype` must be one of {', '.join(map(str, allowed))}, but got {dtype!r}.")


def checked_length(name: str, length: Any) -> Length:
    return length if isinstance(length, Size) else whole_length(name, length, least=0)


def checked_shape(shape: Any, name: str = "shape") -> Shape:
    return tuple(checked_length(name, length) for length in (shape if np.iterable(shape) else [shape]))


def checked_offset(name: str, offset: Any) -> Length | Value:
    """One integer of either sign, which may be traced or symbolic."""
    if isinstance(offset, Size) or (isinstance(offset, Value) and offset.spec == Spec((), np.int64)):
        return offset
    if isinstance(offset, bool) or not isinstance(offset, numbers.Integral):
        raise ShapeError(f"`{name}` must be one integer, but got {offset!r}.")
    return int(offset)


def promoted(*values: Value) -> list[Value]:
    """The values, cast to the dtype that arithmetic on them has: the widest float among them, if there is one."""
    dtype = max((value.dtype for value in values), key=DTYPES.index)
    return [cast(value, dtype) for value in values]


def positions(length: Length) -> Value:
    return Arange(length)() if isinstance(length, Size) else constant(np.arange(length))


def length_value(length: Length) -> Value:
    """A length as an integer that the graph can compute with."""
    return as_value(length if isinstance(length, Size) else np.int64(length))


def arange(stop: Length) -> Any:
    """The integers from 0 to `stop` - 1. Unlike NumPy's, it takes any length of a traced value."""
    return positions(stop) if isinstance(stop, Size) else np.arange(whole_length("stop", stop, least=0))


@gives_view(np.broadcast_to)
def broadcast_to(x: Any, shape: Any) -> Any:
    """`x`, repeated along new leading axes and along those of length 1."""
    shape = checked_shape(shape)
    if isinstance(x, Value | Size):
        return _broadcast(as_value(x), shape)
    if any(isinstance(length, Size) for length in shape):
        return _broadcast(constant_beside(as_array(x, "x"), ()), shape)
    return Eager.run(functools.partial(_broadcast, shape=shape), as_array(x, "x"))


def _broadcast(x: Value, shape: Shape) -> Value:
    if not stretches(x.shape, shape):
        raise ShapeError(f"Cannot broadcast {x.shape} to {shape}.")
    if not any(map(has_batch, shape)):
        return reduce.broadcast_to(x, shape)
    # A predictor finds what depends on the batch size by following values, and would miss it in a `Broadcast`.
    fixed = tuple(1 if has_batch(length) else length for length in shape)
    givers = [reshape(positions(n), (n, *[1] * after)) for after, n in enumerate(shape[::-1]) if has_batch(n)]
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    is_assumed = any(n not in (1, wanted) for n, wanted in pairs)  # then only the `Map` checks it
    for giver in reduce.broadcast_to(constant(0, np.int64), fixed), *givers:
        if is_assumed or broadcast_shapes(x.shape, giver.shape) != x.shape:
            x = Map(FIRST, x.dtype)(x, giver)
    return x


def _full_like(x: Value, number: int, dtype: DTypeLike | None) -> Value:
    filler = constant(number, x.dtype if dtype is None else checked_dtype(dtype))
    if any(isinstance(length, Size) for length in x.shape):
        return Map(FIRST, filler.dtype)(filler, x)
    return reduce.broadcast_to(filler, x.shape)


@writes_ignored()
@array_function("x")
def zeros_like(x: Value, dtype: DTypeLike | None = None) -> Value:
    """Zeros in the shape of `x`, and by default in its dtype."""
    return _full_like(x, 0, dtype)


@writes_ignored()
@array_function("x")
def ones_like(x: Value, dtype: DTypeLike | None = None) -> Value:
    """Ones in the shape of `x`, and by default in its dtype."""
    return _full_like(x, 1, dtype)


@array_function("x")
def astype(x: Value, dtype: DTypeLike) -> Value:
    """`x` as bool, int64, float32 or float64. A float becomes an integer by rounding toward zero, if it fits."""
    dtype = checked_dtype(dtype)
    if x.dtype == dtype:
        return Alias(x)  # NumPy makes a copy
    return x != 0 if dtype.kind == "b" else cast(x, dtype)
