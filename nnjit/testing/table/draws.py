"""Cases for ops that draw random numbers."""

from typing import Any

import numpy as np

from nnjit.ops import (
    random,
)
from nnjit.testing.maker import Case, Maker
from nnjit.testing.table.rows import row


def _draw(make: Maker) -> tuple[Any, ...]:
    """A stream, and the inputs of an op that draws random numbers."""
    seed, counter = make.random.integers(-(2**63), 2**63, 2)
    shape = make.choice(make.shape(9), (make.size(300), make.size(200)))
    return make.size(99, least=0), [make.floats(*shape), np.array(seed), np.array(counter)]


def _maybe_for_part(make: Maker, op: random.Draw, arrays: list[np.ndarray]) -> Case:
    shape = arrays[0].shape
    if make.choice(False, True):
        corner = tuple(make.size(2, least=0) for _ in shape)
        op = op.for_part(random.Part(tuple(n + start + 1 for n, start in zip(shape, corner, strict=True)), corner))
    return Case(op, arrays)


@row(random.Dropout)
def _(make: Maker) -> Case:
    stream, arrays = _draw(make)
    return _maybe_for_part(make, random.Dropout(stream, make.choice(0.5, 0.1, 0.0, 1.0)), arrays)


@row(random.Uniform)
def _(make: Maker) -> Case:
    stream, arrays = _draw(make)
    return _maybe_for_part(make, random.Uniform(stream, np.finfo(make.dtype).nmant + 1), arrays)
