"""Tracing branches and loops. Outside any trace, each is compiled and run at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnjit.errors import ShapeError, TraceError
from nnjit.graph import Size, Value, constant, placeholder
from nnjit.graph.conditions import agree
from nnjit.graph.trace import at_users_line
from nnjit.graph.tree import LEAF, Structure, flatten
from nnjit.ops.control import COUNT, NO_LIMIT
from nnjit.ops.creation import length_value, positions
from nnjit.ops.dispatch import DTYPES, as_value
from nnjit.ops.regions import Region, add_cond, add_loop, region
from nnjit.programs.functions import function
from nnjit.programs.operands import (
    as_values,
    holds,
    is_number,
    is_traced,
    require_callable,
    result_value,
    with_lists_as_arrays,
)
from nnjit.runtime.call import current_call
from nnjit.support.options import whole_length, whole_number


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if predicate else if_false(*operands)`. Both are traced, and only the chosen one runs.

    They may use any value from around them, and must give results of the same shapes and dtypes.
    """
    leaves, structure = flatten(operands)
    if not is_traced([predicate, *leaves]):
        return function(lambda: cond(predicate, if_true, if_false, *operands))()
    test = _truth(predicate, "The predicate of `cond`")
    arguments = structure.filled(as_values(leaves, structure.paths("operands")))
    traces, results = [], list[tuple[list[Any], Structure]]()
    for name, branch in ("if_true", if_true), ("if_false", if_false):
        require_callable(branch, f"`{name}` of `cond`")
        with region(f"the branch `{name}` of `cond`", is_conditional=True) as trace:
            returned, form = flatten(branch(*arguments), like=results[0][1] if results else LEAF)
            results.append(([as_value(leaf) if isinstance(leaf, Value) else leaf for leaf in returned], form))
        traces.append(trace)

    (first, structure), (second, other) = results
    what, sides = "The branches of `cond` must agree", ("`if_true` gives", "`if_false` gives")
    _require_structure(structure, other, what, sides)
    pairs = [_alike(a, b, "a branch of `cond`") for a, b in zip(first, second, strict=True)]
    _require_specs(pairs, structure.paths("result"), what, sides)
    branches = (Region(trace, [], [pair[side] for pair in pairs]) for side, trace in enumerate(traces))
    return structure.filled(add_cond(test, *branches))


def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], state: Any, max_steps: int | None = None) -> Any:
    """`while test(state): state = body(state)`, for the last state. `body` must keep its shapes and dtypes.

    With `max_steps` the loop also ends after that many iterations, and has a gradient.
    """
    leaves, structure = flatten(state)
    if not is_traced(leaves):
        return function(lambda: while_loop(test, body, state, max_steps))()
    require_callable(test, "`test` of `while_loop`")
    require_callable(body, "`body` of `while_loop`")
    rows = max_steps
    if not (max_steps is None or isinstance(max_steps, Size)):
        rows = min(whole_number("max_steps", max_steps, least=0), NO_LIMIT)
    first = as_values(leaves, structure.paths("state"))
    first, traced, _ = _traced_body("while_loop", lambda state, _: (body(state), None), state, first, [])
    with region("the test of `while_loop`", is_conditional=True, is_read_only=True) as trace:
        trace.iteration, *values = parameters = [placeholder(value.spec) for value in traced.parameters]
        going_on = _truth(test(structure.filled(values)), "The result of `test` in `while_loop`")
        if traced.written and not trace.is_template:  # after a divergence no variable changes, so it might never end
            going_on = going_on & (current_call("`while_loop`").healthy != 0)
    limit = length_value(NO_LIMIT if rows is None else rows)
    return structure.filled(add_loop(limit, first, [], traced, Region(trace, parameters, [going_on]), rows)[1:])


def scan(
    step: Callable[[Any, Any], Any], carry: Any, xs: Any = None, *, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """For each row `x` of `xs`, `carry, y = step(carry, x)`. Returns the last carry, and the `y`s stacked.

    `y` may be None. So may `xs`, if `length` says how many iterations to take. With `reverse` the rows are visited from
    last to first, and each `y` still lands in the row of its `x`.
    """
    (leaves, structure), (x_leaves, x_structure) = flatten(carry), flatten(with_lists_as_arrays(xs))
    if not is_traced([*leaves, *x_leaves]):
        return function(lambda: scan(step, carry, xs, length=length, reverse=reverse))()
    require_callable(step, "`step` of `scan`")
    values = as_values([*leaves, *x_leaves], [*structure.paths("carry"), *x_structure.paths("xs")])
    first, sequences = values[: len(leaves)], values[len(leaves) :]
    count = _iteration_count(sequences, length)
    if isinstance(count, Size) and not sequences:
        sequences = [positions(count)]

    def body(carry: Any, rows: Sequence[Value]) -> Any:
        returned = step(carry, x_structure.filled(rows))
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise TraceError(at_users_line(f"`step` of `scan` must return (carry, y), but it gave {returned!r}."))
        return returned

    first, traced, y_structure = _traced_body("scan", body, carry, first, sequences)
    rows = None if sequences else count
    outputs = iter(add_loop(length_value(count), first, sequences, traced, None, rows, bool(reverse))[1:])
    return structure.filled(outputs), y_structure.filled(outputs)


def _traced_body(
    loop: str, body: Callable[[Any, list[Value]], Any], state: Any, first: list[Value], sequences: Sequence[Value]
) -> tuple[list[Value], Region, Structure]:
    """The first state, the body, and the structure of what it gives besides the state.

    A Python number in the state starts in the dtype that the body gives it, as a sum that starts from 0 does.
    """
    (leaves, structure), owner = flatten(state), f"the body of `{loop}`"
    noun = "carry" if loop == "scan" else "state"
    what, sides = f"The body of `{loop}` must keep the form of its {noun}", ("it takes", "it gives")
    with region(owner, is_conditional=loop == "while_loop") as trace:
        trace.iteration = placeholder(COUNT)
        old = [placeholder(value.spec) for value in first]
        rows = [placeholder(value.spec.with_shape(value.shape[1:])) for value in sequences]
        returned, y = body(structure.filled(old), rows)
        (new, new_structure), (ys, y_structure) = flatten(returned, like=structure), flatten(y)
        _require_structure(structure, new_structure, what, sides)
        new = [result_value(leaf, owner, value.dtype) for leaf, value in zip(new, old, strict=True)]
        ys = [result_value(leaf, owner) for leaf in ys]
    adapted = {
        n: constant(leaf, new[n].dtype)
        for n, leaf in enumerate(leaves)
        if is_number(leaf) and holds(new[n].dtype, leaf) and new[n].dtype != old[n].dtype
    }
    if adapted:
        # Widen first. A number that narrows stops being a Python number, so that no dtype oscillates.
        widened = {n: x for n, x in adapted.items() if DTYPES.index(x.dtype) > DTYPES.index(old[n].dtype)}
        state = state if widened else structure.filled(adapted.get(n, leaf) for n, leaf in enumerate(leaves))
        first = [(widened or adapted).get(n, value) for n, value in enumerate(first)]
        return _traced_body(loop, body, state, first, sequences)
    _require_specs(list(zip(old, new, strict=True)), structure.paths(noun), what, sides)
    return first, Region(trace, [trace.iteration, *old, *rows], [*new, *ys]), y_structure


def _iteration_count(sequences: Sequence[Value], length: Any) -> Any:
    lengths: list[Any] = [value.shape[0] if value.shape else None for value in sequences]
    if length is not None:
        lengths.append(length if isinstance(length, Size) else whole_length("length", length, least=0))
    if not lengths or None in lengths or not all(agree(lengths[0], each) for each in lengths):
        came = f"the shapes {[value.shape for value in sequences]} and length={length}"
        raise ShapeError(at_users_line(f"`scan` needs `xs` of one length along axis 0, or `length`, but got {came}."))
    return lengths[0]


def _truth(predicate: Any, what: str) -> Value:
    value = result_value(predicate, what[0].lower() + what[1:])
    if any(length != 1 for length in value.shape):
        advice = "Reduce it with `nj.ops.any` or `nj.ops.all`, or choose element by element with `nj.ops.where`."
        raise ShapeError(at_users_line(f"{what} must be one truth value, but its shape is {value.shape}. {advice}"))
    return value.reshape(()).astype(np.bool_)


def _alike(a: Any, b: Any, owner: str) -> tuple[Value, Value]:
    """`a` and `b` as values, where a Python number takes the dtype of the other."""
    dtypes = result_value(a, owner).dtype, result_value(b, owner).dtype
    return result_value(a, owner, dtypes[1]), result_value(b, owner, dtypes[0])


def _require_structure(first: Structure, second: Structure, what: str, sides: tuple[str, str]) -> None:
    if first != second:
        forms = [repr(each.filled("x" for _ in each.paths(""))).replace("'x'", "array") for each in (first, second)]
        raise ShapeError(at_users_line(f"{what}, but {sides[0]} {forms[0]} and {sides[1]} {forms[1]}."))


def _require_specs(pairs: Sequence[tuple[Value, Value]], names: Any, what: str, sides: tuple[str, str]) -> None:
    for (a, b), name in zip(pairs, names, strict=True):
        if not a.spec.agrees_with(b.spec):
            fix = "Convert one with `astype`." if a.shape == b.shape else "Reshape or broadcast one to match."
            raise ShapeError(
                at_users_line(f"{what}, but for `{name}` {sides[0]} {a.spec} and {sides[1]} {b.spec}. {fix}")
            )
