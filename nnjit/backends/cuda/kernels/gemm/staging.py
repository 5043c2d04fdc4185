"""Loading one step of an operand: from global memory to registers, and later from there to a stage.

Each thread moves a *patch* of 2 x 4 elements, as two quads that run along the axis that is adjacent in memory.

A stage is four *bands*, each for four depths. A band is made of *levels*, which hold a word for each index of the
tile's outer axis. A word is one float, so that a band has four levels, or a pair of bf16s, so that it has two:

    stage[band * (levels * side + 8) + level * side + outer]

The 8 spare words make each band start 8 banks after the one before. That is what keeps the stores here, and the
loads in `inner`, free of bank conflicts.

The *entries* that locate a step's elements are in shared memory too, as a table of four rows. Each column is a quad of
indices: first those of an even step, then of an odd step, then of the tile's outer axis. Neighbouring threads so read
neighbouring entries, and the rows' pitch keeps the rest in different banks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32, int32, uint32

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.threads import inline
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array

PAIR, QUAD = 2, 4
BANDS = 4
STEP = BANDS * QUAD
SKEW = 8
ENTRY = 2  # words: an offset and a place
ZERO = float32(0)


class Operand(NamedTuple):
    """A matrix as the kernel takes it. Each axis is a table of (offset, place) entries, end to end.

    A *place* is a position (y, x) in an image, as two signed bit fields of one word. An element's place is the
    sum of its entries', and where that is outside the image the element is zero and is never read. This one test
    serves for a convolution's padding and for the ragged edges of tiles.
    """

    data: Array
    outer: Array
    depth: Array
    group_offset: int32
    last_place: int32  # the image's bottom right corner
    sign_bits: int32  # of the two fields
    along_depth: bool  # whether quads run along the depth axis, or the outer one
    in_quads: bool  # whether each quad is adjacent and aligned, and so can be read at once


class Loader(NamedTuple):
    """One thread's part in loading an operand."""

    operand: Operand
    side: int
    outer: uint32  # of its patch, within the tile
    depth: uint32  # of its patch, within a step
    entries: Array  # in shared memory
    patch: Array  # in registers


def threads_for(side: int) -> int:
    return side * STEP // (PAIR * QUAD)


def stage_words(side: int, levels: int) -> int:
    return BANDS * (levels * side + SKEW)


def entry_words(side: int) -> int:
    return QUAD * entry_pitch(side)


def entry_pitch(side: int) -> int:
    """In words. It is 8 more than a multiple of 16."""
    return ENTRY * ((2 * STEP + side) // QUAD + QUAD)


_entry_pitch = inline(entry_pitch)


@inline
def _entry_at(side: int, index: uint32) -> uint32:
    return uint32(uint32(index) % QUAD * _entry_pitch(side) + uint32(index) // QUAD * ENTRY)


@inline
def level_start(side: int, levels: int, level: int) -> int:
    """Where in a stage a level starts, counting on through the bands."""
    return level * side + level // levels * SKEW


@inline
def new_loader(operand: Operand, side: int, origin: uint32, entries: Array, patch: Array) -> Loader:
    """For a tile that starts at `origin` on the outer axis. Neighbours in a warp get neighbouring quads."""
    thread = uint32(cuda.threadIdx.x)
    # The block has a thread for each word of the tile's entries. The offsets take in that of the block's group.
    shift = cuda.blockIdx.z * operand.group_offset if thread % ENTRY == 0 else 0
    word = operand.outer[uint32(ENTRY * origin + thread)] + shift
    entries[uint32(_entry_at(side, 2 * STEP + thread // ENTRY) + thread % ENTRY)] = word
    if operand.along_depth:
        outer, depth = thread // BANDS * PAIR, thread % BANDS * QUAD
    else:
        outer, depth = thread % (side // QUAD) * QUAD, thread // (side // QUAD) * PAIR
    return Loader(operand, side, uint32(outer), uint32(depth), entries, patch)


@inline
def look_up(loader: Loader, step: uint32) -> int32:
    """Begin to read this thread's word of a step's entries. Nothing waits for it until `share`."""
    return loader.operand.depth[uint32(step * STEP * ENTRY + uint32(cuda.threadIdx.x) % (STEP * ENTRY))]


@inline
def _step_shift(step: uint32) -> uint32:
    return uint32(step % 2 * STEP // QUAD * ENTRY)


@inline
def share(loader: Loader, step: uint32, word: int32) -> None:
    """Put this thread's word of a step's entries in shared memory. A barrier must come before the step's `fetch`."""
    thread = uint32(cuda.threadIdx.x)
    if thread < STEP * ENTRY:
        loader.entries[uint32(_entry_at(loader.side, thread // ENTRY) + thread % ENTRY + _step_shift(step))] = word


@inline
def locate(operand: Operand, first: tuple[int32, int32], second: tuple[int32, int32]) -> tuple[uint32, bool]:
    """Of the element that two entries name: its index, and whether it is in the image."""
    index, place = uint32(first[0] + second[0]), first[1] + second[1]
    return index, int32((place | (operand.last_place - place)) & operand.sign_bits) == 0


@inline
def fetch(loader: Loader, step: uint32) -> None:
    """Begin to read this thread's patch. Nothing waits for it until `stash`."""
    operand, patch, side, pitch = loader.operand, loader.patch, loader.side, _entry_pitch(loader.side)
    outer, depth = _entry_at(side, 2 * STEP + loader.outer), uint32(_entry_at(side, loader.depth) + _step_shift(step))
    along = ptx.onward(loader.entries, depth if operand.along_depth else outer)
    across = ptx.onward(loader.entries, outer if operand.along_depth else depth)
    if operand.in_quads:
        for q in range(PAIR):
            index, inside = locate(operand, ptx.load2(across, pitch * q), ptx.load2(along, 0))
            quad = ptx.load4(operand.data, index) if inside else (ZERO, ZERO, ZERO, ZERO)
            patch[q, 0], patch[q, 1], patch[q, 2], patch[q, 3] = quad
    else:
        for q in range(PAIR):
            for i in range(QUAD):
                index, inside = locate(operand, ptx.load2(across, pitch * q), ptx.load2(along, pitch * i))
                patch[q, i] = operand.data[index] if inside else ZERO


@inline
def stash(loader: Loader, stage: Array, levels: int, to_words: Callable[[float32, float32], Any]) -> None:
    """`to_words` takes the values at two adjacent depths, and gives their words: one for each level that they fill."""
    side, patch, words = loader.side, loader.patch, levels // PAIR
    own = ptx.onward(stage, uint32(level_start(side, levels, loader.depth // PAIR * words) + loader.outer))
    if loader.operand.along_depth:
        for pair in range(QUAD // PAIR):
            depth = pair * PAIR
            a, b = to_words(patch[0, depth], patch[0, depth + 1]), to_words(patch[1, depth], patch[1, depth + 1])
            for word in range(words):
                ptx.store2(own, (pair * words + word) * side, (a[word], b[word]))
    else:
        a, b = to_words(patch[0, 0], patch[1, 0]), to_words(patch[0, 1], patch[1, 1])
        c, d = to_words(patch[0, 2], patch[1, 2]), to_words(patch[0, 3], patch[1, 3])
        for word in range(words):
            ptx.store4(own, word * side, (a[word], b[word], c[word], d[word]))
