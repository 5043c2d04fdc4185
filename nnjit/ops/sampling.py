"""Seeded random arrays. The same seed gives the same numbers, on every device and at every call.

A seed is an integer, or a traced one such as a loop's counter. Neighbouring seeds give unrelated numbers.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnjit.errors import DataError
from nnjit.graph import Batched, Spec, Value, constant
from nnjit.graph.spec import Shape
from nnjit.ops import random
from nnjit.ops.creation import broadcast_to, checked_dtype, checked_shape
from nnjit.ops.dispatch import Eager, array_function
from nnjit.ops.elementwise import elementwise
from nnjit.options import real_number

FLOATS = np.dtype(np.float32), np.dtype(np.float64)
COUNTER = -1  # a model's own dropout counts up from 0
UNIFORM, RADIUS, ANGLE, DROPOUT = range(4)  # the streams


def _fractions(shape: Shape, dtype: np.dtype, seed: Value, stream: int) -> Value:
    op = random.Uniform(stream, bits=np.finfo(dtype).nmant + 1)
    return op(broadcast_to(constant(0, dtype), shape), seed, constant(COUNTER))


def _checked_seed(seed: Any) -> Any:
    if isinstance(seed, Value):
        is_valid = seed.spec == Spec((), np.int64)
    else:
        array = np.asarray(seed)
        is_valid = array.shape == () and array.dtype.kind in "iu" and int(array) < 2**63
    if not is_valid:
        raise DataError(f"`seed` must be one integer that fits in int64, but got {seed!r}.")
    return seed if isinstance(seed, Value) else np.array(seed, np.int64)


def _drawn(draw: Callable[[Value], Value], shape: Shape, seed: Any) -> Any:
    seed = _checked_seed(seed)
    if isinstance(seed, Value):
        return draw(seed)
    return draw(constant(seed)) if any(isinstance(length, Batched) for length in shape) else Eager.run(draw, seed)


def random_uniform(shape: Any, low: float = 0.0, high: float = 1.0, *, seed: Any, dtype: DTypeLike = "float32") -> Any:
    """Numbers spread evenly from `low` up to, but never at, `high`."""
    shape, kind = checked_shape(shape), checked_dtype(dtype, FLOATS)
    most = float(np.finfo(kind).max) / 2
    first, end = (kind.type(real_number(name, x, -most, most)) for name, x in (("low", low), ("high", high)))
    if first >= end:
        raise DataError(f"`low` must be below `high` in {kind}, but got {low!r} and {high!r}.")

    def draw(seed: Value) -> Value:
        bounds = (constant(x, kind) for x in (first, end - first, np.nextafter(end, first)))
        return elementwise(_stretched, _fractions(shape, kind, seed, UNIFORM), *bounds, name="random uniform")

    return _drawn(draw, shape, seed)


def _stretched(fraction: Any, first: Any, width: Any, last: Any) -> Any:
    return np.minimum(first + fraction * width, last)


def random_normal(shape: Any, mean: float = 0.0, std: float = 1.0, *, seed: Any, dtype: DTypeLike = "float32") -> Any:
    """Normally distributed numbers. Devices agree to within rounding."""
    shape, kind = checked_shape(shape), checked_dtype(dtype, FLOATS)
    moments = real_number("mean", mean), real_number("std", std, least=0)

    def draw(seed: Value) -> Value:
        fractions = (_fractions(shape, kind, seed, stream) for stream in (RADIUS, ANGLE))
        return elementwise(_box_muller, *fractions, *(constant(x, kind) for x in moments), name="random normal")

    return _drawn(draw, shape, seed)


def _box_muller(radius: Any, angle: Any, mean: Any, std: Any) -> Any:
    return mean + std * np.sqrt(-2 * np.log(1 - radius)) * np.cos(2 * math.pi * angle)


def dropout(x: Any, p: float, *, seed: Any) -> Any:
    """Zero each element with probability `p`, and divide the rest by 1 - p.

    For a new mask at each step of training, and none in prediction, use the `Dropout` layer.
    """
    return _dropout(x, p, _checked_seed(seed))


@array_function("x", "seed")
def _dropout(x: Value, p: float, seed: Value) -> Value:
    return random.dropout(x, p, seed, constant(COUNTER), DROPOUT)
