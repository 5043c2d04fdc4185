"""`predict` on a large net folds its batch norms once, and again after each way in which the weights can change."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import nnjit as nj
from nnjit.runtime.executor import Executor
from nnjit.training import folding
from tests.checks import assert_close
from tests.nets import floats

X, Y = floats(6, 2, 5, 5), floats(6, 3, seed=1)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(folding, "FEWEST_FLOPS", 1)
    net = nj.Sequential(nj.Conv2d(4, 3), nj.BatchNorm(), nj.ReLU(), nj.GlobalAvgPool(), nj.Linear(3), nj.BatchNorm())
    model = nj.Model(net, (2, None, None), loss="mse", optimizer=nj.optim.SGD(0.1), device="cpu", seed=0)
    model.load_state_dict({name: 0.5 + abs(floats(*array.shape)) for name, array in model.state_dict().items()})
    return model


def assert_is_current(model, x=X):
    expected = copy.deepcopy(model).to("reference").predict(x)
    assert_close(model.predict(x), expected)
    assert_close(model.predict(x, out=np.empty((len(x), 3), np.float32)), expected)


def ops_in_predict(model):
    return [timing.op for timing in model.profile(X).timings]


def halving(model):
    weight = model.weights["1.running_var"]
    return nj.function(lambda x: weight.assign(weight * x.mean()), "cpu"), np.full(1, 0.5, np.float32)


def test_predict_runs_no_batch_norm_and_folds_once_for_all_sizes(model):
    assert not any("batch norm" in op for op in ops_in_predict(model))
    with mock.patch.object(Executor, "run", autospec=True, side_effect=Executor.run) as run:
        for x in X, X[:1], floats(2, 2, 7, 3):
            model.predict(x), model.evaluate(x, Y[: len(x)])
    assert [call.args[1] for call in run.call_args_list].count("fold") == 1
    assert_is_current(model, floats(2, 2, 7, 3))
    with pytest.raises(nj.ShapeError, match="cannot take"):
        model.predict(floats(2, 2, 7, 2))


CHANGES = {
    "train_step": lambda model: model.train_step(X, Y),
    "fit": lambda model: model.fit(X, Y, verbose=False),
    "load_state_dict": lambda model: model.load_state_dict({name: 2 * x for name, x in model.state_dict().items()}),
    "assign": lambda model: model.weights["0.bias"].assign(3),
    "function": lambda model: (step := halving(model))[0](step[1]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_the_next_call(model, change):
    before = model.predict(X)
    CHANGES[change](model)
    assert abs(model.predict(X) - before).max() > 0.01
    assert_is_current(model)


def test_a_net_that_compiled_code_can_change_is_not_folded(model):
    function, half = halving(model)
    native = function.native(half)
    before = model.predict(X)
    native.call(half)
    assert abs(model.predict(X) - before).max() > 0.01
    assert_is_current(model)


def test_threads_wait_for_the_first_fold(model):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.predict, [X] * 8))
    assert all(np.array_equal(result, model.predict(X)) for result in results)


def test_a_small_net_is_not_folded():
    model = nj.Model(nj.Sequential(nj.Conv2d(4, 3), nj.BatchNorm()), X.shape[1:], device="cpu")
    assert "batch norm" in ops_in_predict(model)


def test_a_weight_that_is_tied_to_an_embedding_is_laid_out_once(monkeypatch):
    class Tied(nj.Module):
        def forward(self, tokens):
            table = self.parameter("table", (70, 9), 0.0)
            return nj.ops.linear(np.tanh(table[tokens]), table)

    monkeypatch.setattr(folding, "FEWEST_FLOPS", 1)
    model, tokens = nj.Model(Tied(), (5,), input_dtype="int64", device="cpu"), np.arange(20).reshape(4, 5)
    assert "relayout" not in [timing.op for timing in model.profile(tokens).timings]
    for table in floats(70, 9), floats(70, 9, seed=1):
        model.weights["table"].assign(table)
        assert_close(model.predict(tokens), np.tanh(table[tokens]) @ table.T)
