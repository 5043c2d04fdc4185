"""Class axes, padding, and sample and class weights: in the loss, in the metrics and over the batches of `fit`."""

import numpy as np
import pytest

import nnjit as nj
from nnjit.losses import BinaryCrossEntropy, CrossEntropy
from tests.checks import assert_close
from tests.nets import assert_near

RANDOM = np.random.default_rng(0)
IMAGES, PIXEL_LABELS = RANDOM.standard_normal((2, 3, 4, 16)), RANDOM.integers(0, 3, (2, 4, 16))
ONE_HOT = np.moveaxis(np.eye(3)[PIXEL_LABELS], -1, 1)


class Shift(nj.Module):
    def forward(self, x):
        return x + self.parameter("bias", x.shape[-1:], "zeros")


def model_of(shape, loss, net=None, device="reference", **options):
    options = {"optimizer": nj.optim.SGD(1.0), "dtype": "float64", "seed": 0} | options
    return nj.Model(net or Shift(), shape, loss=loss, device=device, **options)


def test_targets_with_their_classes_on_another_axis_are_refused():
    model = model_of((3, 4, 16), "cross_entropy")
    model.train_step(IMAGES, np.full(IMAGES.shape, 1 / 16))
    for targets in ONE_HOT, PIXEL_LABELS:
        with pytest.raises(nj.NnjitError, match=r"CrossEntropy\(axis=1\)"):
            model.train_step(IMAGES, targets)
    with pytest.raises(nj.DataError, match="along axis 1"):
        nj.ops.cross_entropy(IMAGES, ONE_HOT)
    assert model_of((3, 4, 16), CrossEntropy(axis=1)).evaluate(0 * IMAGES, ONE_HOT)["loss"] == pytest.approx(np.log(3))


@pytest.mark.parametrize("targets", [ONE_HOT, PIXEL_LABELS, PIXEL_LABELS[:, None]])
def test_classes_on_axis_1_are_as_on_the_last(targets, tmp_path):
    def last(x):
        return nj.ops.moveaxis(x, 1, -1)

    options = {"metrics": ["accuracy", "top_2"]}
    first = model_of((3, 4, 16), CrossEntropy(axis=1), nj.Sequential(Shift(), nj.Softmax(axis=1)), **options)
    first.save(tmp_path / "model")
    models = (
        nj.load(tmp_path / "model", device="reference"),
        model_of((3, 4, 16), "cross_entropy", nj.Sequential(Shift(), last), **options),
    )
    fits = (
        model.fit(IMAGES, y, epochs=2, class_weight=[1, 2, 5], verbose=False)
        for model, y in zip(models, (targets, PIXEL_LABELS), strict=True)
    )
    assert_near(*fits)


@pytest.mark.parametrize("axis", [0, 2, -2, 1.0])
def test_an_axis_that_cannot_hold_classes(axis):
    with pytest.raises(nj.NnjitError, match="axis"):
        model_of((3,), CrossEntropy(axis=axis))


@pytest.mark.parametrize(
    ("loss", "target", "gradient"),
    [
        (CrossEntropy(label_smoothing=0.2), [0], [0.5, -0.5]),
        (CrossEntropy(label_smoothing=0.2), [[1, 0]], [0.5, -0.5]),
        (CrossEntropy(), [[0.9, 0.1]], [0.5, -0.5]),
        (BinaryCrossEntropy(label_smoothing=0.2), [[0]], [-0.5]),
        (BinaryCrossEntropy(), [[0.1]], [-0.5]),
    ],
)
def test_each_classs_term_has_its_weight(loss, target, gradient):
    model = model_of((len(gradient),), loss, device="cpu")
    model.fit(np.zeros((1, len(gradient))), target, class_weight=[1, 19], verbose=False)
    assert_close(-model.state_dict()["bias"], np.array(gradient))


def test_a_row_of_zeros_among_one_hot_targets_has_no_class():
    history = model_of((2,), "cross_entropy").fit(
        np.zeros((2, 2)), [[0, 1], [0, 0]], class_weight=[1, 5], verbose=False
    )
    assert history["loss"] == pytest.approx([np.log(2)])


RARE = (np.arange(2000) % 100 == 7).astype(int)
BALANCED = np.array([1, 99])
IN_BATCHES = [(np.zeros((20, 2)), labels) for labels in RARE.reshape(-1, 20)]


@pytest.mark.parametrize(
    "data",
    [
        {"x": np.zeros((2000, 2)), "y": RARE, "class_weight": BALANCED},
        {"x": np.zeros((2000, 2)), "y": RARE, "sample_weight": BALANCED[RARE], "accumulate": 2},
        {"x": IN_BATCHES, "class_weight": BALANCED},
        {"x": lambda: iter(IN_BATCHES), "class_weight": BALANCED},
    ],
)
def test_a_rare_class_keeps_its_weight_in_small_batches(data):
    model = model_of((2,), "cross_entropy", nj.Sequential(Shift(), nj.Softmax()), "cpu", optimizer=nj.optim.SGD(0.02))
    history = model.fit(**data, epochs=6, batch_size=20, verbose=False)
    assert model.predict(np.zeros((1, 2)))[0, 1] == pytest.approx(0.5, abs=0.04)
    assert history["loss"][-1] == pytest.approx(np.log(2), abs=0.02)


def test_a_stream_reports_its_weighted_mean():
    x, y, weights = RANDOM.standard_normal((3, 12, 1))
    model, batches = (
        model_of((1,), "mse", optimizer=nj.optim.SGD(0.0)),
        zip(*(a.reshape(4, 3, 1) for a in (x, y, weights**2)), strict=True),
    )
    assert model.fit(batches, verbose=False)["loss"] == pytest.approx([np.average((x - y) ** 2, weights=weights**2)])


X, Y, NONE = np.ones((4, 2)), np.zeros(4, int), np.zeros(4)


@pytest.mark.parametrize(
    "data",
    [
        {"x": X, "y": Y, "sample_weight": NONE},
        {"x": X, "y": Y, "class_weight": {0: 0}},
        {"x": X, "y": Y - 100},
        {"x": [(X, Y, NONE)]},
        {"x": X, "y": Y, "validation_data": (X, Y, NONE)},
        {"x": X, "y": Y, "validation_data": [(X, Y, NONE)]},
        {"x": X, "y": Y, "sample_weight": [1, 1, 0, 0], "validation_split": 0.5, "shuffle": False},
        {"x": X, "y": Y, "sample_weight": [0, 0, 1, 1], "validation_split": 0.5, "shuffle": False},
    ],
)
def test_data_without_weight_is_refused_before_training(data):
    model = model_of((2,), CrossEntropy(ignore_index=-100))
    with pytest.raises(nj.DataError, match="any weight"):
        model.fit(**data, verbose=False)
    assert not model.state_dict()["bias"].any()


def test_one_batch_may_be_without_weight():
    model = model_of((2,), "cross_entropy")
    assert model.fit([(X, Y, NONE), (X, Y)], verbose=False)["loss"] == pytest.approx([np.log(2)])
    for data in (X, Y), (iter([(X, Y, NONE)]), None):
        with pytest.raises(nj.DataError, match="any weight"):
            model.evaluate(*data, sample_weight=None if data[1] is None else NONE)


SEQUENCES, TOKENS = RANDOM.standard_normal((6, 5, 4)), RANDOM.integers(0, 4, (6, 5))
IS_REAL = np.arange(5) < np.array([5, 1, 3, 0, 2, 4])[:, None]


@pytest.mark.parametrize("length", [5, None])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_padding_counts_for_nothing(device, length, request):
    device = request.getfixturevalue("cuda") if device == "cuda" else device
    options = {"metrics": ["accuracy", "top_2"], "device": device, "dtype": "float32"}
    packed = model_of((4,), "cross_entropy", **options | {"device": "reference"})
    expected = packed.fit(SEQUENCES[IS_REAL], TOKENS[IS_REAL], epochs=2, verbose=False)
    weighed, ignoring = (model_of((length, 4), CrossEntropy(ignore_index=n), **options) for n in (None, -100))
    assert_near(weighed.fit(SEQUENCES, TOKENS, sample_weight=IS_REAL, epochs=2, verbose=False), expected)
    padded = np.where(IS_REAL, TOKENS, -100)
    assert [ignoring.train_step(SEQUENCES, padded) for _ in range(2)] == pytest.approx(expected["loss"], rel=1e-5)
    assert_near(ignoring.evaluate(SEQUENCES, padded), packed.evaluate(SEQUENCES[IS_REAL], TOKENS[IS_REAL]))


def test_regression_metrics_leave_padding_out():
    targets, options = np.where(IS_REAL[..., None], SEQUENCES**2, 99), {"metrics": ["mae", "mse", "r2"]}
    expected = model_of((4,), "mse", **options).evaluate(SEQUENCES[IS_REAL], targets[IS_REAL])
    assert_near(model_of((None, 4), "mse", **options).evaluate(SEQUENCES, targets, sample_weight=IS_REAL), expected)
    x, y, weights = SEQUENCES.reshape(-1, 4), targets.reshape(-1, 4), IS_REAL.ravel()
    batches = [
        (x[:5], y[:5]),
        (x[5:15], y[5:15], weights[5:15]),
        (x[15:20], y[15:20], weights[15:20]),
        (x[20:], y[20:], weights[20:]),
    ]
    assert_near(model_of((4,), "mse", **options).evaluate(batches), expected)


def test_the_cross_entropy_op_leaves_padding_out(device):
    def loss(x, labels):
        return nj.ops.cross_entropy(x.mT, labels, axis=1, ignore_index=-100)

    x, padded = SEQUENCES.astype(np.float32), np.where(IS_REAL, TOKENS, -100)
    expected, packed = nj.vjp(nj.ops.cross_entropy, x[IS_REAL], TOKENS[IS_REAL], device="reference")
    actual, pullback = nj.vjp(loss, x, padded, device=device)
    assert_close(actual, expected)
    assert_close(pullback(1.0)[0][IS_REAL], packed(1.0)[0])
    assert not pullback(1.0)[0][~IS_REAL].any()
    nothing, pullback = nj.vjp(loss, x, np.full_like(padded, -100), device=device)
    assert (nothing, abs(pullback(1.0)[0]).max()) == (0, 0)
    assert np.isnan(nj.vjp(loss, x, padded - 1, device=device)[0])


def test_the_cross_entropy_op_checks_plain_targets():
    with pytest.raises(nj.DataError, match=r"label -1 in row 0, but with 3 outputs"):
        nj.ops.cross_entropy(IMAGES, PIXEL_LABELS - 1, axis=1, ignore_index=-100)
    with pytest.raises(nj.DataError, match="`ignore_index` is for labels"):
        nj.ops.cross_entropy(IMAGES, ONE_HOT, axis=1, ignore_index=-100)
    with pytest.raises(nj.ShapeError, match="axis 4 is out of range"):
        nj.ops.cross_entropy(IMAGES, PIXEL_LABELS, axis=4)


def test_a_step_on_nothing_but_padding_changes_nothing():
    model = model_of((None, 4), CrossEntropy(ignore_index=-100, label_smoothing=0.1), device="cpu", dtype="float32")
    assert model.train_step(SEQUENCES, np.full_like(TOKENS, -100)) == 0
    assert not model.state_dict()["bias"].any()


@pytest.mark.parametrize(("kind", "ignored"), [(np.int64, -100), (np.uint8, 255), (np.float32, 0)])
def test_each_step_finds_its_own_padding_and_checks_its_labels(kind, ignored):
    """From the second step on, a batch of a known shape takes the quick check."""
    net = nj.Sequential(Shift(), lambda x: [x, -x])
    model = model_of((5, 4), ["mse", CrossEntropy(ignore_index=ignored)], net, optimizer=nj.optim.SGD(0))
    for is_real in IS_REAL, ~IS_REAL, IS_REAL[::-1]:
        y = [SEQUENCES, np.where(is_real, TOKENS, ignored).astype(kind)[..., None]]
        assert model.train_step(SEQUENCES, y) == pytest.approx(model.evaluate(SEQUENCES, y)["loss"])
    y[1][2, 0] = 4
    with pytest.raises(nj.DataError, match="in row 2"):
        model.train_step(SEQUENCES, y)
