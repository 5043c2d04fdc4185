"""Arithmetic and comparisons with broadcasting: each function of traced numbers as a function of arrays."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nnjit.errors import TraceError
from nnjit.graph import Constant, Size, Value
from nnjit.graph.operators import ARRAY_FUNCTIONS
from nnjit.graph.size import least
from nnjit.graph.trace import at_users_line
from nnjit.ops.dispatch import array_function, as_array
from nnjit.ops.elementwise import Map, elementwise
from nnjit.scalar import Scalar
from nnjit.scalar.expression import COMPOSITES, call
from nnjit.scalar.integers import INTEGER_FORMS
from nnjit.scalar.primitives import PRIMITIVES, SYNONYMS

LOGICAL = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
ONLY_INTEGERS = {*LOGICAL, "bitwise_count", "left_shift", "right_shift"}
KEEP_BOOLEANS = {"absolute", "add", "ceil", "clip", "floor", "fmax", "fmin", "maximum", "minimum", "multiply", "trunc"}


def _kind(*operands: Any) -> str:
    """The widest kind of dtype among values, sizes and numbers: "b", "i" or "f"."""
    kinds = {bool: "b", int: "i", Size: "i"}
    found = (x.dtype.kind if isinstance(x, Value) else kinds.get(type(x), "f") for x in operands if x is not None)
    return max(found, key="bif".index)


def _applied(name: str, *operands: Any, **options: Any) -> Value:
    """NumPy's function `name`, with a result of the kind that NumPy's has."""
    function, kind = partial(call, name, **options), _kind(*operands)
    if any(isinstance(operand, Scalar) for operand in operands):
        return function(*operands)
    if kind == "f" and name in ONLY_INTEGERS:
        advice = "Make a mask with a comparison, such as `x != 0`, or integers with `astype`."
        raise TraceError(at_users_line(f"`{name}` takes integers or booleans, but got floats. {advice}"))
    if kind != "f" and name == "reciprocal":
        raise TraceError(at_users_line("NumPy's `reciprocal` of integers rounds to an integer; write `1 / x`."))
    if kind == "b" and name in LOGICAL:
        return _applied(LOGICAL[name], *operands)
    if kind == "f" or name not in INTEGER_FORMS or (name == "power" and _may_be_negative(operands[1])):
        is_test = name.startswith(("is", "logical_")) or (name in PRIMITIVES and PRIMITIVES[name].boolean)
        if is_test and kind != "f":  # an integer past int64 compares as infinity does
            operands = tuple(x * math.inf if type(x) is int and not -(2**63) <= x < 2**63 else x for x in operands)
        return elementwise(function, *operands, name=name, integral=None if is_test else False)
    exact = partial(INTEGER_FORMS[name], **options)
    function = (lambda *xs: exact(*xs) != 0) if kind == "b" and name in KEEP_BOOLEANS else exact  # type: ignore[assignment]
    return elementwise(function, *operands, name=name, integral=True)


def _may_be_negative(exponent: Any) -> bool:
    """Whether a minus sign went into an integer exponent. NumPy refuses a negative one, and Python gives a float."""
    if not isinstance(exponent, Value):
        return least(exponent) < 0
    op, inputs = exponent.node.op, exponent.node.inputs
    if isinstance(op, Constant):
        return bool((op.array < 0).any())
    if isinstance(op, Map) and op.formula.results[0].kind not in ("absolute", "remainder") and exponent.dtype != bool:
        signs = (x.kind in ("negative", "subtract") or (x.kind == "constant" and x.value < 0) for x in op.formula.terms)
        return any(signs) or any(map(_may_be_negative, inputs))
    return op.is_view and _may_be_negative(inputs[0])


def _of_arrays(name: str) -> Callable[..., Any]:
    def unary(x: Value) -> Value:
        return _applied(name, x)

    def binary(a: Value | float, b: Value | float) -> Value:
        return _applied(name, a, b)

    arity = len(PRIMITIVES[name].takes) if name in PRIMITIVES else getattr(np, name).nin
    function, operands = (unary, "x") if arity == 1 else (binary, "ab")
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Element by element, as `{'numpy' if hasattr(np, name) else 'math'}.{name}`."
    return array_function(*operands, numbers=True)(function)


@array_function("condition", "if_true", "if_false", numbers=True)
def where(condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
    """`if_true` where `condition` holds, and `if_false` elsewhere."""
    if isinstance(condition, Value) and condition.dtype.kind != "b":  # its dtype must not count towards the result's
        condition = not_equal(condition, 0)
    kind = _kind(if_true, if_false)
    function = (lambda *xs: call("where", *xs) != 0) if kind == "b" else partial(call, "where")
    return elementwise(function, condition, if_true, if_false, name="where", integral=kind != "f")


@array_function("x", "min", "max", numbers=True)
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    """`x`, raised to `min` and then lowered to `max`. A bound may be None."""
    return _applied("clip", x, min, max)


def _numpy_clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


@array_function("x")
def round(x: Value, decimals: int = 0) -> Value:
    """To the nearest multiple of `10**-decimals`. Halves go to the even neighbour."""
    return _applied("round", x, decimals=decimals)


def power(a: Any, b: Any) -> Any:
    """Element by element, as `numpy.power`. Integers give floats if a minus sign went into `b`."""
    if not isinstance(b, Value | Size | Scalar | int | float) and ((b := as_array(b, "b")) < 0).any():
        b = b if isinstance(a, Value | Size) or as_array(a, "a").dtype.kind == "f" else b.astype(np.float64)
    return ARRAY_FUNCTIONS["power"](a, b)


@array_function("x")
def reciprocal(x: Value) -> Value:
    """1 / x, which unlike `numpy.reciprocal` is a float for an integer too."""
    return 1 / x


def _divmod(a: Any, b: Any) -> Any:
    return floor_divide(a, b), remainder(a, b)


_SPECIAL: dict[str, Any] = {"where": where, "clip": _numpy_clip, "round": round, "around": round, "divmod": _divmod}
ARRAY_FUNCTIONS.update(
    {name: _SPECIAL.get(name) or _of_arrays(name) for name in PRIMITIVES | COMPOSITES | INTEGER_FORMS}
)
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
bitwise_and = ARRAY_FUNCTIONS["bitwise_and"]
bitwise_count = ARRAY_FUNCTIONS["bitwise_count"]
bitwise_or = ARRAY_FUNCTIONS["bitwise_or"]
bitwise_xor = ARRAY_FUNCTIONS["bitwise_xor"]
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
invert = ARRAY_FUNCTIONS["invert"]
isfinite = ARRAY_FUNCTIONS["isfinite"]
isinf = ARRAY_FUNCTIONS["isinf"]
isnan = ARRAY_FUNCTIONS["isnan"]
left_shift = ARRAY_FUNCTIONS["left_shift"]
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
remainder = ARRAY_FUNCTIONS["remainder"]
right_shift = ARRAY_FUNCTIONS["right_shift"]
sign = ARRAY_FUNCTIONS["sign"]
sin = ARRAY_FUNCTIONS["sin"]
sinh = ARRAY_FUNCTIONS["sinh"]
sqrt = ARRAY_FUNCTIONS["sqrt"]
square = ARRAY_FUNCTIONS["square"]
subtract = ARRAY_FUNCTIONS["subtract"]
tan = ARRAY_FUNCTIONS["tan"]
trunc = ARRAY_FUNCTIONS["trunc"]
