"""The metric "auc" is scikit-learn's `roc_auc_score`."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

import nnjit as nj
from tests.nn.test_metrics import scores

RANDOM = np.random.default_rng(0)
SIGNAL = RANDOM.standard_normal((3000, 4))
LABELS = (SIGNAL + RANDOM.standard_normal(SIGNAL.shape)).argmax(1)
LOGITS = {
    "usual": SIGNAL,
    "tied": SIGNAL.round(),
    "crowded": 5 + 1e-6 * SIGNAL,
    "extreme": 1e6 * SIGNAL,
    "constant": 0 * SIGNAL,
}


@pytest.mark.parametrize("then", [[], [nj.Sigmoid()]])
@pytest.mark.parametrize("outputs", [1, 4])
@pytest.mark.parametrize("kind", LOGITS)
def test_binary_and_multilabel(kind, outputs, then):
    x, y = LOGITS[kind][:, :outputs].astype(np.float32), np.eye(4)[LABELS, :outputs]
    predicted = nj.Model(nj.Sequential(nj.Bias(), *then), (outputs,), device="cpu").predict(x)
    expected = roc_auc_score(y.squeeze(), predicted.squeeze())
    assert scores("binary_cross_entropy", "auc", x, y, then=then)["auc"] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("kind", LOGITS)
def test_two_classes(kind):
    x, y = LOGITS[kind][:, :2].astype(np.float32), LABELS % 2
    expected = roc_auc_score(y, x[:, 1].astype(float) - x[:, 0])
    assert scores("cross_entropy", "auc", x, y)["auc"] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("then", [[], [nj.Softmax()]])
def test_each_class_against_the_rest(then, one_hot):
    x = SIGNAL.astype(np.float32)
    predicted = nj.Model(nj.Sequential(nj.Bias(), *then), (4,), device="cpu").predict(x)
    expected = roc_auc_score(LABELS, predicted if then else softmax(x.astype(float), 1), multi_class="ovr")
    found = scores("cross_entropy", "auc", x, np.eye(4)[LABELS] if one_hot else LABELS, then=then)
    assert found["auc"] == pytest.approx(expected, rel=1e-12)
