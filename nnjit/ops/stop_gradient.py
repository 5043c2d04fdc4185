"""Hiding a value from differentiation."""

from dataclasses import dataclass

from nnjit.graph import Node, Value
from nnjit.ops.dispatch import array_function
from nnjit.ops.plumbing import Unchanged


@dataclass(frozen=True)
class StopGradient(Unchanged, saved_as="op.stop_gradient"):
    is_view = True

    def gradient(self, node: Node, cotangent: Value) -> list[None]:  # type: ignore[override]
        return [None]


@array_function("x")
def stop_gradient(x: Value) -> Value:
    """`x` itself, as a constant to every gradient."""
    return StopGradient()(x)
