import copy
import pickle

import numpy as np
import pytest

import nnjit as nj
from nnjit.nn import layers
from tests.checks import check_layer
from tests.nets import floats

# Each layer, the shape of a sample, and that of its output.
CONTRACTS = [
    (nj.Linear(5), (2, 3), (2, 5)),
    (nj.Bias(bias_init="normal"), (3,), (3,)),
    (nj.Conv1d(4, 3, stride=2, padding=1, groups=2), (2, 7), (4, 4)),
    (nj.Conv2d(3, (2, 3), padding="same", dilation=(1, 2), bias=False), (2, 4, 5), (3, 4, 5)),
    (nj.ConvTranspose1d(4, 3, stride=2, output_padding=1, groups=2), (2, 3), (4, 8)),
    (nj.ConvTranspose2d(3, 4, stride=2, padding=1), (2, 3, 1), (3, 6, 2)),
    (nj.MaxPool1d(2), (2, 5), (2, 2)),
    (nj.MaxPool2d(3, stride=2, padding=1), (2, 5, 4), (2, 3, 2)),
    (nj.AvgPool1d(3, stride=1), (2, 5), (2, 3)),
    (nj.AvgPool2d((2, 1)), (2, 4, 3), (2, 2, 3)),
    (nj.GlobalAvgPool(), (2, 3, 4), (2,)),
    (nj.AdaptiveAvgPool2d((2, 3)), (2, 5, 4), (2, 2, 3)),
    (nj.Upsample(1.5, mode="bilinear"), (2, 3, 4), (2, 4, 6)),
    (nj.GroupNorm(2), (4, 3), (4, 3)),
    (nj.RMSNorm(), (2, 4), (2, 4)),
    (nj.PReLU(3), (3, 2), (3, 2)),
    (nj.BatchNorm(), (3, 2), (3, 2)),
    (nj.LayerNorm(), (2, 4), (2, 4)),
    (nj.Dropout(0.3), (6,), (6,)),
    (nj.Embedding(7, 3), (2,), (2, 3)),
    (nj.Flatten(), (2, 3), (6,)),
    (nj.LSTM(3, output="last", bidirectional=True), (4, 2), (6,)),
    *((kind(3, output="sequence"), (4, 2), (4, 3)) for kind in (nj.GRU, nj.RNN)),
    (nj.MultiheadAttention(2, causal=True), (5, 4), (5, 4)),
    (nj.TransformerEncoderLayer(2, dim_feedforward=6), (5, 4), (5, 4)),
    (nj.Reshape((-1, 2)), (6,), (3, 2)),
    (nj.Standardize([1, 2, 3], [2, 0, 1]), (3,), (3,)),
    (nj.Softmax(axis=1), (3, 2), (3, 2)),
    *((layer, (4,), (4,)) for layer in (nj.Identity(), nj.Sigmoid(), nj.Tanh(), nj.ReLU(), nj.LeakyReLU(0.2))),
    *((layer, (4,), (4,)) for layer in (nj.ClippedReLU(1), nj.ELU(), nj.GELU(), nj.Softplus(), nj.Swish())),
    (nj.LogSoftmax(), (4,), (4,)),
]
every_layer = pytest.mark.parametrize(("layer", "shape", "output"), CONTRACTS, ids=lambda part: repr(part))


def dtype_for(layer):
    return {"input_dtype": "int64"} if isinstance(layer, nj.Embedding) else {}


def test_every_layer_has_a_contract():
    assert {type(layer).__name__ for layer, *_ in CONTRACTS} >= set(layers.__all__) - {"DiffLinear"}


@every_layer
def test_shape_of_a_copy(layer, shape, output):
    model = nj.Model(pickle.loads(pickle.dumps(copy.deepcopy(layer))), shape, device="reference", **dtype_for(layer))
    x = np.abs(floats(3, *shape)).round() if dtype_for(layer) else floats(3, *shape)
    assert model.predict(x).shape == (3, *output)


@every_layer
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.full)])
def test_keeps_the_contract(layer, shape, output, where, request):
    device = request.getfixturevalue("cuda") if where == "cuda" else where
    x = np.array([[0, 6], [3, 3], [1, 0]]) if dtype_for(layer) else floats(3, *shape)
    check_layer(layer, shape, device, x=x)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: nj.Linear(784, 256), "`Linear(256)`"),
        (lambda: nj.Linear(in_features=784, out_features=256, bias=False), "`Linear(256, bias=False)`"),
        (lambda: nj.Conv2d(1, 32, 3), "`Conv2d(32, 3)`"),
        (lambda: nj.Conv2d(1, 32, kernel_size=3, padding=1), "`Conv2d(32, 3, padding=1)`"),
        (lambda: nj.Conv1d(3, 8, 5, 2), "`Conv1d(8, 5, stride=2)`"),
        (lambda: nj.BatchNorm(32), "`BatchNorm()`"),
        (lambda: nj.MaxPool2d(3, 2), "`MaxPool2d(3, stride=2)`"),
        (lambda: nj.Softmax(1), "`Softmax(axis=1)`"),
        (lambda: nj.ReLU(inplace=True), "unexpected keyword argument 'inplace'"),
    ],
)
def test_a_call_in_pytorchs_style_is_shown_the_right_one(make, advice):
    with pytest.raises(nj.TraceError) as caught:
        make()
    assert advice in str(caught.value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nj.Linear(0), "out_features"),
        (lambda: nj.Linear(2.5), "out_features"),
        (lambda: nj.Linear(2, weight_init="he"), "no initializer 'he'"),
        (lambda: nj.Linear(2, device="gpu"), "no device called 'gpu'"),
        (lambda: nj.Conv2d(4, 3, padding="full"), "padding"),
        (lambda: nj.Conv2d(4, 3, groups=3), "must divide"),
        (lambda: nj.Conv1d(4, (3, 3)), "kernel_size"),
        (lambda: nj.MaxPool2d(2, stride=0), "stride"),
        (lambda: nj.Dropout(1.5), "from 0 to 1"),
        (lambda: nj.BatchNorm(eps=0), "above 0"),
        (lambda: nj.Standardize(0, -1), "not negative"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_written(make, message):
    with pytest.raises(nj.NnjitError, match=message):
        make()


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nj.Conv2d(4, 3), (8, 8), r"\(batch, channels, height, width\), but got \(batch, 8, 8\)"),
        (nj.Conv2d(4, 3), (28, 28, 1), "does not fit"),
        (nj.Reshape((5,)), (6,), "[Cc]annot reshape"),
        (nj.Embedding(5, 2), (3,), 'input_dtype="int64"'),
        (nj.Standardize([1, 2, 3], 1), (3, 8, 8), "does not broadcast"),
        (nj.Softmax(axis=0), (3,), "is the batch"),
    ],
)
def test_a_wrong_input_names_the_layer(layer, shape, message):
    with pytest.raises(ValueError, match=f"layer '1'.*{message}"):
        nj.Model(nj.Sequential(nj.Identity(), layer), shape, device="cpu")


def test_standardize_counts_a_std_of_zero_as_one():
    model = nj.Model(nj.Standardize([1, 2], [2, 0]), (2,), device="cpu")
    assert model.predict([[5, 5]]).tolist() == [[2, 3]]


def test_dropout_masks_are_alike_on_every_device_and_new_at_each_step_and_use(device):
    class Twice(nj.Module):
        def __init__(self):
            self.bias, self.drop = nj.Bias(), nj.Dropout(0.5)

        def forward(self, x):
            return self.drop(self.bias(x)), self.drop(x)

    x = np.ones((4, 100), np.float32)
    model, reference = (nj.Model(Twice(), (100,), device=name, seed=3) for name in (device, "reference"))
    first, second = model.predict(x, training=True)
    np.testing.assert_array_equal(first, reference.predict(x, training=True)[0])
    assert set(first.flat) == {0, 2}
    assert 0.4 < (first != second).mean() < 0.6
    np.testing.assert_array_equal(model.backward(x, [x, 0 * x])[0], first)
    np.testing.assert_array_equal(model.predict(x)[0], x)
    model.apply_gradients({"bias.bias": np.zeros(100)})
    assert 0.4 < (model.predict(x, training=True)[0] != first).mean() < 0.6


def test_batch_norm_keeps_the_variance_of_large_close_values(device):
    net = nj.BatchNorm(momentum=1)
    x = (10000 + np.array([[0], [0.1], [0.2], [0.3]])).astype(np.float32)
    model = nj.Model(net, (1,), loss="mse", device=device)
    model.train_step(x, np.zeros(4))
    assert model.state_dict()["running_var"][0] * 3 / 4 == pytest.approx(x.astype(np.float64).var(), rel=1e-6)
    assert x.astype(np.float64).var() == pytest.approx(0.0125, rel=0.01)


@pytest.mark.parametrize("layer", [nj.Linear(2), nj.Conv1d(2, 1)])
def test_pixels_declared_as_integers_are_shown_the_fix(layer):
    with pytest.raises(nj.DataError, match=r"expected floats.*leave it out"):
        nj.Model(layer, (1, 4), input_dtype="uint8")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nj.ConvTranspose2d(4, 8, 4, 2, 1, 0, 2), "`ConvTranspose2d(8, 4, stride=2, padding=1, groups=2)`"),
        (lambda: nj.GroupNorm(2, 8, 0.1), "`GroupNorm(2, eps=0.1)`"),
        (lambda: nj.DiffLinear(4, 90, sparse=True), "`DiffLinear(4, in_features=90, sparse=True)`"),
        (lambda: nj.MaxPool2d(2, 2, 0, 1, True), "too many positional arguments"),
        (lambda: nj.Embedding(5, 3, None, 1.0), "too many positional arguments"),
        (lambda: nj.Upsample(None, 2, "bilinear"), "too many positional arguments"),
        (lambda: nj.LSTM(4, 8, 2, True, True), "too many positional arguments"),
    ],
)
def test_advice_for_pytorchs_positional_arguments_never_names_another_layer(make, message):
    with pytest.raises(nj.TraceError) as raised:
        make()
    assert message in str(raised.value)


class Headed(nj.Module):
    def __init__(self):
        self.lstm, self.head = nj.LSTM(4), nj.Linear(1)

    def forward(self, x):
        return self.head(self.lstm(x))


@pytest.mark.parametrize("net", [Headed(), nj.LSTM(4), nj.GRU(4)], ids=repr)
def test_a_recurrent_layers_pair_in_place_of_an_array_names_the_option(net):
    with pytest.raises(nj.NnjitError, match='`output="last"`'):
        nj.Model(net, (5, 3), device="reference")


def test_adaptive_pooling_to_a_free_size():
    net = nj.Sequential(lambda x: x + nj.AdaptiveAvgPool2d(x.shape[2:])(x[:, :, :1, :1]))
    x = floats(2, 1, 3, 5)
    np.testing.assert_allclose(nj.Model(net, (1, None, None), device="reference").predict(x), x + x[:, :, :1, :1])
