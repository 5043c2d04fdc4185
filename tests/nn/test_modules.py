import numpy as np
import pytest

import nnjit as nj
from tests.nets import assert_same, floats


def build(net, shape=(4,), **options):
    return nj.Model(net, shape, device="reference", seed=0, **options)


class Block(nj.Module):
    def __init__(self):
        self.linear, self.bn, self.relu = nj.Linear(4, bias=False), nj.BatchNorm(), nj.ReLU()

    def forward(self, x):
        return self.relu(x + self.relu(self.bn(self.linear(x))))


class Tower(nj.Module):
    def __init__(self):
        self.blocks, self.heads = [Block(), Block()], {"value": nj.Linear(1)}
        self.blocks[0].parent = self

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.heads["value"](x)


def test_attributes_name_the_weights_as_in_pytorch():
    own = ["linear.weight", "bn.weight", "bn.bias", "bn.running_mean", "bn.running_var"]
    expected = [f"blocks.{n}.{name}" for n in (0, 1) for name in own] + ["heads.value.weight", "heads.value.bias"]
    assert list(build(Tower()).state_dict()) == expected


def test_activations_cover_every_use_of_every_layer():
    model, x = build(Block()), floats(3, 4)
    found = model.activations(x)
    assert list(found) == ["linear", "bn", "relu", "relu:1"]
    np.testing.assert_array_equal(found["relu"], np.maximum(found["bn"], 0))
    np.testing.assert_array_equal(found["relu:1"], model.predict(x))
    assert list(build(Tower()).activations(x, ["blocks.1"])) == ["blocks.1"]
    with pytest.raises(nj.DataError, match="Did you mean 'linear'"):
        model.activations(x, ["liner"])


def test_a_layer_used_twice_shares_its_weights():
    shared = nj.Linear(4, bias=False)
    model, x = build(nj.Sequential(shared, shared)), floats(3, 4).astype(np.float64)
    weights = model.state_dict()
    w = weights["0.weight"]
    np.testing.assert_array_equal(weights["1.weight"], w)
    np.testing.assert_allclose(model.predict(x), x @ w.T @ w.T)
    ones = np.ones((3, 4))
    _, gradients = model.backward(x, ones)
    assert list(gradients) == ["0.weight"]
    np.testing.assert_allclose(gradients["0.weight"], ones.T @ (x @ w.T) + (ones @ w).T @ x)

    model.load_state_dict({"1.weight": 2 * w})
    assert_same(model.state_dict(), {"0.weight": 2 * w, "1.weight": 2 * w})
    with pytest.raises(nj.DataError, match="one shared weight"):
        model.load_state_dict({"0.weight": w, "1.weight": 3 * w})


def test_two_models_of_one_net_have_their_own_weights():
    net = Block()
    first, second = build(net, loss="mse"), build(net)
    before = second.state_dict()
    first.train_step(floats(5, 4), floats(5, 4, seed=1))
    assert_same(second.state_dict(), before)


def test_a_module_with_its_own_parameter_and_a_function_as_a_layer():
    class Scale(nj.Module):
        def forward(self, x):
            return x * self.parameter("gain", x.shape[-1:], 2.0) + self.buffer("shift", (), 1.0)

    model = build(nj.Sequential(Scale(), lambda x: -x), (2,))
    assert model.predict([[1, 2]]).tolist() == [[-3, -5]]
    assert list(model.backward([[1, 2]], [[1, 1]])[1]) == ["0.gain"]


def forwarding(function):
    return type("Net", (nj.Module,), {"forward": lambda self, x: function(x)})()


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (lambda: forwarding(lambda x: nj.Linear(2)(x)), "Make it in `__init__`"),
        (lambda: forwarding(lambda x: None), "must return a traced value"),
        (lambda: forwarding(nj.ops.sum), "a row for each sample"),
        (lambda: nj.Module(), "must define `forward`"),
        (lambda: nj.Sequential(nj.ReLU), r"write `ReLU\(\)`"),
        (lambda: nj.Sequential("relu"), "Expected a layer"),
        (lambda: nj.Sequential(*[nj.Linear(2)] * 2), "Make a layer for each"),
        (lambda: nj.Sequential(lambda x: (x, x), nj.ReLU()), "cannot take 2 inputs"),
    ],
)
def test_misuse_is_explained(net, message):
    with pytest.raises(nj.NnjitError, match=message):
        build(net())


def test_a_layer_cannot_be_called_on_data():
    with pytest.raises(nj.TraceError, match="build a model"):
        nj.Linear(2)(floats(1, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": (-1, 4)}, "without the batch"),
        ({"dtype": "float16"}, "'float32' or 'float64'"),
        ({"input_dtype": "text"}, "input_dtype"),
        ({"precision": "half"}, "precision"),
        ({"threads": 0}, "threads"),
        ({"seed": -1}, "seed"),
        ({"device": "tpu"}, "no device called"),
        ({"loss": "crossentropy"}, "Did you mean 'cross_entropy'"),
        ({"loss": ["mse", "mse"]}, "an entry for each output"),
        ({"metrics": ["accuracy"]}, "need a `loss`"),
        ({"loss": "mse", "metrics": ["acc"]}, "no metric 'acc'"),
        ({"optimizer": nj.optim.Adam}, r"write `Adam\(\)`"),
        ({"optimizer": nj.optim.Adam(overrides={"head": {"lr": 1}})}, "no layer 'head'"),
    ],
)
def test_bad_arguments_of_a_model(options, message):
    with pytest.raises(nj.NnjitError, match=message):
        nj.Model(nj.Linear(2), **{"input_shape": (4,), "device": "cpu"} | options)
