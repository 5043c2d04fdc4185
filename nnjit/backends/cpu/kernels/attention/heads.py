"""What the attention kernels are told of their operands, and which keys a query sees."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import lanes
from nnjit.backends.cpu.kernels.gemm_shards import NANOSECONDS_A_VECTOR_STEP
from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.layouts import Layouts, natural
from nnjit.backends.strides import flat, offsets, steps
from nnjit.graph import Layout, Spec
from nnjit.ops.attention import Attending, Attention, Operands


class Heads(NamedTuple):
    """An array of (batch, heads, rows, width), as a matrix for each of the query's heads in the whole batch."""

    data: np.ndarray
    starts: np.ndarray
    step: int  # between rows
    rows: int
    width: int


class Problem(NamedTuple):
    """The op's operands and settings. An operand that it lacks has no data."""

    query: Heads
    key: Heads
    value: Heads
    mask: Heads
    key_length: Heads
    seeds: Heads
    group: int  # how many heads in a row share their keys and values
    causal: bool
    scale: Any
    threshold: int
    kept_scale: Any


def heads_of(array: np.ndarray, query: np.ndarray) -> Heads:
    """An array with fewer than four axes has lengths of 1 after them."""
    array = array.reshape(*array.shape, *[1] * (4 - array.ndim))
    starts = offsets(array.shape[:2], steps(array)[:2]).reshape(array.shape[:2])
    starts = np.broadcast_to(starts.repeat(query.shape[1] // array.shape[1], 1), query.shape[:2])
    return Heads(flat(array), starts.flatten(), steps(array)[2] * (array.shape[2] > 1), *array.shape[2:])


def problem_of(op: Attending, x: Operands[np.ndarray]) -> Problem:
    dtype = x.query.dtype

    def heads(array: np.ndarray | None, kind: DTypeLike = dtype) -> Heads:
        return Heads(np.empty(0, kind), np.empty(0, np.int64), 0, 0, 0) if array is None else heads_of(array, x.query)

    return Problem(
        heads(x.query),
        heads(x.key),
        heads(x.value),
        heads(x.mask),
        heads(x.key_length, np.int64),
        heads(x.seeds, np.int64),
        group=x.query.shape[1] // x.key.shape[1],
        causal=op.causal,
        scale=dtype.type(op.scale),
        threshold=op.threshold,
        kept_scale=dtype.type(op.kept_scale),
    )


def shares(program: CpuProgram, p: Problem, products: int) -> list[slice]:
    """Each thread's heads. Those that share keys stay together, since they add to one gradient."""
    heads, vectors = len(p.query.starts), -(-p.query.width // lanes(p.query.data.dtype))
    cost = NANOSECONDS_A_VECTOR_STEP * products * heads * p.query.rows * p.key.rows * vectors
    return program.split(heads, cost, p.group)


def features_last(op: Attending, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    """Rows and heads may lie in any order, so splitting into heads copies nothing. Results lie as inputs do."""
    wanted = [layout if layout[-1] == 3 else natural(len(layout)) for layout in given]
    return wanted, wanted[:1] if isinstance(op, Attention) else wanted[1:4]


class Reach(NamedTuple):
    """Query i of a head sees the keys below both `keys` and `i + ahead`."""

    keys: int
    ahead: int
    scale: Any


@njit
def reach_of(p: Problem, head: int) -> Reach:
    keys, ahead = p.key.rows, 1
    if len(p.key_length.data):
        keys = p.key_length.data[p.key_length.starts[head]]
        if not 0 <= keys <= p.key.rows:
            return Reach(p.key.rows, p.key.rows, p.key.data.dtype.type(np.nan))
        ahead = keys - p.query.rows + 1
    if len(p.mask.data) and p.mask.step == 0:  # padding at the end costs nothing
        while keys and p.mask.data[p.mask.starts[head] + keys - 1] == -np.inf:
            keys -= 1
    return Reach(keys, ahead if p.causal else keys, p.scale)
