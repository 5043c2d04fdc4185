"""Scalar functions on a GPU: the names that a formula's lines use, and kernels made around those lines."""

import functools
import math
import operator
from typing import Any

import numpy as np

from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.threads import device_function
from nnjit.backends.cuda.toolkit import SIMULATED, cuda
from nnjit.scalar import Formula
from nnjit.scalar.emit import FUNCTIONS, Code, emit, typed_names
from nnjit.scalar.primitives import PRIMITIVES


def _function(name: str, in_math: str | None = None) -> Any:
    """The simulator runs kernels as Python, where `math` raises on overflow and widens float32."""
    return PRIMITIVES[name].numpy if SIMULATED else getattr(math, in_math or name)


@device_function
def select(test: bool, if_true: Any, if_false: Any) -> Any:
    return if_true if test else if_false


def larger(a: Any, b: Any) -> Any:
    """NaN wins, as it does in `smaller`. Whoever takes either compiles it."""
    return a if a > b or a != a else b


def smaller(a: Any, b: Any) -> Any:
    return a if a < b or a != a else b


exp, log, log1p, sqrt, tanh = map(_function, ("exp", "log", "log1p", "sqrt", "tanh"))
NAMES = {"select": select, "power": _function("power", "pow")} | {name: _function(name) for name in FUNCTIONS}


def _divisions(dtype: np.dtype) -> dict[str, Any]:
    """NVVM compiles `%` of floats as a - floor(a / b) * b, which is not exact. Libdevice's `fmod` is."""
    if SIMULATED:
        return {name: _function(name) for name in ("floor_divide", "remainder")}
    if dtype.kind != "f":
        return {"floor_divide": operator.floordiv, "remainder": operator.mod}
    zero, half, one = map(dtype.type, (0, 0.5, 1))

    @device_function
    def wraps(rest: Any, b: Any) -> Any:
        return (rest != zero) & ((rest < zero) != (b < zero))

    @device_function
    def remainder(a: Any, b: Any) -> Any:
        rest = math.fmod(a, b)
        return rest + b if wraps(rest, b) else rest

    @device_function
    def floor_divide(a: Any, b: Any) -> Any:
        rest = math.fmod(a, b)
        nearly_whole = (a - rest) / b - (one if wraps(rest, b) else zero)
        below = math.floor(nearly_whole)
        return a / b if b == zero else below + one if nearly_whole - below > half else below

    return {"floor_divide": floor_divide, "remainder": remainder}


def _multiplication(dtype: np.dtype) -> Any:
    """One that is never fused with an addition, so that `a * a - b * b` is 0, and not negative, where a equals b."""
    if SIMULATED or dtype.kind != "f":
        return operator.mul
    return cuda.libdevice.fmul_rn if dtype == np.float32 else cuda.libdevice.dmul_rn


def library(dtype: np.dtype) -> dict[str, Any]:
    """The names that the lines from `code_of` use."""
    return NAMES | {"multiply": _multiplication(dtype)} | _divisions(dtype) | typed_names(dtype)


def code_of(formula: Formula) -> Code:
    return emit(formula, multiply="multiply({0}, {1})")


def constants(code: Code, dtype: np.dtype) -> list[np.generic]:
    """The arguments `c0`, `c1`, ... of a kernel."""
    with np.errstate(over="ignore"):
        return list(np.array(code.constants, dtype))


def numbered(template: str, numbers: range) -> list[str]:
    return [template.format(number) for number in numbers]


@functools.cache
def generated(source: str, dtype: np.dtype, **helpers: Any) -> Kernel:
    """The one function that `source` defines, as a kernel that computes in `dtype`."""
    return cuda.jit(_defined(source, dtype, helpers))


@functools.cache
def generated_function(source: str, dtype: np.dtype) -> Any:
    """As `generated`, for a device function."""
    return cuda.jit(_defined(source, dtype, {}), device=True, forceinline=True)


def _defined(source: str, dtype: np.dtype, helpers: dict[str, Any]) -> Any:
    defined: dict[str, Any] = {}
    exec(source, {"__name__": __name__, "cuda": cuda, **library(dtype), **helpers}, defined)
    [function] = defined.values()
    return function
