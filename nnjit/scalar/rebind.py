"""Copies of a user's functions in which `math`, `min`, `max` and the like take traced numbers.

NumPy's functions hand a traced number back to it. Python's cannot, so each function is run as a copy that sees
stand-ins for them. The originals and their modules are never changed, so other threads notice nothing.
"""

import builtins
import functools
import math
import random
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from nnjit.errors import TraceError
from nnjit.scalar.expression import Scalar, apply, call

NUMPY_NAMES = {"pow": "power", "atan2": "arctan2"} | {
    f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
}
_LIBRARIES = ("numpy.", "nnjit.scalar.", "nnjit.graph.", "nnjit.ops.")
_copies: ContextVar[dict[int, tuple[Any, Any]]] = ContextVar("copies")  # by id: the original, and its copy


def call_rebound(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call a copy of `function`. What it assigns to globals and closures lasts only until it returns."""
    token = _copies.set({})
    try:
        return rebound(function)(*arguments, **_each(options))
    finally:
        _copies.reset(token)


def _once(make: Callable[[Any], Any], original: Any) -> Any:
    """`make(original)`, cached for this call, so that `is` holds and a helper sees what its caller assigned."""
    copies = _copies.get()
    if id(original) not in copies:
        copies[id(original)] = original, make(original)
    return copies[id(original)][1]


def is_library(module: str) -> bool:
    """Whether a module's code is left as it is."""
    return f"{module}.".startswith(_LIBRARIES) or module.partition(".")[0] in sys.stdlib_module_names


def rebound(thing: Any) -> Any:
    """What traced code sees in place of `thing`."""
    if isinstance(thing, BuiltinFunctionType | type) and thing in _STAND_INS:
        return _STAND_INS[thing]
    if isinstance(getattr(thing, "__self__", thing), random.Random | np.random.Generator | np.random.RandomState):
        raise TraceError("A random number would be drawn once, while tracing, and then never change.")
    if isinstance(thing, FunctionType):
        return thing if is_library(thing.__globals__.get("__name__", "")) else _once(_on_call, thing)
    if isinstance(thing, functools.partial):
        return functools.partial(rebound(thing.func), *map(rebound, thing.args), **_each(thing.keywords))
    if isinstance(thing, MethodType) and _is_users(thing.__self__):
        return MethodType(rebound(thing.__func__), _once(_View, thing.__self__))
    if isinstance(getattr(thing, "py_func", None), FunctionType):  # a function under `numba.njit`
        return rebound(thing.py_func)
    if isinstance(thing, ModuleType) or (callable(thing) and _is_users(thing)):
        return _once(_View, thing)
    return thing


def _is_users(thing: object) -> bool:
    return type(thing) is not _View and not isinstance(thing, type) and not is_library(type(thing).__module__)


def _each(named: dict[str, Any]) -> dict[str, Any]:
    return {name: rebound(value) for name, value in named.items()}


class _View:
    """A module or an object whose attributes are rebound as they are read."""

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "target", target)

    def __getattribute__(self, name: str) -> Any:
        target = object.__getattribute__(self, "target")
        return target.__class__ if name == "__class__" else rebound(getattr(target, name))

    def __setattr__(self, name: str, value: object) -> None:
        raise TraceError(f"A scalar function runs only while it is traced, so it cannot keep state in `{name}`.")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        method = object.__getattribute__(self, "target").__call__
        return rebound(method)(*arguments, **options)


class _Namespace(dict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return rebound(super().__getitem__(name))


def _on_call(function: FunctionType) -> Callable[..., Any]:
    """A wrapper that copies `function` only when it is called, which ends a cycle of closures."""

    @functools.wraps(function)
    def run_copy(*arguments: Any, **options: Any) -> Any:
        namespace = _once(functools.partial(_Namespace, __builtins__=_BUILTINS), function.__globals__)
        defaults = tuple(map(rebound, function.__defaults__ or ()))
        closure = tuple(_once(_rebound_cell, cell) for cell in function.__closure__ or ())
        copy = FunctionType(function.__code__, namespace, function.__name__, defaults, closure)
        copy.__kwdefaults__ = _each(function.__kwdefaults__ or {})
        return copy(*arguments, **options)

    return run_copy


def _rebound_cell(cell: CellType) -> CellType:
    try:
        contents = cell.cell_contents
    except ValueError:  # not assigned yet
        return CellType()
    return CellType(rebound(contents))


def _is_traced(*arguments: object) -> bool:
    return any(isinstance(argument, Scalar) for argument in arguments)


def _stand_in(original: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    def either(*arguments: Any, **options: Any) -> Any:
        return (traced if _is_traced(*arguments) else original)(*arguments, **options)

    return either


def _reduction(original: Callable[..., Any], primitive: str) -> Callable[..., Any]:
    """A `min` or `max` for traced numbers. Python's own would branch, and would lose a NaN that came second."""

    def reduce(*arguments: Any, **options: Any) -> Any:
        items = list(arguments[0]) if len(arguments) == 1 else arguments
        if options or not _is_traced(*items):
            return original(items, **options)
        return functools.reduce(functools.partial(apply, primitive), items)

    return reduce


class _Conversion(type):
    """Stands in for a type such as `float`, in `isinstance` and as a dtype too."""

    convert: Callable[..., Any]

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        return _stand_in(cls.__bases__[0], cls.convert)(*arguments, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__bases__[0])


def _conversion(original: type, convert: Callable[..., Any]) -> type:
    return _Conversion(original.__name__, (original,), {"convert": convert, "dtype": np.dtype(original)})


def _log(x: Any, base: Any = None) -> Any:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _import(*arguments: Any, **options: Any) -> Any:
    return rebound(builtins.__import__(*arguments, **options))


_STAND_INS: dict[Any, Any] = {
    **{
        function: _stand_in(function, functools.partial(call, NUMPY_NAMES.get(name, name)))
        for name, function in vars(math).items()
        if isinstance(function, BuiltinFunctionType) and name not in ("prod", "remainder")
    },
    math.log: _stand_in(math.log, _log),
    math.hypot: _stand_in(math.hypot, lambda first, *rest: functools.reduce(np.hypot, rest, abs(first))),
    min: _reduction(min, "minimum"),
    max: _reduction(max, "maximum"),
    int: _conversion(int, np.trunc),
    **{kind: _conversion(kind, lambda x: x + 0) for kind in (float, np.float32, np.float64)},
}
_BUILTINS = vars(builtins) | {kind.__name__: _STAND_INS[kind] for kind in (min, max, int, float)}
_BUILTINS["__import__"] = _import
