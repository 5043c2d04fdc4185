"""What this processor's vector unit looks like."""

import os
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np
from numba import config
from numba.core.codegen import get_host_cpu_features

from nnjit.errors import DeviceError


class VectorUnit(NamedTuple):
    name: str
    register_bytes: int
    tile_rows: tuple[int, ...]  # of the register tiles that are 1, 2, ... vectors wide
    has_masks: bool = False  # whether a partial load or store is as fast as a whole one


# A tile's accumulators, one row of the right operand and one broadcast must fit in the registers.
VECTOR_UNITS = {
    "avx512": VectorUnit("AVX-512", 64, (8, 8, 8, 6), has_masks=True),
    "avx2": VectorUnit("AVX2", 32, (8, 6)),
    "neon": VectorUnit("NEON", 16, (8, 8, 8, 6)),
    "generic": VectorUnit("128-bit vectors", 16, (8, 4)),
}

TRIPLE = llvm.get_process_triple()
IS_X86, IS_ARM = TRIPLE.startswith("x86"), TRIPLE.startswith(("aarch64", "arm64"))
CPU_NAME = llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def _vector_unit() -> VectorUnit:
    """NNJIT_SIMD overrides the choice. Every choice is correct on every processor, since LLVM adapts it."""
    features = CPU_FEATURES.split(",")
    found = "avx512" if "+avx512f" in features else "avx2" if "+avx" in features else "generic"
    name = os.environ.get("NNJIT_SIMD") or ("neon" if IS_ARM else found)
    if name not in VECTOR_UNITS:
        raise DeviceError(f"NNJIT_SIMD must be one of {', '.join(VECTOR_UNITS)}, but it is {name!r}.")
    return VECTOR_UNITS[name]


VECTOR_UNIT = _vector_unit()
REGISTER_BYTES = VECTOR_UNIT.register_bytes
HAS_BF16 = "+avx512bf16" in CPU_FEATURES.split(",") and REGISTER_BYTES == 64


def lanes(dtype: np.dtype) -> int:
    return REGISTER_BYTES // dtype.itemsize
