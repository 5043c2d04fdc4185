"""A model with free axes is, at each size, the model that was built for that size."""

import copy
import pickle
import random

import numpy as np
import pytest

import nnjit as nj
from tests.checks import assert_close
from tests.nets import assert_near, assert_same, floats
from tests.sizes.nets import CASES, OF_SEQUENCES, Around, batch


def results(model, x):
    y = model.predict(x)
    by_input, by_weight = model.backward(x, floats(*y.shape))
    return {"y": y, **dict(enumerate(by_input if isinstance(x, list) else [by_input])), **by_weight}


def built(net, shape, device="reference", **options):
    return nj.Model(net, shape, device=device, seed=0, **options)


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_also_after_saving(name, tmp_path):
    net, free_shape, shapes = CASES[name]
    free = built(net, free_shape)
    free.save(tmp_path / "model")
    loaded = nj.load(tmp_path / "model", device="reference", functions=[net.function] if name == "lift" else [])
    for shape in shapes:
        expected = results(built(net, shape), batch(shape))
        assert_near(results(free, batch(shape)), expected, 1e-6)
        assert_near(results(loaded, batch(shape)), expected, 1e-6)
    assert free._network.outputs[0].dtype == np.float32


@pytest.mark.parametrize("name", ["shifts", "scan", "images"])
def test_on_each_device(name, device):
    net, free_shape, shapes = CASES[name]
    free = built(net, free_shape, device)
    for shape in shapes:
        assert_same(results(free, batch(shape)), results(built(net, shape, device), batch(shape)))


def random_layer(rng):
    size, stride = rng.randint(1, 3), rng.randint(1, 3)
    key = slice(rng.choice([None, 1, -4]), rng.choice([None, -1, 5]), rng.choice([1, 2]))
    return rng.choice(
        [
            nj.Conv1d(2, size, stride=stride, padding=rng.choice([0, 2, "same"]), dilation=rng.randint(1, 2)),
            nj.MaxPool1d(size, stride=stride, padding=rng.choice([0, "same"])),
            lambda x: x[..., key],
            lambda x: nj.ops.concatenate([x, x[..., ::-2]], 2),
            lambda x: x.swapaxes(1, 2).reshape(x.shape[0], 2, -1) / (x.shape[2] + 1),
            lambda x: x[..., : x.shape[2] // 2 + 1] + x.mean(2, keepdims=True),
        ]
    )


@pytest.mark.parametrize("seed", range(25))
def test_a_random_net_takes_the_same_lengths_and_gives_the_same(seed):
    rng = random.Random(seed)
    net = nj.Sequential(nj.Conv1d(2, 1), *(random_layer(rng) for _ in range(4)), lambda x: x.max(2))
    try:
        free = built(net, (2, None))
    except nj.ShapeError:
        free = None
    for length in 1, 2, rng.randint(3, 8), rng.randint(9, 40):
        x = batch((2, length))
        try:
            fixed = built(net, (2, length))
        except nj.ShapeError:
            with pytest.raises(nj.ShapeError, match=r"cannot take|No sizes|nothing to reduce|does not fit"):
                (free or built(net, (2, None))).predict(x)
        else:
            assert_near(results(free, x), results(fixed, x), 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fractions_of_sizes_are_in_the_models_dtype(dtype):
    def scaled(x):
        length = x.shape[1]
        return x / np.sqrt(length) + (nj.ops.arange(length) / length)[:, None] + np.log(length * 2.0) * length**-1

    x = floats(2, 7, 3).astype(dtype)
    y = built(scaled, (None, 3), "cpu", dtype=dtype).predict(x)
    assert y.dtype == dtype
    assert_close(y, (x / 7**0.5 + np.arange(7)[:, None] / 7 + np.log(14) / 7).astype(dtype))


def test_copies_functions_and_predictors():
    model = built(Around(OF_SEQUENCES["mean"]), (None, 3), "cpu")
    inside, copies = nj.function(lambda x: model(x), "cpu"), [copy.deepcopy(model)]
    copies.append(pickle.loads(pickle.dumps(built(nj.Linear(4), (None, 3), "cpu"))))
    for length in 1, 5:
        x = batch((length, 3))
        assert_close(inside(x), model.predict(x))
        np.testing.assert_array_equal(copies[0].predict(x), model.predict(x))
        assert copies[1].predict(x).shape == (3, length, 4)
    predictor, out = model.predictor(input_shape=(5, 3)), np.empty((3, 4), np.float32)
    model.load_state_dict({name: 2 * weight for name, weight in model.state_dict().items()})
    predictor.copy().sync(model)
    predictor.predict_batch(x, out)
    assert_close(out, model.predict(x))


def test_a_predictor_gives_each_row_a_batch_of_one():
    model, x, out = built(lambda x: x / x.shape[0], (3,), "cpu"), floats(30, 3), np.empty((30, 3), np.float32)
    model.predictor().predict_batch(x, out)
    np.testing.assert_array_equal(out, x)


def test_an_accumulator_for_lists_of_any_length():
    class Lists(nj.Module):
        def __init__(self):
            self.first, self.head = nj.DiffLinear(4, in_features=9), nj.Linear(2)

        def forward(self, indices):
            return self.head(self.first.sparse(indices))

    model, out = built(Lists(), (None,), "cpu", input_dtype="int64"), np.empty(2, np.float32)
    accumulator = model.accumulator(input_shape=(3,))
    accumulator.refresh_sparse(np.array([1, 5]), np.ones(2, np.float32))
    accumulator.evaluate(out)
    assert_close(out, model.predict(np.array([[1, 5]]))[0])
