"""The ops that take no inputs: where a graph's data comes from."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnjit.errors import ShapeError
from nnjit.graph.conditions import at_least
from nnjit.graph.node import Value
from nnjit.graph.op import Op
from nnjit.graph.size import Size, Sizes, substituted
from nnjit.graph.spec import NOTHING, Spec


@dataclass(frozen=True, eq=False)
class Input(Op, saved_as="op.input"):
    """An array that the caller passes to each run."""

    spec: Spec

    def infer(self) -> Spec:
        return self.spec


@dataclass(frozen=True, eq=False)
class Constant(Op, saved_as="op.constant"):
    array: np.ndarray

    def infer(self) -> Spec:
        return Spec(self.array.shape, self.array.dtype)


@dataclass(frozen=True, eq=False)
class Ref(Op, saved_as="op.variable"):
    """The memory of a variable: a weight, an optimizer's slot, a counter. Call it for what that holds as a run starts.

    The array is kept in a store, outside every graph and plan.
    """

    path: str
    spec: Spec
    is_shared = True

    def infer(self) -> Spec:
        return self.spec


@dataclass(frozen=True)
class Commit(Op):
    """(value): what `ref` is to hold once the run has ended."""

    ref: Ref
    impure = True

    def infer(self, value: Spec) -> Spec:
        if value != self.ref.spec:
            raise ShapeError(f"'{self.ref.path}' is {self.ref.spec}, and cannot hold {value}")
        return NOTHING


@dataclass(frozen=True)
class FromSize(Op):
    """Integers that follow from a symbolic size. Binding that makes them a constant."""

    size: Size
    is_shared = True

    def array(self, size: int) -> np.ndarray:
        raise NotImplementedError

    def at(self, sizes: Sizes) -> Op:
        size = substituted(self.size, sizes)
        return type(self)(size) if isinstance(size, Size) else Constant(self.array(size))


class SizeOf(FromSize, saved_as="op.size"):
    """The size itself."""

    def infer(self) -> Spec:
        return Spec((), np.int64)

    def array(self, size: int) -> np.ndarray:
        return np.array(size, np.int64)


class Arange(FromSize, saved_as="op.arange"):
    """0, 1, ... size - 1"""

    def infer(self) -> Spec:
        if not at_least(self.size, 0):
            raise ShapeError(f"a length cannot be {self.size}")
        return Spec((self.size,), np.int64)

    def array(self, size: int) -> np.ndarray:
        return np.arange(size)


def placeholder(spec: Spec) -> Value:
    return Input(spec)()


def constant(array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    return Constant(np.array(array, dtype))()
