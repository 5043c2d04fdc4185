"""Tracing ordinary Python: the function runs once for each way through its branches, and `where` joins the runs."""

import copy
import inspect
import linecache
import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from nnjit.errors import TraceError
from nnjit.scalar.expression import Expression, Scalar, as_expression, as_number, constant, decide, thresholds, where
from nnjit.scalar.formula import Formula, argument
from nnjit.scalar.probes import Counter, require_faithful
from nnjit.scalar.rebind import call_rebound, is_library

MAX_PATHS = 256
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")

Path = dict[Expression, bool]  # the outcome of each condition that a run met, in order
Results = tuple[Expression, ...]

_latest: WeakValueDictionary[Hashable, Callable[..., Any]] = WeakValueDictionary()  # traced at each `_site`


def trace(
    function: Callable[..., Any], arity: int, name: str | None = None, counter: Counter | None = None, /, **options: Any
) -> Formula:
    """The formula that `function(*numbers, **options)` computes from `arity` numbers.

    It may branch, call helpers, use `math` and NumPy's scalar functions, and return a tuple. Options, globals and
    closures are read now, as constants. `counter` says which number is a step, if any is.
    """
    name = name or getattr(function, "__name__", type(function).__name__).strip("_")

    def run(*numbers: Any) -> Sequence[Any]:
        returned = call_rebound(function, *numbers, **options)
        if returned is None:
            raise TraceError("It must return a number on every path, but one returns None.")
        return returned if isinstance(returned, tuple | list) else [returned]

    def run_traced() -> Results:
        results = run(*(Scalar(argument(position)) for position in range(arity)))
        return tuple(as_number(as_expression(result)) for result in results)

    token = thresholds.set(compared := set[float]())
    try:
        results = _Explorer(run_traced).results({})
        if not results:
            raise TraceError("It must return at least one number.")
        formula = Formula(name, arity, results)
        require_faithful(formula, run, counter, compared)
    except Exception as error:
        reason = str(error) if isinstance(error, TraceError) else f"{type(error).__name__}: {error}"
        raise TraceError(f"`{name}` cannot be traced. {reason}{_location(error, function)}") from error
    finally:
        thresholds.reset(token)

    definition = inspect.unwrap(function)
    if site := _site(definition):
        _latest[site] = definition
    kept = {key: copy.copy(x) if isinstance(x, list | dict | np.ndarray) else x for key, x in options.items()}

    def retrace() -> Formula:
        is_superseded = site and _latest.get(site) is not definition
        return formula if is_superseded else trace(function, arity, name, counter, **kept)

    return replace(formula, retrace=retrace)


def _site(function: object) -> Hashable:
    """Equal for the functions that a loop defines. They share its variable, which is right only for the last."""
    if not isinstance(function, FunctionType):
        return None
    return function.__code__, id(function.__globals__), *map(id, function.__closure__ or ())


class _Explorer:
    def __init__(self, run: Callable[[], Results]) -> None:
        self.run, self.paths = run, 1

    def results(self, given: Path) -> Results | None:
        """The results of all the paths that start as `given`; None if they fail and no real number takes them."""
        path = dict(given)
        token = decide.set(lambda condition: self._outcome(path, condition))
        try:
            results = self.run()
        except Exception:
            if self.paths > MAX_PATHS or _is_possible(path):
                raise
            results = None
        finally:
            decide.reset(token)
        while len(path) > len(given):
            condition, _ = path.popitem()
            results = _joined(condition, results, self.results(path | {condition: False}))
        return results

    def _outcome(self, path: Path, condition: Expression) -> bool:
        """Which way a branch goes in this run. A new condition is taken as true, and leaves another path to be run."""
        if condition not in path:
            self.paths += 1
            if self.paths > MAX_PATHS:
                raise TraceError(
                    f"It has more than {MAX_PATHS} paths through its branches. A loop must have a fixed length, "
                    "and `np.where`, `min` and `max` choose without branching."
                )
        return path.setdefault(condition, True)


def _joined(condition: Expression, if_true: Results | None, if_false: Results | None) -> Results | None:
    if if_true is None and if_false is None:
        return None
    undefined = (constant(math.nan),) * len(if_true or if_false or ())
    if_true, if_false = if_true or undefined, if_false or undefined
    if len(if_true) != len(if_false):
        raise TraceError(f"One of its branches returns {len(if_true)} numbers, and another {len(if_false)}.")
    pairs = zip(if_true, if_false, strict=True)
    return tuple(where(Scalar(condition), Scalar(a), Scalar(b)).expression for a, b in pairs)


def _is_possible(path: Path) -> bool:
    """False where comparisons contradict each other, as after `if x < 0: ... elif x >= 0: ...` with no `else`."""
    constraints = defaultdict(list)
    for condition, outcome in path.items():
        if condition.kind in COMPARISONS:
            subject, other = condition.operands
            sign = 1
            if subject.kind == "constant" or (other.kind != "constant" and id(other) < id(subject)):
                subject, other, sign = other, subject, -1
            key, bound = (subject, other.value) if other.kind == "constant" else ((subject, other), 0.0)
            constraints[key].append((getattr(np, condition.kind), sign, bound, outcome))
    for group in constraints.values():
        near = [math.nextafter(bound, to) for _, _, bound, _ in group for to in (-math.inf, bound, math.inf)]
        if not any(all(test(sign * x, sign * bound) == holds for test, sign, bound, holds in group) for x in near):
            return False
    return True


def _location(error: Exception, function: Callable[..., Any]) -> str:
    """The innermost line of the user's that was running, or else the function's first."""
    places = [
        (frame.f_code, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_library(frame.f_globals.get("__name__", ""))
    ]
    if code := getattr(inspect.unwrap(function), "__code__", None):
        places.insert(0, (code, code.co_firstlineno))
    if not places:
        return ""
    code, line = places[-1]
    source = linecache.getline(code.co_filename, line).strip()
    return f'\n  File "{code.co_filename}", line {line}, in {code.co_name}\n    {source}'.rstrip()
