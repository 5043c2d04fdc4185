"""Ops of your own, defined as the built-in ones are: a reference, a gradient, and a kernel for each device.

Subclass `Op`, and register with `@kernel` a function that launches your `@njit` or `@cuda.jit` code. The launch
is recorded once, when a plan is made, and then runs with no Python. `nnjit.testing.check_op` tests the result.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nnjit.backends.registry import Call, kernel
from nnjit.graph import Node, Op, Spec, Value
from nnjit.ops.dispatch import array_function
from nnjit.support.first_use import undisturbed

if TYPE_CHECKING:
    from nnjit.backends.cpu.compile import njit

__all__ = ["Call", "Node", "Op", "Spec", "Value", "array_function", "kernel", "njit"]


def __getattr__(name: str) -> Any:
    """`njit` is fetched on first use, so that importing nnjit does not import Numba."""
    if name != "njit":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with undisturbed():
        return importlib.import_module("nnjit.backends.cpu.compile").njit
