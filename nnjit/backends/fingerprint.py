"""A hash of a kernel and of everything that its compiled code depends on, the same in every process."""

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import llvmlite
import numba
import numpy as np

VERSIONS = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
VERSIONED_PACKAGES = {"numba", "numba_cuda", "llvmlite", "numpy", "cuda", *sys.stdlib_module_names}


def fingerprint(*parts: object) -> str:
    """A hash of `parts`. Functions count by their code and by the globals, closures and helpers that they reach."""
    digest = hashlib.sha256()
    for token in _tokens((VERSIONS, parts), seen={}):
        digest.update(token.encode() + b"\0")
    return digest.hexdigest()[:32]


def extent(kernel: object) -> int:
    """How much code it reaches, as a rough guide to how long it takes to compile."""
    return sum(map(len, _tokens(kernel, seen={})))


def _tokens(thing: object, seen: dict[FunctionType, int]) -> Iterator[str]:
    if function := _python_function(thing):
        yield from _tokens(getattr(thing, "targetoptions", None), seen)
        yield from _function_tokens(function, seen)
    elif isinstance(thing, CodeType):
        yield thing.co_code.hex()
        yield from _tokens((thing.co_consts, thing.co_names, thing.co_varnames), seen)
    elif isinstance(thing, tuple | list):
        yield f"{len(thing)} items{getattr(thing, '_fields', '')}"
        for item in thing:
            yield from _tokens(item, seen)
    elif isinstance(thing, dict):
        yield from _tokens(sorted(thing.items(), key=lambda item: repr(item[0])), seen)
    elif isinstance(thing, set | frozenset):
        yield from _tokens(sorted(thing, key=repr), seen)
    elif isinstance(thing, np.ndarray):
        yield f"{thing.dtype}{thing.shape}{hashlib.sha256(thing.tobytes()).hexdigest()}"
    elif isinstance(thing, ModuleType):
        yield thing.__name__
    else:
        text = repr(thing)
        yield type(thing).__qualname__ if " at 0x" in text else text


def _python_function(thing: object) -> FunctionType | None:
    """The function behind a dispatcher (`py_func`), an intrinsic (`_defn`) or a simulated kernel (`fn`)."""
    if isinstance(thing, FunctionType):
        return thing
    attributes = getattr(thing, "__dict__", {})
    inner = (attributes.get(name) for name in ("py_func", "_defn", "fn"))
    return next((function for function in inner if isinstance(function, FunctionType)), None)


def _function_tokens(function: FunctionType, seen: dict[FunctionType, int]) -> Iterator[str]:
    if function in seen:
        yield f"function {seen[function]}"
        return
    seen[function] = len(seen)
    yield function.__qualname__
    if _is_versioned(function.__module__):
        return
    # The whole file counts too: it may register types and overloads, which no name leads to.
    yield _file_hash(function.__code__.co_filename)
    names = sorted(_names(function.__code__))
    reached = [function.__globals__[name] for name in names if name in function.__globals__]
    reached += [cell.cell_contents for cell in function.__closure__ or ()]
    for module in [thing for thing in reached if isinstance(thing, ModuleType)]:
        if not _is_versioned(module.__name__):
            reached += [vars(module)[name] for name in names if name in vars(module)]
    yield from _tokens((function.__code__, function.__defaults__, reached), seen)


def _names(code: CodeType) -> set[str]:
    nested = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def _is_versioned(module: str | None) -> bool:
    return (module or "").partition(".")[0] in VERSIONED_PACKAGES


@functools.cache
def _file_hash(filename: str) -> str:
    try:
        return hashlib.sha256(Path(filename).read_bytes()).hexdigest()
    except OSError:  # generated code, or a notebook cell
        return ""
