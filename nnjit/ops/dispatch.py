"""One function for two uses: traced values extend a graph, and plain arrays are computed at once."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias

import numpy as np

from nnjit.errors import DataError, ShapeError
from nnjit.graph import Size, Value, constant
from nnjit.graph.advice import bad_arguments
from nnjit.graph.places import require_unwritten, with_example_sizes, writes_ignored
from nnjit.graph.sources import SizeOf
from nnjit.graph.trace import TRACE, net_floats
from nnjit.scalar import Scalar
from nnjit.scalar.expression import as_expression, probing
from nnjit.support.arrays import plain_array

Array: TypeAlias = Any  # a NumPy array or a traced value, so that a reference and a decomposition share their formulas

DTYPES = tuple(map(np.dtype, ("bool", "int64", "float32", "float64")))


class Eager:
    run: ClassVar[Callable[..., Any]]
    """`run(function, *arrays)` traces, plans and runs a function. The compiler, a layer above, sets it."""


def as_array(data: Any, name: str) -> np.ndarray:
    """`data` in the narrowest of `DTYPES` that holds it exactly."""
    array = plain_array(data, name)
    require_unwritten(array)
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
    if not isinstance(operand, Value):
        return constant(operand)
    operand.require_unchanged()
    return operand.current()


def constant_beside(array: np.ndarray, operands: Iterable[Any]) -> Value:
    """An operand that is a plain array, as a constant. In a net it has the model's dtype, if that has the range."""
    if array.dtype.kind != "f" or not _is_in_net():
        return constant(array)
    floats = (x.dtype for x in operands if isinstance(x, Value) and x.dtype.kind == "f")
    dtype = np.result_type(min(array.dtype, net_floats(), key=DTYPES.index), *floats)
    return constant(array, dtype if in_range(abs(array[np.isfinite(array)]).max(initial=0), dtype) else None)


def in_range(number: float, dtype: np.dtype) -> bool:
    """Whether the floats of `dtype` hold the number without making it 0 or infinite."""
    limits = np.finfo(dtype)
    return not (0 < abs(number) < float(limits.smallest_subnormal) or float(limits.max) < abs(number) < math.inf)


def _is_in_net() -> bool:
    return (trace := TRACE.get()) is not None and trace.is_template


def array_function(*operands: str, numbers: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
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
            try:
                bound = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise bad_arguments(function.__name__, error, kwargs) from None
            given: dict[str, Any] = {name: as_value(x) if isinstance(x, Value) else x for name, x in bound.items()}
            if probing.get():
                given |= {name: Scalar(as_expression(given[name])) for name in operands if given.get(name) is not None}
            if any(isinstance(argument, Scalar) for argument in given.values()):
                return function(**given)  # within a scalar function, where the element-wise ones work too
            traced = any(isinstance(argument, Value | Size) for argument in given.values())
            if numbers and traced and _is_in_net():
                doubles = {name: float(x) for name in operands if isinstance(x := given.get(name), np.float64)}
                given |= {name: x for name, x in doubles.items() if in_range(x, net_floats())}
            given |= {
                name: as_value(size) for name in operands if isinstance(size := given.get(name), Size) and not numbers
            }
            names = [name for name in operands if is_data(given.get(name))]
            arrays = {name: as_array(given[name], name) for name in names or ([] if traced else operands[:1])}

            def call(*values: Value) -> Value:
                return function(**given | dict(zip(arrays, values, strict=True)))

            if not traced:
                return Eager.run(call, *arrays.values())
            with writes_ignored():
                return call(*(constant_beside(array, given.values()) for array in arrays.values()))

        return dispatch

    return decorate


def apply_to_all(name: str, function: Callable[..., Value], arrays: Iterable[Any]) -> Any:
    """Apply a function of any number of values to arrays or values: in the graph if any is traced, and else at once."""
    given = [x if isinstance(x, Value) else as_array(x, f"arrays[{n}]") for n, x in enumerate(arrays)]
    if not given:
        raise ShapeError(f"{name} needs at least one array.")
    if any(isinstance(x, Value) for x in given):
        return function(*(x if isinstance(x, Value) else constant_beside(x, given) for x in given))
    return Eager.run(function, *given)


def gives_view(in_numpy: Callable[..., np.ndarray] | None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Mark a function of `x` whose result would share memory with it.

    `in_numpy` takes the same arguments, in order. It is None if the part that the view covers depends on data.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def viewing(x: Any, *args: Any, **kwargs: Any) -> Any:
            if not (isinstance(x, Value) and (trace := TRACE.get()) and trace.follows_writes):
                return function(x, *args, **kwargs)

            def view(array: np.ndarray) -> np.ndarray:
                _, *settings = inspect.signature(function).bind(array, *args, **kwargs).args
                assert in_numpy is not None
                return in_numpy(array, *with_example_sizes(settings))

            with writes_ignored():  # only the part that the view covers matters, and only once it is used
                result = function(x, *args, **kwargs)
            return x.viewed_as(result, view if in_numpy else None)

        return viewing

    return decorate
