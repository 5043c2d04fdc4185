"""`predict` and predictors pack and transform weights once, and again after each way in which those can change."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.cpu.program import CpuProgram
from nnjit.training import prepared
from tests.checks import assert_close
from tests.nets import floats


def convolutions():
    """Winograd's with whole panels of filters and without, and then a direct one."""
    layers = nj.Conv2d(128, 3, padding=1), nj.Tanh(), nj.Conv2d(21, 3), nj.Tanh(), nj.Conv2d(70, 2, stride=3)
    return nj.Sequential(*layers, nj.GlobalAvgPool(), nj.Linear(3))


NETS = {
    "dense": (lambda: nj.Sequential(nj.Linear(300), nj.Tanh(), nj.Linear(130), nj.Tanh(), nj.Linear(3)), (290,), 2),
    "convolutions": (convolutions, (13, 16, 16), 3),
    "recurrent": (lambda: nj.Sequential(nj.LSTM(40, output="last"), nj.Linear(3)), (9, 5), 2),
}  # each with its input's shape, and how many weights it prepares


@pytest.fixture(params=NETS)
def case(request, monkeypatch):
    monkeypatch.setattr(prepared, "FEWEST_BYTES", 1)
    net, shape, count = NETS[request.param]
    model = nj.Model(net(), shape, loss="mse", optimizer=nj.optim.SGD(0.5), device="cpu", seed=0)
    return model, floats(9, *shape), count


def expected(model, x):
    return copy.deepcopy(model).to("reference").predict(x)


def halving(model):
    weights = [weight for weight in model.weights.values() if weight.ndim > 1]
    return nj.function(lambda x: [weight.assign(weight * x.mean()) for weight in weights] and None, "cpu")


HALF = np.full(1, 0.5, np.float32)
CHANGES = {
    "train_step": lambda model, x: model.train_step(x, 1 + x.reshape(9, -1)[:, :3]),
    "fit": lambda model, x: model.fit(x, 1 + x.reshape(9, -1)[:, :3], verbose=False),
    "load_state_dict": lambda model, x: model.load_state_dict({k: -w for k, w in model.state_dict().items()}),
    "function": lambda model, x: halving(model)(HALF),
    "native": lambda model, x: halving(model).native(HALF).call(HALF),
}


def test_all_sizes_share_what_is_prepared_once(case, monkeypatch):
    model, x, count = case
    for rows in 9, 5, 1:
        assert_close(model.predict(x[:rows]), expected(model, x[:rows]))
    assert len(model._runtime._prepared._weights.arrays) >= count
    runs, run = [], CpuProgram.run
    monkeypatch.setattr(CpuProgram, "run", lambda *arguments: runs.append(run(*arguments)))
    model.predict(x[:7])
    assert len(runs) == 1  # the new plan itself


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_the_next_call_of_each_plan(case, change):
    model, x, _ = case
    before, _ = model.predict(x), model.predict(x[:5])
    CHANGES[change](model, x)
    after = expected(model, x)
    assert abs(after - before).max() > 1e-3
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(model.predict, [x, x[:5], x] * 2):
            assert_close(found, after[: len(found)])


@numba.njit
def predict_with_a_copy(predictor, x, y):
    predictor.copy().predict_batch(x, y)


def test_a_predictor_and_its_copies_take_new_weights(case):
    model, x, _ = case
    predictor, y = model.predictor(), np.empty((9, 3), np.float32)
    earlier = predictor.copy()
    halving(model)(HALF)
    predictor.sync(model)
    for predict in predictor.predict_batch, earlier.predict_batch, lambda *xy: predict_with_a_copy(predictor, *xy):
        y[...] = 0
        predict(x, y)
        assert_close(y, expected(model, x))


def test_the_copies_go_with_the_model():
    model = nj.Model(nj.Linear(300), (300,), device="cpu")
    model.predict(floats(9, 300))
    [memory] = (weakref.ref(array.base) for array in model._runtime._prepared._weights.arrays)
    del model
    gc.collect()
    assert memory() is None
