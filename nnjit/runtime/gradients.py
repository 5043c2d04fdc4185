"""Gradients with respect to variables, which may have held several values in the course of a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnjit.errors import ShapeError, TraceError
from nnjit.graph import Value, constant
from nnjit.graph.graph import ancestors
from nnjit.graph.places import writes_ignored
from nnjit.graph.state import Mutable, frame_for
from nnjit.graph.trace import at_users_line
from nnjit.ops.control import Control
from nnjit.ops.dispatch import as_value
from nnjit.ops.stop_gradient import StopGradient
from nnjit.runtime.variables import Variable
from nnjit.transforms.autodiff import gradients
from nnjit.transforms.control_gradients import zeros_for
from nnjit.transforms.postponed import always_postponing


def checked_loss(loss: Any, user: str) -> Value:
    if not isinstance(loss, Value) or loss.shape or loss.dtype.kind != "f":
        came = loss.spec if isinstance(loss, Value) else f"a {type(loss).__name__}"
        advice = " Reduce it with `mean` or `sum`." * (isinstance(loss, Value) and bool(loss.shape))
        raise ShapeError(at_users_line(f"{user} needs a loss that is one traced float, but got {came}.{advice}"))
    return as_value(loss)


def pull_back(outputs: Sequence[Value], cotangents: Sequence[Value], wrt: Sequence[Value]) -> list[Value | None]:
    """The gradient of sum(output * cotangent) for each of `wrt`, or None if no gradient flows back to it.

    That of a variable is the sum over all the values that it has held, so an update does not spoil an earlier loss.
    """
    reached = _reached_from(outputs)
    for variable in wrt:
        if isinstance(variable, Mutable) and not reached.isdisjoint(frame_for(variable).entangled.get(variable, ())):
            raise TraceError(
                at_users_line(
                    f"The gradient for {variable!r} would pass through a branch or a loop that also assigns it. Take "
                    "the gradient inside that, or put `stop_gradient` around its results, or use a Python loop."
                )
            )
    versions = [[value for value in dict.fromkeys(_versions(each)) if value in reached] for each in wrt]
    # As invariants, sparse tables have their scatters follow a branch, as those of any table follow a loop.
    tables = {value for each, own in zip(wrt, versions, strict=True) if _is_sparse(each) for value in own}
    with writes_ignored(), always_postponing(tables):
        found = iter(gradients(outputs, cotangents, [value for own in versions for value in own], tables))
    terms = [[next(found) for _ in own] for own in versions]
    return [sum(own[1:], own[0]) if own else None for own in terms]


def loss_gradients(loss: Value, wrt: Sequence[Value], scale: float = 1) -> list[Value | None]:
    return pull_back([loss], [constant(scale, loss.dtype)], wrt)


def or_zeros(found: Sequence[Value | None], wrt: Sequence[Value]) -> list[Value]:
    return [zeros_for(value) if gradient is None else gradient for gradient, value in zip(found, wrt, strict=True)]


def _reached_from(outputs: Sequence[Value]) -> set[Value]:
    """The values that a gradient of the outputs flows back to."""
    reached = set(outputs)
    for node in reversed(ancestors(output.node for output in outputs)):
        if isinstance(node.op, StopGradient) or node.overwritten:
            continue
        positions = [position for position, value in enumerate(node.outputs) if value in reached]
        if isinstance(node.op, Control):
            sources = [node.inputs[source] for position in positions for source in node.op.sources[position]]
        else:
            sources = list(node.inputs if positions else ())
        reached.update(value for value in sources if value.dtype.kind == "f")
    return reached


def _is_sparse(value: Value) -> bool:
    return isinstance(value, Variable) and value._sparse_axis is not None


def _versions(value: Value) -> Sequence[Value]:
    return frame_for(value).versions.get(value, ()) if isinstance(value, Mutable) else [value.current()]
