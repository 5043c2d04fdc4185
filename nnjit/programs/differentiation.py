"""Differentiating a function for its arguments, or a loss for variables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnjit.errors import DataError, ShapeError, TraceError
from nnjit.graph import Node, Value, placeholder
from nnjit.graph.closure import Closure
from nnjit.graph.trace import TRACE, at_users_line, enclosing, tracing
from nnjit.graph.tree import flatten
from nnjit.ops.elementwise import elementwise
from nnjit.ops.grad import Grad
from nnjit.programs.functions import Function
from nnjit.programs.operands import require_callable, result_value
from nnjit.runtime.call import current_call, squared_norm
from nnjit.runtime.gradients import checked_loss, loss_gradients, or_zeros
from nnjit.runtime.variables import Variable
from nnjit.support.options import function_name
from nnjit.transforms.control_gradients import distinct


def grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Function:
    """The function that gives the gradient of `fn`'s scalar result, for the argument at `argnums`.

    For a sequence of positions it gives a tuple. It runs where `fn` does if that came from `function`. It can be
    differentiated in turn, and used in a net's `forward` or in a loss.
    """
    return _differentiated(fn, argnums, "grad", lambda value, gradient: gradient)


def value_and_grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Function:
    """As `grad`, but the function gives `fn`'s result too: (value, gradient)."""
    return _differentiated(fn, argnums, "value_and_grad", lambda value, gradient: (value, gradient))


def gradients(loss: Any, variables: Any) -> Any:
    """In an `nj.function`: the gradient of `loss` for each of `variables`, nested as they are.

    They may be `nj.Variable`s, a model's `weights`, or values that the loss was computed from. One that it does not
    depend on gets zeros. The gradients can be differentiated in turn. If one for a variable is not finite, or its
    loss is not, the call diverges there.
    """
    if (trace := TRACE.get()) is None or trace.is_template:
        raise TraceError(at_users_line("`gradients` works only inside an `nj.function`. In a net, use `nj.grad`."))
    loss, (leaves, structure) = checked_loss(loss, "`gradients`"), flatten(variables)
    for leaf, name in zip(leaves, structure.paths("variables"), strict=True):
        if not (isinstance(leaf, Value) and leaf.dtype.kind == "f"):
            came = leaf.spec if isinstance(leaf, Value) else f"a {type(leaf).__name__}"
            raise TraceError(at_users_line(f"`gradients` needs variables or traced floats, but `{name}` is {came}."))
    found = or_zeros(loss_gradients(loss, leaves), leaves)
    _require_finite(loss, {leaf: each for leaf, each in zip(leaves, found, strict=True) if isinstance(leaf, Variable)})
    return structure.filled(found)


def _require_finite(loss: Value, of_variables: dict[Any, Value]) -> None:
    """Guard an update that is written by hand. On a group, only the sum of the ranks' gradients may decide that."""
    if not of_variables or any(trace.is_read_only for trace in enclosing()):
        return
    if not (call := current_call("`gradients`")).shard:
        call.require(elementwise(lambda a, b: np.isfinite(a + b), loss, squared_norm(of_variables, []), name="check"))


def _differentiated(fn: Any, argnums: Any, user: str, results: Callable[[Value, Any], Any]) -> Function:
    require_callable(fn, f"The argument of `{user}`")
    positions, name = list(argnums) if isinstance(argnums, Sequence) else [argnums], f"`{function_name(fn)}`"
    if not all(type(n) is int and n >= 0 for n in positions) or len(set(positions)) < len(positions):
        raise DataError(f"`argnums` must be a position from 0, or a sequence of different ones, but got {argnums!r}.")

    @functools.wraps(fn, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        if max(positions, default=-1) >= len(args):
            raise TraceError(f"`argnums` is {argnums}, but {name} was given {len(args)} by position.")
        leaves, structure = flatten(tuple(args[n] for n in positions))
        for value in leaves:
            if value.dtype.kind != "f":
                raise TraceError(at_users_line(f"`{user}` needs floats, but an argument of {name} is {value.spec}."))

        def scalar(arguments: Sequence[Value]) -> Value:
            replaced = dict(zip(positions, structure.filled(arguments), strict=True))
            return _one_float(fn(*(replaced.get(n, each) for n, each in enumerate(args)), **kwargs), user, name)

        is_deferred = (trace := TRACE.get()) is not None and trace.is_template
        value, *flat = _deferred(scalar, leaves, f"the `{user}` of {name}") if is_deferred else _taken(scalar, leaves)
        found = structure.filled(flat)
        return results(value, found if isinstance(argnums, Sequence) else found[0])

    return Function(gradient, *fn._options) if isinstance(fn, Function) else Function(gradient, "auto")


def _taken(scalar: Callable[[Sequence[Value]], Value], leaves: Sequence[Value]) -> Sequence[Value]:
    arguments = list(map(distinct, leaves))
    result = scalar(arguments)
    return [result, *or_zeros(loss_gradients(result, arguments), arguments)]


def _deferred(scalar: Callable[[Sequence[Value]], Value], leaves: Sequence[Value], owner: str) -> Sequence[Value]:
    """The value and gradients as one `Grad` node, for a graph whose mode and sizes are not known yet."""
    with tracing(owner) as trace:
        parameters = [placeholder(value.spec) for value in leaves]
        closure = Closure.of(trace, parameters, [scalar(parameters)])
    return Node(Grad(closure.closed(closure.captured), len(leaves)), [*leaves, *closure.captured]).outputs


def _one_float(result: Any, user: str, name: str) -> Value:
    output = None if isinstance(result, tuple | list | dict) else result_value(result, name)
    if output is None or output.shape or output.dtype.kind != "f":
        came = f"a {type(result).__name__}" if output is None else output.spec
        raise ShapeError(
            at_users_line(f"`{user}` needs one float from {name}, but got {came}. For more, use `nj.vjp`.")
        )
    return output
