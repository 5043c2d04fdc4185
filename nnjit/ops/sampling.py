"""Random arrays. The same seed gives the same numbers, on every device and at every call.

A seed is an integer, or a traced one such as a loop's counter. Neighbouring seeds give unrelated numbers. With no seed
the numbers are new at each call and each iteration of a loop, and follow from the seed of the function or the model.
"""

import math
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnjit.errors import DataError, TraceError
from nnjit.graph import Size, Spec, Value, constant
from nnjit.graph.spec import Shape
from nnjit.graph.trace import TRACE, Key, at_users_line, iterations
from nnjit.ops import random
from nnjit.ops.creation import broadcast_to, checked_dtype, checked_shape
from nnjit.ops.dispatch import Eager, as_array, as_value
from nnjit.ops.elementwise import cast, elementwise
from nnjit.support.options import fraction, real_number, whole_number

FLOATS = np.dtype(np.float32), np.dtype(np.float64)
COUNTER = -1  # the counter of seeded draws; those of a model or a function count up from 0
UNIFORM, RADIUS, ANGLE, DROPOUT = range(STREAMS := 4)  # each key has this many streams
SEED_STRIDE = 0x2545F4914F6CDD1D  # odd and large, so that no two iterations of nested loops share a seed
MOST_INTEGERS = 2**32  # drawn from 53 bits, so that the bias is under a part in two million


def folded(seed: Value, *parts: Value) -> Value:
    """A seed derived from `seed` and `parts`, different for each value of them."""
    for part in parts:
        seed = elementwise(
            lambda seed, stride, part: seed * stride + part, seed, constant(SEED_STRIDE), part, name="seed"
        )
    return seed


def key_of(seed: Value) -> Key:
    return Key(seed, constant(COUNTER), 0)


def _drawing(op: random.Draw, x: Value, key: Key) -> Value:
    return (op.for_part(key.part) if key.part else op)(x, key.seed, key.counter)


def _fractions(shape: Shape, dtype: np.dtype, key: Key, stream: int) -> Value:
    op = random.Uniform(key.stream + stream, bits=np.finfo(dtype).nmant + 1)
    return _drawing(op, broadcast_to(constant(0, dtype), shape), key)


def _checked_seed(seed: Any) -> Any:
    if isinstance(seed, Value):
        is_valid = seed.spec == Spec((), np.int64)
    else:
        array = np.asarray(seed)
        is_valid = array.shape == () and array.dtype.kind in "iu" and int(array) < 2**63
    if not is_valid:
        raise DataError(f"`seed` must be one integer that fits in int64, but got {seed!r}.")
    return seed if isinstance(seed, Value) else np.array(seed, np.int64)


def _drawn(draw: Callable[..., Value], shape: Shape, seed: Any, *operands: Any) -> Any:
    """`draw(key, *operands)`: traced if anything about it is, and else computed at once."""
    if seed is None and (trace := TRACE.get()):
        if trace.new_key is None:
            raise TraceError(at_users_line("Random numbers in a loss need a `seed=`; or draw them in `forward`."))
        key = trace.new_key(shape)
        return draw(key._replace(seed=folded(key.seed, *iterations())), *map(as_value, operands))
    given = _checked_seed(secrets.randbits(63) if seed is None else seed), *operands

    def seeded(seed: Value, *values: Value) -> Value:
        return draw(key_of(seed), *values)

    is_traced = any(isinstance(each, Value | Size) for each in (*given, *shape))
    return seeded(*map(as_value, given)) if is_traced else Eager.run(seeded, *given)


def random_uniform(
    shape: Any, low: float = 0.0, high: float = 1.0, *, seed: Any = None, dtype: DTypeLike = "float32"
) -> Any:
    """Numbers spread evenly from `low` up to, but never at, `high`. With no `seed` they are new at each call."""
    shape, kind = checked_shape(shape), checked_dtype(dtype, FLOATS)
    most = float(np.finfo(kind).max) / 2
    first, end = (kind.type(real_number(name, x, -most, most)) for name, x in (("low", low), ("high", high)))
    if first >= end:
        raise DataError(f"`low` must be below `high` in {kind}, but got {low!r} and {high!r}.")

    def draw(key: Key) -> Value:
        bounds = (constant(x, kind) for x in (first, end - first, np.nextafter(end, first)))
        return elementwise(_stretched, _fractions(shape, kind, key, UNIFORM), *bounds, name="random uniform")

    return _drawn(draw, shape, seed)


def _stretched(fraction: Any, first: Any, width: Any, last: Any) -> Any:
    return np.minimum(first + fraction * width, last)


def random_integers(shape: Any, low: Any, high: Any = None, *, seed: Any = None) -> Any:
    """Integers from `low` up to, but never at, `high`; or from 0 up to `low`. With no `seed` they are new at each call.

    A bound may be a traced integer, such as how full a replay buffer is. An empty range then gives `low`. The range
    may hold up to 2**32 numbers.
    """
    shape, bounds = checked_shape(shape), (0, low) if high is None else (low, high)
    first, end = (_checked_bound(name, bound) for name, bound in zip(("low", "high"), bounds, strict=True))
    if not (isinstance(first, Value) or isinstance(end, Value) or 0 < int(end) - int(first) <= MOST_INTEGERS):
        raise DataError(f"`high` must be above `low`, by at most 2**32, but they are {end} and {first}.")

    def draw(key: Key, first: Value, end: Value) -> Value:
        fractions = _fractions(shape, FLOATS[1], key, UNIFORM)
        scaled = elementwise(lambda x, count: x * np.maximum(count, 0), fractions, end - first, name="random integers")
        return first + cast(scaled, first.dtype)

    return _drawn(draw, shape, seed, first, end)


def _checked_bound(name: str, bound: Any) -> Any:
    if isinstance(bound, Size) or (isinstance(bound, Value) and bound.spec == Spec((), np.int64)):
        return as_value(bound)
    return as_array(whole_number(name, bound, least=-(2**63)), name)


def random_normal(
    shape: Any, mean: float = 0.0, std: float = 1.0, *, seed: Any = None, dtype: DTypeLike = "float32"
) -> Any:
    """Normally distributed numbers. With no `seed` they are new at each call. Devices agree to within rounding."""
    shape, kind = checked_shape(shape), checked_dtype(dtype, FLOATS)
    moments = real_number("mean", mean), real_number("std", std, least=0)

    def draw(key: Key) -> Value:
        fractions = (_fractions(shape, kind, key, stream) for stream in (RADIUS, ANGLE))
        return elementwise(_box_muller, *fractions, *(constant(x, kind) for x in moments), name="random normal")

    return _drawn(draw, shape, seed)


def _box_muller(radius: Any, angle: Any, mean: Any, std: Any) -> Any:
    return mean + std * np.sqrt(-2 * np.log(1 - radius)) * np.cos(2 * math.pi * angle)


def dropout(x: Any, p: float, *, seed: Any = None) -> Any:
    """Zero each element with probability `p`, and divide the rest by 1 - p. With no `seed` each call has a new mask.

    For a mask in training and none in prediction, use the `Dropout` layer.
    """
    x, p = x if isinstance(x, Value) else as_array(x, "x"), fraction("p", p)
    return _drawn(lambda key, x: _drawing(random.Dropout(key.stream + DROPOUT, p), x, key), x.shape, seed, x)
