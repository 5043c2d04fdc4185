"""Calling a user's function from a program: one from `numba.njit` natively, and any other through Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import NumbaError
from numba.np.numpy_support import as_dtype

from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.device import Device
from nnjit.errors import TraceError
from nnjit.graph import Spec
from nnjit.ops.host import HostCall, WrongResult
from nnjit.support.first_use import undisturbed

# The function gets copies, which it may keep or change, and numbers in place of arrays without axes.
TEMPLATE = """
def call_lifted(arguments, targets):
    returned = function({arguments})
"""
STORE_NUMBER = """
    targets[{n}][()] = {result}
"""
STORE_ARRAY = """
    if {result}.shape != targets[{n}].shape:
        raise WrongResult({what!r}, targets[{n}].shape, {result}.shape)
    for place, element in enumerate({result}.flat):
        targets[{n}].flat[place] = element
"""


def record(program: CpuProgram, op: HostCall, arguments: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> None:
    if not op.is_compiled:
        program.call_python(functools.partial(op.call, arguments, targets))
        return
    passed = (f"arguments[{n}]" + (".copy()" if array.ndim else "[()]") for n, array in enumerate(arguments))
    source = TEMPLATE.format(arguments=", ".join(passed))
    returned = _returned_type(op, arguments)
    is_tuple = isinstance(returned, types.BaseTuple)
    kinds = tuple(returned) if is_tuple else returned
    for n, (kind, target) in enumerate(zip(op.listed(kinds), targets, strict=True)):
        result = "returned" if kind is kinds else f"returned[{n}]"
        if op.link == "grad" and (kind == types.none or target.dtype.kind != "f"):
            source += f"\n    targets[{n}][...] = 0\n"
        else:
            is_array = _check_type(op, n, kind, target)
            what = f"The shape of {op.result_name(n)}"
            source += (STORE_ARRAY if is_array else STORE_NUMBER).format(n=n, result=result, what=what)
    program.launch(_caller(op.callee, source), tuple(arguments), tuple(targets))


def on_host(device: Device, change: Callable[[np.ndarray], None], vector: np.ndarray) -> Callable[[], None]:
    """A function that lets `change` work on `vector` in place."""
    return functools.partial(change, vector)


def _returned_type(op: HostCall, arguments: Sequence[np.ndarray]) -> types.Type:
    kinds = tuple(numba.typeof(np.empty((1,) * array.ndim, array.dtype)[()]) for array in arguments)
    try:
        with undisturbed():
            signature = numba.typeof(op.callee).get_call_type(op.callee.typingctx, kinds, {})
    except (NumbaError, TypeError) as error:
        raise TraceError(f"Numba cannot compile {op.name} for the arguments {kinds}: {error}") from error
    if signature is None:
        raise TraceError(f"None of the signatures of {op.name} takes the arguments {kinds}.")
    return signature.return_type


def _check_type(op: HostCall, position: int, kind: Any, target: np.ndarray) -> bool:
    """Check all but the lengths of a result's Numba type, and return whether it is an array."""
    is_array = isinstance(kind, types.Array)
    if not (is_array or isinstance(kind, types.Number | types.Boolean)):
        raise WrongResult(f"The type of {op.result_name(position)}", "an array or a number", kind)
    if (ndim := kind.ndim if is_array else 0) != target.ndim:
        raise WrongResult(f"The shape of {op.result_name(position)}", target.shape, f"of {ndim} dimensions")
    op.check(position, Spec(target.shape, as_dtype(kind.dtype if is_array else types.unliteral(kind))), target)
    return is_array


@functools.cache
def _caller(function: Any, source: str) -> Any:
    namespace = {"function": function, "WrongResult": WrongResult, "__name__": __name__}
    exec(source, namespace)
    return numba.njit(namespace["call_lifted"], no_cpython_wrapper=True, no_cfunc_wrapper=True)
