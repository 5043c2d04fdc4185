"""From the products of queries and keys to scores: the masks, and dropout. `ops/attention.py` defines them."""

import math
from typing import Any, NamedTuple

from numpy import bool_, float32, int32, uint32

from nnjit.backends.cuda.kernels.attention.tiles import ACROSS, OWN, TILE, Heads, row_start
from nnjit.backends.cuda.kernels.gemm.staging import ZERO
from nnjit.backends.cuda.threads import inline
from nnjit.backends.device import Array
from nnjit.ops.attention import dropout_bits

HIDDEN, NAN = float32(-math.inf), float32(math.nan)
WEIGHTS = OWN * OWN  # of a thread

_dropout_bits = inline(dropout_bits)


class Rules(NamedTuple):
    """The op's settings, and its optional operands, each empty if it is not given."""

    scale: float32
    causal: bool
    threshold: int
    kept_scale: float32
    mask: Heads  # with steps of 0 where it broadcasts
    key_length: Array
    seeds: Array


class Sight(NamedTuple):
    """What the queries of one head of one sample see."""

    rules: Rules
    sample: int32
    head: int32
    queries: int32
    keys: int32
    read: int32  # how many keys
    lead: int32  # query i sees the keys up to i + lead
    hidden: float32  # the score of a key that is not seen: NaN, if the key length is out of range


class Square(NamedTuple):
    """A thread's part of a tile of scores: `[i, j]` is for the i-th of its queries and the j-th of its keys."""

    sight: Sight
    query: int32  # the first
    key: int32


@inline
def sight_of(rules: Rules, sample: int32, head: int32, queries: int32, keys: int32) -> Sight:
    lengths = rules.key_length
    length = lengths[min(sample, lengths.size - 1)] if lengths.size else keys
    read, hidden = (length, HIDDEN) if 0 <= length <= keys else (0, NAN)
    lead = keys if not rules.causal else read - queries if lengths.size else 0
    return Sight(rules, int32(sample), int32(head), queries, keys, int32(read), int32(lead), hidden)


@inline
def keys_to_visit(sight: Sight, first_query: int32) -> Any:
    """For a tile of queries. It is at least one, so that what is not finite spreads even where nothing is seen."""
    return max(min(sight.read, first_query + TILE + sight.lead), 1) if sight.hidden == HIDDEN else sight.keys


@inline
def exists(square: Square, i: int, j: int) -> bool_:
    sight, query, key = square
    return (i * ACROSS < int32(sight.queries - query)) & (j * ACROSS < int32(sight.keys - key))


@inline
def to_scores(square: Square, products: Array) -> None:
    sight, query, key = square
    mask = sight.rules.mask
    for i in range(OWN):
        for j in range(OWN):
            products[i, j] *= sight.rules.scale
    if mask.data.size:
        for i in range(OWN):
            start = row_start(mask, sight.sample, sight.head, query + i * ACROSS)
            for j in range(OWN):
                products[i, j] += mask.data[uint32(start + key + j * ACROSS)] if exists(square, i, j) else ZERO
    for i in range(OWN):
        seen = int32(min(sight.read, int32(query + i * ACROSS + sight.lead + 1)) - key)
        for j in range(OWN):
            score = products[i, j] if j * ACROSS < seen else sight.hidden
            products[i, j] = score if exists(square, i, j) else HIDDEN


@inline
def kept_weights(square: Square) -> uint32:
    """A bit for each weight, set unless dropout takes it."""
    (sight, query, key), rules = square, square.sight.rules
    kept = uint32(2**WEIGHTS - 1)
    for bit in range(WEIGHTS if rules.seeds.size else 0):
        seed = rules.seeds[sight.sample, sight.head, min(query + bit // OWN * ACROSS, sight.queries - 1)]
        kept = uint32(kept - ((_dropout_bits(seed, key + bit % OWN * ACROSS) < rules.threshold) << bit))
    return kept


@inline
def drop(square: Square, kept: uint32, values: Array) -> None:
    """Apply dropout, and put zeros outside the matrix of scores."""
    for i in range(OWN):
        for j in range(OWN):
            factor = square.sight.rules.kept_scale if kept >> (i * OWN + j) & 1 else ZERO
            values[i, j] = values[i, j] * factor if exists(square, i, j) else ZERO
