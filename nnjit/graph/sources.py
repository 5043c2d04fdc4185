"""The ops that take no inputs: where a graph's data comes from."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnjit.errors import ShapeError
from nnjit.graph.node import Value
from nnjit.graph.op import Op
from nnjit.graph.spec import NOTHING, Batched, Spec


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
class BatchRange(Op, saved_as="op.batch_range"):
    """0, 1, ... up to `multiple` times the batch size. Binding the batch makes it a constant."""

    multiple: int
    is_shared = True

    def infer(self) -> Spec:
        if self.multiple < 0:
            raise ShapeError(f"a length cannot be {self.multiple} times the batch size")
        return Spec((Batched(self.multiple),), np.int64)

    def with_batch(self, batch: int) -> Value:
        return constant(np.arange(self.multiple * batch))


def placeholder(spec: Spec) -> Value:
    return Input(spec)()


def constant(array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    return Constant(np.array(array, dtype))()
