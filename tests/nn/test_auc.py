"""The metric "auc" is over all the rows, however they are batched. `tests/integrations` holds it to scikit-learn's."""

import math

import numpy as np
import pytest

import nnjit as nj
from nnjit.losses import CrossEntropy
from tests.nets import floats, passing_through
from tests.nn.test_metrics import scores


def by_pairs(score, is_positive):
    """The definition."""
    return np.mean(1 + np.sign(np.subtract.outer(score[is_positive], score[~is_positive]))) / 2


def model_of(shape, loss, net=np.positive, **options):
    return nj.Model(nj.Sequential(nj.Bias(), net), shape, loss=loss, metrics="auc", device="reference", **options)


def test_it_is_no_mean_of_batches(device):
    x, y = floats(50, 1).round(1), np.arange(50) >= 32  # in order, no batch of 16 has both classes
    model = passing_through(1, "binary_cross_entropy", device, metrics="auc", optimizer=nj.optim.SGD(0))
    history = model.fit(x, y, batch_size=16, shuffle=False, validation_data=(x[::-1], y), verbose=False)
    assert history["auc"] == pytest.approx([by_pairs(x[:, 0], y)], rel=1e-12)
    assert history["val_auc"] == pytest.approx([by_pairs(x[::-1, 0], y)], rel=1e-12)


def test_logits_whose_probabilities_round_to_one_keep_their_order(device):
    margins, y = 200 + floats(50), np.arange(50) % 2
    for classes in 2, 3:
        x = np.outer(margins, np.arange(classes) == 1)
        assert scores("cross_entropy", "auc", x, y, device)["auc"] == pytest.approx(by_pairs(margins, y == 1))


@pytest.mark.parametrize("axis", [1, -1])
def test_each_place_of_a_sequence_is_a_sample_unless_it_is_padding(axis):
    x, y = floats(6, 5, 3), np.random.default_rng(0).choice([0, 1, 2, -100], (6, 5))
    expected = model_of((3,), "cross_entropy").evaluate(x[y >= 0], y[y >= 0])["auc"]
    model = nj.Model(
        lambda x: nj.ops.moveaxis(x, -1, axis),
        (None, 3),
        loss=CrossEntropy(axis=axis, ignore_index=-100),
        metrics="auc",
        device="reference",
    )
    ragged = [(x[:2], y[:2]), (x[2:, :1], y[2:, :1]), (x[2:, 1:], y[2:, 1:])]
    assert model.evaluate(x, y)["auc"] == model.evaluate(ragged)["auc"] == expected


@pytest.mark.parametrize(("shape", "given"), [((None,), (4,)), ((1, 2, 2), (1, 2, 2)), ((None, 1), (4, 1))])
def test_binary_outputs_that_are_no_vector_of_labels_are_pooled(shape, given):
    x, y, weights = floats(9, *given), floats(9, *given, seed=1) > 0, np.arange(9) % 3
    model = nj.Model(np.tanh, shape, loss="mse", metrics="auc", device="reference")
    batches = [(x[:4], y[:4], weights[:4]), (x[4:6], y[4:6]), (x[6:], y[6:], weights[6:])]
    assert model.evaluate(batches)["auc"] == pytest.approx(by_pairs(x[weights > 0], y[weights > 0]))


def test_what_has_no_positive_or_no_negative_is_left_out():
    x, y = floats(20, 2), np.stack([np.arange(20) % 2, np.zeros(20)], 1)
    assert scores("binary_cross_entropy", "auc", x, y)["auc"] == pytest.approx(by_pairs(x[:, 0], y[:, 0] == 1))
    assert math.isnan(model_of((2,), "binary_cross_entropy").evaluate(x, 0 * y)["auc"])


def test_a_masked_class_ranks_last_and_a_nan_is_not_hidden():
    x, y = np.float32([[-np.inf, 0, 0], [0, -np.inf, -np.inf], [1, 1, 3]]), [1, 0, 2]
    masking = model_of((3,), "cross_entropy", lambda x: np.where(x < -9, -np.inf, x))
    assert masking.evaluate(x.clip(-10), y)["auc"] == 1
    assert math.isnan(model_of((1,), "mse", np.sqrt).evaluate([-1, 1, 2], [0, 0, 1])["auc"])


@pytest.mark.parametrize("last", [np.positive, nj.ops.softmax])
def test_a_loss_of_your_own_over_classes(last):
    def own(prediction, labels):
        return -(prediction * nj.ops.one_hot(labels, 3)).sum(1)

    x, y = floats(30, 3), np.arange(30) % 3
    assert model_of((3,), own, last).evaluate(x, y)["auc"] == model_of((3,), "cross_entropy").evaluate(x, y)["auc"]


def test_classes_on_a_free_axis_are_refused():
    model = nj.Model(np.negative, (None,), loss="cross_entropy", metrics="auc", device="reference")
    with pytest.raises(nj.ShapeError, match="'auc' needs a fixed number of classes"):
        model.evaluate(floats(2, 3), [0, 1])


def test_it_is_saved_and_higher_is_better(tmp_path):
    model_of((1,), "binary_cross_entropy").save(tmp_path / "model")
    model, stop = nj.load(tmp_path / "model", device="reference"), nj.callbacks.StopAt("auc", 0.7)
    assert model.fit([1, 2, 3, 4], [0, 1, 0, 1], epochs=3, callbacks=[stop], verbose=False)["auc"] == [0.75]
