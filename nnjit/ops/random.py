"""Random numbers that are a function of a seed and of the element's place, and so the same on every device.

An array's elements, in row-major order, are the outputs of a SplitMix64 generator. Its state only counts, so any
element can be computed alone. Its first state, the key, is a hash of the seed, a counter and a stream.
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Spec, Value
from nnjit.ops.checks import require_floats
from nnjit.support.options import fraction

GAMMA, MIX1, MIX2 = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
DROPOUT_BITS = 32


def random_bits(key: Any, place: Any) -> Any:
    """Output `place` of the generator that starts at `key`, all in uint64. Kernels compile this very function."""
    z = key + (place + np.uint64(1)) * GAMMA
    z = (z ^ (z >> np.uint64(30))) * MIX1
    z = (z ^ (z >> np.uint64(27))) * MIX2
    return z ^ (z >> np.uint64(31))


class Part(NamedTuple):
    """Where an array lies in a larger one, whose random numbers it is to get."""

    whole: tuple[int, ...]  # the larger one's shape
    corner: tuple[int, ...]

    def holds(self, shape: tuple[int, ...]) -> bool:
        axes = zip(self.corner, shape, self.whole, strict=False)
        return len(shape) == len(self.whole) and all(start + length <= end for start, length, end in axes)

    @property
    def first_place(self) -> int:
        return sum(index * math.prod(self.whole[axis + 1 :]) for axis, index in enumerate(self.corner))


@dataclass(frozen=True)
class Draw(Op):
    """An op of (x, seed, counter) that draws a number for each element of x."""

    stream: int
    part: Part | None = field(default=None, init=False)  # it belongs to one rank's step, and so not in files

    def for_part(self, part: Part) -> Self:
        op = copy.copy(self)
        object.__setattr__(op, "part", part)
        return op

    def part_for(self, shape: tuple[int, ...]) -> Part:
        return self.part or Part(shape, (0,) * len(shape))

    def infer(self, x: Spec, seed: Spec, counter: Spec) -> Spec:
        require_floats(x)
        if not seed == counter == Spec((), np.int64):
            raise ShapeError(f"expected a seed and a counter that are single integers, but got {seed} and {counter}")
        if not 0 <= self.stream < 2**63:
            raise ShapeError(f"expected a stream from 0 to 2**63 - 1, but got {self.stream}")
        if self.part and not self.part.holds(x.shape):
            raise ShapeError(f"an array of shape {x.shape} does not lie within {self.part}")
        return x

    def _integers(self, shape: tuple[int, ...], seed: np.ndarray, counter: np.ndarray, bits: int) -> np.ndarray:
        key = np.zeros(1, np.uint64)
        for part in seed, counter, self.stream:
            key = random_bits(key, np.reshape(part, 1).astype(np.uint64))
        whole, corner = self.part_for(shape)
        own = tuple(slice(start, start + length) for start, length in zip(corner, shape, strict=True))
        places = np.arange(math.prod(whole), dtype=np.uint64).reshape(whole)[own].reshape(-1)
        return (random_bits(key, places) >> np.uint64(64 - bits)).reshape(shape)


@dataclass(frozen=True)
class Dropout(Draw, saved_as="op.dropout"):
    """(x, seed, counter) -> x / (1 - p), with each element multiplied by zero instead with probability p."""

    p: float

    @property
    def threshold(self) -> int:
        """An element is dropped if its random bits are below this."""
        return round(self.p * 2**DROPOUT_BITS)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.p) if self.p < 1 else 0.0

    def infer(self, x: Spec, seed: Spec, counter: Spec) -> Spec:
        if not 0 <= self.p <= 1:
            raise ShapeError(f"expected a probability from 0 to 1, but got {self.p}")
        return super().infer(x, seed, counter)

    def reference(self, x: np.ndarray, seed: np.ndarray, counter: np.ndarray) -> np.ndarray:
        return x * np.where(self._integers(x.shape, seed, counter, DROPOUT_BITS) < self.threshold, 0, self.scale)

    def gradient(self, node: Node, cotangent: Value) -> list[Value | None]:
        return [self(cotangent, *node.inputs[1:]), None, None]


@dataclass(frozen=True)
class Uniform(Draw, saved_as="op.uniform"):
    """(x, seed, counter) -> multiples of 2**-bits in [0, 1). It takes only its shape and dtype from x."""

    bits: int

    def infer(self, x: Spec, seed: Spec, counter: Spec) -> Spec:
        result = super().infer(x, seed, counter)
        if not 1 <= self.bits <= np.finfo(x.dtype).nmant + 1:
            raise ShapeError(f"{x.dtype} cannot hold {self.bits} random bits")
        return result

    def reference(self, x: np.ndarray, seed: np.ndarray, counter: np.ndarray) -> np.ndarray:
        return self._integers(x.shape, seed, counter, self.bits) * 2.0**-self.bits

    def gradient(self, node: Node, cotangent: Value) -> list[Value | None]:
        return [None, None, None]


def dropout(x: Value, p: float, seed: Value, counter: Value, stream: int) -> Value:
    """Dropout whose mask is decided by (seed, counter, stream)."""
    return Dropout(stream, fraction("p", p))(x, seed, counter)
