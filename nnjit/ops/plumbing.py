"""The ops that the compiler adds. None of them changes what a graph computes."""

from dataclasses import dataclass

import numpy as np

from nnjit.graph import Layout, Node, Op, Spec, Value
from nnjit.scalar import Formula


class Unchanged(Op):
    """The base of ops whose output equals their input."""

    def infer(self, x: Spec) -> Spec:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def gradient(self, node: Node, cotangent: Value) -> list[Value]:
        return [cotangent]


@dataclass(frozen=True)
class Transfer(Unchanged):
    """The same array, on the node's own device."""


@dataclass(frozen=True)
class Relayout(Unchanged):
    """The same array, with its axes in another order in memory."""

    layout: Layout


@dataclass(frozen=True)
class Fused(Op):
    """`head`, and then `epilogue` of its output while that is still in cache or in registers.

    The inputs are the head's, then the epilogue's other operands, which have the output's shape and dtype.
    """

    head: Op
    epilogue: Formula

    @property
    def name(self) -> str:
        return f"{self.head.name} + {self.epilogue.name}"

    def head_inputs(self, input_count: int) -> int:
        return input_count - (self.epilogue.arity - 1)

    def infer(self, *inputs: Spec) -> Spec:
        return self.head.infer(*inputs[: self.head_inputs(len(inputs))])

    def reference(self, *inputs: np.ndarray) -> np.ndarray:
        split = self.head_inputs(len(inputs))
        result = self.head.reference(*inputs[:split])
        return self.epilogue.evaluate([result, *inputs[split:]], result.dtype)[0]
