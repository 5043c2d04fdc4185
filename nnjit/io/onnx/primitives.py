"""Each scalar primitive in ONNX. Those that it lacks are written so as to keep their digits near 0 and in the tails."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnjit.io.onnx.builder import ARITHMETIC, TESTS, Tensor, where
from nnjit.scalar.primitives import PRIMITIVES, negligible

ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0
ERF_TAIL = 1.25  # from here on, 1 - erf(x) has lost too many digits
# What it takes to converge there: terms of the series, and levels of the continued fraction.
ERF_TERMS, ERFC_LEVELS = 22, {np.dtype(np.float32): 13, np.dtype(np.float64): 64}


def _relu(x: Tensor) -> Tensor:
    return x.builder.add("Relu", x) if x.dtype.kind == "f" else x.builder.add("Max", x, 0)


def _sigmoid(x: Tensor) -> Tensor:
    """ONNX Runtime's Sigmoid is 0 below -18, which a logarithm or a quotient further on would magnify."""
    return 1 / (1 + np.exp(-x))


def _softplus(x: Tensor) -> Tensor:
    return x.builder.add("Softplus", x) if x.dtype == np.float32 else _relu(x) + _log1p(np.exp(-abs(x)))


def _expm1(x: Tensor) -> Tensor:
    half = np.tanh(x * 0.5)
    return where(abs(x) < 0.5, 2 * half / (1 - half), np.exp(x) - 1)


def _log1p(x: Tensor) -> Tensor:
    """The quotient makes up for what rounding 1 + x lost."""
    rounded = 1 + x
    return where((rounded == 1) | (rounded == math.inf), x, np.log(rounded) * (x / (rounded - 1)))


def _atan(x: Tensor) -> Tensor:
    """atan. ONNX Runtime has only float32, so in float64 a correction is added: its small error equals its tangent."""
    rough = np.arctan(x.astype(np.float32)).astype(x.dtype)
    if x.dtype == np.float32:
        return rough
    bounded, sine, cosine = x.builder.add("Clip", x, -1e30, 1e30), np.sin(rough), np.cos(rough)
    return rough + (bounded * cosine - sine) / (cosine + bounded * sine)


def _erf(x: Tensor) -> Tensor:
    """erf, which ONNX Runtime has only in float32."""
    if x.dtype == np.float32:
        return x.builder.add("Erf", x)
    taylor = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(ERF_TERMS)]
    square, series = x * x, x.builder.constant(taylor.pop(), x.dtype)
    for coefficient in reversed(taylor):
        series = series * square + coefficient
    far = 1 - _erfc_in_tail(abs(x))
    return where(abs(x) > ERF_TAIL, where(x < 0, -far, far), x * ERF_SLOPE * series)


def _erfc(x: Tensor) -> Tensor:
    return where(x > ERF_TAIL, _erfc_in_tail(x), 1 - _erf(x))


def _erfc_in_tail(x: Tensor) -> Tensor:
    """The continued fraction 2x exp(-x²) / √π / (2x² + 1 - 1·2 / (2x² + 5 - 3·4 / (2x² + 9 - ...)))."""
    bounded = x.builder.add("Min", x, 30)  # the result is 0 by then, and infinity would give NaN
    square = bounded * bounded
    fraction = twice = 2 * square
    for level in range(ERFC_LEVELS[x.dtype], 0, -1):
        fraction = twice - (2 * level - 1) * 2 * level / (fraction + (4 * level + 1))
    return bounded * ERF_SLOPE / (fraction + 1) * np.exp(-square)


def _divisor(b: Tensor) -> Tensor:
    """An integer divisor with 1 for 0 and -1: dividing by 0, or the least integer by -1, would stop the runtime."""
    return where((b == 0) | (b == -1), 1, b)


def _has_wrong_sign(rest: Tensor, b: Tensor) -> Tensor:
    """Whether a division that rounded toward zero, and left `rest`, ended above the floor."""
    return (rest != 0) & ((rest < 0) != (b < 0))


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind != "f":
        return a.builder.add("Mod", a, _divisor(b))
    rest = a.builder.add("Mod", a, b, fmod=1)
    return where(_has_wrong_sign(rest, b), rest + b, rest)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind != "f":
        divisor = _divisor(b)
        quotient = a / divisor
        return where(divisor == b, quotient - _has_wrong_sign(a - quotient * b, b).astype(a.dtype), a * b)
    rest = a.builder.add("Mod", a, b, fmod=1)
    nearly_whole = (a - rest) / b - _has_wrong_sign(rest, b).astype(a.dtype)
    below = np.floor(nearly_whole)
    return where(b == 0, a / b, where(nearly_whole - below > 0.5, below + 1, below))


def _bitwise(of_integers: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def bits(x: Tensor) -> Tensor:
        return where(abs(x) < 2.0**63, x, 0).astype(np.int64) if x.dtype.kind == "f" else x

    return lambda a, b: of_integers(bits(a), bits(b)).astype(a.dtype)


def _shifted(a: Tensor, count: Tensor, direction: str) -> Tensor:
    """ONNX shifts only unsigned integers, and by less than their width."""
    bits = a.builder.add("BitShift", a.astype(np.uint64), count.astype(np.uint64), direction=direction)
    return where((count >= 0) & (count < 64), bits.astype(a.dtype), 0)


def _right_shift(a: Tensor, count: Tensor) -> Tensor:
    return where(a < 0, -1 - _shifted(-1 - a, count, "RIGHT"), _shifted(a, count, "RIGHT"))


def _logarithm(base: int) -> Callable[[Tensor], Tensor]:
    def logarithm(x: Tensor) -> Tensor:
        """Exact at the powers of the base."""
        rough = np.log(x) / math.log(base)
        whole = x.builder.add("Round", rough)
        return where(x.builder.constant(base, x.dtype) ** whole == x, whole, rough)

    return logarithm


FORMS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in PRIMITIVES if name in ARITHMETIC | TESTS},
    "not_equal": np.not_equal,
    "atan": _atan,
    "where": where,
    "isfinite": lambda x: abs(x) < math.inf if x.dtype.kind == "f" else x == x,
    "flush": lambda x: where(abs(x) < negligible(x.dtype), 0, x),
    "relu": _relu,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "expm1": _expm1,
    "log1p": _log1p,
    "erf": _erf,
    "erfc": _erfc,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "bitwise_and": _bitwise(lambda a, b: a.builder.add("BitwiseAnd", a, b)),
    "bitwise_or": _bitwise(lambda a, b: a.builder.add("BitwiseOr", a, b)),
    "bitwise_xor": _bitwise(lambda a, b: a.builder.add("BitwiseXor", a, b)),
    "left_shift": _bitwise(lambda a, count: _shifted(a, count, "LEFT")),
    "right_shift": _bitwise(_right_shift),
}
