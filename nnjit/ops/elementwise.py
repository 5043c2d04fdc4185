"""The two ops that apply a scalar function to every element: into a new array, and in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np

from nnjit.errors import DataError, ShapeError
from nnjit.graph import Node, Op, Size, Spec, Value
from nnjit.graph.node import Alias
from nnjit.graph.size import refuse_branch, refuse_number
from nnjit.graph.spec import broadcast_shapes
from nnjit.graph.trace import at_users_line, net_floats
from nnjit.ops.dispatch import as_value, in_range
from nnjit.ops.reduce import broadcast_to, sum_to
from nnjit.scalar import Formula, Scalar, where

Item = TypeVar("Item")


def _widest(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64) if dtype.kind == "f" else dtype


@dataclass(frozen=True)
class Map(Op, saved_as="op.map"):
    """`formula` of the operands, which broadcast as in NumPy and are converted to `dtype` first."""

    formula: Formula
    dtype: np.dtype

    @property
    def name(self) -> str:
        return self.formula.name

    def infer(self, *operands: Spec) -> Spec:
        if len(operands) != self.formula.arity:
            raise ShapeError(f"expected {self.formula.arity} operands, but got {len(operands)}")
        [result] = self.formula.results
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return Spec(shape, bool if result.boolean else self.dtype)

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        return self.formula.evaluate(operands, _widest(self.dtype))[0]

    def gradient(self, node: Node, cotangent: Value) -> list[Value | None]:
        available = (cotangent, node.output, *node.inputs)
        gradients: list[Value | None] = []
        for position, operand in enumerate(node.inputs):
            formula, used = self.formula.pullback(position).pruned()
            if operand.dtype.kind != "f" or not used:
                gradients.append(None)
                continue
            operands = [available[index] for index in used]
            gradient = cotangent if formula == IDENTITY else Map(formula, self.dtype)(*operands)
            gradients.append(cast(sum_to(broadcast_to(gradient, cotangent.shape), operand.shape), operand.dtype))
        return gradients

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return True


IDENTITY = Formula.trace(lambda x: x, 1, "cast")


def cast(x: Value, dtype: np.dtype) -> Value:
    return x if x.dtype == dtype else Map(IDENTITY, dtype)(x)


def indicator(test: Callable[..., Any], dtype: np.dtype, *operands: Value) -> Value:
    """1 where the scalar function `test` of the operands holds and 0 elsewhere, computed in `dtype`."""
    return Map(Formula.trace(lambda *xs: where(test(*xs), 1, 0), len(operands), "indicator"), dtype)(*operands)


class OfSizes(Alias):
    """A fraction or a truth value that follows from symbolic sizes alone. Its errors name them."""

    def __init__(self, value: Value, sizes: Sequence[Size]) -> None:
        super().__init__(value)
        self._sizes = sizes

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Value:
        result = super().__array_ufunc__(ufunc, method, *operands, **options)
        is_of_sizes = isinstance(result, Value) and all(x is self or isinstance(x, int | float) for x in operands)
        return OfSizes(result.current(), self._sizes) if is_of_sizes else result

    def __bool__(self) -> NoReturn:
        refuse_branch(self._sizes)

    def __float__(self) -> NoReturn:
        refuse_number(self._sizes)

    __int__ = __index__ = __float__


def elementwise(
    function: Callable[..., Any],
    *operands: Value | Size | float | None,
    name: str | None = None,
    integral: bool | None = None,
) -> Value:
    """Apply a scalar function to values and numbers, in the widest float dtype among the values.

    Without floats it works in int64 if it is `integral`, which by default it is if it can be. If not, the result is
    float64, or in a net of the model's dtype.
    """
    if any(isinstance(operand, Scalar) for operand in operands):
        return function(*operands)
    sizes = [operand for operand in operands if isinstance(operand, Size)]
    values = [as_value(operand) for operand in operands if isinstance(operand, Value | Size)]

    def of_values(*scalars: Any) -> Any:
        remaining = iter(scalars)
        return function(*(next(remaining) if isinstance(x, Value | Size) else x for x in operands))

    formula = Formula.trace(of_values, len(values), name or function.__name__.strip("_"))
    if integral is None:
        integral = formula.integral and not any(isinstance(operand, float) for operand in operands)
    floats = [value.dtype for value in values if value.dtype.kind == "f"]
    dtype = np.result_type(*floats) if floats else np.dtype(np.int64) if integral else net_floats()
    if dtype.kind == "i":
        _require_int64_constants(formula)
    is_test = formula.results[0].boolean
    # float32 holds integers only up to 2**24, and 0 times a number past its range would be NaN.
    has_integers = any(isinstance(operand, Value) and operand.dtype.kind == "i" for operand in operands)
    is_extreme = not all(in_range(x, np.dtype(np.float32)) for x in operands if isinstance(x, float))
    needs_float64 = (has_integers and is_test) if floats else (has_integers or is_extreme)
    if dtype.kind == "f" and (needs_float64 or formula.is_bitwise):
        result = Map(formula, np.dtype(np.float64))(*values)
        result = result if is_test else cast(result, dtype)
    else:
        result = Map(formula, dtype)(*values)
    return OfSizes(result, sizes) if sizes and len(sizes) == len(values) else result


def _require_int64_constants(formula: Formula) -> None:
    for number in (int(term.value) for term in formula.terms if term.kind == "constant"):
        if not -(2**63) <= number < 2**63:
            same_bits = f" The int64 with those 64 bits is {number - 2**64}." * (0 < number < 2**64)
            raise DataError(at_users_line(f"{number} does not fit in int64.{same_bits}"))


@dataclass(frozen=True)
class Update(Op):
    """New values for variables, by `formula`: an optimizer's step for all weights, or a counter's.

    The inputs are `shared` scalars and then any number of groups. A group is arrays of one shape: first those
    that are only read, then one for each of the formula's results to replace. The formula takes the scalars
    and one group. Its kernels work in place, and no gradient passes through it.
    """

    formula: Formula
    dtype: np.dtype
    shared: int

    @property
    def name(self) -> str:
        return self.formula.name

    def split(self, inputs: Sequence[Item]) -> tuple[Sequence[Item], list[Sequence[Item]]]:
        """The shared scalars, and the groups."""
        size = self.formula.arity - self.shared
        return inputs[: self.shared], [inputs[at : at + size] for at in range(self.shared, len(inputs), size)]

    def overwrites(self, input_count: int) -> dict[int, int]:
        size, results = self.formula.arity - self.shared, len(self.formula.results)
        ends = range(self.shared + size, input_count + 1, size)
        return dict(enumerate([index for end in ends for index in range(end - results, end)]))

    def infer(self, *inputs: Spec) -> list[Spec]:
        scalars, groups = self.split(inputs)
        if any(scalar.shape for scalar in scalars):
            raise ShapeError(f"expected scalars, but got {list(scalars)}")
        for group in groups:
            if list(group) != [Spec(group[0].shape, self.dtype)] * (self.formula.arity - self.shared):
                raise ShapeError(f"expected {self.dtype} arrays of one shape, but got {list(group)}")
        return [inputs[index] for index in self.overwrites(len(inputs)).values()]

    def reference(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        scalars, groups = self.split(inputs)
        dtype = _widest(self.dtype)
        return tuple(new for group in groups for new in self.formula.evaluate([*scalars, *group], dtype))

    def gradient(self, node: Node, cotangent: Any) -> list[None]:
        return [None] * len(node.inputs)


def update(
    function: Callable[..., Any], scalars: Sequence[Value], *groups: Sequence[Value], name: str | None = None
) -> Node:
    """The node that replaces the last values of each group with `function(*scalars, *group)`."""
    formula = Formula.trace(function, len(scalars) + len(groups[0]), name)
    op = Update(formula, groups[0][-1].dtype, len(scalars))
    return Node(op, [*scalars, *(value for group in groups for value in group)])
