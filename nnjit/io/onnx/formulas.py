"""The rule for element-wise ops: one ONNX operator if the formula is a known activation, else a term at a time."""

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from nnjit import ops
from nnjit.errors import DataError
from nnjit.graph.spec import broadcast_shapes
from nnjit.io.onnx.builder import Builder, Tensor
from nnjit.io.onnx.primitives import FORMS
from nnjit.io.onnx.rules import rule
from nnjit.ops.elementwise import Map
from nnjit.scalar import Formula
from nnjit.scalar.expression import ZERO, Expression


class Idiom(NamedTuple):
    function: Callable[..., Any]  # of x and its options
    options: int
    write: Callable[..., Tensor]  # of the builder, x and the options


# For float32. An operator's attributes are float32 too, and ONNX Runtime has few of these in float64.
IDIOMS = [
    Idiom(ops.sigmoid, 0, lambda builder, x: builder.add("Sigmoid", x)),
    Idiom(ops.swish, 0, lambda builder, x: x * builder.add("Sigmoid", x)),
    Idiom(ops.gelu, 0, lambda builder, x: builder.add("Gelu", x)),
    Idiom(ops.softplus, 0, lambda builder, x: builder.add("Softplus", x)),
    Idiom(ops.elu, 1, lambda builder, x, alpha: builder.add("Elu", x, alpha=alpha)),
    Idiom(ops.leaky_relu, 1, lambda builder, x, slope: builder.add("LeakyRelu", x, alpha=slope)),
    Idiom(ops.clipped_relu, 1, lambda builder, x, ceiling: builder.add("Clip", x, 0, ceiling)),
    Idiom(ops.clip, 2, lambda builder, x, low, high: builder.add("Clip", x, low, high)),
]
MOST_CONSTANTS = 3  # the most that any idiom has


@rule(Map)
def _(builder: Builder, op: Map, *operands: Tensor) -> Tensor:
    formula = op.formula
    if op.dtype == np.float32 and (found := _recognised(formula)):
        idiom, options = found
        return idiom.write(builder, operands[0].astype(op.dtype), *options)
    result = _term_by_term(builder, op, operands)
    # An operand that the formula never reads still has a say in the shape.
    read = [operands[term.value].shape for term in formula.terms if term.kind == "input"]
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    return result if broadcast_shapes(*read) == shape else builder.add("Expand", result, builder.lengths(shape))


def _recognised(formula: Formula) -> tuple[Idiom, tuple[float, ...]] | None:
    """The known activation that `formula` is, and its options. Each shows as a constant, unless it is a factor of 1."""
    constants = [term.value for term in formula.terms if term.kind == "constant"]
    if formula.arity != 1 or len(constants) > MOST_CONSTANTS or not all(map(math.isfinite, constants)):
        return None
    for idiom in IDIOMS:
        for options in itertools.product([1.0, *constants], repeat=idiom.options):
            with suppress(DataError):  # no such activation takes these options
                if _traced(idiom, options) == formula:
                    return idiom, options
    return None


def _traced(idiom: Idiom, options: tuple[float, ...]) -> Formula:
    return Formula.trace(lambda x: idiom.function(x, *options), 1)


def _term_by_term(builder: Builder, op: Map, operands: tuple[Tensor, ...]) -> Tensor:
    tensors: dict[Expression, Tensor] = {}
    for term in op.formula.terms:
        if term.kind == "input":
            tensors[term] = operands[term.value].astype(op.dtype)
        elif term.kind == "constant":
            tensors[term] = builder.constant(term.value, op.dtype)
        elif (mask := _mask_behind(term, operands)) is not None:
            tensors[term] = mask
        else:
            tensors[term] = FORMS[term.kind](*(tensors[operand] for operand in term.operands))
    return tensors[op.formula.results[0]]


def _mask_behind(term: Expression, operands: tuple[Tensor, ...]) -> Tensor | None:
    """The boolean operand behind `term`, if any: a formula takes one as a number, and tests it against zero."""
    if term.kind != "not_equal" or term.operands[0].kind != "input" or term.operands[1] is not ZERO:
        return None
    operand = operands[term.operands[0].value]
    return operand if operand.dtype.kind == "b" else None
