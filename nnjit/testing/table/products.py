"""Cases for matrix products."""

import math
from typing import Any

from nnjit.ops import (
    dense,
    matrix_product,
)
from nnjit.testing.maker import Case, Maker
from nnjit.testing.table.rows import for_sums_of, row


def _linear(make: Maker) -> tuple[Any, ...]:
    """The input, weight and output of a linear layer."""
    rows = make.choice((make.size(300),), (make.size(5), make.size(9)), ())
    inputs, outputs = make.size(600), make.size(150)
    return make.floats(*rows, inputs), make.floats(outputs, inputs), make.floats(*rows, outputs)


@row(dense.Linear)
def _(make: Maker) -> Case:
    x, weight, _ = _linear(make)
    return Case(dense.Linear(), [x, for_sums_of(x.shape[-1], weight), make.floats(len(weight))][: make.choice(2, 3)])


@row(dense.LinearInputGradient)
def _(make: Maker) -> Case:
    _, weight, y = _linear(make)
    return Case(dense.LinearInputGradient(), [y, weight])


@row(dense.LinearWeightGradient)
def _(make: Maker) -> Case:
    x, _, y = _linear(make)
    return Case(dense.LinearWeightGradient(), [y, for_sums_of(math.prod(x.shape[:-1]), x)])


@row(matrix_product.Matmul)
def _(make: Maker) -> Case:
    stack, (height, depth, width) = make.shape(3), (make.size(50), make.size(300, least=0), make.size(80))
    left, right = ([make.choice(n, 1) for n in stack[make.size(len(stack), least=0) :]] for _ in range(2))
    a, b = make.floats(*left, height, depth), make.floats(*right, depth, width)
    return Case(matrix_product.Matmul(), [a, for_sums_of(depth, b)])
