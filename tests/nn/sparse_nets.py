"""Nets with sparse tables, each named "table", and batches for them."""

import numpy as np

import nnjit as nj

WIDTH = 5


class Bag(nj.Module):
    def __init__(self, rows, **options):
        self.table, self.head = nj.Embedding(rows, WIDTH, **options), nj.Linear(1)

    def forward(self, x):
        return self.head(nj.ops.tanh(self.features(x)))

    def features(self, x):
        return self.table(x).mean(1)


class TwoViews(Bag):
    """As NNUE, with values on one of the lists. An index of 0 stands for padding."""

    def __init__(self, rows, **options):
        self.table, self.head = nj.DiffLinear(WIDTH, in_features=rows, **options), nj.Linear(1)

    def features(self, x):
        ours, theirs = x[:, ::2] - 1, x[:, 1::2] - 1
        return nj.ops.concatenate([self.table.sparse(ours), self.table.sparse(theirs, 0.1 * (theirs % 7))], 1)


class Scanned(Bag):
    def features(self, x):
        return nj.scan(lambda h, index: (nj.ops.tanh(h + self.table(index)), None), self.table(x[:, 0]), x.T)[0]


class Nested(Bag):
    """A branch in a loop that ends early, in a scan."""

    def features(self, x):
        def inner(state):
            turn, h = state
            return turn + 1, nj.cond(turn == 1, lambda: h * self.table(x[:, turn]), lambda: h + self.table(x[:, 0]))

        def outer(h, _):
            return nj.while_loop(lambda state: state[0] < 2, inner, (0, h), max_steps=3)[1], None

        return nj.scan(outer, self.table(x[:, -1]), length=2)[0]


class Branched(Bag):
    def features(self, x):
        return nj.cond(x[0, 0] % 2 == 0, lambda: self.table(x[:, 1]), lambda: self.table(x[:, 2:]).sum(1))


class ListsInALoop(TwoViews):
    """The lists and their values are the same in every iteration."""

    def features(self, x):
        indices, values = x - 1, 0.1 * (x % 7)

        def body(state):
            return state[0] + 1, nj.ops.tanh(state[1] + self.table.sparse(indices, values))

        return nj.while_loop(lambda state: state[0] < 2, body, (0, self.table.sparse(indices)), max_steps=4)[1]


def built(kind, rows=23, *, length=4, layer={"sparse": True}, **options):  # noqa: B006
    defaults = {"loss": "mse", "input_dtype": "int64", "device": "reference", "seed": 0}
    return nj.Model(kind(rows, **layer), (length,), **defaults | options)


def batch(size=3, rows=23, *, length=4, seed=0):
    random = np.random.default_rng(seed)
    return random.integers(rows, size=(size, length)), random.standard_normal((size, 1))
