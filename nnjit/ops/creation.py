"""Arrays of a given shape or dtype. A shape may hold the batch size while that is still unknown."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnjit.errors import DataError, ShapeError
from nnjit.graph import Batched, Value, constant
from nnjit.graph.sources import BatchRange
from nnjit.graph.spec import Shape, broadcast_shapes
from nnjit.ops import reduce
from nnjit.ops.dispatch import DTYPES, Eager, array_function, as_array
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


def checked_shape(shape: Any) -> Shape:
    lengths = shape if np.iterable(shape) else [shape]
    return tuple(n if isinstance(n, Batched) else whole_length("shape", n, least=0) for n in lengths)


def promoted(*values: Value) -> list[Value]:
    """All in the dtype that arithmetic on them has: the widest float among them, if there is one."""
    dtype = max((value.dtype for value in values), key=DTYPES.index)
    return [cast(value, dtype) for value in values]


def positions(length: int | Batched) -> Value:
    return BatchRange(length.multiple)() if isinstance(length, Batched) else constant(np.arange(length))


def length_value(length: int | Batched) -> Value:
    """A length as an integer that the graph can compute with."""
    return reduce.max(positions(length)) + 1 if isinstance(length, Batched) else constant(length, np.int64)


def arange(stop: int | Batched) -> Any:
    """The integers from 0 to `stop` - 1. Unlike NumPy's, it takes the batch length of a traced value."""
    return positions(stop) if isinstance(stop, Batched) else np.arange(whole_length("stop", stop, least=0))


def broadcast_to(x: Any, shape: Any) -> Any:
    """`x`, repeated along new leading axes and along those of length 1."""
    shape = checked_shape(shape)
    if isinstance(x, Value):
        return _broadcast(x, shape)
    if any(isinstance(length, Batched) for length in shape):
        return _broadcast(constant(as_array(x, "x")), shape)
    return Eager.run(functools.partial(_broadcast, shape=shape), as_array(x, "x"))


def _broadcast(x: Value, shape: Shape) -> Value:
    if x.ndim > len(shape) or any(n not in (1, wanted) for n, wanted in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ShapeError(f"Cannot broadcast {x.shape} to {shape}.")
    if not any(isinstance(length, Batched) for length in shape):
        return reduce.broadcast_to(x, shape)
    # A `Broadcast` would have the batch size among its settings. A `Map` finds it in its operands.
    fixed = tuple(1 if isinstance(length, Batched) else length for length in shape)
    givers = [reshape(positions(n), (n, *[1] * after)) for after, n in enumerate(shape[::-1]) if isinstance(n, Batched)]
    for giver in reduce.broadcast_to(constant(0, np.int64), fixed), *givers:
        if broadcast_shapes(x.shape, giver.shape) != x.shape:
            x = Map(FIRST, x.dtype)(x, giver)
    return x


def _full_like(x: Value, number: int, dtype: DTypeLike | None) -> Value:
    filler = constant(number, x.dtype if dtype is None else checked_dtype(dtype))
    if any(isinstance(length, Batched) for length in x.shape):
        return Map(FIRST, filler.dtype)(filler, x)
    return reduce.broadcast_to(filler, x.shape)


@array_function("x")
def zeros_like(x: Value, dtype: DTypeLike | None = None) -> Value:
    """Zeros in the shape of `x`, and by default in its dtype."""
    return _full_like(x, 0, dtype)


@array_function("x")
def ones_like(x: Value, dtype: DTypeLike | None = None) -> Value:
    """Ones in the shape of `x`, and by default in its dtype."""
    return _full_like(x, 1, dtype)


@array_function("x")
def astype(x: Value, dtype: DTypeLike) -> Value:
    """`x` as bool, int64, float32 or float64. A float becomes an integer by rounding toward zero, if it fits."""
    dtype = checked_dtype(dtype)
    return x != 0 if dtype.kind == "b" and x.dtype.kind != "b" else cast(x, dtype)
