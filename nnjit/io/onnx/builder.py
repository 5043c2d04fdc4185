"""An ONNX graph while it is being written: tensors that take arithmetic, and the steps that make them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from nnjit.graph import Size, Spec, current_scope
from nnjit.graph.size import Atom, Length, Quotient, Symbol
from nnjit.graph.spec import Shape

# NumPy's functions, as which Python's operators arrive too, and the ONNX operators that do the same.
ARITHMETIC = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "absolute": "Abs",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "floor": "Floor",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "tanh": "Tanh",
    "sin": "Sin",
    "cos": "Cos",
    "arctan": "Atan",
    "matmul": "MatMul",
    "bitwise_xor": "BitwiseXor",
}
TESTS = {
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "equal": "Equal",
    "logical_and": "And",
    "bitwise_and": "And",
    "logical_or": "Or",
    "bitwise_or": "Or",
    "logical_not": "Not",
    "invert": "Not",
}


class Tensor(NDArrayOperatorsMixin):
    """A value in the ONNX graph. `==` compares elements, so look tensors up in sets, not in lists."""

    shape: Shape
    """Known only for a tensor that stands for a value of nnjit's graph, as every input of a rule does."""

    def __init__(self, builder: Builder, name: str, dtype: DTypeLike, array: np.ndarray | None = None) -> None:
        self.builder, self.dtype = builder, np.dtype(dtype)
        self.name = name  # preferred: the file adds a suffix if it is taken
        self.array = array  # of a weight or a constant
        self.source = self  # what it is a reshape of

    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> Tensor:
        name, add = ufunc.__name__, self.builder.add
        if name == "not_equal":
            return ~np.equal(*operands)
        if name == "right_shift":
            return add("BitShift", *operands, direction="RIGHT")
        return add(TESTS[name], *operands, dtype=bool) if name in TESTS else add(ARITHMETIC[name], *operands)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return self if self.dtype == dtype else self.builder.add("Cast", self, dtype=dtype, to=np.dtype(dtype))

    def with_shape(self, shape: Shape) -> Tensor:
        """Record the tensor's shape, and return it."""
        self.shape = shape
        return self

    def reshape(self, shape: Shape) -> Tensor:
        """Reshapes in a row make one, or none if they undo each other."""
        source, add = self.source, self.builder.add
        if source.shape == shape:
            return source
        if len(shape) == 2 and source.shape[:1] == shape[:1]:
            reshaped = add("Flatten", source)
        elif sum(isinstance(length, Size) for length in shape) > 1:
            reshaped = add("Reshape", source, self.builder.lengths(shape), allowzero=1)
        else:
            lengths = [-1 if isinstance(length, Size) else length for length in shape]
            reshaped = add("Reshape", source, lengths, allowzero=int(0 in shape))
        reshaped.source = source
        return reshaped.with_shape(shape)


def where(test: Tensor, if_true: Tensor | float, if_false: Tensor | float) -> Tensor:
    """`np.where` for tensors. One of the two choices may be a number."""
    [dtype] = {choice.dtype for choice in (if_true, if_false) if isinstance(choice, Tensor)}
    choices = (test.builder.operand(choice, dtype) for choice in (if_true, if_false))
    return test.builder.add("Where", test, *choices, dtype=dtype)


@dataclass(frozen=True, eq=False)
class OnnxNode:
    op_type: str
    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attributes: dict[str, Any]

    @property
    def bodies(self) -> list[Body]:
        return [attribute for attribute in self.attributes.values() if isinstance(attribute, Body)]

    @property
    def reads(self) -> list[Tensor]:
        """Its inputs, and what the steps inside it read."""
        return [*self.inputs, *(tensor for body in self.bodies for step in body.steps for tensor in step.reads)]


@dataclass(frozen=True, eq=False)
class Body:
    """An ONNX graph: the model's, a branch's or a loop's. Its steps may read any tensor from around it."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    steps: Sequence[OnnxNode]

    def all_steps(self) -> Iterator[OnnxNode]:
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.all_steps()


class Builder:
    """Collects the steps of an ONNX graph. Each is named after the layer in scope, and dropped if nothing reads it."""

    def __init__(self) -> None:
        self.inputs: set[Tensor] = set()  # the model's
        self.symbols: dict[str, Tensor] = {}  # each as a vector of one element
        self._steps: list[OnnxNode] = []

    def add(self, op_type: str, *operands: Any, dtype: DTypeLike | None = None, **attributes: Any) -> Tensor:
        """Add a node with one output. The output, and any numbers among the operands, take the first tensor's dtype."""
        first = next(operand for operand in operands if isinstance(operand, Tensor))
        inputs = [self.operand(operand, first.dtype) for operand in operands]
        [output] = self.add_step(op_type, inputs, [first.dtype if dtype is None else dtype], **attributes)
        return output

    def add_step(
        self, op_type: str, inputs: Sequence[Tensor], dtypes: Iterable[DTypeLike], **attributes: Any
    ) -> list[Tensor]:
        name = _within_layer(op_type)
        outputs = [Tensor(self, name, dtype) for dtype in dtypes]
        self._steps.append(OnnxNode(op_type, name, inputs, outputs, attributes))
        return outputs

    def operand(self, given: Any, dtype: np.dtype) -> Tensor:
        """A number becomes a constant of `dtype`, and a list of axes or lengths one of int64."""
        if isinstance(given, Tensor):
            return given
        return self.constant(given, np.int64 if isinstance(given, list | tuple) else dtype)

    def constant(self, contents: ArrayLike, dtype: DTypeLike, name: str | None = None) -> Tensor:
        with np.errstate(all="ignore"):  # as in a kernel, a number that is too large becomes infinite
            array = np.asarray(contents).astype(dtype, copy=False)
        return Tensor(self, name or _within_layer("constant"), dtype, array).with_shape(array.shape)

    def lengths(self, shape: Shape) -> Tensor:
        """A shape as a vector."""
        if not any(isinstance(length, Size) for length in shape):
            return self.constant(shape, np.int64)
        parts = list(map(self._vector, shape))
        return self.add("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def length(self, length: Length) -> Tensor:
        """A length as a scalar."""
        if isinstance(length, Size):
            return self.add("Squeeze", self._vector(length), [0])
        return self.constant(length, np.int64)

    def _vector(self, length: Length) -> Tensor:
        if not isinstance(length, Size):
            return self.constant([length], np.int64)
        products = []
        for monomial, coefficient in length.terms:
            factors = [*map(self._atom, monomial), *[self._vector(coefficient)] * (coefficient != 1 or not monomial)]
            products.append(functools.reduce(operator.mul, factors))
        return functools.reduce(operator.add, products)

    def _atom(self, atom: Atom) -> Tensor:
        if isinstance(atom, Symbol):
            return self.symbols[atom.name]
        if isinstance(atom, Quotient):  # Div rounds toward zero, but Mod has the divisor's sign
            numerator, denominator = map(self._vector, atom.operands)
            return (numerator - self.add("Mod", numerator, denominator)) / denominator
        return self.add("Max", self._vector(atom.operand), 0)

    def body(self, specs: Iterable[Spec], compute: Callable[..., Sequence[Tensor]]) -> Body:
        """The graph that takes inputs of `specs`, and gives what `compute` makes of them, with their shapes noted."""
        inputs = [Tensor(self, _within_layer("argument"), spec.dtype).with_shape(spec.shape) for spec in specs]
        outer, self._steps = self._steps, []
        results, outputs = compute(*inputs), []
        unclaimed = {tensor for step in self._steps for tensor in step.outputs}
        for result in results:  # ONNX wants each output to be a tensor of its own, made within the graph
            outputs.append(result if result in unclaimed else self.add("Identity", result).with_shape(result.shape))
            unclaimed.discard(result)
        steps, self._steps = self._steps, outer
        return Body(inputs, outputs, _needed(steps, outputs))


def _within_layer(name: str) -> str:
    layer = current_scope().layer
    return f"{layer}/{name}" if layer else name


def _needed(steps: Sequence[OnnxNode], outputs: Iterable[Tensor]) -> list[OnnxNode]:
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.outputs):
            wanted.update(step.reads)
            kept.append(step)
    return kept[::-1]
