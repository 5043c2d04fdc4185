"""`self.training`, and buffers that a layer writes."""

import copy

import numpy as np
import pytest

import nnjit as nj
from tests.checks import assert_close
from tests.nets import assert_same, floats

X = floats(8, 3)


class Centre(nj.Module):
    """Subtracts the mean of all the batches that it was trained on."""

    def forward(self, x):
        mean, count = self.buffer("mean", x.shape[1:], 0.0), self.buffer("count", (), 0.0)
        if self.training:
            count.assign(count + 1)
            mean.assign(mean + (x.mean(0) - mean) / count)
        return x - mean


def centred(device="cpu"):
    return nj.Model(nj.Sequential(Centre(), nj.Bias()), (3,), loss="mse", device=device)


def test_a_buffer_changes_in_training_alone_and_reads_as_last_assigned(device):
    model = centred(device)
    assert model.train_step(X, 0 * X) == pytest.approx(X.var(0).mean(), 1e-5)
    model.fit(X + 3, X, batch_size=4, verbose=False)
    before = model.state_dict()
    model.predict(X), model.predict(X, training=True), model.evaluate(X, X), model.loss_and_gradients(X, X)
    assert_same(model.state_dict(), before)
    assert before["0.count"] == 3
    assert_close(before["0.mean"], X.mean(0) + 2)
    assert_close(model.predict(X), X - before["0.mean"] + before["1.bias"])


def test_both_modes_are_saved(tmp_path):
    model = centred()
    model.train_step(X, X)
    model.save(tmp_path / "model")
    for twin in nj.load(tmp_path / "model", device="cpu"), copy.deepcopy(model):
        twin.train_step(X + 2, X)
        assert_close(twin.state_dict()["0.mean"], X.mean(0) + 1)
    out = np.empty(3, np.float32)
    model.predictor().predict(X[0], out)
    assert_close(out, model.predict(X)[0])


def test_a_frozen_layer_or_a_diverged_step_leaves_its_buffers(device):
    model = centred(device)
    with pytest.raises(nj.DivergenceError):
        model.train_step(X, 1e30 * X)
    model.freeze("0")
    model.train_step(X, X)
    assert model.state_dict()["0.count"] == 0


class Counter(nj.Module):
    def forward(self, x):
        count = self.buffer("count", (), 0.0)
        nj.scan(lambda *_: (count.assign(count + 1), None), None, length=3)
        return x + count


def test_a_buffer_may_change_in_a_loop_and_in_inference(device):
    model = nj.Model(Counter(), (1,), device=device)
    assert [model.predict([[0.0]]).item() for _ in range(2)] == [3, 6]
    with pytest.raises(nj.TraceError, match="assigns to 'count'"):
        model.predictor()


def test_a_module_of_release_1_keeps_its_own_attribute_called_training():
    class Old(nj.Module):
        def __init__(self):
            self.training = 2

        def forward(self, x):
            return x * self.training

    np.testing.assert_array_equal(nj.Model(Old(), (3,), device="cpu").predict(X), 2 * X)
