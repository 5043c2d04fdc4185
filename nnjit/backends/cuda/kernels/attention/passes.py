"""The kernels. A grid has a block for each tile of rows, of each head, of each sample.

A softmax is built up as the keys go by: each query keeps its highest score so far, the *top*, and sums of exponentials
taken from that, which shrink whenever it rises.
"""

import functools
from typing import NamedTuple

from numpy import float32, int32

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.kernels.attention.scores import (
    HIDDEN,
    Rules,
    Sight,
    Square,
    drop,
    exists,
    kept_weights,
    keys_to_visit,
    sight_of,
    to_scores,
)
from nnjit.backends.cuda.kernels.attention.tiles import (
    OWN,
    THREADS,
    TILE,
    Heads,
    across_row,
    add_product,
    dot_rows,
    load,
    own_column,
    own_row,
    store,
    tile_words,
)
from nnjit.backends.cuda.kernels.gemm.splits import clear
from nnjit.backends.cuda.kernels.gemm.staging import QUAD, ZERO
from nnjit.backends.cuda.kernels.grid import split, unravel3
from nnjit.backends.cuda.kernels.scalar import exp
from nnjit.backends.cuda.threads import inline
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array

ONE = float32(1)
FORWARD_TILES, BACKWARD_TILES = 3, 4  # in shared memory, where a square follows them
TOP, SHARE, MEAN = range(3)  # a query's statistics: its top, 1 / its total, and the weighted mean of its dweights


class Inputs(NamedTuple):
    query: Heads
    key: Heads
    value: Heads
    rules: Rules


@inline
def _larger(a: float32, b: float32) -> float32:
    return max(a, b)


@inline
def _sum(a: float32, b: float32) -> float32:
    return a + b


@inline
def _my_tile(rows: Heads) -> tuple[int32, int32, int32]:
    """This block's sample, head and first row."""
    samples, heads, count, _ = rows.shape
    sample, head, tile = unravel3(cuda.blockIdx.x, (samples, heads, (count + TILE - 1) // TILE))
    return int32(sample), int32(head), int32(tile * TILE)


@inline
def _sight(x: Inputs, sample: int, head: int) -> Sight:
    return sight_of(x.rules, sample, head, x.query.shape[2], x.key.shape[2])


@inline
def _load_keys(keys: Array, values: Array, bands: int, x: Inputs, sight: Sight, first: int) -> None:
    key_head, end = split(sight.head * x.key.shape[1], x.query.shape[1])[0], sight.read
    cuda.syncthreads()
    load(keys, bands, x.key, sight.sample, key_head, first, end)
    load(values, bands, x.value, sight.sample, key_head, first, end)
    cuda.syncthreads()


@inline
def _base(top: float32) -> float32:
    return ZERO if top == HIDDEN else top


@inline
def _exponentiate(square: Square, products: Array, tops: Array, shrinks: Array) -> None:
    """Turn products into exponentials. `shrinks` gets each query's factor for what it has summed so far."""
    to_scores(square, products)
    for i in range(OWN):
        top = across_row(max(tops[i], products[i, 0], products[i, 1], products[i, 2], products[i, 3]), _larger)
        tops[i], shrinks[i] = top, exp(tops[i] - _base(top))
    for i in range(OWN):
        for j in range(OWN):
            products[i, j] = exp(products[i, j] - _base(tops[i]))


@inline
def _share(own_total: float32) -> float32:
    total = across_row(own_total, _sum)
    return ONE if total == ZERO else ONE / total


@inline
def _differentiate(square: Square, weights: Array, dweights: Array, statistics: Array) -> None:
    """Products become weights after dropout, and the gradients of those become the gradients of the scores."""
    kept = kept_weights(square)
    to_scores(square, weights)
    drop(square, kept, dweights)
    for i in range(OWN):
        for j in range(OWN):
            weights[i, j] = exp(weights[i, j] - statistics[TOP, i]) * statistics[SHARE, i]
            dweights[i, j] = weights[i, j] * (dweights[i, j] - statistics[MEAN, i]) if exists(square, i, j) else ZERO
    drop(square, kept, weights)


@inline
def _square(sight: Sight, query: int, key: int) -> Square:
    return Square(sight, int32(query), int32(key))


@functools.cache
def forward_kernel(bands: int) -> Kernel:
    words = tile_words(bands)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def attend(x: Inputs, output: Heads) -> None:
        queries = cuda.shared.array(0, float32, alignment=16)
        keys, values, exchange = (
            ptx.onward(queries, words),
            ptx.onward(queries, 2 * words),
            ptx.onward(queries, 3 * words),
        )
        weights, sums = cuda.local.array((OWN, OWN), float32), cuda.local.array((bands, OWN, QUAD), float32)
        tops, totals, shrinks = (
            cuda.local.array(OWN, float32),
            cuda.local.array(OWN, float32),
            cuda.local.array(OWN, float32),
        )
        sample, head, first = _my_tile(x.query)
        sight = _sight(x, sample, head)
        load(queries, bands, x.query, sample, head, first, sight.queries)
        clear(sums)
        for i in range(OWN):
            tops[i], totals[i] = HIDDEN, ZERO
        for first_key in range(0, keys_to_visit(sight, first), TILE):
            _load_keys(keys, values, bands, x, sight, first_key)
            dot_rows(queries, keys, bands, weights)
            square = _square(sight, first + own_row(0), first_key + own_column(0))
            _exponentiate(square, weights, tops, shrinks)
            for i in range(OWN):
                totals[i] *= shrinks[i]
                for j in range(OWN):
                    totals[i] += weights[i, j]
                    for band in range(bands):
                        sums[band, i, j] *= shrinks[i]
            drop(square, kept_weights(square), weights)
            add_product(weights, values, exchange, sums)
        for i in range(OWN):
            totals[i] = _share(totals[i])
        store(sums, totals, output, sample, head, first)

    return attend


@functools.cache
def query_gradient_kernel(bands: int) -> Kernel:
    words = tile_words(bands)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def attend_back_to_queries(x: Inputs, cotangent: Heads, statistics: Array, dquery: Heads) -> None:
        """A first pass over the keys finds the `statistics` (batch, heads, queries, 3), for both backward kernels."""
        queries = cuda.shared.array(0, float32, alignment=16)
        keys, values = ptx.onward(queries, words), ptx.onward(queries, 2 * words)
        cotangents, exchange = ptx.onward(queries, 3 * words), ptx.onward(queries, 4 * words)
        weights, dweights = cuda.local.array((OWN, OWN), float32), cuda.local.array((OWN, OWN), float32)
        own, shrinks = cuda.local.array((3, OWN), float32), cuda.local.array(OWN, float32)
        sums = cuda.local.array((bands, OWN, QUAD), float32)
        sample, head, first = _my_tile(x.query)
        sight = _sight(x, sample, head)
        load(queries, bands, x.query, sample, head, first, sight.queries)
        load(cotangents, bands, cotangent, sample, head, first, sight.queries)
        for i in range(OWN):
            own[TOP, i], own[SHARE, i], own[MEAN, i] = HIDDEN, ZERO, ZERO
        for first_key in range(0, keys_to_visit(sight, first), TILE):
            _load_keys(keys, values, bands, x, sight, first_key)
            dot_rows(queries, keys, bands, weights)
            dot_rows(cotangents, values, bands, dweights)
            square = _square(sight, first + own_row(0), first_key + own_column(0))
            _exponentiate(square, weights, own[TOP], shrinks)
            drop(square, kept_weights(square), dweights)
            for i in range(OWN):
                own[SHARE, i], own[MEAN, i] = own[SHARE, i] * shrinks[i], own[MEAN, i] * shrinks[i]
                for j in range(OWN):
                    own[SHARE, i] += weights[i, j]
                    own[MEAN, i] += weights[i, j] * dweights[i, j]
        for i in range(OWN):
            own[TOP, i], own[SHARE, i] = _base(own[TOP, i]), _share(own[SHARE, i])
            own[MEAN, i] = across_row(own[MEAN, i], _sum) * own[SHARE, i]
            if first + own_row(i) < sight.queries and own_column(0) == 0:
                for kind in range(3):
                    statistics[sample, head, first + own_row(i), kind] = own[kind, i]

        clear(sums)
        for first_key in range(0, keys_to_visit(sight, first), TILE):
            _load_keys(keys, values, bands, x, sight, first_key)
            dot_rows(queries, keys, bands, weights)
            dot_rows(cotangents, values, bands, dweights)
            _differentiate(_square(sight, first + own_row(0), first_key + own_column(0)), weights, dweights, own)
            add_product(dweights, keys, exchange, sums)
        scale = x.rules.scale
        store(sums, (scale, scale, scale, scale), dquery, sample, head, first)

    return attend_back_to_queries


@functools.cache
def key_gradient_kernel(bands: int) -> Kernel:
    words = tile_words(bands)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def attend_back_to_keys(x: Inputs, cotangent: Heads, statistics: Array, dkey: Heads, dvalue: Heads) -> None:
        """Here a square's rows are keys, and its columns are queries."""
        queries = cuda.shared.array(0, float32, alignment=16)
        keys, values = ptx.onward(queries, words), ptx.onward(queries, 2 * words)
        cotangents, exchange = ptx.onward(queries, 3 * words), ptx.onward(queries, 4 * words)
        weights, dweights = cuda.local.array((OWN, OWN), float32), cuda.local.array((OWN, OWN), float32)
        key_sums, value_sums = (
            cuda.local.array((bands, OWN, QUAD), float32),
            cuda.local.array((bands, OWN, QUAD), float32),
        )
        own = cuda.local.array((3, OWN), float32)
        sample, key_head, first = _my_tile(x.key)
        served = split(x.query.shape[1], x.key.shape[1])[0]
        _load_keys(keys, values, bands, x, _sight(x, sample, key_head * served), first)
        clear(key_sums)
        clear(value_sums)
        for head in range(key_head * served, (key_head + 1) * served):
            sight = _sight(x, sample, head)
            for first_query in range(0, sight.queries, TILE):
                if first >= keys_to_visit(sight, first_query):
                    continue
                cuda.syncthreads()
                load(queries, bands, x.query, sample, head, first_query, sight.queries)
                load(cotangents, bands, cotangent, sample, head, first_query, sight.queries)
                cuda.syncthreads()
                dot_rows(keys, queries, bands, weights)
                dot_rows(values, cotangents, bands, dweights)
                for j in range(OWN):
                    for kind in range(3):
                        own[kind, j] = statistics[
                            sample, head, min(first_query + own_column(j), sight.queries - 1), kind
                        ]
                _differentiate(
                    _square(sight, first_query + own_column(0), first + own_row(0)), weights.T, dweights.T, own
                )
                add_product(weights, cotangents, exchange, value_sums)
                add_product(dweights, queries, exchange, key_sums)
        scale = x.rules.scale
        store(key_sums, (scale, scale, scale, scale), dkey, sample, key_head, first)
        store(value_sums, (ONE, ONE, ONE, ONE), dvalue, sample, key_head, first)

    return attend_back_to_keys
