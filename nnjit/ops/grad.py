"""A gradient that is yet to be taken."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from nnjit.errors import ShapeError
from nnjit.graph import Graph, Spec
from nnjit.ops.control import Control


@dataclass(frozen=True, eq=False)
class Grad(Control, saved_as="op.grad"):
    """(*arguments, *captured) -> (the scalar that `function` gives, *its gradient for each argument)

    `nj.grad` leaves one in a net. It becomes a backward pass only once the net has been rewritten, and its mode and
    sizes are known. So no plan holds one, and no file needs a backward op.
    """

    function: Graph
    arguments: int

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.function,)

    def with_graphs(self, *graphs: Graph) -> Self:
        return replace(self, function=graphs[0])

    def parameters(self, inputs: Sequence[Spec]) -> list[Spec]:
        return list(inputs)

    @property
    def sources(self) -> list[frozenset[int]]:  # type: ignore[override]
        return [frozenset(range(len(self.function.inputs)))] * (1 + self.arguments)

    def infer(self, *inputs: Spec) -> list[Spec]:
        self._check_inputs(inputs)
        results = [value.spec for value in self.function.outputs]
        is_scalar = len(results) == 1 and not results[0].shape
        specs = [*results, *inputs[: self.arguments]]
        if not (is_scalar and 0 <= self.arguments <= len(inputs) and all(spec.dtype.kind == "f" for spec in specs)):
            raise ShapeError(f"expected one float from {self.arguments} arrays of floats, but got {results}")
        return specs
