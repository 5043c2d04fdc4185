"""The loop that applies a formula, generated once for each formula and kind of operands."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.maths import library
from nnjit.backends.cpu.program import Launch
from nnjit.scalar import Formula
from nnjit.scalar.emit import Code, emit
from nnjit.scalar.formula import remembered

TEMPLATE = """
def formula_loop(starts, width, constants, {arrays}):
    {constants}
    for row in range(len(starts)):
        {row_setup}
{row}
"""
ROW = """
        for i in range(width):
            {body}
"""
# A call to the C library stops a loop from vectorising, even if it is seldom made. So a block is first searched for an
# angle that needs one; LLVM drops all that the angles do not depend on. To search afterwards would be too late for a
# formula that works in place.
ROW_WITH_ANGLES = """
        for start in range(0, width, 1024):
            block, far = range(unsigned(start), unsigned(min(start + 1024, width))), False
            for i in block:
                {near_lines}; far |= {is_any_far}
            if far:
                for i in block:
                    {body}
            else:
                for i in block:
                    {near_body}
"""
SINE_OR_COSINE = re.compile(r"\b(?:sin|cos)\((\w+)\)")
# Setting up the loops would cost several times what a counter or a test does.
SCALAR_TEMPLATE = """
def formula_loop(constants, {arrays}):
    {constants}
    {body}
"""


def on_scalars(formula: Formula, dtype: np.dtype, arrays: Sequence[np.ndarray], targets: Sequence[int]) -> Launch:
    """As `FormulaLoop`, for arrays without axes."""
    return *_scalar_kernel(formula, dtype, len(arrays), tuple(targets)), *arrays


@remembered
def _scalar_kernel(formula: Formula, dtype: np.dtype, arrays: int, targets: Sequence[int]) -> tuple[Any, np.ndarray]:
    code = emit(formula)
    body = [f"x{n} = number(array{n}[()])" for n in range(formula.arity)]
    body += [*code.lines, *(f"array{n}[()] = {result}" for n, result in zip(targets, code.results, strict=True))]
    source = SCALAR_TEMPLATE.format(**_names(code, arrays), body="; ".join(body))
    return jitted_loop(source, "formula_loop", dtype), constants_of(code, dtype)


def _names(code: Code, arrays: int) -> dict[str, str]:
    constants = "; ".join(f"c{n} = constants[{n}]" for n in range(len(code.constants)))
    return {"arrays": ", ".join(f"array{n}" for n in range(arrays)), "constants": constants}


def constants_of(code: Code, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.array(code.constants, dtype)


def _row(lines: Sequence[str], stores: Sequence[str]) -> str:
    """The loop over the elements of a row."""
    body = "; ".join([*lines, *stores])
    if not (angles := SINE_OR_COSINE.findall(body)):
        return ROW.format(body=body)
    near_lines, near_body = (SINE_OR_COSINE.sub(r"near_\g<0>", text) for text in ("; ".join(lines), body))
    is_any_far = " | ".join(f"is_far({angle})" for angle in angles)
    return ROW_WITH_ANGLES.format(near_lines=near_lines, is_any_far=is_any_far, body=body, near_body=near_body)


class FormulaLoop:
    """Runs over rows of `width` elements. Array n's row starts at `starts[row, n]`.

    The arrays are the formula's inputs and then any new outputs. An input that is `uniform` has one value a row.
    `targets` says which array each result is stored in, which may be an input.
    """

    def __init__(self, formula: Formula, dtype: np.dtype, uniform: Sequence[bool], targets: Sequence[int]) -> None:
        code = emit(formula)
        arrays = range(max(formula.arity, *(target + 1 for target in targets)))
        row_setup = [f"row{n} = array{n}[starts[row, {n}]:]" for n in arrays]
        row_setup += [f"x{n} = number(row{n}[0])" for n in range(formula.arity) if uniform[n]]
        loads = [f"x{n} = number(row{n}[i])" for n in range(formula.arity) if not uniform[n]]
        stores = [f"row{n}[i] = {result}" for n, result in zip(targets, code.results, strict=True)]
        row = _row([*loads, *code.lines], stores)
        source = TEMPLATE.format(**_names(code, len(arrays)), row_setup="; ".join(row_setup), row=row)
        self._kernel, self._constants = jitted_loop(source, "formula_loop", dtype), constants_of(code, dtype)
        self._one_row = np.zeros((1, len(arrays)), np.int64)

    def over_rows(self, starts: np.ndarray, width: int, arrays: Sequence[np.ndarray]) -> Launch:
        return self._kernel, starts, width, self._constants, *arrays

    def over_vectors(self, arrays: Sequence[np.ndarray]) -> Launch:
        return self.over_rows(self._one_row, len(arrays[-1]), arrays)


@remembered
def formula_loop(formula: Formula, dtype: np.dtype, uniform: tuple[bool, ...], targets: tuple[int, ...]) -> FormulaLoop:
    return FormulaLoop(formula, dtype, uniform, targets)


@functools.cache
def jitted_loop(source: str, name: str, dtype: np.dtype, *helpers: Any) -> Any:
    """The function `name` that `source` defines, as a kernel. It may call the maths library and the `helpers`."""
    namespace: dict[str, Any] = library(dtype) | {"unsigned": np.uint64, "__name__": __name__}
    namespace |= {helper.__name__: helper for helper in helpers}
    exec(source, namespace)
    loop = njit(namespace[name])
    # An epilogue's output is the very array of an input. That is safe here, but a check for overlap would refuse it.
    loop.skips_overlap_checks = True
    return loop
