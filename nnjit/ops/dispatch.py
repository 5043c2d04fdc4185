"""One function for two uses: traced values extend a graph, and plain arrays are computed at once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.ma import MaskedArray

from nnjit.errors import DataError
from nnjit.graph import Size, Value, constant
from nnjit.graph.sources import SizeOf
from nnjit.scalar import Scalar

DTYPES = tuple(map(np.dtype, ("bool", "int64", "float32", "float64")))


class Eager:
    run: ClassVar[Callable[..., Any]]
    """`run(function, *arrays)` traces, plans and runs a function. The compiler, a layer above, sets it."""


def plain_array(data: Any, name: str) -> np.ndarray:
    """`data` as an array, in its own dtype."""
    if isinstance(data, MaskedArray):
        raise DataError(f"`{name}` is a masked array, whose mask would be ignored; fill it first.")
    try:
        return np.asarray(data)
    except ValueError as error:
        raise DataError(f"`{name}` is not a rectangular array: {error}") from None


def as_array(data: Any, name: str) -> np.ndarray:
    """`data` in the narrowest of `DTYPES` that holds it exactly."""
    array = plain_array(data, name)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise DataError(f"`{name}` must hold real numbers of at most 64 bits, but its dtype is {array.dtype}.")
    if array.dtype.kind == "f":
        return array.astype(np.float64 if array.dtype.itemsize == 8 else np.float32, copy=False)
    if array.dtype.kind == "u" and array.max(initial=0) > np.iinfo(np.int64).max:
        raise DataError(f"`{name}` holds {array.max()}, which does not fit in int64.")
    return array if array.dtype.kind == "b" else array.astype(np.int64, copy=False)


def as_value(operand: Any) -> Value:
    """A value, a symbolic size or an array as a value."""
    if isinstance(operand, Size):
        return SizeOf(operand)()
    return operand.current() if isinstance(operand, Value) else constant(operand)


def array_function(*operands: str, numbers: bool = False) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """Let a function of values take arrays too, for its parameters named in `operands`.

    With `numbers`, Python's numbers and symbolic sizes pass through, to take the dtype of the other operands.
    """

    def is_data(argument: object) -> bool:
        is_number = type(argument) in (bool, int, float, Size)
        return not (argument is None or isinstance(argument, Value) or (numbers and is_number))

    def decorate(function: Callable[..., Value]) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs).arguments
            given = {name: x.current() if isinstance(x, Value) else x for name, x in bound.items()}
            if any(isinstance(argument, Scalar) for argument in given.values()):
                return function(**given)  # within a scalar function, where the element-wise ones work too
            given |= {
                name: as_value(size) for name in operands if isinstance(size := given.get(name), Size) and not numbers
            }
            names = [name for name in operands if is_data(given.get(name))]
            traced = any(isinstance(argument, Value | Size) for argument in given.values())
            arrays = {name: as_array(given[name], name) for name in names or ([] if traced else operands[:1])}

            def call(*values: Value) -> Value:
                return function(**given | dict(zip(arrays, values, strict=True)))

            return call(*map(constant, arrays.values())) if traced else Eager.run(call, *arrays.values())

        return dispatch

    return decorate
