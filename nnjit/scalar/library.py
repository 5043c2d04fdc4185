"""The functions of NumPy and `math` that are not primitives, written in terms of those that are."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnjit.scalar import expression
from nnjit.scalar.expression import COMPOSITES

where: Callable[..., Any] = expression.where  # NumPy's annotations do not know that it returns traced numbers


def _composite(function: Callable[..., Any]) -> Callable[..., Any]:
    COMPOSITES[function.__name__.removeprefix("_")] = function
    return function


@_composite
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """As in PyTorch, a number on a bound keeps its whole gradient."""
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is not None:
        a = where((a < low) | (low != low), low, a)
    return a if high is None else where((a > high) | (high != high), high, a)


@_composite
def _rint(x: Any) -> Any:
    """Halves go to the even neighbour."""
    below = np.floor(x)
    is_odd = np.floor(below * 0.5) * 2 != below
    return below + ((x - below > 0.5) | ((x - below == 0.5) & is_odd))


@_composite
def _round(a: Any, decimals: int = 0) -> Any:
    return _rint(a * 10.0**decimals) / 10.0**decimals


@_composite
def _copysign(size: Any, sign: Any) -> Any:
    is_negative = (sign < 0) | (expression.apply("divide", 1, sign) < 0)  # the quotient finds -0
    return where(is_negative, -abs(size), abs(size))


@_composite
def _hypot(a: Any, b: Any) -> Any:
    is_first = abs(a) > abs(b)
    large, small = where(is_first, abs(a), abs(b)), where(is_first, abs(b), abs(a))
    length = where(large == 0, small, large * np.sqrt(1 + (small / large) ** 2))
    return where(np.isinf(a) | np.isinf(b), math.inf, length)


@_composite
def _logaddexp(a: Any, b: Any) -> Any:
    large, small = where(a > b, a, b), where(a > b, b, a)
    return where(np.isinf(small), large, large + np.log1p(np.exp(small - large)))


@_composite
def _sinh(x: Any) -> Any:
    return (np.expm1(x) - np.expm1(-x)) * 0.5


@_composite
def _arcsinh(x: Any) -> Any:
    size = where(x < 0, -x, x)
    far = np.log(size) + np.log1p(np.sqrt(1 + 1 / (x * x)))
    y = where(size > 1, far, np.log1p(size + x * x / (1 + np.sqrt(1 + x * x))))
    return where(x < 0, -y, y)


@_composite
def _arctan2(y: Any, x: Any) -> Any:
    """The quotient is always the one that is at most 1, so that neither axis is a pole."""
    is_left = _copysign(1, x) < 0
    flat = np.arctan(where((x == 0) & (y == 0), 0, y / x)) + where(is_left, _copysign(math.pi, y), 0)
    return where(abs(y) > abs(x), _copysign(math.pi / 2, y) - np.arctan(x / y), flat)


def _cosine_of(sine: Any) -> Any:
    return np.sqrt((1 - sine) * (1 + sine))


def _is_test(x: Any) -> bool:
    return x.expression.boolean if isinstance(x, expression.Scalar) else isinstance(x, bool | np.bool_)


def _bitwise(name: str, of_tests: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: of_tests(a, b) if _is_test(a) and _is_test(b) else expression.apply(name, a, b)


COMPOSITES.update(
    arccos=lambda x: _arctan2(_cosine_of(x), x),
    arccosh=lambda x: np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)),
    arcsin=lambda x: _arctan2(x, _cosine_of(x)),
    arctanh=lambda x: (np.log1p(x) - np.log1p(-x)) * 0.5,
    around=_round,
    bitwise_and=_bitwise("bitwise_and", np.logical_and),
    bitwise_or=_bitwise("bitwise_or", np.logical_or),
    bitwise_xor=_bitwise("bitwise_xor", np.logical_xor),
    cbrt=lambda x: _copysign(abs(x) ** (1 / 3), x),
    ceil=lambda x: -np.floor(-x),
    cosh=lambda x: (np.exp(x) + np.exp(-x)) * 0.5,
    deg2rad=lambda x: x * (math.pi / 180),
    degrees=lambda x: x * (180 / math.pi),
    divmod=lambda a, b: (a // b, a % b),
    exp2=lambda x: 2**x,
    fabs=abs,
    float_power=lambda a, b: a**b,
    fmax=lambda a, b: where((a >= b) | (b != b), a, b),
    fmin=lambda a, b: where((a <= b) | (b != b), a, b),
    fmod=lambda a, b: where(a < 0, -(-a % abs(b)), a % abs(b)),
    heaviside=lambda x, at_zero: where(x == 0, at_zero, where(x != x, x, x > 0)),
    invert=lambda x: np.logical_not(x) if _is_test(x) else -1 - x,
    isinf=lambda x: abs(x) == math.inf,
    isnan=lambda x: x != x,
    left_shift=lambda a, b: a * 2.0**b,  # Python's integers do not wrap around
    logical_xor=lambda a, b: (a != 0) != (b != 0),
    positive=lambda x: x,
    rad2deg=lambda x: x * (180 / math.pi),
    radians=lambda x: x * (math.pi / 180),
    reciprocal=lambda x: 1 / x,
    right_shift=lambda a, b: np.floor(a / 2.0**b),
    sign=lambda x: where(x != x, x, where(x < 0, -1, x > 0)),
    square=lambda x: x * x,
    tan=lambda x: np.sin(x) / np.cos(x),
    trunc=lambda x: where(x < 0, -np.floor(-x), np.floor(x)),
)
