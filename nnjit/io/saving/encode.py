"""From a model's parts to JSON. Arrays, and what only the user's code can supply, are set aside under names."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnjit.errors import FormatError
from nnjit.graph import Graph, Size, Spec
from nnjit.graph.size import Atom, Quotient, Symbol
from nnjit.io.saving.kinds import saved_name
from nnjit.nn import losses
from nnjit.scalar import Formula
from nnjit.support.options import function_name


class Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.functions: dict[str, Any] = {}

    def __call__(self, thing: Any) -> Any:
        """Encode `thing`. Numbers, text and lists stay as they are; anything else is an object with a "type"."""
        match thing:
            case np.generic():
                return self(thing.item())
            case float() if not math.isfinite(thing):
                return {"type": "float", "value": repr(thing)}
            case None | bool() | int() | float() | str():
                return thing
            case tuple() | list():
                return [self(item) for item in thing]
            case Mapping():
                return {"type": "dict", "items": self(list(thing.items()))}
            case np.dtype():
                return {"type": "dtype", "name": thing.name}
            case np.ndarray():
                self.arrays[name := f"nnjit/constant/{len(self.arrays)}"] = thing
                return {"type": "array", "name": name}
            case Spec():
                return {"type": "spec", "shape": self(thing.shape), "dtype": self(thing.dtype)}
            case Size():
                terms = [[coefficient, *map(self._atom, monomial)] for monomial, coefficient in thing.terms]
                return {"type": "size", "terms": terms}
            case Formula():
                return self._formula(thing)
            case Graph():
                return self._graph(thing)
        return self._object(thing)

    def _atom(self, atom: Atom) -> Any:
        """A symbol is its name. Any other atom is its operator, and then its operands."""
        return (
            atom.name
            if isinstance(atom, Symbol)
            else ["//" if isinstance(atom, Quotient) else "max0", *self(atom.operands)]
        )

    def _object(self, thing: Any) -> dict[str, Any]:
        if isinstance(thing, type) or not dataclasses.is_dataclass(thing):
            return {"type": "function", "name": self._set_aside(thing)}
        fields = {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing) if field.init}
        if isinstance(thing, losses.OfArrays) and (function := fields.pop("function")):  # its traces can do without
            names = (f"{thing.name}_{number}" for number in itertools.count(2))  # as for two partials of one function
            while self.functions.setdefault(fields["name"], function) != function:
                fields["name"] = next(names)
        encoded = {name: self(value) for name, value in fields.items()}
        if kind := saved_name(type(thing)):
            return {"type": kind, "fields": encoded}
        return {"type": "instance", "name": self._set_aside(type(thing)), "fields": encoded}

    def _set_aside(self, thing: Any) -> str:
        name = function_name(thing)
        if self.functions.setdefault(name, thing) != thing:
            raise FormatError(
                f"The model uses two different things called `{name}`; to save it, rename one. `nj.lift` and "
                "`nj.foreign` take `name=`."
            )
        return name

    def _formula(self, formula: Formula) -> dict[str, Any]:
        """A term is its kind, and then its value or the positions of its operands."""
        position = {term: index for index, term in enumerate(formula.terms)}
        terms = [
            [term.kind, *(map(position.get, term.operands) if term.operands else [self(term.value)])]
            for term in formula.terms
        ]
        results = [position[result] for result in formula.results]
        return {"type": "formula", "name": formula.name, "arity": formula.arity, "terms": terms, "results": results}

    def _graph(self, graph: Graph) -> dict[str, Any]:
        """Values are numbered in the order in which the nodes produce them."""
        number = {value: index for index, value in enumerate(value for node in graph.nodes for value in node.outputs)}
        nodes = [
            {"op": self(node.op), "inputs": [number[value] for value in node.inputs], **node.scope._asdict()}
            for node in graph.nodes
        ]
        inputs, outputs = ([number[value] for value in values] for values in (graph.inputs, graph.outputs))
        effects = [number[node.outputs[0]] for node in graph.effects]
        return {"type": "graph", "nodes": nodes, "inputs": inputs, "outputs": outputs, "effects": effects}


class Describer(Encoder):
    """An encoder for comparing, not saving: a user's function is only its name, which two may share."""

    def _set_aside(self, thing: Any) -> str:
        return function_name(thing)
