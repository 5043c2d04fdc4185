"""Running a kernel's whole grid in one block of another kernel, so that a barrier takes the place of a launch.

A kernel qualifies if it finds its work only through `my_share` and `my_thread`. Its code is compiled again with other
functions under those two names.
"""

import functools
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np

from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.threads import THREADS, inline, is_last_block, my_share, my_thread
from nnjit.backends.cuda.toolkit import cuda

GRID_WORDS = {"blockIdx", "gridDim", "grid", "gridsize"}


@inline
def _share_of_the_block(count: int) -> range:
    return range(np.int64(cuda.threadIdx.x), count, THREADS)


@inline
def thread_in_the_block() -> np.int64:
    return np.int64(cuda.threadIdx.x)


@functools.cache
def in_one_block(kernel: Kernel, thread: Any = thread_in_the_block) -> Any:
    """The kernel as a device function that a whole block calls. `thread` stands for `my_thread`."""
    code, names = kernel.py_func.__code__, kernel.py_func.__globals__
    assert GRID_WORDS.isdisjoint(code.co_names), f"{kernel.__name__} looks at its grid"
    assert not any(map(_depends_on_the_grid, _enclosed(kernel))), f"{kernel.__name__} encloses what looks at its grid"
    stand_ins = {my_share: _share_of_the_block, my_thread: thread}
    replaced = {
        name: stand_ins.get(callee) or in_one_block(callee, thread)
        for name, callee in _callees(kernel).items()
        if _depends_on_the_grid(callee)
    }
    return inline(FunctionType(code, names | replaced, closure=kernel.py_func.__closure__))


def _callees(function: Any) -> dict[str, Any]:
    code, names = function.py_func.__code__, function.py_func.__globals__
    return {name: names[name] for name in code.co_names if hasattr(names.get(name), "py_func")}


def _enclosed(function: Any) -> list[Any]:
    contents = (cell.cell_contents for cell in function.py_func.__closure__ or ())
    return [each for each in contents if hasattr(each, "py_func")]


def _depends_on_the_grid(function: Any) -> bool:
    is_direct = not GRID_WORDS.isdisjoint(function.py_func.__code__.co_names)
    return is_direct or any(map(_depends_on_the_grid, [*_callees(function).values(), *_enclosed(function)]))


@functools.cache
def followed_by(leader: Kernel, followers: tuple[Kernel, ...]) -> Kernel:
    """A kernel that runs `leader` on its grid, and then each follower in the last block to end.

    It takes a count of blocks that starts at 0, and then a tuple of arguments for each of them.
    """
    parts = [inline(leader.py_func), *map(in_one_block, followers)]
    lines = [
        f"def {leader.__name__}_and_followers(arrivals, {', '.join(f'args{n}' for n in range(len(parts)))}):",
        "    part0(*args0)",
        "    if cuda.gridDim.x == 1 or is_last_block(arrivals, 0, cuda.gridDim.x):",
        *(f"        cuda.syncthreads(); part{n}(*args{n})" for n in range(1, len(parts))),
    ]
    return kernel_from(lines, parts, THREADS, is_last_block=is_last_block)


def kernel_from(lines: Sequence[str], parts: Sequence[Any], launch_bounds: Any, **helpers: Any) -> Kernel:
    """The kernel that `lines` define, in which the parts are `part0`, `part1`, ..."""
    names = {"__name__": __name__, "cuda": cuda, **helpers} | {f"part{n}": part for n, part in enumerate(parts)}
    exec("\n".join(lines), names, defined := dict[str, Any]())
    [function] = defined.values()
    return cuda.jit(function, launch_bounds=launch_bounds)
