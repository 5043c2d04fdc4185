"""Copying an operand out in the order in which `packed_product` reads it, rounded as its precision asks.

A *strip* is 64 indices of the outer axis, and a *slice* is 8 words of depth for each of them. A packed operand is
(tiles, slices, strips of a tile, words of a slice), so all that a block needs for a step lies together.
"""

import functools

import numpy as np
from numpy import float32, int32, uint32

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.kernels.gemm.inner import LANES_ACROSS, LANES_DOWN, arithmetic_for
from nnjit.backends.cuda.kernels.gemm.staging import (
    BANDS,
    PAIR,
    QUAD,
    SKEW,
    Operand,
    entry_words,
    fetch,
    look_up,
    new_loader,
    share,
    stage_words,
    stash,
    threads_for,
)
from nnjit.backends.cuda.threads import inline
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array

STRIP, SLICE_LEVELS = 64, 8
SLICE = STRIP * SLICE_LEVELS
THREADS = threads_for(STRIP)  # one for each quad of a slice


def slices_in_a_step(precision: str) -> int:
    return BANDS * arithmetic_for(STRIP, precision).levels // SLICE_LEVELS


def word_order(precision: str, is_left: bool) -> np.ndarray:
    """For each packed word of a step, where it lies in a stage.

    On tensor cores a quad is a lane's whole fragment: two adjacent indices, by two adjacent levels. In float32 it
    holds four of a lane's rows or columns at one level.
    """
    slices = slices_in_a_step(precision)
    if precision != "full":
        slice_, quad, g, t, slow, fast = np.indices((slices, QUAD, LANES_DOWN, LANES_ACROSS, PAIR, PAIR))
        across, deeper = (fast, slow) if is_left else (slow, fast)
        outer, level = (quad * LANES_DOWN + g) * PAIR + across, slice_ * SLICE_LEVELS + t * PAIR + deeper
    elif is_left:
        level, half, g, slow, fast = np.indices((slices * SLICE_LEVELS, 2, LANES_DOWN, PAIR, PAIR))
        outer = ((half * 2 + slow) * LANES_DOWN + g) * PAIR + fast
    else:
        level, outer = np.indices((slices * SLICE_LEVELS, STRIP))
    return np.ravel(level * STRIP + level // (slices * SLICE_LEVELS // BANDS) * SKEW + outer).astype(np.uint32)


@inline
def _as_tf32(first: float32, second: float32) -> tuple[uint32, uint32]:
    return ptx.to_tf32(first), ptx.to_tf32(second)


@functools.cache
def pack_kernel(precision: str) -> Kernel:
    """Its grid is (steps, strips), and `spans` has each tile's first step and number of steps."""
    word, levels, to_words, _ = arithmetic_for(STRIP, precision)
    word, to_words = (uint32, _as_tf32) if precision == "tf32" else (word, to_words)
    stage_length, entries_length, slices = stage_words(STRIP, levels), entry_words(STRIP), slices_in_a_step(precision)

    @cuda.jit
    def pack(operand: Operand, spans: Array, order: Array, packed: Array) -> None:
        stage = cuda.shared.array(stage_length, word, alignment=16)
        entries = cuda.shared.array(entries_length, int32, alignment=16)
        step, origin = uint32(cuda.blockIdx.x), uint32(cuda.blockIdx.y * STRIP)
        tile, strip = divmod(uint32(cuda.blockIdx.y), uint32(packed.shape[2]))
        if step >= spans[tile, 1]:
            return
        source_step = uint32(spans[tile, 0] + step)
        loader = new_loader(operand, STRIP, origin, entries, cuda.local.array((PAIR, QUAD), float32))
        share(loader, source_step, look_up(loader, source_step))
        cuda.syncthreads()
        fetch(loader, source_step)
        stash(loader, stage, levels, to_words)
        cuda.syncthreads()
        own = cuda.threadIdx.x * QUAD
        for i in range(slices):
            a, b, c, d = ptx.load4(order, i * SLICE + own)
            ptx.store4(packed[tile, step * slices + i, strip], own, (stage[a], stage[b], stage[c], stage[d]))

    return pack
