"""Holding a traced formula to the Python function that it came from.

A traced number cannot pass for a real one everywhere: `isinstance`, `is`, `match` and `except` all tell them apart, and
raise nothing. So the function also runs on real numbers, and must give what its formula does.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.errors import TraceError
from nnjit.scalar.expression import ONE, ZERO, Expression, as_expression, decide, probing
from nnjit.scalar.formula import Formula

USUAL = 0.0, 0.37, -0.37, 1.0, -1.0, 2.71, -2.71, 13.3, -13.3, 1000.7, -1000.7
LARGEST = 1e5  # beyond it, Python's integers could take for ever: `2 ** int(x)`
MOST_PROBES = 64
TOLERANCE, NUDGE = 1e-4, 1e-9
NO_SUCH_OPERATOR = re.compile("operand type|not supported for the input types")
FLOAT64 = np.dtype(np.float64)


class Counter(NamedTuple):
    """An argument that is a whole number."""

    position: int
    first: int


def require_faithful(
    formula: Formula, run: Callable[..., Sequence[Any]], counter: Counter | None, thresholds: Iterable[float]
) -> None:
    """Raise unless `run` agrees with `formula`, which is tried near its constants and near the `thresholds`."""
    probes = _probes(formula, counter, thresholds)
    outcomes = [_outcome(run, probe) for probe in probes]
    if all(isinstance(outcome, TypeError) and NO_SUCH_OPERATOR.search(str(outcome)) for outcome in outcomes):
        raise TraceError(f"Python would raise: {outcomes[0]}. Bitwise operators take integers, such as `int(x)`.")
    if any(map(_depends_on_the_kind_of_bool, formula.terms)):
        return

    columns = np.array(probes, FLOAT64).T
    traced, *nudged = (
        np.array(formula.evaluate(list(columns + side * NUDGE * (abs(columns) + 1e-3)), FLOAT64)).T
        for side in (0, -1, 1)
    )
    sizes = abs(traced[np.isfinite(traced) & (traced != 0)])
    floor = 1e-2 * TOLERANCE * np.median(sizes) if sizes.size else 1e-12
    is_steady = np.isclose(nudged, traced, TOLERANCE, floor).all(0)  # at a jump, rounding may choose the side
    for probe, outcome, ours, counts in zip(probes, outcomes, traced, is_steady | ~np.isfinite(traced), strict=True):
        if isinstance(outcome, list) and (
            len(outcome) != len(ours)
            or (counts & np.isfinite(outcome) & ~np.isclose(ours, outcome, TOLERANCE, floor)).any()
        ):
            raise TraceError(
                f"For ({_worded(probe)}) Python gives {_worded(outcome)}, but its kernel would give {_worded(ours)}. A "
                "traced number has no Python type, is not `True` or `False`, and raises no exception: choose with "
                "`if` and comparisons in place of `isinstance`, `is`, `match` and `except`."
            )


def _depends_on_the_kind_of_bool(term: Expression) -> bool:
    """Of a test, a formula takes NumPy's `~` and Python's `+`, as is meant. Real numbers may not."""
    is_sum_of_tests = term.kind == "add" and all(
        x.kind == "where" and x.operands[1:] == (ONE, ZERO) for x in term.operands
    )
    return is_sum_of_tests or term.kind == "logical_not"


def _probes(formula: Formula, counter: Counter | None, thresholds: Iterable[float]) -> list[list[float]]:
    """Arguments to try: the usual numbers, and those on either side of each constant."""
    others = (term.value for term in formula.terms if term.kind == "constant")
    constants = [abs(each) for each in (*sorted(thresholds), *others) if abs(each) < LARGEST]
    near = (sign * size for each in constants for size in (each, 0.9 * each, 1.1 * each) for sign in (1, -1))
    numbers = list(dict.fromkeys([*USUAL, *near]))[:MOST_PROBES]
    mixed = np.random.default_rng(0).choice(numbers, (MOST_PROBES * (formula.arity > 1), formula.arity))
    probes = [[number] * formula.arity for number in numbers] + mixed.tolist()
    if counter:
        for probe in probes:
            probe[counter.position] = max(counter.first, round(abs(probe[counter.position])))
    return probes


def _outcome(run: Callable[..., Sequence[Any]], probe: Sequence[float]) -> list[float] | Exception:
    """Python's results for these arguments, or what shows that they are outside the function's domain."""
    faults: list[str] = []
    tokens = probing.set(True), decide.set(lambda condition: bool(_value(condition)))
    try:
        with np.errstate(all="call", under="ignore", call=lambda fault, _: faults.append(fault)):
            returned = run(*probe)
            results = [_value(as_expression(result)) for result in returned]
        faults += ["rounded" for result in returned if isinstance(result, np.float32)]
    except Exception as error:
        return error
    finally:
        probing.reset(tokens[0])
        decide.reset(tokens[1])
    return FloatingPointError(*faults) if faults else results


def _value(expression: Expression) -> float:
    return float(Formula("", 0, (expression,)).evaluate([], FLOAT64)[0])


def _worded(numbers: Sequence[float]) -> str:
    return ", ".join(f"{number:.6g}" for number in numbers)
