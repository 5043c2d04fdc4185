"""The one place that imports numba-cuda. Kernel files take `cuda` from here."""

# ruff: noqa: E402
from __future__ import annotations

import inspect
from typing import Any

import numpy as np

# numba-cuda 0.30 registers an overload of this name, which NumPy 2.5 removed.
vars(np).setdefault("row_stack", np.vstack)

# This makes `numba.cuda` numba-cuda's. Its .pth file does that only in a site folder, and not on PYTHONPATH.
import _numba_cuda_redirector  # noqa: F401
from numba import config, cuda
from numba.cuda import cgutils, compiler, dispatcher, types
from numba.cuda.cudadrv import libs, nvrtc
from numba.cuda.extending import intrinsic
from numba.cuda.np.numpy_support import from_dtype

__all__ = [
    "SIMULATED",
    "cgutils",
    "compiler",
    "cuda",
    "dispatcher",
    "from_dtype",
    "intrinsic",
    "libs",
    "nvrtc",
    "types",
]

SIMULATED = bool(config.ENABLE_CUDASIM)


def _let_simulator_ignore_tuning() -> None:
    """Make the simulator's `jit` ignore options such as `launch_bounds`, or kernel files would not import."""
    strict_jit = cuda.jit
    known = inspect.signature(strict_jit).parameters

    def jit(*args: Any, **options: Any) -> Any:
        return strict_jit(*args, **{name: value for name, value in options.items() if name in known})

    cuda.jit = jit


if SIMULATED:
    _let_simulator_ignore_tuning()
