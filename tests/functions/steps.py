"""Steps that several tests of functions share."""

import copy
from types import SimpleNamespace

import numpy as np

import nnjit as nj
from tests.nets import mlp, stateful


def scalar(value):
    return nj.Variable(np.float32(value))


def regressor(device="cpu", **options):
    return mlp(device=device, **{"loss": "mse", "optimizer": nj.optim.SGD(0.1, momentum=0.9)} | options)


def squared_error(prediction, target):
    return ((prediction - target) ** 2).mean()


def descent(model, device="auto"):
    """What `train_step` does for the loss "mse", as a user would write it."""

    def step(x, y):
        loss = squared_error(model(x, training=True), y)
        model.minimize(loss)
        return {"loss": loss}

    return nj.function(step, device)


def learner(device="cpu", seed=0):
    """A step with every kind of state: two models, a variable with an optimizer of its own, a count, and noise."""
    model = stateful(device, loss="mse", metrics=[], seed=seed)
    average, scale, calls, optimizer = copy.deepcopy(model), scalar(1), nj.Variable(0), nj.optim.Adam(0.01)

    def step(x, y):
        noisy = x + 0.1 * nj.ops.random_normal(x.shape)
        loss = squared_error(scale * model(noisy, training=True), y)
        model.minimize(loss)
        optimizer.minimize(loss, [scale])
        for name, weight in average.weights.items():
            weight.assign(0.9 * weight + 0.1 * model.weights[name])
        calls.assign(calls + 1)
        return {"loss": loss, "scale": scale}

    def state():
        averages = {f"average.{name}": array for name, array in average.state_dict().items()}
        return model.state_dict() | averages | {"scale": scale.numpy(), "calls": calls.numpy()}

    return SimpleNamespace(step=nj.function(step, device, seed=seed), state=state, model=model, optimizer=optimizer)
