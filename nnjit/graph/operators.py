"""What makes traced values and sizes pass for arrays. `nnjit.ops`, a layer above, fills the tables in."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from nnjit.errors import TraceError
from nnjit.graph.advice import bad_arguments
from nnjit.graph.trace import at_users_line

ARRAY_FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What the operators do, by NumPy's names."""

ARRAY_METHODS: dict[str, Any] = {}
"""A value's methods and properties, such as `reshape` and `T`."""


def untraceable(what: str) -> TraceError:
    return TraceError(at_users_line(f"{what} cannot be traced; see `nnjit.ops`, or wrap the call in `nj.lift`."))


def called(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, for NumPy's function or method `name`, which may take more arguments than ours."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise bad_arguments(name, error, kwargs) from None
    return function(*args, **kwargs)


def traced_ufunc(ufunc: np.ufunc, method: str, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The function of `nnjit.ops` for this call of `__array_ufunc__`."""
    is_in_place = options.keys() == {"out"} and len(options["out"]) == 1 and options["out"][0] is operands[0]
    if method != "__call__" or (options and not is_in_place) or ufunc.__name__ not in ARRAY_FUNCTIONS:
        raise untraceable(f"This use of numpy.{ufunc.__name__}")
    return ARRAY_FUNCTIONS[ufunc.__name__]
