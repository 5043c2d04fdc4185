"""Random numbers with no seed of their own: new at each call and iteration, and repeatable."""

import numpy as np
import pytest

import nnjit as nj
from nnjit import ops
from tests.checks import assert_close
from tests.nets import floats

DRAWS = {
    "normal": lambda: ops.random_normal((64,)),
    "uniform": lambda: ops.random_uniform((64,)),
    "integers": lambda: ops.random_integers((64,), 1000),
    "dropout": lambda: ops.dropout(np.ones(64, np.float32), 0.5),
}
ONES = np.ones((24, 32), np.float32)


def are_distinct(rows):
    return len({row.tobytes() for row in rows}) == len(rows)


@pytest.mark.parametrize("name", DRAWS)
def test_each_use_iteration_and_call_draws_anew_and_a_seed_repeats_them(name, device):
    def draws():
        def inner(*_):
            return None, nj.scan(lambda *_: (None, DRAWS[name]()), None, length=2)[1]

        return DRAWS[name](), DRAWS[name](), nj.scan(inner, None, length=2)[1]

    def rows(device, seed):
        run = nj.function(draws, device, seed=seed)
        return np.concatenate([result.reshape(-1, 64) for _ in range(2) for result in run()])

    assert are_distinct(np.concatenate([rows(device, 0), rows(device, 1), rows(device, None)]))
    assert_close(rows(device, 0), rows("reference", 0))


def test_a_gradient_sees_the_numbers_that_its_value_did():
    value, gradient = nj.value_and_grad(lambda x: ops.dropout(x, 0.5).sum())(ONES)
    assert value == gradient.sum()
    assert set(gradient.flat) == {0, 2}


class Noisy(nj.Module):
    def forward(self, x):
        return x * self.parameter("scale", (), 1.0) + ops.random_normal(x.shape)


def test_a_net_draws_anew_from_the_models_seed_and_goes_on_after_loading(device, tmp_path):
    model, twin = (nj.Model(Noisy(), (32,), loss="mse", device=device, seed=3) for _ in range(2))
    assert are_distinct([*model.predict(ONES, batch_size=8), *model.predict(ONES)])
    twin.predict(ONES, batch_size=8), twin.predict(ONES)
    assert model.train_step(ONES, ONES) == twin.train_step(ONES, ONES) != pytest.approx(twin.train_step(ONES, ONES))
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(nj.load(tmp_path / "model", device=device).predict(ONES), model.predict(ONES))


def test_each_step_of_a_fit_draws_anew():
    step = nj.function(lambda x: {"noise": ops.random_normal(()) + 0 * x.sum()}, "cpu", seed=0)
    assert len(set(nj.fit(step, floats(40), batch_size=2, epochs=2, verbose=False).steps)) == 40


def test_the_seed_of_a_fit_seeds_a_step_that_has_none():
    def noise(own, of_fit):
        step = nj.function(seed=own)(lambda x: ops.random_normal(()))
        return nj.fit(step, floats(4), batch_size=2, seed=of_fit, verbose=False).steps

    assert noise(None, 1) == noise(None, 1) == noise(1, 2) != noise(None, 2)


def test_a_predictor_refuses_fresh_numbers():
    with pytest.raises(nj.TraceError, match="draws new random numbers"):
        nj.Model(Noisy(), (32,), device="cpu").predictor()


def test_predict_batch_gives_each_row_the_seeded_mask_that_it_has_alone():
    predictor = nj.Model(lambda x: ops.dropout(x, 0.5, seed=1), (32,), device="cpu").predictor()
    rows, row = np.empty_like(ONES), np.empty_like(ONES[0])
    predictor.predict_batch(ONES, rows), predictor.predict(ONES[0], row)
    np.testing.assert_array_equal(rows, [row] * 24)
