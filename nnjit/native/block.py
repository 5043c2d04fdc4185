"""A block: all that one caller of a net changes, in a piece of memory that compiled code can copy.

It starts with a head, which holds the address of each method's call. A call is a kernel's entry and its record, and
the first words of the record are the caller's arguments. Behind the head lie the programs' tables, arenas and
scratch. The weights lie elsewhere, and all copies share them.

Tables hold absolute addresses, which a copy must shift. To find them, everything is built twice: the words that
differ are the addresses of what a copy needs its own of.
"""

from __future__ import annotations

import array
import bisect
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nnjit.backends.cpu import open_device
from nnjit.backends.cpu.compile import bind, njit
from nnjit.backends.cpu.intrinsics import call, pause, word_at
from nnjit.backends.cpu.program import Launch
from nnjit.native.faults import FAULT_WORDS, raise_fault
from nnjit.native.memory import address_of, copy_bytes, set_word, try_lock, unlock

# The head's words. KEEPER is for `handle`, WEIGHTS and NET for `sync`, and DEPTH for an accumulator.
LOCK, SIZE, KEEPER, WEIGHTS, NET, DEPTH, FAULT = range(7)
METHODS = FAULT + FAULT_WORDS
HEAD_WORDS = 16
CLONE = 0  # every block's first method
ALIGNMENT = 128  # so that the blocks of two threads share no pair of cache lines


class Parts(NamedTuple):
    methods: Sequence[Launch]
    tables: Sequence[np.ndarray]  # the arrays that hold addresses
    reached: Any  # every array that those point into, in nested tuples and lists


class Block(NamedTuple):
    address: int
    memory: object  # what keeps the block alive
    shared: object  # and what keeps alive all that it points to

    @property
    def head(self) -> Any:
        return (ctypes.c_int64 * HEAD_WORDS).from_address(self.address)

    def invoke(self, method: int, *arguments: int) -> None:
        """Call a method from Python, without the GIL."""
        message = array.array("q", (0, self.address, method, len(arguments), 0, *arguments))
        start = message.buffer_info()[0]
        message[0] = start + 8
        _python_gate()(start)
        if message[1]:
            raise_fault(*message[1 : 1 + FAULT_WORDS])

    def copy(self) -> Block:
        memory = open_device().allocate(self.head[SIZE])
        self.invoke(CLONE, memory.ctypes.data)
        return Block(memory.ctypes.data, memory, self.shared)


@njit
def begin_call(block: int, method: int) -> int:
    """Take the block, so that threads which share one take turns. Gives the address for the arguments."""
    while not try_lock(block + 8 * LOCK):
        pause()
    return word_at(block + 8 * (METHODS + method)) + 8


@njit
def finish_call(block: int, record: int) -> tuple[int, int, int, int]:
    call(word_at(record - 8), (record,))
    at = block + 8 * FAULT
    fault = word_at(at), word_at(at + 8), word_at(at + 16), word_at(at + 24)
    set_word(at, 0)
    unlock(block + 8 * LOCK)
    return fault


@njit
def _answer(message: int) -> None:
    """A message is (block, method, count, 0, *arguments). The fault replaces its first four words."""
    block = word_at(message)
    record = begin_call(block, word_at(message + 8))
    copy_bytes(record, message + 8 * FAULT_WORDS, 8 * word_at(message + 16))
    for position, word in enumerate(finish_call(block, record)):
        set_word(message + 8 * position, word)


@functools.cache
def _python_gate() -> Callable[[int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(bind(_answer, 0)[0])


@njit
def _clone(target: int, head: np.ndarray, places: np.ndarray) -> None:
    """`places` has the offset of each word that points into the block."""
    source = address_of(head)
    copy_bytes(target, source, head[SIZE])
    for place in places:
        set_word(target + place, word_at(target + place) + target - source)
    set_word(target + 8 * LOCK, 0)
    set_word(target + 8 * KEEPER, 0)


def pack(build: Callable[[np.ndarray], Parts]) -> Block:
    """`build(head)` makes new parts each time, apart from those that copies are to share."""
    parts, twin = _with_head(build), _with_head(build)
    head, clone = parts.tables[:2]
    places = [
        table.ctypes.data + 8 * index
        for table, other in zip(parts.tables, twin.tables, strict=True)
        for index in np.flatnonzero(table.ravel("K") != other.ravel("K")).tolist()
    ]
    targets = [ctypes.c_int64.from_address(place).value for place in places]
    pieces = _Pieces([*parts.tables, *_arrays_in([parts.methods, parts.reached])])
    offsets = pieces.lay_out([head.ctypes.data, *places, *targets])

    shifted = np.array(offsets[1 : 1 + len(places)], np.int64)
    clone[:] = _call_of((_clone, 0, head, shifted))
    head[SIZE] = pieces.size
    memory = pieces.gathered()
    memory.view(np.int64)[shifted // 8] = memory.ctypes.data + np.array(offsets[1 + len(places) :])
    _python_gate()
    return Block(memory.ctypes.data, memory, (parts, shifted))


_NO_PLACES = np.zeros(1, np.int64)  # until they are known; the same in both builds, since copies share the list


def _with_head(build: Callable[[np.ndarray], Parts]) -> Parts:
    head = np.zeros(HEAD_WORDS, np.int64)
    parts = build(head)
    calls = [_call_of(launch) for launch in [(_clone, 0, head, _NO_PLACES), *parts.methods]]
    head[METHODS : METHODS + len(calls)] = [each.ctypes.data for each in calls]
    return parts._replace(tables=[head, *calls, *parts.tables])


def _call_of(launch: Launch) -> np.ndarray:
    entry, record = bind(*launch)
    return np.array([entry, *record], np.int64)


def _arrays_in(nested: Any) -> Iterator[np.ndarray]:
    if isinstance(nested, np.ndarray):
        yield nested
    elif isinstance(nested, tuple | list):
        for item in nested:
            yield from _arrays_in(item)


class _Pieces:
    """The allocations behind some arrays, of which those that are pointed into get a place in the block."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self.size = 0
        self._bounds = sorted({byte_bounds(self._owner(each)) for each in arrays})
        self._offsets: dict[tuple[int, int], int] = {}

    @staticmethod
    def _owner(view: np.ndarray) -> np.ndarray:
        while isinstance(view.base, np.ndarray):
            view = view.base
        return view

    def lay_out(self, addresses: Sequence[int]) -> list[int]:
        """The offset of each address in the block. The first one's is 0."""
        offsets = []
        for address in addresses:
            start, end = piece = self._bounds[bisect.bisect(self._bounds, address, key=lambda piece: piece[0]) - 1]
            assert start <= address <= end, "a table points outside the arrays of its program"
            if piece not in self._offsets:
                self._offsets[piece] = self.size + (start % ALIGNMENT if self._offsets else 0)
                self.size = -(-(self._offsets[piece] + end - start) // ALIGNMENT) * ALIGNMENT
            offsets.append(self._offsets[piece] + address - start)
        return offsets

    def gathered(self) -> np.ndarray:
        memory = open_device().allocate(self.size)
        for (start, end), offset in self._offsets.items():
            ctypes.memmove(memory.ctypes.data + offset, start, end - start)
        return memory
