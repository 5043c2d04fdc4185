"""Random numbers, with a thread for each. It finds its element's place in row-major order from a table of loops."""

from typing import Any, NamedTuple

import numpy as np

from nnjit.backends import layouts
from nnjit.backends.cuda.kernels.grid import launch_over, split
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import device_function, my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat, places
from nnjit.ops import random
from nnjit.ops.random import DROPOUT_BITS, Dropout, Uniform

random_bits = device_function(random.random_bits)


class Stream(NamedTuple):
    seed: Array
    counter: Array
    number: int
    inner_loops: Array  # innermost first: (length, step between places)
    outer_step: int
    first_place: int


def _stream(program: CudaProgram, call: Call) -> Stream:
    within = call.op.part_for(call.output.shape)
    shape, [steps] = places(call.output, within.whole)
    loops = np.array([shape, steps], np.int64).T
    seed, counter = map(flat, call.inputs[1:])
    return Stream(seed, counter, call.op.stream, program.constant(loops[:0:-1]), steps[0], within.first_place)


@device_function
def key_of(stream: Stream) -> Any:
    key = random_bits(np.uint64(0), np.uint64(stream.seed[0]))
    return random_bits(random_bits(key, np.uint64(stream.counter[0])), np.uint64(stream.number))


@device_function
def draw(stream: Stream, key: Any, index: int, bits: int) -> Any:
    place = stream.first_place
    for loop in range(stream.inner_loops.shape[0]):
        if index == 0:  # keeps the loop from being unrolled, which would cost registers
            break
        index, position = split(index, stream.inner_loops[loop, 0])
        place += position * stream.inner_loops[loop, 1]
    return np.int64(random_bits(key, np.uint64(place + index * stream.outer_step)) >> np.uint64(64 - bits))


@cuda.jit
def drop(stream: Stream, x: Array, y: Array, threshold: int, scale: float) -> None:
    key = key_of(stream)
    for index in my_share(y.size):
        y[index] = x[index] * (x.dtype.type(0) if draw(stream, key, index, DROPOUT_BITS) < threshold else scale)


@kernel(Dropout, "cuda", layouts=layouts.like_first)
def portable_dropout(program: CudaProgram, call: Call) -> None:
    op, x, y = call.op, flat(call.inputs[0]), flat(call.output)
    launch_over(program, drop, y.size, _stream(program, call), x, y, op.threshold, y.dtype.type(op.scale))


@cuda.jit
def draw_fractions(stream: Stream, y: Array, bits: int, unit: float) -> None:
    key = key_of(stream)
    for index in my_share(y.size):
        y[index] = y.dtype.type(draw(stream, key, index, bits)) * unit


@kernel(Uniform, "cuda", layouts=layouts.like_first)
def portable_uniform(program: CudaProgram, call: Call) -> None:
    bits, y = call.op.bits, flat(call.output)
    launch_over(program, draw_fractions, y.size, _stream(program, call), y, bits, y.dtype.type(2.0**-bits))
