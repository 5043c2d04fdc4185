"""Derivatives of expressions.

The tangent is pushed forward through the tree. A `where` then selects between tangents rather than
multiplying one by zero, so a branch that is not taken leaks no NaN.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnjit.scalar.expression import ZERO, Expression, Number, Scalar, as_expression, in_order, sigmoid, where
from nnjit.scalar.primitives import BITWISE


def _if_larger(a: Any, b: Any, tangent: Any) -> Any:
    return where(a > b, tangent, where(a == b, tangent * 0.5, 0))


# A rule for each operand: (its tangent d, the result y, the operands) -> its term of the result's tangent.
# Rules use y where they can, so that a backward pass needs only a layer's output.
RULES: dict[str, tuple[Callable[..., Any], ...]] = {
    "add": (lambda d, y, a, b: d, lambda d, y, a, b: d),
    "subtract": (lambda d, y, a, b: d, lambda d, y, a, b: -d),
    "multiply": (lambda d, y, a, b: d * b, lambda d, y, a, b: d * a),
    "divide": (lambda d, y, a, b: d / b, lambda d, y, a, b: -d * y / b),
    **dict.fromkeys(("floor_divide", "left_shift", "right_shift", *BITWISE), (lambda d, y, a, b: 0,) * 2),
    "remainder": (lambda d, y, a, b: d, lambda d, y, a, b: -d * (a // b)),
    "power": (
        lambda d, y, a, b: where(b == 0, 0, d * b * a ** (b - 1)),
        lambda d, y, a, b: where(a == 0, 0, d * y * np.log(a)),
    ),
    "maximum": (lambda d, y, a, b: _if_larger(a, b, d), lambda d, y, a, b: _if_larger(b, a, d)),
    "minimum": (lambda d, y, a, b: _if_larger(b, a, d), lambda d, y, a, b: _if_larger(a, b, d)),
    "where": (
        lambda d, y, test, a, b: 0,
        lambda d, y, test, a, b: where(test, d, 0),
        lambda d, y, test, a, b: where(test, 0, d),
    ),
    "negative": (lambda d, y, x: -d,),
    "absolute": (lambda d, y, x: where(x > 0, d, where(x < 0, -d, 0)),),
    "sqrt": (lambda d, y, x: d / (y + y),),
    "exp": (lambda d, y, x: d * y,),
    "expm1": (lambda d, y, x: d * (y + 1),),
    "log": (lambda d, y, x: d / x,),
    "log1p": (lambda d, y, x: d / (1 + x),),
    "log2": (lambda d, y, x: d / (x * math.log(2)),),
    "log10": (lambda d, y, x: d / (x * math.log(10)),),
    "tanh": (lambda d, y, x: d * (1 - y * y),),
    "sin": (lambda d, y, x: d * np.cos(x),),
    "cos": (lambda d, y, x: -d * np.sin(x),),
    "floor": (lambda d, y, x: 0,),
    "erf": (lambda d, y, x: d * (2 / math.sqrt(math.pi)) * np.exp(-x * x),),
    "erfc": (lambda d, y, x: d * (-2 / math.sqrt(math.pi)) * np.exp(-x * x),),
    "atan": (lambda d, y, x: d / (1 + x * x),),
    "relu": (lambda d, y, x: where(y <= 0, 0, d),),
    "sigmoid": (lambda d, y, x: d * y * (1 - y),),
    "softplus": (lambda d, y, x: d * sigmoid(x),),
    "flush": (lambda d, y, x: d,),
}

# After a selection a tangent may be an exact zero, which must survive an infinite slope, as in sqrt(max(x, 0)).
SELECTIONS = {"where", "maximum", "minimum", "relu", "absolute"}
UNBOUNDED = {"multiply", "divide", "power", "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10"}


def derivative(result: Expression, of: Expression, times: Expression) -> Expression:
    """`times` multiplied by the derivative of `result` with respect to the input `of`."""
    tangents: dict[Expression, Number] = {of: Scalar(times)}
    selected: set[Expression] = set()
    for expression in in_order([result]):
        if expression.boolean or not any(operand in tangents for operand in expression.operands):
            continue
        arguments = [Scalar(term) for term in (expression, *expression.operands)]
        total: Number = 0
        for rule, operand in zip(RULES[expression.kind], expression.operands, strict=True):
            if operand in tangents:
                term = rule(tangents[operand], *arguments)
                if operand in selected and expression.kind in UNBOUNDED:
                    term = where(tangents[operand] == 0, 0, term)
                total = total + term
        if as_expression(total) is not ZERO:
            tangents[expression] = total
            if expression.kind in SELECTIONS or selected.intersection(expression.operands):
                selected.add(expression)
    return as_expression(tangents.get(result, 0))
