import numpy as np
import pytest

import nnjit as nj
from tests.checks import assert_close
from tests.nets import blobs, floats, passing_through


def loss_and_gradient(loss, outputs, targets, device="reference", then=(), **options):
    model = passing_through(np.shape(outputs)[1], loss, device, then=then)
    value, gradients = model.loss_and_gradients(outputs, targets, **options)
    return value, gradients["0.bias"]


@pytest.mark.parametrize(
    ("loss", "then", "outputs", "targets", "value", "gradient"),
    [
        ("cross_entropy", [], [[1000, 0, -1000]], [2], 2000, [1, 0, -1]),
        ("cross_entropy", [nj.Softmax()], [[1000, 0, -1000]], [2], 2000, [1, 0, -1]),
        ("cross_entropy", [nj.Softmax(), nj.Flatten(), nj.Identity(device="cpu")], [[1000, 0]], [1], 1000, [1, -1]),
        ("binary_cross_entropy", [], [[100]], [0], 100, [1]),
        ("binary_cross_entropy", [nj.Sigmoid()], [[100]], [0], 100, [1]),
        ("binary_cross_entropy", [nj.Sigmoid(), nj.Reshape(())], [[100]], [0], 100, [1]),
        (nj.losses.BinaryCrossEntropy(from_logits=False), [], [[0.8]], [0], 1.6094379, [5]),
    ],
)
def test_cross_entropies_are_exact_at_the_extremes(device, loss, then, outputs, targets, value, gradient):
    found = loss_and_gradient(loss, outputs, targets, device, then)
    assert found[0] == pytest.approx(value, rel=1e-6)
    np.testing.assert_allclose(found[1], gradient, rtol=1e-6)


@pytest.mark.parametrize(
    ("loss", "value", "gradient"),
    [
        ("mse", (0.25 + 9) / 2, [0.5, -3]),
        ("mae", 1.75, [0.5, -0.5]),
        ("huber", (0.125 + 2.5) / 2, [0.25, -0.5]),
        (nj.losses.Huber(delta=4), (0.25 + 9) / 4, [0.25, -1.5]),
        ("mean_bias", -1.25, [0.5, 0.5]),
        (lambda prediction, target: nj.ops.sum(prediction * target, -1), 5.5, [1, 4]),
    ],
)
def test_regression_losses(loss, value, gradient):
    found = loss_and_gradient(loss, [[1.5, 1]], [[1, 4]])
    assert found[0] == pytest.approx(value)
    np.testing.assert_allclose(found[1], gradient)


def test_a_fused_softmax_still_predicts_probabilities():
    model = passing_through(2, "cross_entropy", "cpu", then=[nj.Softmax()])
    np.testing.assert_allclose(model.predict([[0, np.log(3)]]), [[0.25, 0.75]], rtol=1e-6)


@pytest.mark.parametrize(
    ("loss", "then"),
    [
        ("cross_entropy", [nj.Sigmoid()]),
        ("cross_entropy", [nj.LogSoftmax()]),
        ("cross_entropy", [nj.ReLU(), nj.Flatten()]),
        ("cross_entropy", [nj.Reshape((2, 2)), nj.Softmax(axis=1)]),
        ("cross_entropy", [nj.Reshape((2, 2)), nj.Softmax(), nj.Flatten()]),
        ("binary_cross_entropy", [nj.Softmax()]),
        ("binary_cross_entropy", [nj.Sigmoid(), nj.Dropout(0.1)]),
        ("binary_cross_entropy", [nj.Sigmoid(), lambda p: 1 - p]),
    ],
)
def test_any_other_final_activation_needs_a_choice(loss, then):
    with pytest.raises(nj.DataError, match="from_logits"):
        passing_through(4, loss, then=then)


def test_an_explicit_choice_and_mere_rescaling_are_accepted():
    expected = -np.log(np.exp(1) / (np.exp(1) + np.exp(2)))
    explicit = nj.losses.CrossEntropy(from_logits=True)
    assert loss_and_gradient(explicit, [[1, 2]], [0], then=[nj.ReLU()])[0] == pytest.approx(expected)
    assert loss_and_gradient("cross_entropy", [[2, 4]], [0], then=[lambda x: x / 2])[0] == pytest.approx(expected)


class Masked(nj.Module):
    def __init__(self):
        self.bias = nj.Bias()

    def forward(self, x, legal):
        return nj.ops.where(legal, self.bias(x), -np.inf)


def masked(loss, classes, device):
    return nj.Model(Masked(), [(classes,)] * 2, input_dtype=[None, bool], loss=loss, device=device)


def test_a_masked_class_with_no_target_costs_nothing(device):
    loss, gradients = masked("cross_entropy", 2, device).loss_and_gradients([[[0, 0]], [[False, True]]], [[0, 1]])
    assert loss == 0
    assert gradients["bias.bias"].tolist() == [0, 0]


def test_label_smoothing_spreads_over_the_finite_logits(device):
    model = masked(nj.losses.CrossEntropy(label_smoothing=0.2), 3, device)
    loss, gradients = model.loss_and_gradients([[[5, 0, np.log(3)]], [[False, True, True]]], [2])
    assert loss == pytest.approx(-0.1 * np.log(0.25) - 0.9 * np.log(0.75), rel=1e-6)
    np.testing.assert_allclose(gradients["bias.bias"], [0, 0.15, -0.15], atol=1e-6)


def test_a_column_of_predictions_pairs_with_a_vector_of_targets():
    assert loss_and_gradient("mse", [[1], [2], [3]], [1, 2, 6])[0] == 3
    for targets in [1, 2, 3], [[1], [2], [3]], np.ones((3, 1, 2)):
        with pytest.raises(nj.ShapeError, match="rows of shape"):
            loss_and_gradient("mse", np.ones((3, 2)), targets)


def test_sample_weights_count_as_repeats(device):
    x, y = floats(3, 4), np.array([0, 3, 1])
    weighted = loss_and_gradient("cross_entropy", x, y, device, sample_weight=[2, 0, 1])
    repeated = loss_and_gradient("cross_entropy", x[[0, 0, 2]], y[[0, 0, 2]], device)
    assert weighted[0] == pytest.approx(repeated[0], rel=1e-6)
    assert_close(weighted[1], repeated[1], 1e-6)
    nothing = loss_and_gradient("cross_entropy", x, y, device, sample_weight=[0, 0, 0])
    assert nothing[0] == 0
    assert not nothing[1].any()


@pytest.mark.parametrize("one_hot", [False, True])
def test_class_weights_are_sample_weights_by_label(one_hot):
    (x, y), extra = blobs(), np.linspace(1, 2, 60)
    targets, table = np.eye(4)[y] if one_hot else y, np.array([1, 5, 0.5, 1])
    by_class, by_row = (passing_through(4, "cross_entropy", seed=0) for _ in range(2))
    first = by_class.fit(x, targets, class_weight={1: 5, 2: 0.5}, sample_weight=extra, verbose=False)
    second = by_row.fit(x, targets, sample_weight=table[y] * extra, verbose=False)
    np.testing.assert_allclose(first.steps, second.steps)


def test_the_epochs_loss_is_the_weighted_mean_over_all_rows():
    model = passing_through(1, "mae", optimizer=nj.optim.SGD(0))
    history = model.fit([[1], [2], [4]], [0, 0, 0], sample_weight=[1, 1, 6], batch_size=2, shuffle=False, verbose=False)
    assert history["loss"] == [pytest.approx(27 / 8)]


@pytest.mark.parametrize(
    ("loss", "targets", "options", "message"),
    [
        ("binary_cross_entropy", [[0, 2]], {}, "value 2 in row 0, column 1, but the loss needs probabilities"),
        ("cross_entropy", [[0, 1, 0]], {}, "labels"),
        ("mse", [[0, np.nan]], {}, "value nan"),
        ("mse", [[0, 0]], {"sample_weight": [-1]}, "not negative"),
        ("mse", [[0, 0]], {"sample_weight": [1, 1]}, "has 2"),
        ("mse", [[0, 0]], {"class_weight": [1, 1]}, "needs a cross-entropy"),
        ("cross_entropy", [0], {"class_weight": {2: 1}}, "classes from 0 to 1"),
        (lambda p, t: nj.ops.mean(p - t), [[0, 0]], {}, "one value a row"),
    ],
)
def test_bad_targets_and_weights(loss, targets, options, message):
    with pytest.raises(ValueError, match=message):
        passing_through(2, loss).fit([[0, 0]], targets, verbose=False, **options)


def test_cross_entropy_of_one_output_is_refused():
    with pytest.raises(nj.ShapeError, match="binary_cross_entropy"):
        passing_through(1, "cross_entropy")


def test_a_loss_with_one_value_a_row_takes_one_weight_a_row():
    model = passing_through(4, lambda prediction, target: nj.ops.sum(prediction - target, -1))
    with pytest.raises(nj.ShapeError, match="one number for each row"):
        model.evaluate(np.ones((4, 4)), np.zeros((4, 4)), sample_weight=np.eye(4))


@pytest.mark.parametrize("loss", [nj.metrics.MSE, lambda prediction: prediction])
def test_what_cannot_be_a_loss_is_refused_at_once(loss):
    with pytest.raises(nj.DataError, match="must be a"):
        passing_through(1, loss)
