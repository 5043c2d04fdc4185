"""A setting takes effect, or is refused."""

import pickle
import threading

import numpy as np
import pytest

import nnjit as nj
from nnjit.training.state import State

X, Y = np.ones((4, 1)), np.full(4, 4.0)


def line(model=nj.Model, **options):
    layers = (nj.Linear(1, weight_init="ones", bias_init="zeros") for _ in range(2))
    options = {"loss": "mse", "optimizer": nj.optim.SGD(0.0), "device": "reference"} | options
    return model(nj.Sequential(*layers), (1,), **options)


def test_assigning_the_objective():
    model = line()
    assert (model.train_step(X, Y), model.loss, model.loss_weights, model.metrics) == (9, nj.losses.MSE(), 1, ())
    model.metrics, model.loss_weights, model.loss = ["mse"], 2, "mae"
    assert model.metrics == ("mse",)
    for each in model, pickle.loads(pickle.dumps(model)):
        assert each.train_step(X, Y) == 6
        assert each.evaluate(X, Y) == {"loss": 6, "mse": 9}
        assert dict(each.fit(X, Y, verbose=False)) == {"loss": [6], "mse": [9]}


def test_a_model_without_a_loss_can_be_given_one():
    model = line(loss=None)
    model.loss = "binary_cross_entropy"
    assert model.train_step(X, Y * 0) == pytest.approx(np.log1p(np.e))
    with pytest.raises(nj.DataError, match="probabilities"):
        model.train_step(X, Y)


@pytest.mark.parametrize(
    ("name", "value"),
    [("loss", "mea"), ("metrics", [3]), ("loss_weights", -1), ("device", "cpu"), ("threads", 1), ("lr", 0.1)],
)
def test_what_cannot_take_effect_is_refused(name, value):
    model = line()
    with pytest.raises(nj.DataError):
        setattr(model, name, value)
    assert model.evaluate(X, Y) == {"loss": 9}


def test_a_callback_may_change_the_weights_of_the_losses_but_not_the_losses():
    model = line()
    history = model.fit(X, Y, epochs=2, callbacks=lambda *_: setattr(model, "loss_weights", 2), verbose=False)
    assert history["loss"] == [9, 18]
    with pytest.raises(nj.DataError, match="while `fit`"):
        model.fit(X, Y, callbacks=lambda *_: setattr(model, "loss", "mae"), verbose=False)


def test_a_subclass_keeps_its_own_attributes():
    class Logging(nj.Model):
        def __init__(self, *args, **options):
            self.metrics = {}
            super().__init__(*args, **options)
            self.metrics, self.loss = {}, None
            self.loss, self.device, self.lr = 0.25, "mine", 3

    model = line(Logging)
    assert (model.metrics, model.loss, model.device, model.lr, model.train_step(X, Y)) == ({}, 0.25, "mine", 3, 9)


@nj.optimizer
def climb(weight, gradient, lr):
    return weight + lr


@pytest.mark.parametrize(
    ("overrides", "scales"),
    [
        ({"0": {"lr_scale": 0.1}}, [0.1, 0.1, 1, 1]),
        ({"*.bias": {"lr_scale": 0}}, [1, 0, 1, 0]),
        (
            {"*.bias": {"lr_scale": 2}, "": {"lr_scale": 3}, "1": {"lr_scale": 4}, "0.bias": {"lr_scale": 5}},
            [3, 5, 4, 2],
        ),
    ],
)
@pytest.mark.parametrize("lr", [0.5, nj.schedules.Step(0.5, 1, 0.5)])
def test_a_scaled_rate_follows_the_schedule(lr, overrides, scales):
    model = line(optimizer=climb(lr, overrides=overrides))
    before = model.state_dict()
    model.fit(X, Y, batch_size=2, verbose=False)
    moves = [(model.state_dict()[name] - before[name]).item() for name in ("0.weight", "0.bias", "1.weight", "1.bias")]
    assert moves == pytest.approx((0.75 if callable(lr) else 1) * np.array(scales))


def test_a_pattern_names_layers_to_freeze_too():
    model = line()
    model.freeze("*.weight")
    assert set(model.loss_and_gradients(X, Y)[1]) == {"0.bias", "1.bias"}
    with pytest.raises(nj.DataError, match="no layer"):
        model.freeze("*.bia")


@pytest.mark.parametrize("call", ["loss_and_gradients", "backward", "minimize"])
def test_a_freeze_from_another_thread_in_the_middle_of_a_trace(call, monkeypatch):
    model, apply = line(optimizer=climb(1.0)), State.apply
    step = nj.function(lambda x: model.minimize(model(x).sum()))

    def trained():
        if call != "minimize":
            return set(getattr(model, call)(X, Y[:, None])[1])
        before, _ = model.state_dict(), step(X)
        return {name for name, array in model.state_dict().items() if array != before[name]}

    def interrupted(*args):
        monkeypatch.undo()
        (thread := threading.Thread(target=model.freeze, args=["0"])).start()
        thread.join()
        return apply(*args)

    every, unfrozen = set(model.state_dict()), {"1.weight", "1.bias"}
    monkeypatch.setattr(State, "apply", interrupted)
    assert trained() in (every, unfrozen)
    assert trained() == unfrozen
    model.unfreeze()
    assert trained() == every
