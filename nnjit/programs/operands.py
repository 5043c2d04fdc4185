"""From what users pass and return to arrays and values."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nnjit.errors import DataError, TraceError
from nnjit.graph import Size, Value, constant
from nnjit.graph.state import Mutable
from nnjit.graph.trace import TRACE, at_users_line, net_floats
from nnjit.ops.dispatch import DTYPES, as_array, as_value


def is_traced(leaves: Iterable[Any]) -> bool:
    return TRACE.get() is not None or any(map(_is_value, leaves))


def _is_value(leaf: Any) -> bool:
    """Whether `leaf` is a traced value. Outside a trace, a variable counts as its array instead."""
    return isinstance(leaf, Value) and (TRACE.get() is not None or not isinstance(leaf, Mutable))


def is_number(leaf: Any) -> bool:
    """Whether `leaf` is a Python number, which has no dtype of its own."""
    return type(leaf) in (bool, int, float)


def holds(dtype: np.dtype, number: Any) -> bool:
    return dtype.kind in {bool: "bif", int: "if", float: "f"}[type(number)]


def typed(leaves: Sequence[Any], names: Iterable[str]) -> list[Any]:
    """Convert the leaves that are not traced to arrays.

    Python's floats take the widest float dtype among the others.
    """
    leaves = [as_value(x) if isinstance(x, Size) else x for x in leaves]
    arrays = [x if _is_value(x) else as_array(x, name) for x, name in zip(leaves, names, strict=True)]
    floats = [x.dtype for x, leaf in zip(arrays, leaves, strict=True) if x.dtype.kind == "f" and not is_number(leaf)]
    widest = max(floats, key=DTYPES.index, default=net_floats())
    return [x.astype(widest) if type(leaf) is float else x for x, leaf in zip(arrays, leaves, strict=True)]


def as_values(leaves: Sequence[Any], names: Iterable[str]) -> list[Value]:
    return [x if isinstance(x, Value) else constant(x) for x in typed(leaves, names)]


def result_value(leaf: Any, owner: str, like: np.dtype | None = None) -> Value:
    """What a traced function returned, as a value. A Python number takes the dtype `like` if that can hold it."""
    if isinstance(leaf, Value | Size):
        return as_value(leaf)
    if like is not None and is_number(leaf) and holds(like, leaf):
        return constant(leaf, like)
    if type(leaf) is float:
        return constant(leaf, net_floats())
    try:
        return constant(as_array(leaf, "result"))
    except DataError:
        expected = "arrays and numbers, alone or in tuples, lists and dicts"
        raise TraceError(at_users_line(f"Expected {expected} from {owner}, but got a {type(leaf).__name__}.")) from None


def with_lists_as_arrays(argument: Any) -> Any:
    """A list of nothing but numbers is an array, not a tree of scalars."""
    return as_array(argument, "a list") if type(argument) is list and _holds_only_numbers(argument) else argument


def _holds_only_numbers(item: Any) -> bool:
    return is_number(item) or (type(item) is list and bool(item) and all(map(_holds_only_numbers, item)))


def require_callable(function: Any, what: str) -> None:
    if not callable(function):
        raise TraceError(at_users_line(f"{what} must be a function, but it is {function!r}."))
