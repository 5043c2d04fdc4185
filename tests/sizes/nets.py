"""Nets with free axes. Each case is (net, input_shape, the shapes of the samples to try)."""

import numpy as np

import nnjit as nj
from nnjit import ops
from tests.nets import floats


class Around(nj.Module):
    """A linear layer on each input, so that there are weights, and then `function`."""

    def __init__(self, function, inputs=1):
        self.function, self.layers = function, [nj.Linear(4) for _ in range(inputs)]

    def forward(self, *inputs):
        return self.function(*(layer(x) for layer, x in zip(self.layers, inputs, strict=True)))


class Positions(nj.Module):
    def forward(self, x):
        return x + self.parameter("table", (9, 3), "normal")[: x.shape[1]]


class UNet(nj.Module):
    def __init__(self):
        self.down = nj.Conv2d(2, 3, stride=2, padding=1)

    def forward(self, x):
        small = self.down(x)
        n, c, h, w = small.shape
        return x + ops.broadcast_to(small[:, :, :, None, :, None], (n, c, h, 2, w, 2)).reshape(n, c, 2 * h, 2 * w)


def attention(x):
    steps = ops.arange(x.shape[1])
    return ops.softmax(ops.where(steps[:, None] >= steps, x @ x.mT / 2, -np.inf)) @ x


def recurrent(x):
    _, states = nj.scan(lambda h, row: (ops.tanh(h + row / x.shape[1]),) * 2, ops.zeros_like(x[:, 0]), x.swapaxes(0, 1))
    return states.swapaxes(0, 1)


def diagonal(x):
    i = ops.arange(x.shape[0])
    return (x.sum(1) @ x.sum(1).T)[i, i][:, None] / x.shape[0]


def heads(x):
    batch, length, _ = x.shape
    return x.reshape(batch, length, 2, -1).swapaxes(1, 2).reshape(-1, length, 2).reshape(batch, -1, 4)


LENGTHS = [(1, 3), (2, 3), (7, 3)]
OF_SEQUENCES = {
    "mean": lambda x: x.mean(1) + x.var(1) + x.max(1),
    "shifts": lambda x: ops.concatenate([x[:, :1], x[:, 1:] - x[:, :-1]], 1) * x[:, ::-1],
    "picks": lambda x: x[:, -1] * x[:, 0] + x[:, x.shape[1] // 2] + x[:, -3:].sum(1) + x[:, 1::2].sum(1),
    "backwards": lambda x: ops.concatenate([x[:, -3::-2], x[:, :1:-1], x[:, x.shape[1] - 3 :]], 1),
    "fractions": lambda x: x / x.shape[1] ** 0.5 + 1 / x.shape[1] - x * x.size,
    "attention": attention,
    "scan": recurrent,
    "cond": lambda x: nj.cond(x.shape[1] > 2, lambda: x[:, 1:].sum(1), lambda: x.sum(1) * x.shape[1]),
    "while": lambda x: nj.while_loop(
        lambda s: s[0] < 5, lambda s: (s[0] + 1, s[1] + x[:, s[0]]), (0, x[:, 0]), max_steps=x.shape[1]
    )[1],
    "diagonal": diagonal,
    "heads": heads,
    "flatten": lambda x: ops.layer_norm(ops.flatten(x)),
    "rolled batch": lambda x: ops.concatenate([x[1:], x[:1]]),
    "noise": lambda x: x * ops.random_uniform(x.shape, seed=1),
}
EXPORTABLE = {name: (Around(function), (None, 3), LENGTHS) for name, function in OF_SEQUENCES.items()} | {
    "table": (Positions(), (None, 3), [(1, 3), (9, 3)]),
    "last two": (nj.Sequential(lambda x: x[:, -2:], nj.Flatten(), nj.Linear(2)), (None, 3), LENGTHS[1:]),
    "two inputs": (
        Around(lambda a, b: ops.stack([a + b, a], 1), 2),
        [(None, 3), (None, 3)],
        [[(1, 3), (1, 3)], [(5, 3), (5, 3)]],
    ),
    "cross": (
        Around(lambda a, b: ops.concatenate([ops.softmax(a @ b.mT) @ b, b], 1), 2),
        [(None, 3), (None, 3)],
        [[(1, 3), (4, 3)], [(5, 3), (1, 3)]],
    ),
    "one more": (Around(lambda a, b: a + b[:, 1:], 2), [(None, 3), (None, 3)], [[(1, 3), (2, 3)], [(4, 3), (5, 3)]]),
    "images": (
        nj.Sequential(
            *(nj.Conv2d(4, 3, stride=2, padding="same"), nj.BatchNorm(), nj.ReLU(), nj.Dropout(0.25)),
            *(nj.MaxPool2d(3, stride=2, padding="same"), nj.GlobalAvgPool(), nj.Linear(2)),
        ),
        (2, None, None),
        [(2, 1, 1), (2, 8, 5), (2, 11, 12)],
    ),
    "sound": (
        nj.Sequential(nj.Conv1d(3, 3, dilation=2), nj.AvgPool1d(2, stride=3, padding="same")),
        (2, None),
        [(2, 5), (2, 9), (2, 10)],
    ),
    "residual": (UNet(), (2, None, None), [(2, 2, 2), (2, 6, 4)]),
}
CASES = EXPORTABLE | {
    "grad": (Around(nj.grad(lambda x: (x[:, 1:] ** 2).sum() / x.shape[1])), (None, 3), LENGTHS),
    "lift": (Around(nj.lift(np.sin, grad=lambda x, g: g * np.cos(x))), (None, 3), LENGTHS),
}


def batch(shape, rows=3):
    if isinstance(shape, list):
        return [floats(rows, *each, seed=seed) for seed, each in enumerate(shape)]
    return floats(rows, *shape)
