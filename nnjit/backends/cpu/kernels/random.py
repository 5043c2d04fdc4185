"""Random numbers. A kernel takes rows of its array's memory, and each row's place in row-major order."""

from typing import Any, NamedTuple

import numpy as np

from nnjit.backends import layouts
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import select
from nnjit.backends.cpu.kernels.elementwise import CACHE_LINE
from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat, offsets, places
from nnjit.ops import random
from nnjit.ops.random import DROPOUT_BITS, Dropout, Uniform

NANOSECONDS_A_DRAW = 0.6

random_bits = njit(random.random_bits)


class Stream(NamedTuple):
    seed: np.ndarray
    counter: np.ndarray
    number: int
    row_places: np.ndarray
    place_step: int


@njit
def _key(stream: Stream) -> Any:
    key = random_bits(np.uint64(0), np.uint64(stream.seed[0]))
    return random_bits(random_bits(key, np.uint64(stream.counter[0])), np.uint64(stream.number))


@njit
def _draw(key: Any, place: int, bits: int) -> Any:
    return np.int64(random_bits(key, np.uint64(place)) >> np.uint64(64 - bits))


@njit
def _drop_row(key: Any, first: int, step: int, x: np.ndarray, y: np.ndarray, threshold: int, scale: float) -> None:
    """A function of its own, since LLVM 15 does not vectorise this loop inside another."""
    for i in range(len(y)):
        is_dropped = _draw(key, first + i * step, DROPOUT_BITS) < threshold
        y[i] = x[i] * select(is_dropped, x.dtype.type(0), scale)


@njit
def drop_rows(stream: Stream, x: np.ndarray, y: np.ndarray, threshold: int, scale: float) -> None:
    key = _key(stream)
    for row in range(len(y)):
        _drop_row(key, stream.row_places[row], stream.place_step, x[row], y[row], threshold, scale)


@njit
def draw_rows(stream: Stream, x: np.ndarray, y: np.ndarray, bits: int, unit: float) -> None:
    key = _key(stream)
    for row in range(len(y)):
        first, results = stream.row_places[row], y[row]
        for i in range(len(results)):
            results[i] = y.dtype.type(_draw(key, first + i * stream.place_step, bits)) * unit


def _launch(program: CpuProgram, call: Call, loop: Any, *settings: Any) -> None:
    within = call.op.part_for(call.output.shape)
    shape, [steps] = places(call.output, within.whole)
    x, y = (flat(array).reshape(-1, shape[-1]) for array in (call.inputs[0], call.output))
    seed, counter = map(flat, call.inputs[1:])
    row_places, cost = within.first_place + offsets(shape[:-1], steps[:-1]), NANOSECONDS_A_DRAW * y.size
    if len(y) > 1:
        parts = [(rows, slice(0, None)) for rows in program.split(len(y), cost)]
    else:
        parts = [(slice(0, 1), columns) for columns in program.split(y.size, cost, CACHE_LINE)]

    def stream(rows: slice, columns: slice) -> Stream:
        return Stream(seed, counter, call.op.stream, row_places[rows] + columns.start * steps[-1], steps[-1])

    program.launch_shards([(loop, stream(*part), x[part], y[part], *settings)] for part in parts)


@kernel(Dropout, "cpu", layouts=layouts.like_first)
def counted_dropout(program: CpuProgram, call: Call) -> None:
    _launch(program, call, drop_rows, call.op.threshold, call.output.dtype.type(call.op.scale))


@kernel(Uniform, "cpu", layouts=layouts.like_first)
def counted_uniform(program: CpuProgram, call: Call) -> None:
    _launch(program, call, draw_rows, call.op.bits, call.output.dtype.type(2.0**-call.op.bits))
