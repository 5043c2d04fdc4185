"""From JSON back to a model's parts.

A file chooses only among `KINDS`, the scalar primitives, and what the caller supplied. Its text is never evaluated,
imported or set into generated code: a formula is rebuilt from primitives, and its constants are kernel arguments.
"""

import dataclasses
import functools
import inspect
import math
import operator
import re
import reprlib
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np

from nnjit.backends.devices import canonical
from nnjit.errors import DataError, DeviceError, FormatError
from nnjit.graph import Graph, Input, Node, Op, Scope, Size, Spec, Value
from nnjit.graph.size import MOST_ATOMS, Length, is_symbol, least, positive_part, symbol, symbols_in
from nnjit.io.saving import limits
from nnjit.io.saving.kinds import KINDS, saved_name
from nnjit.io.saving.superseded import BatchMultiple
from nnjit.nn import losses
from nnjit.nn.metrics import Metric
from nnjit.nn.network import LayerUse, Network
from nnjit.nn.objective import Head, Objective
from nnjit.nn.schedules import Traced
from nnjit.ops.dispatch import DTYPES
from nnjit.ops.host import Opaque, Signature
from nnjit.ops.window import Window
from nnjit.scalar import Formula, Scalar, apply
from nnjit.scalar.expression import constant
from nnjit.scalar.formula import argument
from nnjit.support.options import function_name

TRUSTING = (Op, Window, BatchMultiple, Signature, Network, LayerUse, Objective, Head, losses.Loss, Metric, Traced)
"""The classes that take the types of their settings on trust."""


class MissingFunction(FormatError):
    pass


def by_name(functions: Any) -> dict[str, Any]:
    """What a caller supplied, under the names that a file has for it. A foreign function brings its fallbacks."""
    if isinstance(functions, Mapping):
        named = dict(functions)
    else:
        named = {}
        for function in functions if isinstance(functions, Iterable) else [functions]:
            if named.setdefault(name := function_name(function), function) != function:
                raise DataError(
                    f"`functions` has two different things called `{name}`; pass a dict to tell them apart."
                )
    for function in list(named.values()):
        while isinstance(function := getattr(function, "fallback", None), Opaque):
            named.setdefault(function.__name__, function)
    return named


class Decoder:
    def __init__(self, arrays: Mapping[str, np.ndarray], functions: Mapping[str, Any]) -> None:
        self.arrays, self.functions = arrays, functions

    def __call__(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return tuple(map(self, data)) if isinstance(data, list) else data
        match data["type"]:
            case "float":
                return float(data["value"])
            case "dict":
                return dict(self(data["items"]))
            case "dtype":
                return {dtype.name: dtype for dtype in DTYPES}[data["name"]]
            case "array":
                return self.arrays[data["name"]]
            case "spec":
                return Spec(map(_length, self(data["shape"])), _checked(self(data["dtype"]), np.dtype))
            case "size":
                return self._size(data["terms"])
            case "formula":
                return self._formula(data)
            case "graph":
                return self._graph(data)
            case "function":
                return self._supplied(data["name"])
            case "instance":
                return self._instance(self._supplied(data["name"]), data["fields"])
            case kind if kind in KINDS:
                return self._instance(KINDS[kind], data["fields"])
        raise FormatError(f"it holds a {data['type']!r}, which this version of nnjit does not know")

    def _supplied(self, name: str) -> Any:
        if name not in self.functions:
            raise MissingFunction(
                f"The model uses `{name}`, which a file cannot hold. Load it with `functions=[{name}]`."
            )
        return self.functions[name]

    def _instance(self, cls: type, encoded: dict[str, Any]) -> Any:
        if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
            raise MissingFunction(f"The model needs a dataclass where `functions` has {cls!r}.")
        fields = {name: self(value) for name, value in encoded.items()}
        if cls is losses.OfArrays:
            fields |= {"function": self.functions.get(fields["name"]), "traces": list(fields["traces"])}
            if any((len(graph.inputs), len(graph.outputs)) != (2, 1) for graph in fields["traces"]):
                raise FormatError("a loss does not map a prediction and a target to one value")
            if any(map(has_unknown_sizes, fields["traces"])):
                raise FormatError("a loss has a size that no input gives")
        if saved_name(cls) and issubclass(cls, TRUSTING):
            if (
                _field_types(cls).get("function") is not Graph
                and issubclass(cls, Op)
                and "function" in fields
                and not isinstance(fields["function"], Opaque)
            ):
                raise MissingFunction(
                    f"`functions` has {fields['function']!r}; pass what `nj.lift` or `nj.foreign` made of it."
                )
            check_fields(cls, fields)
            if issubclass(cls, Op):  # a kernel is typed by its arguments, and takes no integer past 64 bits
                fields |= {name: float(x) for name, x in fields.items() if _field_types(cls)[name] is float}
        instance = cls(**fields)
        return instance.successor() if isinstance(instance, BatchMultiple) else instance

    def _size(self, terms: list[list[Any]]) -> Length:
        """Decode a symbolic size by arithmetic, which gives the canonical form and refuses one that grows too large."""
        limits.require_within(MOST_ATOMS, sum(max(len(term) - 1, 1) for term in terms) - 1, "symbols in a size")
        return sum(math.prod(map(self._atom, atoms), start=_checked(factor, int)) for factor, *atoms in terms)

    def _atom(self, data: Any) -> Length:
        match data:
            case str() if re.fullmatch("batch|n[0-9]{1,6}", data):
                return symbol(data)
            case ["//", numerator, denominator]:
                return _checked(self(numerator), Length) // _checked(self(denominator), Length)
            case ["max0", operand]:
                return positive_part(_checked(self(operand), Length))
        raise FormatError(f"it has {reprlib.repr(data)} where a part of a size belongs")

    def _formula(self, data: dict[str, Any]) -> Formula:
        arity, terms = _checked(data["arity"], int), list[Scalar]()
        for kind, *rest in data["terms"]:
            if kind == "input":
                terms.append(Scalar(argument(range(arity)[_checked(rest[0], int)])))
            elif kind == "constant":
                terms.append(Scalar(constant(_checked(self(rest[0]), float))))
            else:
                terms.append(apply(kind, *(terms[position] for position in rest)))
        return Formula(str(data["name"]), arity, tuple(terms[position].expression for position in data["results"]))

    def _graph(self, data: dict[str, Any]) -> Graph:
        """Decode a graph. Each node's shape rule runs again, as it did when the net was traced."""
        values: list[Value] = []
        for node in data["nodes"]:
            device = _device(node["device"])
            inputs = [values[number] for number in node["inputs"]]
            made = Node(_checked(self(node["op"]), Op), inputs, Scope(str(node["layer"]), device))
            if hasattr(made.op, "reference") and not made.op.graphs:  # a shape rule may overlook an extra input
                inspect.signature(made.op.reference).bind(*inputs)
            limits.check_arrays([made])
            values += made.outputs
        inputs, outputs, effects = (
            [values[number] for number in data[part]] for part in ("inputs", "outputs", "effects")
        )
        if len(set(inputs)) != len(inputs) or not all(isinstance(value.node.op, Input) for value in inputs):
            raise FormatError("a graph's inputs are not distinct placeholders")
        return Graph(inputs, outputs, (value.node for value in effects))


def has_unknown_sizes(graph: Graph) -> bool:
    """Whether its inputs leave any symbol unbound, or have a length that is neither a number nor a symbol."""
    lengths = [length for value in graph.inputs for length in value.shape if isinstance(length, Size)]
    used = set().union(*(symbols_in(node.op) for node in graph.all_nodes()))
    return not (all(map(is_symbol, lengths)) and used <= set(map(repr, lengths)))


_field_types: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def check_fields(cls: type, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        _checked(value, _field_types(cls)[name])


def _device(name: Any) -> str | None:
    try:
        return None if name is None else canonical(name, also=("auto",))
    except DeviceError:
        raise FormatError(f"it has {reprlib.repr(name)} where a device belongs") from None


def _length(length: Any) -> Any:
    if isinstance(length, Size) and least(-length) > 0:
        raise FormatError(f"it has the length {length}, which is negative")
    return length if isinstance(length, Size) else range(2**63 - 1).index(operator.index(length))


def _checked(value: Any, expected: Any) -> Any:
    if not _conforms(value, expected):
        raise FormatError(f"it has {reprlib.repr(value)} where {getattr(expected, '__name__', expected)} belongs")
    return value


def _conforms(value: Any, expected: Any) -> bool:
    origin, parts = typing.get_origin(expected), typing.get_args(expected)
    if origin is Literal:
        return value in parts
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        each = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(value) == len(each) and all(map(_conforms, value, each))
    if origin is Callable:
        return callable(value)
    if origin is list:
        return isinstance(value, list) and all(_conforms(item, *parts) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_conforms(item, tuple[parts]) for item in value.items())  # type: ignore[valid-type]
    if expected is int:
        return type(value) is int and abs(value) < 2**63
    if origin is not None:  # a union
        return any(_conforms(value, part) for part in parts)
    return expected is Any or isinstance(value, int | float if expected is float else expected)
