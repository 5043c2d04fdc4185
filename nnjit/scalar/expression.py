"""Expression trees, and the `Scalar` that builds one as ordinary arithmetic is done on it."""

from __future__ import annotations

import numbers
import threading
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from nnjit.errors import TraceError
from nnjit.scalar.primitives import PRIMITIVES, SYNONYMS
from nnjit.support.interruptions import fork_delayed


@dataclass(frozen=True, eq=False)
class Expression:
    """An "input", a "constant" or a primitive. Equal expressions are one object, so a tree shares its work."""

    kind: str
    operands: tuple[Expression, ...] = ()
    value: Any = None  # an input's position, or a constant's number

    @property
    def boolean(self) -> bool:
        return self.kind in PRIMITIVES and PRIMITIVES[self.kind].boolean

    def __reduce__(self) -> tuple[Any, ...]:
        return intern, (self.kind, self.operands, self.value)


_interned: weakref.WeakValueDictionary[object, Expression] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def intern(kind: str, operands: tuple[Expression, ...] = (), value: Any = None) -> Expression:
    if (known := _interned.get(key := (kind, operands, repr(value)))) is not None:
        return known
    with fork_delayed(), _interning:
        return _interned.setdefault(key, Expression(kind, operands, value))


def constant(value: float) -> Expression:
    """It holds a float, unless that would round an integer, which a formula in int64 needs whole."""
    is_rounded = isinstance(value, numbers.Integral) and float(value) != int(value)
    return intern("constant", value=int(value) if is_rounded else float(value))


ZERO, ONE = constant(0), constant(1)


def in_order(roots: Iterable[Expression]) -> list[Expression]:
    """Each expression under `roots` once, after its operands."""
    done: dict[Expression, None] = {}
    pending = list(roots)[::-1]
    while pending:
        missing = [operand for operand in pending[-1].operands if operand not in done]
        if missing:
            pending += missing[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


COMPOSITES: dict[str, Callable[..., Any]] = {}
"""NumPy's functions that are made of several primitives. `nnjit.scalar.library` fills it in."""

decide: ContextVar[Callable[[Expression], bool] | None] = ContextVar("decide", default=None)
"""While branches are being traced: which way the present run goes at a condition."""

thresholds: ContextVar[set[float] | None] = ContextVar("thresholds", default=None)
"""While a user's function is being traced: the constants that it has compared with, whether or not the result shows."""

probing = ContextVar("probing", default=False)
"""Whether a scalar function is being run on real numbers, to check its formula."""


class Scalar(NDArrayOperatorsMixin):
    """Stands for a number while a function is traced. It takes Python's operators and NumPy's functions."""

    def __init__(self, expression: Expression) -> None:
        self.expression = expression

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Number, **options: Any) -> Any:
        if method != "__call__" or options:
            raise TraceError(f"Only a plain call of `{ufunc.__name__}` on numbers can be traced.")
        return call(ufunc.__name__, *operands)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        return call(function.__name__, *args, **kwargs)

    def _immutable(self, other: object) -> Any:
        """Make `x += y` mean `x = x + y`, as it does for a number."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _immutable
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _immutable

    def __round__(self, ndigits: int = 0) -> Scalar:
        return call("round", self, ndigits)

    def __bool__(self) -> bool:
        outcome = decide.get()
        if outcome is None:
            raise TraceError("A traced number has no truth value; choose between two results with `where`.")
        return outcome(_coerced(self.expression, "b"))

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise TraceError(
            "A traced number has no value yet, so it cannot be an index, a count, an element of an array, or an "
            "argument of compiled code. Where a function of `math` fails, NumPy's of the same name may work."
        )

    __float__ = __index__ = __array__ = _refuse


Number: TypeAlias = Scalar | float


def as_expression(number: Number) -> Expression:
    if isinstance(number, Scalar):
        return number.expression
    value: Any = number[()] if isinstance(number, np.ndarray) else number
    if isinstance(value, numbers.Real | np.bool_):
        return constant(value)  # type: ignore[arg-type]
    raise TraceError(f"A scalar function works on single numbers, but got a {type(number).__name__}.")


def as_number(expression: Expression) -> Expression:
    """1 or 0 for a boolean."""
    return _coerced(expression, "n")


def call(name: str, *operands: Any, **options: Any) -> Any:
    """What NumPy calls `name`, whether or not it is a primitive."""
    if name in COMPOSITES:
        return COMPOSITES[name](*operands, **options)
    if options and name in PRIMITIVES:
        raise TraceError(f"Only a plain call of `{name}` on numbers can be traced.")
    return apply(name, *operands)


def apply(name: str, *operands: Number) -> Scalar:
    """The primitive `name` of the operands."""
    name = SYNONYMS.get(name, name)
    if name not in PRIMITIVES:
        known = ", ".join(sorted(PRIMITIVES | COMPOSITES))
        raise TraceError(f"`{name}` is not among the functions that a kernel can compute: {known}.")
    takes = PRIMITIVES[name].takes
    arguments = tuple(_coerced(as_expression(x), kind) for x, kind in zip(operands, takes, strict=True))
    if PRIMITIVES[name].boolean and (compared := thresholds.get()) is not None:
        compared.update(term.value for term in arguments if term.kind == "constant")
    return Scalar(_simplified(name, arguments) or intern(name, arguments))


def _coerced(expression: Expression, kind: str) -> Expression:
    if kind == "b" and not expression.boolean:
        return intern("not_equal", (expression, ZERO))
    if kind == "n" and expression.boolean:
        return intern("where", (expression, ONE, ZERO))
    return expression


def _simplified(name: str, operands: tuple[Expression, ...]) -> Expression | None:
    """A cheaper form with the same value, NaN and infinities included."""
    first, last = operands[0], operands[-1]
    if all(operand.kind == "constant" for operand in operands) and not PRIMITIVES[name].boolean:
        with np.errstate(all="ignore"):
            folded = float(PRIMITIVES[name].numpy(*(np.float64(operand.value) for operand in operands)))
        sizes = (abs(number) for number in (folded, *(operand.value for operand in operands)))
        if not (PRIMITIVES[name].integral and any(2**53 <= size < 2**128 for size in sizes)):  # int64 would differ
            return constant(folded)
    if (name, last) in {("add", ZERO), ("subtract", ZERO), ("multiply", ONE), ("divide", ONE), ("power", ONE)}:
        return first
    if (name, first) in {("add", ZERO), ("multiply", ONE)} or (name == "where" and operands[1] is last):
        return last
    if name == "power" and last.kind == "constant" and last.value in (2, 3, 4):
        lower = apply("power", Scalar(first), last.value - 1)
        return apply("multiply", lower, Scalar(first)).expression
    return None


def where(condition: Number, if_true: Number, if_false: Number) -> Scalar:
    return apply("where", condition, if_true, if_false)


def relu(x: Number) -> Scalar:
    return apply("relu", x)


def sigmoid(x: Number) -> Scalar:
    return apply("sigmoid", x)


def softplus(x: Number) -> Scalar:
    return apply("softplus", x)


def erf(x: Number) -> Scalar:
    return apply("erf", x)


def flush(x: Number) -> Scalar:
    """`x`, or zero where it is nearly subnormal: arithmetic on subnormals is a hundred times slower."""
    return apply("flush", x)
