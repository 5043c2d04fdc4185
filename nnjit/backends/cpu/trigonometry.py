"""Sine and cosine, within 2 units in the last place in float32 and 3 in float64, for every argument.

`near_sin` and `near_cos` are branch-free, so that loops over them vectorise, but hold only up to `REACH`. `sin` and
`cos` give the same there, and call the C library beyond it.

x = n π/2 + r, with |r| at most π/4. Near a multiple of π/2 that subtraction cancels, so it is done in float64, with π/2
in parts so short that their products with n are exact. Then n chooses between the two Taylor series of r, and the sign.
"""

import functools
import math
from typing import Any

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import select
from nnjit.backends.cpu.maths64 import ROUNDER

REACH = 2**24
PART_BITS = 53 - 24
HALF_PI, HALF_PI_BITS = 0x1921FB54442D18469898CC51701B839A252049C1114CF98E8, 192  # in fixed point


def _parts_of_half_pi(count: int) -> tuple[float, ...]:
    """Floats that add up to π/2. All but the last have `PART_BITS` bits."""
    parts, rest = list[int](), HALF_PI
    for _ in range(count - 1):
        lower = rest % 2 ** (rest.bit_length() - PART_BITS)
        parts, rest = [*parts, rest - lower], lower
    return tuple(part / 2**HALF_PI_BITS for part in (*parts, rest))


@functools.cache
def sine_and_cosine(dtype: np.dtype) -> dict[str, Any]:
    """The four functions for floats of `dtype`, and `is_far`, which tells where the near ones do not hold."""
    number = dtype.type
    parts, terms = (_parts_of_half_pi(2), 5) if dtype == np.float32 else (_parts_of_half_pi(4), 8)
    one, reach = number(1), number(REACH)
    sine_series, cosine_series = (
        tuple(number((-1) ** k / math.factorial(2 * k + odd)) for k in range(terms, 0, -1)) for odd in (1, 0)
    )

    @njit
    def turned(x: Any, quarters: int) -> Any:
        """sin(x + quarters * π/2)"""
        rest = np.float64(x)
        rounded = rest * (2 / math.pi) + ROUNDER
        for index in range(len(parts)):
            rest -= (rounded - ROUNDER) * parts[index]
        r, quadrant = number(rest), np.int32(np.float64(rounded).view(np.int64) + quarters)
        square, sine, cosine = r * r, sine_series[0], cosine_series[0]
        for index in range(1, terms):
            sine, cosine = sine * square + sine_series[index], cosine * square + cosine_series[index]
        y = select(quadrant & 1 == 0, math.copysign(r + r * square * sine, r), one + square * cosine)
        return select(quadrant & 2 == 0, y, -y)

    @njit
    def is_far(x: Any) -> bool:
        return abs(x) > reach

    @njit
    def near_sin(x: Any) -> Any:
        return turned(x, 0)

    @njit
    def near_cos(x: Any) -> Any:
        return turned(x, 1)

    @njit
    def sin(x: Any) -> Any:
        return math.sin(x) if is_far(x) else near_sin(x)

    @njit
    def cos(x: Any) -> Any:
        return math.cos(x) if is_far(x) else near_cos(x)

    return {function.__name__: function for function in (is_far, near_sin, near_cos, sin, cos)}
