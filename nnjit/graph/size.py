"""Symbolic sizes: the lengths that are not known while a net is traced.

A size is a polynomial with integer coefficients over atoms: symbols, floor quotients and positive parts. Like terms are
collected and sorted, and a constant is a plain `int`. So polynomials that are equal compare equal, and so do the usual
ways to write one quotient. Every symbol is at least 1, which decides many comparisons.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from nnjit.errors import ShapeError, TraceError
from nnjit.graph.operators import ARRAY_FUNCTIONS, traced_ufunc
from nnjit.graph.trace import TRACE, at_users_line
from nnjit.scalar import Formula

MOST_ATOMS, LARGEST_COEFFICIENT = 256, 2**126  # limits on one size, so that no file can make it slow
LONG = 2**16  # a length past every bound that a slice is likely to have

Thing = TypeVar("Thing")


@dataclass(frozen=True)
class Symbol:
    name: str

    operands = ()
    bounds = 1, math.inf

    def at(self, sizes: Sizes) -> Length:
        return sizes[self.name] if self.name in sizes else _of(self)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Quotient:
    """numerator // denominator"""

    numerator: Length
    denominator: Length

    @property
    def operands(self) -> tuple[Length, ...]:
        return self.numerator, self.denominator

    @cached_property
    def bounds(self) -> tuple[float, float]:
        (low, high), divisor = bounds(self.numerator), self.denominator
        if isinstance(divisor, int):
            return low // divisor if low > -math.inf else low, high // divisor if high < math.inf else high
        return (0, high) if min(low, least(divisor)) >= 0 else (-math.inf, math.inf)

    def at(self, sizes: Sizes) -> Length:
        return quotient(substituted(self.numerator, sizes), substituted(self.denominator, sizes))

    def __repr__(self) -> str:
        return " // ".join(text if text.isalnum() else f"({text})" for text in map(repr, self.operands))


@dataclass(frozen=True)
class PositivePart:
    """max(operand, 0)"""

    operand: Length

    @property
    def operands(self) -> tuple[Length, ...]:
        return (self.operand,)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        return 0, -least(-self.operand)

    def at(self, sizes: Sizes) -> Length:
        return positive_part(substituted(self.operand, sizes))

    def __repr__(self) -> str:
        return f"max({self.operand}, 0)"


Atom: TypeAlias = Symbol | Quotient | PositivePart
Monomial: TypeAlias = tuple[Atom, ...]  # a product, which is 1 if it is empty
Term: TypeAlias = tuple[Monomial, int]


class Size(NDArrayOperatorsMixin):
    """A length that depends on the batch size or on a free axis. Integer arithmetic gives another; any other, a value.

    Within nnjit `==` compares expressions. For whether two sizes may be equal, see `conditions.agree`.
    """

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms, atoms = terms, [atom for monomial, _ in terms for atom in monomial]
        inner = [operand for atom in atoms for operand in atom.operands if isinstance(operand, Size)]
        self.atom_count: int = len(atoms) + sum(size.atom_count for size in inner)
        names = frozenset(atom.name for atom in atoms if isinstance(atom, Symbol))
        self.symbols: frozenset[str] = names.union(*(size.symbols for size in inner))
        if self.atom_count > MOST_ATOMS or any(abs(coefficient) > LARGEST_COEFFICIENT for _, coefficient in terms):
            raise ShapeError(f"a size in terms of {', '.join(sorted(self.symbols))} is too large an expression")
        self._hash = hash(terms)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        of_values = traced_ufunc(ufunc, method, operands, options)
        lengths = [int(x) if isinstance(x, numbers.Integral) else x for x in operands]
        if ufunc.__name__ in _ARITHMETIC and all(isinstance(x, int | Size) for x in lengths):
            result = _ARITHMETIC[ufunc.__name__](*lengths)
            if result is not None:
                return result
        return of_values(*operands)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Size) and self.terms == other.terms:
            return True
        return self._compared("equal", other, False)

    def __ne__(self, other: object) -> Any:
        return (
            False if isinstance(other, Size) and self.terms == other.terms else self._compared("not_equal", other, True)
        )

    def _compared(self, name: str, other: Any, as_expressions: bool) -> Any:
        """The result of `==` or `!=`: `as_expressions`, unless user code asks something that depends on a free axis.

        For `if x.shape[1] == 5`, comparing expressions would silently be wrong at one length. That is still allowed in
        a shape rule, which runs again at each size, and for the batch size, as it was in release 1.
        """
        if not isinstance(other, numbers.Real | Size):
            return NotImplemented
        caller, trace = sys._getframe(2), TRACE.get()
        is_ours = caller.f_globals.get("__name__", "").startswith("nnjit.") or caller.f_code.co_name == "infer"
        if is_ours or not (trace and trace.is_template and is_free(self)):
            return as_expressions
        if isinstance(other, int | Size) and (least(self - other) > 0 or least(other - self) > 0):
            return as_expressions
        return ARRAY_FUNCTIONS[name](self, other)

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        if least(self) <= 0 and least(-self) <= 0:
            refuse_branch([self])
        return True

    def __index__(self) -> NoReturn:
        refuse_number([self])

    __int__ = __float__ = __index__

    def __round__(self, digits: int | None = None) -> Size:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.terms,)

    def __setstate__(self, state: dict[str, int]) -> None:
        """Only a pickle of release 1 has a state: a multiple of the batch size."""
        vars(self).update(vars(BATCH * state["multiple"]))

    @cached_property
    def _text(self) -> str:
        match self.terms:
            case (((PositivePart(operand),), -1), ((), limit)):
                return f"min({limit - operand}, {limit})"
        text = ""
        for monomial, coefficient in self.terms:
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
            is_alone = len(factors) + len(monomial) == 1 and bool(text or coefficient > 0)
            factors += [f"({atom})" if isinstance(atom, Quotient) and not is_alone else repr(atom) for atom in monomial]
            sign = (" - " if coefficient < 0 else " + ") if text else "-" * (coefficient < 0)
            text += sign + "*".join(factors)
        return text

    def __repr__(self) -> str:
        return self._text


if TYPE_CHECKING:
    Length: TypeAlias = Any  # kernels share the ops' settings, and see only integers there
else:
    Length = int | Size
Sizes: TypeAlias = Mapping[str, Length]  # what stands for each symbol


def refuse_branch(sizes: Iterable[Size]) -> NoReturn:
    _refuse(
        sizes,
        "Python cannot branch on it. Use `nj.cond` or `nj.ops.where`, `np.minimum` for `min`, and `nj.ops.arange` for "
        "`np.arange`",
    )


def refuse_number(sizes: Iterable[Size]) -> NoReturn:
    _refuse(
        sizes,
        "it cannot become a Python number. Use `nj.ops.broadcast_to(0.0, shape)` for `np.zeros(shape)` and the like, "
        "`nj.ops.arange` or `nj.scan` for `range`, and operators or NumPy's functions, such as `np.sqrt`, for those "
        "of `math`",
    )


def _refuse(sizes: Iterable[Size], consequence: str) -> NoReturn:
    names = " and ".join(dict.fromkeys(map(repr, sizes)))
    raise TraceError(at_users_line(f"The size {names} may differ from call to call, so {consequence}."))


def _order(atom: Atom) -> tuple[bool, str]:
    return not isinstance(atom, Symbol), repr(atom)


def polynomial(terms: Iterable[tuple[Iterable[Atom], int]]) -> Length:
    """The sum of these terms, with those of the highest degree first."""
    collected = Counter[Monomial]()
    for atoms, coefficient in terms:
        collected[tuple(sorted(atoms, key=_order))] += coefficient
    kept = [term for term in collected.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return collected[()]
    return Size(tuple(sorted(kept, key=lambda term: (-len(term[0]), list(map(_order, term[0]))))))


def _of(atom: Atom) -> Size:
    return Size((((atom,), 1),))


def _terms(length: Length) -> tuple[Term, ...]:
    return length.terms if isinstance(length, Size) else (((), length),)


def symbol(name: str) -> Size:
    return _of(Symbol(name))


BATCH = symbol("batch")


def _product(a: Length, b: Length) -> Length:
    return polynomial((m + n, c * d) for m, c in _terms(a) for n, d in _terms(b))


def quotient(numerator: Length, denominator: Length) -> Length:
    """Floor division. As in NumPy's, a denominator of 0 gives 0."""
    if isinstance(denominator, Size):
        exact = _exact_quotient(numerator, denominator)
        return _cancelled(numerator, denominator) if exact is None else exact
    if isinstance(numerator, int) or not denominator:
        return numerator // denominator if denominator else 0
    if denominator < 0:
        return quotient(-numerator, -denominator)
    if numerator.terms[0][1] < 0:
        return -quotient(denominator - 1 - numerator, denominator)
    whole = polynomial((monomial, c // denominator) for monomial, c in numerator.terms)
    rest = numerator - whole * denominator
    if isinstance(rest, int):
        return whole
    if (common := math.gcd(denominator, *(c for monomial, c in rest.terms if monomial))) > 1:
        return whole + quotient(
            polynomial((monomial, c // common) for monomial, c in rest.terms), denominator // common
        )
    for term in rest.terms:
        match term:
            case ((Quotient(inner, int(divisor)) as atom,), 1):  # (a // b + c) // d is (a + b c) // (b d)
                return whole + quotient(inner + divisor * (rest - _of(atom)), divisor * denominator)
    atom = Quotient(rest, denominator)
    return whole + (int(atom.bounds[0]) if atom.bounds[0] == atom.bounds[1] else _of(atom))


def _exact_quotient(numerator: Length, denominator: Size) -> Length | None:
    """The quotient by polynomial long division, or None if there is a remainder."""
    (leading, factor), result = denominator.terms[0], polynomial([])
    while numerator != 0:
        monomial, coefficient = _terms(numerator)[0]
        if coefficient % factor or not Counter(leading) <= Counter(monomial):
            return None
        part = polynomial([((Counter(monomial) - Counter(leading)).elements(), coefficient // factor)])
        result, numerator = result + part, numerator - part * denominator
    return result


def _cancelled(numerator: Length, denominator: Size) -> Length:
    """The quotient, without the atoms that are a factor of every term."""
    common = Counter(denominator.terms[0][0])
    for monomial, _ in (*_terms(numerator), *denominator.terms):
        common &= Counter(monomial)
    if not common:
        return _of(Quotient(numerator, denominator))
    sides = map(_terms, (numerator, denominator))
    return quotient(*(polynomial(((Counter(m) - common).elements(), c) for m, c in terms) for terms in sides))


def positive_part(length: Length) -> Length:
    """max(length, 0)"""
    if least(length) >= 0:
        return length
    if least(-length) >= 0:
        return 0
    match _terms(length):
        case (((PositivePart(inner),), 1), ((), constant)):  # the constant is negative
            return positive_part(inner + constant)
    return _of(PositivePart(length))


def atom_count(length: Length) -> int:
    return length.atom_count if isinstance(length, Size) else 0


def maximum(a: Length, b: Length) -> Length:
    simpler, other = sorted((a, b), key=lambda length: (atom_count(length), repr(length)))
    return simpler + positive_part(other - simpler)


def minimum(a: Length, b: Length) -> Length:
    simpler, other = sorted((a, b), key=lambda length: (atom_count(length), repr(length)))
    return simpler - positive_part(simpler - other)


def least(length: Length) -> float:
    """A lower bound of the length. It may be -inf."""
    if not isinstance(length, Size):
        return length
    total: float = 0
    for monomial, coefficient in length.terms:
        low: float = coefficient
        high = low
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in (low, high) for b in atom.bounds]
            low, high = min(corners), max(corners)
        total += low
    for term in length.terms if total < 0 else ():
        match term:
            # Intervals miss that n - n // 2 is positive. But d (p // d) lies between p - d + 1 and p.
            case ((Quotient(numerator, int(divisor)) as atom,), coefficient):
                nearest = numerator - (divisor - 1) * (coefficient > 0)
                scaled = least((length - coefficient * _of(atom)) * divisor + coefficient * nearest)
                return max(total, -(-scaled // divisor)) if scaled > -math.inf else total
    return total


def bounds(length: Length) -> tuple[float, float]:
    return least(length), -least(-length)


def _is_negative(length: Length) -> bool | None:
    """Whether the length is negative, or None if that depends on the symbols."""
    return False if least(length) >= 0 else True if least(-length) > 0 else None


_ARITHMETIC: dict[str, Callable[..., Any]] = {  # by NumPy's names. None leaves the result to a traced value.
    "add": lambda a, b: polynomial((*_terms(a), *_terms(b))),
    "subtract": lambda a, b: polynomial((*_terms(a), *((monomial, -c) for monomial, c in _terms(b)))),
    "multiply": _product,
    "positive": lambda a: a,
    "negative": lambda a: _product(a, -1),
    "floor_divide": quotient,
    "remainder": lambda a, b: a - b * (a // b),
    "divmod": lambda a, b: (a // b, a % b),
    "power": lambda a, b: math.prod([a] * b) if isinstance(b, int) and 0 <= b <= MOST_ATOMS else None,
    "absolute": lambda a: maximum(a, -a),
    "maximum": maximum,
    "minimum": minimum,
    "less": lambda a, b: _is_negative(a - b),
    "less_equal": lambda a, b: _is_negative(a - b - 1),
    "greater": lambda a, b: _is_negative(b - a),
    "greater_equal": lambda a, b: _is_negative(b - a - 1),
}


def substituted(length: Length, sizes: Sizes) -> Length:
    """With each symbol that is in `sizes` replaced."""
    if not isinstance(length, Size) or length.symbols.isdisjoint(sizes):
        return length
    total: Length = 0
    for monomial, coefficient in length.terms:
        total += math.prod([atom.at(sizes) for atom in monomial], start=coefficient)
    return total


def has_batch(length: Length) -> bool:
    return isinstance(length, Size) and "batch" in length.symbols


def is_free(length: Length) -> bool:
    """Whether it depends on a free axis."""
    return isinstance(length, Size) and length.symbols != BATCH.symbols


def when_long(length: Length) -> Length:
    """The integer that it is for all long inputs, as 3 is for the length of `x[:, :3]`; or else itself."""
    if isinstance(length, Size) and any(isinstance(atom, PositivePart) for each, _ in length.terms for atom in each):
        limit = substituted(length, {name: symbol(name) + LONG for name in length.symbols - BATCH.symbols})
        return limit if isinstance(limit, int) else length
    return length


def map_sizes(function: Callable[[Size], Length], thing: Any) -> Any:
    """Apply `function` to each size in tuples and dataclasses, such as an op. What holds none stays the same object."""
    if isinstance(thing, Size):
        return function(thing)
    if type(thing) is tuple:
        items = [map_sizes(function, item) for item in thing]
        return thing if all(map(operator.is_, items, thing)) else tuple(items)
    if not hasattr(type(thing), "__dataclass_fields__") or isinstance(thing, Formula):
        return thing
    fields = ((field.name, getattr(thing, field.name)) for field in dataclasses.fields(thing) if field.init)
    changed = {name: new for name, old in fields if (new := map_sizes(function, old)) is not old}
    return dataclasses.replace(thing, **changed) if changed else thing


def bound(thing: Thing, sizes: Sizes) -> Thing:
    """A shape, a spec or an op, with `sizes` for its symbols."""
    return map_sizes(lambda size: substituted(size, sizes), thing)


def symbols_in(thing: object) -> set[str]:
    found: set[str] = set()

    def note(size: Size) -> Size:
        found.update(size.symbols)
        return size

    map_sizes(note, thing)
    return found


def solved(shapes: Iterable[Iterable[Length]], given: Iterable[Iterable[Length]]) -> dict[str, Length]:
    """For each symbol that is a whole axis of `shapes`, the length of that axis in `given`."""
    pairs = (pair for both in zip(shapes, given, strict=True) for pair in zip(*both, strict=False))
    return {repr(length): found for length, found in pairs if is_symbol(length)}


def is_symbol(length: Length) -> bool:
    return isinstance(length, Size) and repr(length) in length.symbols
