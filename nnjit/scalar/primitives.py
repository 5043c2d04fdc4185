"""The operations that expressions are made of, under NumPy's names where NumPy has them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Primitive:
    numpy: Callable[..., Any]
    source: str  # Python over {0}, {1}, ... and the names that `emit` lists
    takes: str  # a letter an operand: n for a number, b for a boolean
    boolean: bool = False  # of the result
    integral: bool = False  # whether integers in give the right integer out


def negligible(dtype: np.dtype) -> float:
    """What `flush` rounds to zero: far enough above the subnormals that a product does not reach them."""
    return float(np.finfo(dtype).tiny) * 2.0**20


def _function(name: str, numpy: Callable[..., Any] | None = None) -> Primitive:
    return Primitive(numpy or getattr(np, name), name + "({0})", "n")


def _arithmetic(numpy: Callable[..., Any], source: str, takes: str = "nn") -> Primitive:
    return Primitive(numpy, source, takes, integral=True)


def _test(numpy: Callable[..., Any], source: str, takes: str = "nn") -> Primitive:
    return Primitive(numpy, source, takes, boolean=True, integral=True)


def _bits(x: np.ndarray) -> np.ndarray:
    return (np.where(abs(x) < 2.0**63, x, 0) if x.dtype.kind == "f" else x).astype(np.int64)


def _bitwise(name: str, source: str) -> Primitive:
    """`source` takes int64, since a float may be whole too: `int(step) & 1`. One that does not fit is 0."""
    bits = (f"integer(select(is_integer | (abs({x}) < 2.0**63), {x}, zero))" for x in ("{0}", "{1}"))
    return _arithmetic(lambda a, b: getattr(np, name)(_bits(a), _bits(b)), f"number({source.format(*bits)})")


BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor"}
PRIMITIVES: dict[str, Primitive] = {
    "add": _arithmetic(np.add, "{0} + {1}"),
    "subtract": _arithmetic(np.subtract, "{0} - {1}"),
    "multiply": _arithmetic(np.multiply, "{0} * {1}"),
    "negative": _arithmetic(np.negative, "-{0}", "n"),
    "absolute": _arithmetic(np.absolute, "abs({0})", "n"),
    "divide": Primitive(np.divide, "{0} / {1}", "nn"),
    "floor_divide": _arithmetic(np.floor_divide, "floor_divide({0}, {1})"),
    "remainder": _arithmetic(np.remainder, "remainder({0}, {1})"),
    "power": Primitive(np.power, "power({0}, {1})", "nn"),
    # Selects rather than min and max, which drop a NaN on a GPU.
    "maximum": _arithmetic(np.maximum, "select(({0} > {1}) | ({0} != {0}), {0}, {1})"),
    "minimum": _arithmetic(np.minimum, "select(({0} < {1}) | ({0} != {0}), {0}, {1})"),
    "where": _arithmetic(np.where, "select({0}, {1}, {2})", "bnn"),
    "bitwise_and": _bitwise("bitwise_and", "{0} & {1}"),
    "bitwise_or": _bitwise("bitwise_or", "{0} | {1}"),
    "bitwise_xor": _bitwise("bitwise_xor", "{0} ^ {1}"),
    # A processor takes the count modulo 64. NumPy shifts every bit out for one that is negative or larger.
    "left_shift": _bitwise("left_shift", "select({1} >> 6 == 0, {0} << {1}, integer(0))"),
    "right_shift": _bitwise("right_shift", "{0} >> select({1} >> 6 == 0, {1}, integer(63))"),
    "less": _test(np.less, "{0} < {1}"),
    "less_equal": _test(np.less_equal, "{0} <= {1}"),
    "greater": _test(np.greater, "{0} > {1}"),
    "greater_equal": _test(np.greater_equal, "{0} >= {1}"),
    "equal": _test(np.equal, "{0} == {1}"),
    "not_equal": _test(np.not_equal, "{0} != {1}"),
    "isfinite": _test(np.isfinite, "{0} - {0} == zero", "n"),
    "logical_and": _test(np.logical_and, "{0} & {1}", "bb"),
    "logical_or": _test(np.logical_or, "{0} | {1}", "bb"),
    "logical_not": _test(np.logical_not, "not {0}", "b"),
    **{name: _function(name) for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    **{name: _function(name) for name in ("log2", "log10")},  # a quotient of logarithms would floor to 2 for 1000
    "floor": _function("floor"),
    "atan": _function("atan", np.arctan),
    "erf": _function("erf", lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x)),
    "erfc": _function("erfc", lambda x: np.vectorize(math.erfc, otypes=[x.dtype])(x)),
    # These three are primitives for the sake of their derivatives: the quotient rule gives NaN at -89.
    "relu": _arithmetic(lambda x: np.where(x < 0, 0, x), "select({0} < zero, zero, {0})", "n"),
    "sigmoid": Primitive(lambda x: 1 / (1 + np.exp(-x)), "one / (one + exp(-{0}))", "n"),
    "softplus": Primitive(lambda x: np.logaddexp(x, 0), "select({0} < zero, zero, {0}) + log1p(exp(-abs({0})))", "n"),
    "flush": Primitive(
        lambda x: np.where(np.abs(x) < negligible(x.dtype), 0, x), "select(abs({0}) < negligible, zero, {0})", "n"
    ),
}

SYNONYMS = {"arctan": "atan"}  # by the names of ufuncs
