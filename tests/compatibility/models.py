"""The models that release 1 saved in the middle of training. None needs `functions=` to load."""

import numpy as np

import nnjit as nj
from nnjit import ops
from tests.compatibility.record import wave, with_fixed_weights

X, Y = wave(6, 3, 2), wave(6, 2, phase=1)


def scanned(w):
    last, rows = nj.scan(lambda h, row: (ops.tanh(h * row + row), h * h), w.sum(0), w)
    return last.sum() + rows.sum()


def scanned_backwards(w):
    return nj.scan(lambda h, row: (ops.sigmoid(h - row) * row, None), w.mean(0), w, reverse=True)[0].sum()


def iterated(w):
    """Its test ends the loop before `max_steps` does."""
    _, last = nj.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, ops.tanh(s[1] * w + w)), (0, w), max_steps=5)
    return last.sum()


def cut_short(w):
    """`max_steps` ends the loop before its test does."""
    return nj.while_loop(lambda h: h.sum() < 100, lambda h: ops.tanh(h) * w + 1, w, max_steps=2).sum()


def branched(w):
    """Each branch is taken once."""
    taken = (nj.cond(sign * (w * w).sum() > 0, lambda v: ops.tanh(v) * v, lambda v: v**3, w) for sign in (1, -1))
    return sum(each.sum() for each in taken)


def nested(w):
    """A branch and a loop within a loop."""

    def step(h, row):
        inner, _ = nj.scan(lambda g, _: (ops.tanh(g + row), None), h, length=2)
        return nj.cond(row.sum() > 0, lambda: inner * row, lambda: inner - row * h), None

    return nj.scan(step, w.sum(0), w)[0].sum()


class Slope(nj.Module):
    """Its forward pass holds the gradient of `energy` for one of its weights."""

    def __init__(self, *energies):
        self.energies, self.head = energies, nj.Linear(2)

    def forward(self, x):
        w = self.parameter("w", (3, 2), 0.0)
        return self.head(ops.flatten(x * sum(nj.grad(energy)(w) for energy in self.energies)))


class Recurrent(nj.Module):
    def __init__(self):
        self.cell, self.norm, self.drop = nj.Linear(2, bias=False), nj.BatchNorm(momentum=0.3), nj.Dropout(0.25)

    def forward(self, x):
        def step(h, row):
            return self.drop(ops.tanh(self.norm(self.cell(h) + row))), None

        return nj.scan(step, x[:, 0], x.swapaxes(0, 1))[0]


class Branching(nj.Module):
    """It takes the first branch for `X`, and the second for `-X`."""

    def __init__(self):
        self.sides = [nj.Sequential(nj.Linear(2, bias=False), nj.BatchNorm(), nj.Dropout(p)) for p in (0.25, 0.5)]

    def forward(self, x):
        return nj.cond(x.sum() * float(np.sign(X.sum())) > 0, *self.sides, ops.flatten(x))


@nj.optimizer
def two_speeds(weight, gradient, fast, slow, lr=0.05, step=1, mix=0.25):
    fast, slow = 0.5 * fast + gradient, 0.9 * slow + gradient
    return weight - lr * (mix * fast + (1 - mix) * slow) / step, fast, slow


def perceptron():
    return nj.Sequential(nj.Flatten(), nj.Linear(3), nj.Tanh(), nj.Linear(2))


def descent():
    return nj.optim.SGD(0.05)


MODELS = {
    "gradient-of-scan": (lambda: Slope(scanned, scanned_backwards), descent),
    "gradient-of-while-loop": (lambda: Slope(iterated, cut_short), descent),
    "gradient-of-cond": (lambda: Slope(branched), descent),
    "gradient-of-nested": (lambda: Slope(nested), descent),
    "norm-and-dropout-in-scan": (Recurrent, descent),
    "norm-and-dropout-in-cond": (Branching, descent),
    "sgd-momentum": (perceptron, lambda: nj.optim.SGD(0.05, momentum=0.9, dampening=0.2, weight_decay=0.1)),
    "adagrad": (perceptron, lambda: nj.optim.Adagrad(0.1, lr_decay=0.1, initial_accumulator_value=0.01)),
    "rmsprop-centered": (perceptron, lambda: nj.optim.RMSprop(0.02, alpha=0.8, momentum=0.5, centered=True)),
    "adam-amsgrad": (perceptron, lambda: nj.optim.Adam(0.1, betas=(0.8, 0.5), amsgrad=True)),
    "custom-optimizer": (perceptron, lambda: two_speeds(nj.schedules.Step(0.1, 2, 0.5), mix=0.5, clip_norm=0.5)),
}


def trained(name):
    """The model after three steps."""
    net, optimizer = MODELS[name]
    model = with_fixed_weights(nj.Model(net(), (3, 2), loss="mse", optimizer=optimizer(), device="cpu", seed=1))
    for x in X, -X, X:
        model.train_step(x, Y)
    return model


def behaviour(model):
    """What the model predicts, and what two more steps do to it."""
    return {
        "before": [model.predict(X), model.predict(-X)],
        "losses": [model.train_step(-X, Y), model.train_step(X, Y)],
        "weights": model.state_dict(),
        "after": model.predict(X),
    }
