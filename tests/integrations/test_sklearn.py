"""The estimators, under scikit-learn's own checks and in its pipelines and searches."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes, load_iris, make_multilabel_classification
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import log_loss, recall_score
from sklearn.model_selection import GridSearchCV, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

import nnjit as nj
from nnjit.sklearn import NetClassifier, NetRegressor

IRIS = load_iris()
X, Y = StandardScaler().fit_transform(IRIS.data), IRIS.target_names[IRIS.target]


def classifier(net=None, **params):
    return NetClassifier(net, **{"device": "cpu", "random_state": 0} | params)


def regressor(net=None, **params):
    return NetRegressor(net, **{"device": "cpu", "random_state": 0} | params)


def perceptron(outputs, width=16, last=nj.Identity):
    return nj.Sequential(nj.Linear(width), nj.ReLU(), nj.Linear(outputs), last())


def assert_same_weights(first, second):
    np.testing.assert_equal(first.model_.state_dict(), second.model_.state_dict())


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout


# scikit-learn's conventions


@parametrize_with_checks([NetClassifier(device="cpu"), NetRegressor(device="cpu")])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("make", [classifier, regressor])
def test_feature_names(make):
    check_dataframe_column_names_consistency(type(make()).__name__, make(epochs=1))


def test_the_module_loads_on_first_use():
    code = """
import sys, nnjit as nj
from nnjit import *
assert "sklearn" in dir(nj) and not {"sklearn", "nnjit.sklearn"} & {*sys.modules, *globals()}
assert not hasattr(nj, "scikit")
print(nj.sklearn.NetClassifier(), nj.sklearn.NetRegressor(epochs=3))
"""
    assert run_python(code) == "NetClassifier() NetRegressor(epochs=3)\n"


def test_without_scikit_learn_only_its_use_fails():
    code = """
import inspect, sys
sys.modules["sklearn"] = None
import nnjit as nj
from nnjit import *
assert "sklearn" not in dict(inspect.getmembers(nj))
try:
    nj.sklearn
except ModuleNotFoundError as error:
    print(error)
"""
    [line] = run_python(code).splitlines()
    assert line.endswith("run `pip install scikit-learn`.")


@pytest.mark.usefixtures("true_estimates")
def test_no_arguments():
    assert NetClassifier().fit(X, Y).score(X, Y) > 0.85
    x, y = load_diabetes(return_X_y=True)  # the targets are near 150
    assert NetRegressor().fit(x, y).score(x, y) > 0.45


def test_a_fit_is_that_of_a_model():
    fitted = classifier(perceptron, epochs=3, batch_size=20, optimizer="rmsprop", lr=0.003, random_state=7).fit(X, Y)
    optimizer = nj.optim.RMSprop(0.003)
    model = nj.Model(perceptron(3), 4, loss="cross_entropy", optimizer=optimizer, device="cpu", dtype="float64", seed=7)
    history = model.fit(X, IRIS.target, epochs=3, batch_size=20, verbose=False)
    np.testing.assert_equal(fitted.model_.state_dict(), model.state_dict())
    assert (fitted.history_["loss"], fitted.history_.steps, fitted.n_iter_) == (history["loss"], history.steps, 3)


def test_random_state():
    def seed(random_state):
        return classifier(epochs=1, random_state=random_state).fit(X, Y).model_.seed

    shared = np.random.RandomState(0)
    assert seed(np.random.RandomState(0)) == seed(shared) != seed(shared)
    np.random.seed(0)  # noqa: NPY002 (None stands for this generator)
    assert seed(None) == seed(np.random.RandomState(0)) != seed(None)


def test_pickles_train_on_and_clones_start_afresh():
    first = classifier(perceptron(3), epochs=2, warm_start=True).fit(X, Y)
    second, third = pickle.loads(pickle.dumps(first)), clone(first)
    assert_same_weights(first, third.fit(X, Y))
    assert_same_weights(first.fit(X, Y), second.fit(X, Y))
    assert second.history_.epochs == [0, 1, 2, 3]


# Pipelines and searches


def test_a_search_in_two_processes_matches_one_in_this():
    def net(outputs, width):  # local, as in a notebook
        return nj.Sequential(nj.Linear(width), nj.ReLU(), nj.Linear(outputs))

    pipeline = make_pipeline(StandardScaler(), classifier(net, epochs=40, threads=1))
    grid = {"netclassifier__lr": [1e-6, 0.02], "netclassifier__net__width": [1, 24]}
    here, there = (GridSearchCV(pipeline, grid, cv=2, n_jobs=n, error_score="raise").fit(IRIS.data, Y) for n in (1, 2))
    np.testing.assert_equal(here.cv_results_["mean_test_score"], there.cv_results_["mean_test_score"])
    assert there.best_params_ == {"netclassifier__lr": 0.02, "netclassifier__net__width": 24}
    assert there.best_estimator_[-1].model_.state_dict()["0.weight"].shape == (24, 4)
    assert there.best_score_ > 0.9
    assert pipeline[-1].net_options is None


def test_a_search_can_set_the_optimizers_settings():
    given = nj.optim.SGD(0.1)
    estimator = classifier(epochs=1).set_params(optimizer=given, optimizer__momentum=0.9)
    assert (estimator.fit(X, Y).model_.optimizer, given.momentum) == (nj.optim.SGD(0.1, momentum=0.9), 0)
    assert classifier().set_params(optimizer__weight_decay=0.1).optimizer == nj.optim.Adam(weight_decay=0.1)
    with pytest.raises(nj.DataError, match="no Adam setting 'momentum'"):
        classifier().set_params(optimizer__momentum=0.9)


@pytest.mark.parametrize(("threads", "expected"), [(None, 1), (2, 2)])
def test_workers_keep_to_their_share_of_the_cores(threads, expected):
    def where(estimator, x, y):
        return {"process": os.getpid(), "threads": estimator.model_._runtime.state.engine.settings.threads}

    with parallel_config("loky", inner_max_num_threads=1):
        results = cross_validate(regressor(epochs=1, threads=threads), X, IRIS.target, cv=2, n_jobs=2, scoring=where)
    assert os.getpid() not in results["test_process"]
    assert results["test_threads"].tolist() == [expected] * 2


def test_data_frames_of_mixed_types():
    frame = pd.DataFrame(IRIS.data, columns=list("abcd")).assign(kind=pd.Categorical(Y))
    targets = pd.DataFrame({"cost": 1e6 + 1e5 * IRIS.target, "share": frame["a"] / 1000})
    columns = make_column_transformer((OneHotEncoder(), ["kind"]), remainder=StandardScaler())
    pipeline = make_pipeline(columns, regressor())
    assert pipeline.fit(frame, targets[["cost"]]).predict(frame).shape == (150, 1)
    assert pipeline.score(frame, targets["cost"]) > 0.98

    fitted = classifier(epochs=1).fit(frame[list("abcd")], frame["kind"])
    assert (fitted.feature_names_in_.tolist(), fitted.classes_.tolist()) == (list("abcd"), sorted(set(Y)))
    both = regressor().fit(frame[["c", "d"]], frame[["a", "b"]])
    assert both.predict(frame[["c", "d"]]).shape == (150, 2)


def test_text():
    texts, labels = ["good fine film", "bad dull film", "fine plot", "dull plot"] * 5, [True, False] * 10
    pipeline = make_pipeline(TfidfVectorizer(), classifier(lr=0.01)).fit(texts, labels)
    assert pipeline.predict(["a fine day", "so dull"]).tolist() == [True, False]


@pytest.mark.parametrize("params", [{}, {"shuffle": False}, {"early_stopping": True, "class_weight": "balanced"}])
def test_sparse_rows_train_as_dense_ones_do(params, monkeypatch):
    monkeypatch.setattr("nnjit.sklearn.tables.DENSE_ELEMENTS", 4 * 64)
    x = np.maximum(X, 0)
    dense, thin = (
        classifier(epochs=2, warm_start=True, **params).fit(rows, Y).fit(rows, Y) for rows in (x, sparse.coo_array(x))
    )
    assert_same_weights(dense, thin)
    np.testing.assert_allclose(thin.predict_proba(sparse.csc_matrix(x)), dense.predict_proba(x), rtol=1e-12)


# Nets


@pytest.mark.parametrize(
    ("classes", "outputs", "last"),
    [(3, 3, nj.Identity), (3, 3, nj.Softmax), (3, 3, nj.LogSoftmax), (2, 2, nj.Softmax)]
    + [(2, 1, last) for last in (nj.Identity, nj.Sigmoid)],
)
def test_probabilities_are_those_that_the_loss_trained(classes, outputs, last):
    x, y, numbers = X[-50 * classes :], Y[-50 * classes :], np.arange(classes).repeat(50)
    fitted = classifier(perceptron(outputs, last=last), lr=0.01).fit(x, y)
    assert log_loss(y, fitted.predict_proba(x)) == pytest.approx(fitted.model_.evaluate(x, numbers)["loss"])
    assert fitted.score(x, y) > 0.9


def test_a_sigmoid_for_each_class():
    fitted = classifier(perceptron(3, last=nj.Sigmoid), lr=0.01).fit(X, Y)
    own = fitted.model_.predict(X)
    np.testing.assert_allclose(fitted.predict_proba(X), own / own.sum(1, keepdims=True))
    assert fitted.score(X, Y) > 0.9


def test_a_loss_of_your_own():
    def negative_margin(logits, labels):
        return nj.ops.sum(nj.ops.maximum(0.0, 1 - logits * (2.0 * (labels[:, None] == np.arange(3)) - 1)), -1)

    for loss in negative_margin, nj.losses.CrossEntropy(label_smoothing=0.1), "binary_cross_entropy":
        fitted = classifier(loss=loss, lr=0.01).fit(X, Y)
        assert fitted.score(X, Y) > 0.9
        np.testing.assert_allclose(fitted.predict_proba(X).sum(1), 1)


def test_images():
    class Net(nj.Module):
        def __init__(self, outputs, channels):
            self.conv, self.head = nj.Conv2d(channels, 3), nj.Sequential(nj.Flatten(), nj.Linear(outputs))

        def forward(self, x):
            return self.head(nj.ops.relu(self.conv(x)))

    (x, y), test = nj.datasets.digits()
    for estimator in classifier(Net, net_options={"channels": 4}), classifier():
        assert estimator.set_params(epochs=5, lr=0.01).fit(x, y).score(*test) > 0.9
        with pytest.raises(nj.ShapeError, match=r"\(rows, 1, 8, 8\)"):
            estimator.predict(x[:, :, 1:])


def test_indices():
    x = np.random.default_rng(0).integers(0, 20, (200, 3))
    net = nj.Sequential(nj.Embedding(20, 4), nj.Flatten(), nj.Linear(2))
    estimator = classifier(net, input_dtype="int64", lr=0.03)
    assert cross_val_score(estimator, x, x[:, 1] % 2, cv=2).min() > 0.9
    with pytest.raises(nj.DataError, match="index 20"):
        estimator.fit(x + 1, x[:, 1] % 2)


@pytest.mark.parametrize(
    ("given", "dtype", "expected"),
    [("f8", None, "f8"), ("i8", None, "f8"), ("f4", None, "f4"), ("u1", None, "f4"), ("f8", "float32", "f4")],
)
def test_the_data_decides_the_precision(given, dtype, expected):
    x, narrow = IRIS.data.astype(given), X.astype(np.float32)
    assert classifier(epochs=1, dtype=dtype).fit(x, IRIS.target).predict_proba(x).dtype == expected
    assert regressor(epochs=1, dtype=dtype).fit(narrow, x[:, 0]).predict(narrow).dtype == expected


@pytest.mark.parametrize("params", [{}, {"optimizer": "sgd", "lr": 0.1}])
def test_the_default_regressor_does_not_depend_on_the_targets_units(params, tmp_path):
    x, y, scale, shift = X[:, :2], X[:, 2:], np.array([1e-7, 1e5]), np.array([0, 1e9])
    plain, scaled = regressor(**params).fit(x, y), regressor(**params).fit(x, y * scale + shift)
    np.testing.assert_allclose((scaled.predict(x) - shift) / scale, plain.predict(x), atol=1e-6)
    assert scaled.model_.evaluate(x, y * scale + shift)["loss"] == pytest.approx(1 - plain.score(x, y))
    scaled.model_.save(tmp_path / "model")
    np.testing.assert_equal(nj.load(tmp_path / "model", device="cpu").predict(x), scaled.predict(x))
    with pytest.raises(nj.ShapeError, match="2 numbers a row, but it has 1"):
        scaled.partial_fit(x, y[:, 0])


def test_on_a_gpu(cuda):
    x, y = X[::5].astype(np.float32), Y[::5]
    there, here = (classifier(hidden_layer_sizes=4, epochs=2, device=name).fit(x, y) for name in (cuda, "cpu"))
    assert all(device.startswith("cuda") for device in there.model_.placement.values())
    np.testing.assert_allclose(there.predict_proba(x), here.predict_proba(x), atol=1e-5)


# Targets and weights


def test_several_labels():
    x, y = make_multilabel_classification(200, n_classes=4, random_state=0)
    fitted = classifier(lr=0.01).fit(x, pd.DataFrame(y.astype(bool)))
    assert fitted.predict(x).dtype == bool
    assert (fitted.predict(x) == y).mean() > 0.95
    np.testing.assert_allclose(fitted.predict_proba(x), 1 / (1 + np.exp(-fitted.model_.predict(x))))
    assert_same_weights(fitted, clone(fitted).fit(x, sparse.csr_array(y)))


def test_class_weights_multiply_sample_weights():
    rows = np.r_[50:100, 100:150:10]
    x, y, weights = X[rows, :2], Y[rows], np.linspace(1, 2, 55)
    by_class = classifier(class_weight={"virginica": 4}).fit(x, y, weights)
    assert_same_weights(by_class, classifier().fit(x, y, weights * np.where(y == "virginica", 4, 1)))
    plain, balanced = (classifier(class_weight=each).fit(x, y).predict(x) for each in (None, "balanced"))
    assert recall_score(y, balanced, pos_label="virginica") > recall_score(y, plain, pos_label="virginica")


# Training on, and stopping


def test_partial_fits_and_warm_starts_add_up():
    whole, warm, partial = classifier(epochs=4).fit(X, Y), classifier(epochs=2, warm_start=True), classifier()
    for _ in range(4):
        partial.partial_fit(X, Y, classes=IRIS.target_names[::-1])
    for other in warm.fit(X, Y).fit(X, Y), partial:
        assert_same_weights(whole, other)
        assert other.history_["loss"] == whole.history_["loss"]
    assert (whole.n_iter_, warm.n_iter_, partial.n_iter_) == (4, 2, 1)


def test_partial_fit_may_see_one_class_at_a_time():
    estimator = classifier().partial_fit(X[-1:], Y[-1:], classes=IRIS.target_names)
    assert estimator.partial_fit(X[:9], Y[:9]).predict_proba(X).shape == (150, 3)
    with pytest.raises(nj.DataError, match="'rose', but the model's classes are 'setosa'"):
        estimator.partial_fit(X[:1], ["rose"])
    with pytest.raises(nj.DataError, match="needs `classes`"):
        classifier().partial_fit(X, Y)


def test_the_classes_of_several_labels_name_the_columns():
    y = np.eye(3)[IRIS.target]
    assert classifier().partial_fit(X, y, classes=[0, 1, 2]).predict(X).shape == y.shape
    with pytest.raises(nj.ShapeError, match="`classes` must name each of the 3 columns of `y`, but it has 2"):
        classifier().partial_fit(X, y, classes=[0, 1])


@pytest.mark.filterwarnings("error:The first targets")
def test_a_regressor_warns_when_its_first_batch_gives_no_scale():
    y = 1e5 * X[:, 0]
    with pytest.warns(UserWarning, match="The first targets do not vary") as caught:
        estimator = regressor().partial_fit(X[:1], y[:1])
    assert caught[0].filename == __file__
    estimator.partial_fit(X[:1], y[:1])
    regressor().partial_fit(X[:9], y[:9])
    regressor(perceptron).partial_fit(X[:1], y[:1])


def test_changes_between_warm_starts():
    estimator = classifier(epochs=1, warm_start=True).fit(X, Y)
    before = pickle.loads(pickle.dumps(estimator))
    assert_same_weights(estimator.set_params(lr=0, validation_split=0.2).fit(X, Y), before)
    assert np.isnan(estimator.history_["val_loss"]).tolist() == [True, False]
    assert estimator.set_params(optimizer="sgd", lr=0.1).fit(X, Y).model_.optimizer == nj.optim.SGD(0.1)
    with pytest.raises(nj.DataError, match="'hidden_layer_sizes' changed"):
        estimator.set_params(hidden_layer_sizes=(5, 5)).fit(X, Y)


def test_early_stopping_keeps_the_best_epoch():
    noise = np.random.default_rng(0).permutation(Y)
    stopped = classifier(early_stopping=True, patience=3, lr=0.01, metrics=["accuracy"]).fit(X, noise)
    best = int(np.argmin(stopped.history_["val_loss"])) + 1
    assert stopped.n_iter_ == best + 3 == len(stopped.history_["val_accuracy"])
    assert_same_weights(stopped, classifier(validation_split=0.1, epochs=best, lr=0.01).fit(X, noise))


def test_ctrl_c_keeps_what_was_learnt():
    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    estimator = classifier(callbacks=[interrupt])
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(X, Y)
    assert estimator.n_iter_ == 2
    assert_same_weights(estimator, classifier(epochs=2).fit(X, Y))


@pytest.mark.parametrize(
    ("params", "data", "message"),
    [
        ({"net": perceptron(5)}, {}, r"3 classes, but the net gives 5 outputs. End it in `Linear\(3\)`"),
        ({"net": nj.Sequential(nj.Linear(3), lambda x: (x, x))}, {}, "must give one array"),
        ({"net": lambda: perceptron(3)}, {}, "makes one from the number of outputs"),
        ({"net": perceptron, "net__depth": 2}, {}, "unexpected keyword argument 'depth'"),
        ({"net": perceptron(3), "net__width": 2}, {}, "To take 'width'"),
        ({"net": perceptron, "hidden_layer_sizes": 8}, {}, "only the default net"),
        ({"net": perceptron(3, last=nj.Tanh)}, {}, "from_logits"),
        ({"net_options": 3}, {}, "`net_options` must be a dict"),
        ({"hidden_layer_sizes": (8, 0)}, {}, "`hidden_layer_sizes` must be an integer"),
        ({"hidden_layer_sizes": "64"}, {}, "but got '64'"),
        ({"input_dtype": "words"}, {}, "`input_dtype` must name"),
        ({"class_weight": {"rose": 2}}, {}, "keys among 'setosa'"),
        ({"class_weight": np.ones(3)}, {}, "keys among 'setosa'"),
        ({"class_weight": dict.fromkeys(Y, 0)}, {}, "nothing to learn from"),
        ({"random_state": "0"}, {}, "`random_state` must be"),
        ({"validation_split": 1}, {}, "`validation_split` must be"),
        ({"validation_split": 0.01}, {}, "`validation_split` cannot hold out 0.01 of 150 rows.*number of classes"),
        ({"early_stopping": True}, {"X": X[:51], "y": Y[:51]}, "cannot hold out 0.1 of 51 rows.*only 1 member"),
        ({"validation_split": 0.5}, {"sample_weight": np.arange(150) == 0}, "no weight"),
        ({"batch_size": 0}, {}, "`batch_size` must be"),
        ({"lr": -1}, {}, "`lr` must be"),
        ({"optimizer": "sgd", "lr": 1e300}, {}, "diverged"),
        ({}, {"sample_weight": -np.ones(150)}, "must not be negative"),
        ({}, {"y": np.column_stack([IRIS.target] * 2)}, "MultiOutputClassifier"),
        ({}, {"y": ["rose"] * 150}, "one class: 'rose'"),
    ],
)
def test_a_fit_that_fails_says_why_and_changes_nothing(params, data, message):
    fitted, fresh = classifier(epochs=1).fit(X[50:, :2], Y[50:]), classifier(epochs=1)
    before = fitted.predict(X[:, :2])
    for estimator in fitted, fresh:
        with pytest.raises(nj.NnjitError, match=message):
            estimator.set_params(**params).fit(**{"X": X, "y": Y} | data)
    np.testing.assert_equal(fitted.predict(X[:, :2]), before)
    with pytest.raises(NotFittedError):
        fresh.predict(X)


def test_a_regressors_net_must_fit_its_targets():
    with pytest.raises(nj.ShapeError, match="2 numbers a row, but the net gives 1"):
        regressor(perceptron(1)).fit(X, X[:, :2])


@pytest.mark.parametrize("loss", [None, nj.losses.CrossEntropy(label_smoothing=0.01)])
def test_balanced_classes_stay_balanced_in_small_batches(loss):
    x, y = np.zeros((2000, 1), np.float32), np.arange(2000) % 100 == 0
    options = {"optimizer": nj.optim.SGD(0.01), "epochs": 8, "device": "cpu", "random_state": 0}
    classifier = NetClassifier(nj.Linear(2), loss=loss, class_weight="balanced", **options).fit(x, y)
    shares, smoothing = np.array([0.99, 0.01]), loss.label_smoothing if loss else 0
    weighted = (shares + smoothing * (0.5 - shares)) / shares
    assert classifier.predict_proba(x[:1])[0] == pytest.approx(weighted / weighted.sum(), abs=0.04)


def test_a_masked_value_does_not_become_a_number():
    plain = np.ones((4, 2))
    masked, fitted = np.ma.masked_array(plain, np.eye(4, 2)), NetRegressor(epochs=1, device="cpu").fit(plain, plain)
    for attempt in (
        lambda: fitted.predict(masked),
        lambda: fitted.fit(plain, masked),
        lambda: fitted.fit(plain, plain, masked[:, 0]),
    ):
        with pytest.raises(nj.DataError, match="masked"):
            attempt()
