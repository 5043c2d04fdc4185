"""Symbolic sizes compute what integers do."""

import itertools
import operator
import pickle
import random

import numpy as np
import pytest

from nnjit import ShapeError
from nnjit.backends.reference import interpret
from nnjit.graph import BATCH, Graph, Spec, placeholder
from nnjit.graph.size import bounds, substituted, symbol

N, M = symbol("n1"), symbol("n2")
OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, np.minimum, np.maximum]


def random_expression(rng, depth):
    """A function of two lengths."""
    if not depth:
        leaf = rng.choice([0, 1, 0, None])
        number = rng.choice([-3, -1, 1, 2, 3, 4, 6])
        return lambda *lengths: number if leaf is None else lengths[leaf]
    combine, left = rng.choice(OPERATORS), random_expression(rng, depth - 1)
    if combine in (operator.floordiv, operator.mod):
        divisor = rng.choice([-2, 2, 2, 3, 4, 6, None])
        return lambda n, m: combine(left(n, m), m + 1 if divisor is None else divisor)
    right = random_expression(rng, rng.randrange(depth))
    return lambda n, m: combine(left(n, m), right(n, m))


def test_an_expression_has_the_value_of_its_arithmetic_and_lies_within_its_bounds():
    rng = random.Random(0)
    for _ in range(400):
        expression = random_expression(rng, 4)
        size = expression(N, M)
        low, high = bounds(size)
        for n, m in (1, 1), (2, 7), (5, 1), (12, 3), (31, 32):
            assert low <= substituted(size, {"n1": n, "n2": m}) == expression(n, m) <= high, (size, n, m)
            assert eval(str(size), {"n1": n, "n2": m}) == expression(n, m), size


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ((N + 1) * (M - 2), M * N - 2 - 2 * N + M),
        (N - N + 3, 3),
        (-(-N // 2), (N - 1) // 2 + 1),
        (N // 2 // 3, N // 6),
        ((4 * N + 6) // 4, N + 1),
        (BATCH * (N - 1) * 8 // (BATCH * (N - 1)), 8),
        (BATCH * N * 3 // (4 * BATCH), 3 * N // 4),
        (np.minimum(N // 2, N), N // 2),
        (np.maximum(N, M), np.maximum(M, N)),
    ],
    ids=str,
)
def test_equal_expressions_compare_equal(one, other):
    assert one == other
    assert hash(one) == hash(other)


def test_an_expression_cannot_grow_without_bound():
    with pytest.raises(ShapeError, match="too large an expression"):
        (N + M + BATCH + 1) ** 40


def test_every_slice_is_numpys():
    ends = [None, 0, 2, -1, -3, lambda n: n // 2, lambda n: n - 3, lambda n: 2 - n]
    for *both, step in itertools.product(ends, ends, [1, 2, -1, -3]):

        def sliced(x, both=both, step=step):
            return x[slice(*(end(x.shape[0]) if callable(end) else end for end in both), step)]

        x = placeholder(Spec((N,), np.int64))
        graph = Graph([x], [sliced(x)])
        for n in 1, 2, 4, 7:
            expected = sliced(np.arange(n))
            assert substituted(graph.outputs[0].shape[0], {"n1": n}) == len(expected)
            np.testing.assert_array_equal(interpret(graph.at({"n1": n}), [np.arange(n)], {})[0], expected)


def test_a_size_pickles_and_so_does_release_1s():
    assert pickle.loads(pickle.dumps(N // 2 * M)) == N // 2 * M
    assert pickle.loads(b"\x80\x02cnnjit.graph.spec\nBatched\n)\x81}X\x08\x00\x00\x00multipleK\x03sb.") == 3 * BATCH
