"""What makes traced values and sizes pass for arrays. `nnjit.ops`, a layer above, fills the tables in."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnjit.errors import TraceError
from nnjit.graph.trace import at_users_line

ARRAY_FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What the operators do, by NumPy's names."""

ARRAY_METHODS: dict[str, Any] = {}
"""A value's methods and properties, such as `reshape` and `T`."""


def untraceable(what: str) -> TraceError:
    return TraceError(at_users_line(f"{what} cannot be traced; see `nnjit.ops`, or wrap the call in `nj.lift`."))


def traced_ufunc(ufunc: np.ufunc, method: str, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The function of `nnjit.ops` for this call of `__array_ufunc__`."""
    if options.get("out", [None])[0] is operands[0]:  # `x += y` rebinds x
        del options["out"]
    if method != "__call__" or options or ufunc.__name__ not in ARRAY_FUNCTIONS:
        raise untraceable(f"This use of numpy.{ufunc.__name__}")
    return ARRAY_FUNCTIONS[ufunc.__name__]
