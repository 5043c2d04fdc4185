"""Checking what is assigned to a variable or a buffer."""

from typing import Any

import numpy as np

from nnjit.errors import DataError, ShapeError
from nnjit.graph import Value, constant
from nnjit.graph.trace import at_users_line
from nnjit.ops.dispatch import as_array, as_value
from nnjit.ops.elementwise import cast
from nnjit.ops.reduce import broadcast_to


def assignable(target: Value, given: Any) -> Value:
    """`given` as a traced value of the target's shape and dtype."""
    if not isinstance(given, Value):
        return constant(checked_contents(target, given), target.dtype)
    _check(target, given)
    return broadcast_to(cast(as_value(given), target.dtype), target.shape)


def checked_contents(target: Value, given: Any) -> np.ndarray:
    """`given` as an array of the target's shape."""
    array = as_array(given, "value")
    _check(target, array)
    require_in_range(target, array)
    return np.broadcast_to(array, target.shape)


def require_in_range(target: Value, array: np.ndarray) -> None:
    with np.errstate(over="ignore"):
        if target.dtype.kind == "f" and (np.isfinite(array) & np.isinf(array.astype(target.dtype))).any():
            raise DataError(at_users_line(f"{target!r} cannot take a value that is too large for {target.dtype}."))


def _check(target: Value, given: Any) -> None:
    if given.shape not in (target.shape, ()):
        raise ShapeError(at_users_line(f"{target!r} cannot take a value of shape {given.shape}."))
    if not np.can_cast(given.dtype, target.dtype, "same_kind"):
        raise DataError(at_users_line(f"{target!r} cannot take a value of {given.dtype}; convert it with `astype`."))
