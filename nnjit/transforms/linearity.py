"""Telling whether a node is linear, so that the sum of its results is its result for the sums of its operands."""

from collections.abc import Collection

from nnjit.graph import Node
from nnjit.ops import conv, dense, index, matrix_product, pool, reduce, shape, slices, sparse
from nnjit.ops.elementwise import Map
from nnjit.ops.layer_norm import LayerNormInputGradient
from nnjit.scalar import Formula
from nnjit.scalar.expression import ZERO, Expression

ADDITION = Formula.trace(lambda a, b: a + b, 2, "add")

LINEAR_IN_ALL = (
    shape.Reshape,
    shape.Transpose,
    slices.Slice,
    slices.SliceGradient,
    slices.Concatenate,
    reduce.Broadcast,
)
LINEAR_IN_EACH = (
    matrix_product.Matmul,
    dense.LinearInputGradient,
    dense.LinearWeightGradient,
    conv.Conv2dInputGradient,
    conv.Conv2dWeightGradient,
    index.TakeGradient,
    sparse.SparseLinearValueGradient,
    sparse.SparseLinearWeightGradient,
)
LINEAR_IN_FIRST = (
    LayerNormInputGradient,
    pool.AvgPool2dGradient,
    pool.MaxPool2dGradient,
)


def is_sum(node: Node) -> bool:
    """Whether it adds two arrays that are like its result."""
    is_addition = isinstance(node.op, Map) and node.op.formula == ADDITION
    return is_addition and all(value.spec == node.output.spec for value in node.inputs)


def is_linear(node: Node, varying: Collection[int]) -> bool:
    """Whether it is known to be linear in the inputs at `varying` together, while the others are held fixed."""
    op, values = node.op, [*node.outputs, *(node.inputs[position] for position in varying)]
    if not varying or any(value.dtype.kind != "f" for value in values):
        return False
    if isinstance(op, Map):
        return _is_linear_formula(op.formula, varying)
    if isinstance(op, reduce.Reduce):
        return op.kind in ("sum", "mean")
    if isinstance(op, conv.Conv2dInputGradient) and len(node.inputs) > 2:  # it adds a bias
        return False
    if isinstance(op, LINEAR_IN_ALL):
        return len(varying) == len(node.inputs)
    return len(varying) == 1 and (isinstance(op, LINEAR_IN_EACH) or (isinstance(op, LINEAR_IN_FIRST) and 0 in varying))


def _is_linear_formula(formula: Formula, varying: Collection[int]) -> bool:
    fixed, linear = set[Expression](), {ZERO}
    for term in formula.terms:
        if term.value not in varying if term.kind == "input" else fixed.issuperset(term.operands):
            fixed.add(term)
            continue
        match term.kind, term.operands:
            case "input", _:
                holds = True
            case "add" | "subtract" | "negative", operands:
                holds = linear.issuperset(operands)
            case "multiply", (a, b):
                holds = (a in linear and b in fixed) or (a in fixed and b in linear)
            case "divide", (a, b):
                holds = a in linear and b in fixed
            case "where", (condition, a, b):
                holds = condition in fixed and linear >= {a, b}
            case _:
                holds = False
        if holds:
            linear.add(term)
    return linear.issuperset(formula.results)
