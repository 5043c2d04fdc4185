"""Ctrl-C and divergence leave a model between two steps."""

import copy
import os
import signal
import threading
import time

import numpy as np
import pytest

import nnjit as nj
from nnjit.compiler.store import STORE
from nnjit.support.interruptions import ctrl_c_delayed
from tests.nets import assert_same, blobs, floats, mlp, stateful


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def interrupting(function):
    def interrupted(*args, **kwargs):
        result = function(*args, **kwargs)
        ctrl_c()
        return result

    return interrupted


def replay(model, x, y, steps):
    """Whole batches of 32, in order."""
    for step in range(steps):
        rows = slice(32 * step % len(x), 32 * step % len(x) + 32)
        model.train_step(x[rows], y[rows])
    return model


def test_ctrl_c_ends_a_long_epoch_within_a_second_between_two_steps(tmp_path):
    model, (x, y), sent = mlp(700, 700, 3), blobs(32 * 20_000), []
    model.fit(x[:32], y[:32], verbose=False)
    twin = copy.deepcopy(model)

    def interrupt_once_under_way():
        while model._runtime.state.steps < 20:
            time.sleep(0.01)
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_once_under_way, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, y, shuffle=False, verbose=False)
    assert time.monotonic() - sent[0] < 1

    model.save(tmp_path / "model")
    replay(twin, x, y, model._runtime.state.steps - 1)
    for each in model, nj.load(tmp_path / "model", device="cpu"):
        assert_same(replay(each, x, y, 2).state_dict(), replay(copy.deepcopy(twin), x, y, 2).state_dict())


def test_ctrl_c_between_two_devices_waits_for_the_step(cuda):
    net = nj.Sequential(nj.Linear(8, device="cpu"), nj.ReLU(), nj.Linear(3, device=cuda))
    model, (x, y) = nj.Model(net, (4,), loss="cross_entropy"), blobs(32)
    twin = replay(copy.deepcopy(replay(model, x, y, 1)), x, y, 1)
    [prepared] = model._runtime.executor._idle[0].plans.values()
    segments = prepared.plan.repeat.args[0]
    segments[-2] = interrupting(segments[-2])
    with pytest.raises(KeyboardInterrupt):
        model.train_step(x, y)
    assert_same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_ctrl_c_in_load_state_dict_waits_for_every_weight(device, monkeypatch):
    model, weights = mlp(device=device), mlp(device=device, seed=1).state_dict()
    write = STORE.write

    def write_and_interrupt_once(*args):
        monkeypatch.undo()
        interrupting(write)(*args)

    monkeypatch.setattr(STORE, "write", write_and_interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        model.load_state_dict(weights)
    assert_same(model.state_dict(), weights)


def test_a_second_ctrl_c_does_not_wait():
    handler = signal.getsignal(signal.SIGINT)
    with ctrl_c_delayed():
        ctrl_c()
        with pytest.raises(KeyboardInterrupt):
            ctrl_c()
    assert signal.getsignal(signal.SIGINT) == handler


def test_ctrl_c_before_a_divergence_is_seen_does_not_block_later_steps(monkeypatch):
    model, twin, x, y = mlp(loss="mse"), mlp(loss="mse"), floats(32, 4), floats(32, 3)
    monkeypatch.setattr(model._runtime.executor, "_has_diverged", ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, 1e30 * y, verbose=False)
    monkeypatch.undo()
    assert_same(replay(model, x, y, 2).state_dict(), replay(twin, x, y, 2).state_dict())


class Listener(nj.callbacks.Callback):
    def on_step_end(self, step, logs):
        pass


@pytest.mark.parametrize("way", ["in chunks", "a step at a time", "from batches"])
def test_divergence_names_the_epoch_and_batch_and_keeps_the_steps_before(way):
    model, x, y = stateful(loss="mse", metrics=[]), floats(320, 4), floats(320, 3)
    model.fit(x, y, epochs=2, verbose=False)
    twin, y[6 * 32 + 5] = copy.deepcopy(model), 1e30
    data = [list(zip(np.split(x, 10), np.split(y, 10), strict=True))] if way == "from batches" else [x, y]
    with pytest.raises(nj.DivergenceError, match=r"epoch 3, batch 7\b.*step 27\b"):
        model.fit(*data, shuffle=False, callbacks=[Listener()] * (way == "a step at a time"), verbose=False)
    assert model.history.steps == twin.fit(x[:192], y[:192], shuffle=False, verbose=False).steps
    assert_same(replay(model, x, y, 1).state_dict(), replay(twin, x, y, 1).state_dict())


@pytest.mark.parametrize("lr", [10, 1e10, 1e18, 1e30, 1e38])
def test_no_learning_rate_makes_a_weight_infinite(lr):
    model = mlp(loss="mse", optimizer=nj.optim.SGD(lr))
    with pytest.raises(nj.DivergenceError):
        model.fit(floats(64, 4), 1e10 * floats(64, 3), epochs=1000, verbose=False)
    assert all(np.isfinite(weight).all() for weight in model.state_dict().values())
