"""The functions whose forms for floats would round an int64, or mean something else for one."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nnjit.scalar.expression import Scalar, apply, as_expression, call, where

UNDEFINED = -(2**63)  # the least plausible integer, as for an index out of range
EXPONENT_BITS = 6


def _power(base: Any, exponent: Any) -> Any:
    """By repeated squaring. It wraps around as NumPy's does."""
    if not isinstance(exponent, Scalar):
        result: Any = 1
        for digit in f"{exponent:b}":
            result = result * result * base if digit == "1" else result * result
        return result
    base = Scalar(as_expression(base))  # a number, too, must be squared in int64
    result, square, is_unit = 1, base, abs(base) == 1
    for bit in range(EXPONENT_BITS):
        result, square = where(exponent & (1 << bit), result * square, result), square * square
    beyond = where(is_unit, result, where(base & 1, UNDEFINED, 0))  # an even base has wrapped around to 0 by then
    return where(exponent < 0, where(is_unit, result, UNDEFINED), where(exponent >= 2**EXPONENT_BITS, beyond, result))


def _floor_divide(a: Any, b: Any) -> Any:
    """Numba's gives 0 for the least integer over -1, where NumPy's wraps around."""
    return where(b == -1, -a, a // b) if isinstance(b, Scalar) or b == -1 else a // b


def _fmod(a: Any, b: Any) -> Any:
    rest = a % b
    return where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _round(a: Any, decimals: int = 0) -> Any:
    if decimals >= 0:
        return a
    unit = 10**-decimals
    below, rest = a // unit, a % unit
    return (below + ((rest > unit // 2) | ((rest == unit // 2) & (below % 2 == 1)))) * unit


def _bitwise_count(a: Any) -> Any:
    """The ones in |a|, added up in ever wider fields."""
    shifted, x = partial(apply, "right_shift"), abs(a)
    x = x - (shifted(x, 1) & 0x5555555555555555)
    x = (x & 0x3333333333333333) + (shifted(x, 2) & 0x3333333333333333)
    return shifted(((x + shifted(x, 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101, 56)


INTEGER_FORMS: dict[str, Callable[..., Any]] = {
    **{
        name: partial(call, name)
        for name in (
            *("absolute", "add", "bitwise_and", "bitwise_or", "bitwise_xor", "clip", "fmax", "fmin"),
            *("invert", "maximum", "minimum", "multiply", "negative", "positive", "relu", "remainder", "sign"),
            *("square", "subtract"),
        )
    },
    **dict.fromkeys(("ceil", "floor", "trunc"), lambda a: a),
    **{name: partial(apply, name) for name in ("left_shift", "right_shift")},
    "bitwise_count": _bitwise_count,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "power": _power,
    "round": _round,
}
"""By NumPy's names, each function that gives integers for integers."""
