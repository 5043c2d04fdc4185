"""Any sequence of calls gives the reference's answers, or an nnjit error that leaves the model as it was."""

import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import nnjit as nj
from nnjit.display.tables import Report
from nnjit.io import saving
from tests.checks import assert_within
from tests.nets import assert_same, blobs, floats

X, Y = blobs(12)
JUNK = [
    *(None, True, -1, 0, 2.5, float("nan"), float("inf"), 1j, "", "nonsense", b"bytes", object()),
    *([], [None], ["word"], [[1], [1, 2]], (1, 2), {}, {"a": 1}, {0: "a"}, {1}),
    *(np.zeros(0), np.zeros((0, 4)), np.zeros((12, 5)), np.zeros((12, 4, 1)), X[:5], Y[:5], Y + 1, Y - 1, Y + 0.5),
    *(X * np.nan, X * 1j, X.astype(str), np.ma.masked_array(X, X > 0), np.float64(1e300) * X),
]
BATCH = {"x": X, "y": Y, "sample_weight": None}
CALLS = {  # with a good value for every argument
    "fit": BATCH
    | {"epochs": 1, "batch_size": 6, "shuffle": True, "validation_data": None, "validation_split": 0}
    | {"class_weight": None, "callbacks": (), "verbose": False},
    "train_step": BATCH,
    "evaluate": BATCH,
    "loss_and_gradients": BATCH,
    "predict": {"x": X, "batch_size": None, "training": False},
    "activations": {"x": X, "paths": None},
    "backward": {"x": X, "output_gradient": floats(12, 3), "training": True},
    "apply_gradients": {"gradients": {}},
    "load_state_dict": {"d": {}, "skip": ()},
    "to": {"device": "cpu"},
    "explain": {"batch_size": 6},
}
ARGUMENTS = [(method, name) for method, arguments in CALLS.items() for name in arguments]
rows = st.sampled_from([2, 5, 12])


def build(widths, is_stateful, device):
    hidden = [[nj.Linear(width), nj.ReLU(), *[nj.Dropout(0.25)] * is_stateful] for width in widths]
    net = nj.Sequential(*[nj.BatchNorm()] * is_stateful, *(layer for each in hidden for layer in each), nj.Linear(3))
    optimizer = nj.optim.SGD(0.01, momentum=0.5)  # Adam would magnify the rounding of a gradient near 0
    return nj.Model(net, (4,), loss="cross_entropy", optimizer=optimizer, device=device, seed=0)


def everything_in(model):
    description, arrays, _ = saving.pack(model._snapshot())
    return description, arrays


def assert_agree(ours, theirs):
    if isinstance(theirs, nj.History):
        assert_agree((dict(ours), ours.steps, ours.epochs), (dict(theirs), theirs.steps, theirs.epochs))
    elif isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_agree([ours[key] for key in theirs], list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_agree(*pair)
    elif isinstance(theirs, np.ndarray | np.floating | float) and np.asarray(theirs).dtype.kind == "f":
        assert np.shape(ours) == np.shape(theirs)
        assert_within(ours, theirs, 1e-4)
    elif isinstance(theirs, nj.Model | Report):  # `to` gives the model itself, and a report describes its device
        assert type(ours) is type(theirs)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (1, 2),
        ("a", "b"),
        (np.float32(1), np.float32(2)),
        (0, None),
        (np.array([10**6]), np.array([10**6 + 1])),
        (1e-6, 2e-6),
    ],
)
def test_any_difference_is_a_disagreement(ours, theirs):
    assert_agree({"result": [theirs]}, {"result": [theirs]})
    with pytest.raises(AssertionError):
        assert_agree({"result": [ours]}, {"result": [theirs]})


def call_both(model, reference, method, *args, **kwargs):
    """Returns whether the call was accepted."""
    description, arrays = everything_in(model)
    try:
        ours = getattr(model, method)(*args, **kwargs)
    except nj.NnjitError as error:
        assert everything_in(model)[0] == description
        assert_same(everything_in(model)[1], arrays)
        with pytest.raises(type(error)):
            getattr(reference, method)(*args, **kwargs)
        return False
    assert_agree(ours, getattr(reference, method)(*args, **kwargs))
    return True


class Session(RuleBasedStateMachine):
    devices = ("cpu", "reference")

    @initialize(widths=st.lists(st.integers(1, 20), max_size=2), is_stateful=st.booleans())
    def start(self, widths, is_stateful):
        self.model, self.reference = (build(widths, is_stateful, device) for device in ("cpu", "reference"))
        self.is_frozen = False

    @rule(widths=st.lists(st.integers(1, 20), max_size=2))
    def build_another(self, widths):
        self.start(widths, is_stateful=True)

    def call(self, method, *args, **kwargs):
        return call_both(self.model, self.reference, method, *args, **kwargs)

    @rule(batch_size=st.sampled_from([5, 12]), epochs=st.integers(1, 2), split=st.sampled_from([0, 0.25]))
    def fit(self, batch_size, epochs, split):
        options = {"batch_size": batch_size, "epochs": epochs, "validation_split": split, "verbose": False}
        assert self.call("fit", X, Y, **options) != self.is_frozen

    @rule(rows=rows, in_two_calls=st.booleans())
    def step(self, rows, in_two_calls):
        if self.is_frozen or not in_two_calls:
            assert self.call("train_step", X[:rows], Y[:rows]) != self.is_frozen
            return
        for model in self.model, self.reference:
            model.apply_gradients(model.loss_and_gradients(X[:rows], Y[:rows])[1])

    @rule(rows=st.integers(1, 12))
    def predict_and_evaluate(self, rows):
        assert self.call("predict", X[:rows])
        assert self.call("evaluate", X[:rows], Y[:rows])

    @rule()
    def freeze_or_thaw(self):
        assert self.call("unfreeze" if self.is_frozen else "freeze")
        self.is_frozen = not self.is_frozen

    @rule(lr=st.sampled_from([0, 0.003, 0.02]))
    def set_the_rate(self, lr):
        self.model.optimizer.lr = self.reference.optimizer.lr = lr

    @rule(data=st.data())
    def move(self, data):
        self.model.to(data.draw(st.sampled_from(self.devices)))

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            self.model.save(Path(folder, "model"))
            self.model = nj.load(Path(folder, "model"), device="cpu")

    @rule(is_pickled=st.booleans())
    def copy(self, is_pickled):
        self.model = pickle.loads(pickle.dumps(self.model)) if is_pickled else copy.deepcopy(self.model)

    @rule(argument=st.sampled_from(ARGUMENTS), junk=st.sampled_from(JUNK))
    def pass_junk(self, argument, junk):
        method, name = argument
        self.call(method, **CALLS[method] | {name: junk})

    @invariant()
    def weights_agree(self):
        assert_agree(self.model.state_dict(), self.reference.state_dict())


def test_any_sequence_of_calls():
    run_state_machine_as_test(Session, settings=settings(max_examples=10, stateful_step_count=20))


@pytest.mark.full
def test_any_sequence_of_calls_with_moves_to_a_gpu(cuda, monkeypatch):
    monkeypatch.setattr(Session, "devices", ("cpu", cuda, "reference"))
    run_state_machine_as_test(Session, settings=settings(max_examples=25, stateful_step_count=30))


def foreign_errors(call, junk=JUNK):
    """What `call` raises for each kind of junk, other than nnjit's own errors."""
    found = {}
    for each in junk:
        try:
            call(each)
        except nj.NnjitError:
            pass
        except Exception as error:
            found.setdefault(repr(error)[:100], repr(each)[:30])
    return found


@pytest.mark.parametrize(("method", "name"), ARGUMENTS)
def test_junk_in_any_argument(method, name):
    model, reference = (build([], False, device) for device in ("cpu", "reference"))
    junk = [each for each in JUNK if not (name == "d" and isinstance(each, str))]  # a missing file is an OSError
    assert not foreign_errors(lambda each: call_both(model, reference, method, **CALLS[method] | {name: each}), junk)


@pytest.mark.parametrize(
    "name",
    "net input_shape loss loss_weights optimizer metrics device dtype input_dtype precision threads seed".split(),  # noqa: SIM905
)
def test_junk_in_any_argument_of_a_new_model(name):
    good = {"net": nj.Linear(3), "input_shape": (4,), "loss": "mse", "device": "cpu"}
    assert not foreign_errors(lambda each: nj.Model(**good | {name: each}))


def test_junk_for_a_layer_an_optimizer_or_a_path():
    model, not_paths = build([], False, "cpu"), [each for each in JUNK if not isinstance(each, str | bytes)]
    assert not foreign_errors(model.freeze) | foreign_errors(model.unfreeze)
    assert not foreign_errors(lambda each: setattr(model, "optimizer", each))
    assert not foreign_errors(model.save, not_paths) | foreign_errors(nj.load, not_paths)
