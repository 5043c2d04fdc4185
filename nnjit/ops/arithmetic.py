"""Arithmetic and comparisons with broadcasting: each function of traced numbers as a function of arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nnjit import scalar
from nnjit.graph import Value
from nnjit.graph.operators import ARRAY_FUNCTIONS
from nnjit.ops.dispatch import array_function
from nnjit.ops.elementwise import elementwise
from nnjit.scalar.expression import COMPOSITES, call
from nnjit.scalar.primitives import PRIMITIVES, SYNONYMS


def _of_arrays(name: str) -> Callable[..., Any]:
    def unary(x: Value) -> Value:
        return elementwise(partial(call, name), x, name=name)

    def binary(a: Value | float, b: Value | float) -> Value:
        return elementwise(partial(call, name), a, b, name=name)

    arity = len(PRIMITIVES[name].takes) if name in PRIMITIVES else getattr(np, name).nin
    function, operands = (unary, "x") if arity == 1 else (binary, "ab")
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Element by element, as `{'numpy' if hasattr(np, name) else 'math'}.{name}`."
    return array_function(*operands, numbers=True)(function)


@array_function("condition", "if_true", "if_false", numbers=True)
def where(condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
    """`if_true` where `condition` holds, and `if_false` elsewhere."""
    return elementwise(scalar.where, condition, if_true, if_false)


@array_function("x", "min", "max", numbers=True)
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    """`x`, raised to `min` and then lowered to `max`. A bound may be None."""
    return elementwise(partial(call, "clip"), x, min, max, name="clip")


@array_function("x")
def round(x: Value, decimals: int = 0) -> Value:
    """To the nearest multiple of `10**-decimals`. Halves go to the even neighbour."""
    return elementwise(partial(call, "round", decimals=decimals), x, name="round")


def _divmod(a: Any, b: Any) -> Any:
    return floor_divide(a, b), remainder(a, b)


_SPECIAL = {"where": where, "clip": clip, "round": round, "around": round, "divmod": _divmod}
ARRAY_FUNCTIONS.update({name: _SPECIAL.get(name) or _of_arrays(name) for name in PRIMITIVES | COMPOSITES})
ARRAY_FUNCTIONS.update({synonym: ARRAY_FUNCTIONS[name] for synonym, name in SYNONYMS.items()})

abs = ARRAY_FUNCTIONS["absolute"]
absolute = ARRAY_FUNCTIONS["absolute"]
add = ARRAY_FUNCTIONS["add"]
arccos = ARRAY_FUNCTIONS["arccos"]
arccosh = ARRAY_FUNCTIONS["arccosh"]
arcsin = ARRAY_FUNCTIONS["arcsin"]
arcsinh = ARRAY_FUNCTIONS["arcsinh"]
arctan = ARRAY_FUNCTIONS["arctan"]
arctan2 = ARRAY_FUNCTIONS["arctan2"]
arctanh = ARRAY_FUNCTIONS["arctanh"]
ceil = ARRAY_FUNCTIONS["ceil"]
copysign = ARRAY_FUNCTIONS["copysign"]
cos = ARRAY_FUNCTIONS["cos"]
cosh = ARRAY_FUNCTIONS["cosh"]
divide = ARRAY_FUNCTIONS["divide"]
equal = ARRAY_FUNCTIONS["equal"]
erf = ARRAY_FUNCTIONS["erf"]
erfc = ARRAY_FUNCTIONS["erfc"]
exp = ARRAY_FUNCTIONS["exp"]
exp2 = ARRAY_FUNCTIONS["exp2"]
expm1 = ARRAY_FUNCTIONS["expm1"]
floor = ARRAY_FUNCTIONS["floor"]
floor_divide = ARRAY_FUNCTIONS["floor_divide"]
greater = ARRAY_FUNCTIONS["greater"]
greater_equal = ARRAY_FUNCTIONS["greater_equal"]
hypot = ARRAY_FUNCTIONS["hypot"]
isfinite = ARRAY_FUNCTIONS["isfinite"]
isinf = ARRAY_FUNCTIONS["isinf"]
isnan = ARRAY_FUNCTIONS["isnan"]
less = ARRAY_FUNCTIONS["less"]
less_equal = ARRAY_FUNCTIONS["less_equal"]
log = ARRAY_FUNCTIONS["log"]
log10 = ARRAY_FUNCTIONS["log10"]
log1p = ARRAY_FUNCTIONS["log1p"]
log2 = ARRAY_FUNCTIONS["log2"]
logaddexp = ARRAY_FUNCTIONS["logaddexp"]
logical_and = ARRAY_FUNCTIONS["logical_and"]
logical_not = ARRAY_FUNCTIONS["logical_not"]
logical_or = ARRAY_FUNCTIONS["logical_or"]
logical_xor = ARRAY_FUNCTIONS["logical_xor"]
maximum = ARRAY_FUNCTIONS["maximum"]
minimum = ARRAY_FUNCTIONS["minimum"]
multiply = ARRAY_FUNCTIONS["multiply"]
negative = ARRAY_FUNCTIONS["negative"]
not_equal = ARRAY_FUNCTIONS["not_equal"]
power = ARRAY_FUNCTIONS["power"]
reciprocal = ARRAY_FUNCTIONS["reciprocal"]
remainder = ARRAY_FUNCTIONS["remainder"]
sign = ARRAY_FUNCTIONS["sign"]
sin = ARRAY_FUNCTIONS["sin"]
sinh = ARRAY_FUNCTIONS["sinh"]
sqrt = ARRAY_FUNCTIONS["sqrt"]
square = ARRAY_FUNCTIONS["square"]
subtract = ARRAY_FUNCTIONS["subtract"]
tan = ARRAY_FUNCTIONS["tan"]
trunc = ARRAY_FUNCTIONS["trunc"]
