"""The functions that formulas call. In float32 those below are branch-free, so that loops over them vectorise.

Each is within 4 units in the last place, except that `exp` gives 0 below 1.7e-38. `maths64` has the
exponentials in float64, and `trigonometry` sine and cosine. The rest come from the C library.
"""

import math
import operator
from typing import Any

import numpy as np

from nnjit.backends.cpu import maths64
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import bits_of, from_bits, select
from nnjit.backends.cpu.trigonometry import sine_and_cosine
from nnjit.scalar.emit import FUNCTIONS, typed_names

F = np.float32
ZERO, ONE, TWO, INFINITY, NAN = F(0), F(1), F(2), F(np.inf), F(np.nan)
LOG2_E = F(1 / math.log(2))
LN2_HIGH = F(355 / 512)  # few bits, so that its product with an exponent is exact
LN2_LOW = F(math.log(2) - 355 / 512)
ROUNDER = F(1.5 * 2**23)  # adding it rounds to an integer, and leaves that in the low bits
MANTISSA_BITS = 23
SQRT_HALF_BITS = int(F(math.sqrt(0.5)).view(np.int32))
SMALLEST_NORMAL = np.finfo(F).tiny


@njit
def _reduced(x: Any) -> tuple[Any, Any]:
    """exp(x) = 2**n * (1 + rest). Returns n, shifted to a float's exponent field, and rest."""
    rounded = x * LOG2_E + ROUNDER
    n = rounded - ROUNDER
    r = x - n * LN2_HIGH - n * LN2_LOW
    series = F(1 / 24) + r * (F(1 / 120) + r * (F(1 / 720) + r * F(1 / 5040)))
    return bits_of(rounded) << MANTISSA_BITS, r + r * r * (F(1 / 2) + r * (F(1 / 6) + r * series))


@njit
def exp(x: Any) -> Any:
    exponent, rest = _reduced(x)
    y = from_bits(bits_of(ONE + rest) + exponent)
    return select(x < F(-87), ZERO, select(x <= F(88.72283), y, x + INFINITY))


@njit
def _moderate_expm1(x: Any) -> Any:
    exponent, rest = _reduced(x)
    power = from_bits(bits_of(ONE) + exponent)
    return power * rest + (power - ONE)


@njit
def expm1(x: Any) -> Any:
    return select(abs(x) < F(20), _moderate_expm1(x), exp(x) - ONE)


@njit
def tanh(x: Any) -> Any:
    grown = _moderate_expm1(TWO * select(abs(x) > F(10), F(10), abs(x)))
    return math.copysign(grown / (grown + TWO), x)


@njit
def log(x: Any) -> Any:
    """x = 2**n * m with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    is_subnormal = x < SMALLEST_NORMAL
    bits = bits_of(select(is_subnormal, x * F(2**23), x))
    exponent = np.int32(bits - SQRT_HALF_BITS) >> MANTISSA_BITS
    m = from_bits(bits - (exponent << MANTISSA_BITS))
    n = F(np.int32(exponent)) - select(is_subnormal, F(23), ZERO)
    s = (m - ONE) / (m + ONE)
    z = s * s
    series = z * (F(2 / 3) + z * (F(2 / 5) + z * (F(2 / 7) + z * F(2 / 9))))
    y = n * LN2_HIGH + (TWO * s + (s * series + n * LN2_LOW))
    return select(x > ZERO, select(x < INFINITY, y, x), select(x == ZERO, -INFINITY, NAN))


@njit
def log1p(x: Any) -> Any:
    """The quotient undoes the rounding of 1 + x."""
    y = ONE + x
    return select((y == ONE) | (y == INFINITY), x, log(y) * (x / (y - ONE)))


@njit
def erf(x: Any) -> Any:
    """Polynomials fitted to erf(x) / x - 1 below 1, and to log(erfc(x)) from there to 4, where erf rounds to 1."""
    z = x * x
    near = F(-0.026854212) + z * (F(0.00518908742) + z * (F(-0.000801686428) + z * F(7.87587504e-05)))
    near = F(0.128379166) + z * (F(-0.376126267) + z * (F(0.112835947) + z * near))
    t = select(abs(x) > F(4), F(4), abs(x)) - ONE
    far = F(-0.0414556692) + t * (F(0.00981728839) + t * (F(-0.00177260205) + t * F(0.000171523692)))
    far = F(-1.84960555) + t * (F(-2.63896556) + t * (F(-0.843130543) + t * far))
    return select(abs(x) < ONE, x + x * near, math.copysign(ONE - exp(far), x))


def library(dtype: np.dtype) -> dict[str, Any]:
    """The names that the lines from `scalar.emit` use."""
    names = {name: getattr(math, name) for name in FUNCTIONS} | {"floor": np.floor, "log2": np.log2, "power": math.pow}
    names |= {"floor_divide": operator.floordiv, "remainder": operator.mod}
    if dtype == np.float32:
        names |= {"exp": exp, "expm1": expm1, "tanh": tanh, "log": log, "log1p": log1p, "erf": erf}
    else:
        names |= {"exp": maths64.exp, "expm1": maths64.expm1, "tanh": maths64.tanh}
    if dtype.kind == "f":
        names |= sine_and_cosine(dtype)
    return names | typed_names(dtype) | {"select": select}
