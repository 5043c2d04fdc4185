"""A traced scalar function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property, lru_cache, wraps
from typing import Any, TypeVar

import numpy as np

from nnjit.scalar.derivative import derivative
from nnjit.scalar.expression import Expression, Number, Scalar, apply, as_expression, in_order, intern
from nnjit.scalar.primitives import BITWISE, PRIMITIVES

Result = TypeVar("Result")


def argument(position: int) -> Expression:
    return intern("input", value=position)


def remembered(function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache a pure function whose first argument is a formula. Each net of a sweep needs the same few."""
    by_name = lru_cache(512)(lambda name, *arguments: function(*arguments))  # equal formulas may differ in name
    return wraps(function)(lambda formula, *others: by_name(formula.name, _plain(formula), *others))


def _plain(formula: Formula) -> Formula:
    """Without the user's function, which a cache must not keep alive."""
    return replace(formula, retrace=None) if formula.retrace else formula


@dataclass(frozen=True)
class Formula:
    """A function from `arity` numbers to one or more. Formulas that compute alike are equal.

    Attributes:
        retrace: traces again the user's function that it came from, whose globals may have changed. No pickle has it.
    """

    name: str = field(compare=False)
    arity: int
    results: tuple[Expression, ...]
    retrace: Callable[[], Formula] | None = field(default=None, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.name, self.arity, self.results)

    def __deepcopy__(self, memo: dict[int, Any]) -> Formula:
        return self

    @classmethod
    def trace(cls, function: Callable[..., Any], arity: int, name: str | None = None) -> Formula:
        returned = function(*(Scalar(argument(position)) for position in range(arity)))
        results = returned if isinstance(returned, tuple | list) else [returned]
        return cls(name or function.__name__.strip("_"), arity, tuple(map(as_expression, results)))

    @cached_property
    def terms(self) -> list[Expression]:
        """Every subexpression once, in an order in which they can be computed."""
        return in_order(self.results)

    @property
    def integral(self) -> bool:
        """Whether it can be computed in integers."""
        return all(
            float(term.value).is_integer() if term.kind == "constant" else PRIMITIVES[term.kind].integral
            for term in self.terms
            if term.kind != "input"
        )

    @property
    def is_bitwise(self) -> bool:
        return any(term.kind in BITWISE for term in self.terms)

    def __call__(self, *numbers: Number) -> Any:
        """Apply it within another function that is being traced."""
        results = self._substituted({argument(position): x for position, x in enumerate(numbers)})
        return results[0] if len(results) == 1 else tuple(results)

    def evaluate(self, arrays: Sequence[np.ndarray], dtype: np.dtype) -> list[np.ndarray]:
        """The NumPy form: compute in `dtype`, broadcasting the arrays against each other."""
        values: dict[Expression, np.ndarray] = {}
        with np.errstate(all="ignore"):
            for term in self.terms:
                if term.operands:
                    value = PRIMITIVES[term.kind].numpy(*(values[operand] for operand in term.operands))
                else:
                    value = arrays[term.value] if term.kind == "input" else term.value
                values[term] = np.asarray(value).astype(bool if term.boolean else dtype, copy=False)
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        return [np.broadcast_to(values[result], shape).copy() for result in self.results]

    @remembered
    def pullback(self, position: int) -> Formula:
        """The gradient for one input, as a function of (the result's gradient, the result, the inputs)."""
        [result] = self.results
        cotangent, output = argument(self.arity), argument(self.arity + 1)
        gradient = Formula("", 0, (derivative(result, argument(position), cotangent),))
        moves = {cotangent: 0, output: 1} | {argument(index): index + 2 for index in range(self.arity)}
        if result.operands:
            moves[result] = 1
        [moved] = gradient._substituted({old: Scalar(argument(new)) for old, new in moves.items()})
        return Formula(f"{self.name} gradient", self.arity + 2, (as_expression(moved),))

    @remembered
    def pruned(self) -> tuple[Formula, tuple[int, ...]]:
        """The same function of only the inputs that it reads, and their former positions."""
        used = sorted(term.value for term in self.terms if term.kind == "input")
        results = self._substituted({argument(old): Scalar(argument(new)) for new, old in enumerate(used)})
        return Formula(self.name, len(used), tuple(map(as_expression, results))), tuple(used)

    def _substituted(self, replacements: Mapping[Expression, Number]) -> list[Number]:
        rebuilt: dict[Expression, Number] = {}
        for term in self.terms:
            if term in replacements:
                rebuilt[term] = replacements[term]
            elif term.operands:
                rebuilt[term] = apply(term.kind, *(rebuilt[operand] for operand in term.operands))
            else:
                rebuilt[term] = Scalar(term)
        return [rebuilt[result] for result in self.results]


def retraced(thing: Any) -> Any:
    """A formula, or a dataclass, tuple or dict that holds some, as their users' functions are now."""
    if isinstance(thing, Formula):
        return thing.retrace() if thing.retrace else thing
    if type(thing) is tuple:
        return tuple(map(retraced, thing))
    if type(thing) is dict:
        return {key: retraced(value) for key, value in thing.items()}
    if isinstance(thing, type) or not is_dataclass(thing):
        return thing
    old = {each.name: getattr(thing, each.name) for each in fields(thing) if each.init}
    return thing if (new := retraced(old)) == old else replace(thing, **new)  # type: ignore[type-var]
