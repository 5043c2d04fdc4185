"""`save_state` and `load_state`."""

import pytest

import nnjit as nj
from tests.functions.steps import descent, learner, regressor
from tests.nets import assert_near, assert_same, floats

X, Y = floats(16, 4), floats(16, 3, seed=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state"


@pytest.mark.parametrize("calls_before", [0, 3])
def test_a_function_resumes_exactly(calls_before, device, path):
    ours, other = learner(device), learner(device, seed=1)
    ours.step(X, Y)
    ours.optimizer.lr = 0.5
    ours.model.freeze("0")
    ours.step(X, Y)
    ours.step.save_state(path)
    for _ in range(calls_before):
        other.step(X[:5], Y[:5])
    other.step.load_state(path)
    assert other.optimizer.lr == 0.5
    assert [ours.step(X, Y) for _ in range(2)] == [other.step(X, Y) for _ in range(2)]
    assert_same(other.state(), ours.state())


def test_the_state_moves_between_devices(cuda, path):
    ours, other = (regressor(device) for device in ("cpu", cuda))
    step, other_step = descent(ours), descent(other)
    step(X, Y)
    step.save_state(path)
    other_step.load_state(path)
    step(X, Y), other_step(X, Y)
    assert_near(other.state_dict(), ours.state_dict())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: regressor(optimizer="adam"), "SGD, not Adam"),
        (lambda: regressor(dtype="float32", inputs=5), "cannot be traced"),
        (lambda: nj.Model(nj.Linear(3), (4,), optimizer="sgd", device="cpu"), "lacks"),
    ],
)
def test_the_state_of_another_function_is_refused_and_changes_nothing(other, message, path):
    step, model = descent(regressor()), other()
    step(X, Y)
    step.save_state(path)
    before = model.state_dict()
    with pytest.raises(nj.FormatError, match=message):
        descent(model).load_state(path)
    assert_same(model.state_dict(), before)


def test_other_files_are_refused_by_name(path):
    model = regressor()
    step = descent(model)
    with pytest.raises(nj.DataError, match="not been called yet"):
        step.save_state(path)
    model.save(path)
    with pytest.raises(nj.FormatError, match=r"nj\.load|nnjit\.load"):
        step.load_state(path)
    step(X, Y)
    step.save_state(path)
    with pytest.raises(nj.FormatError, match="load_state"):
        nj.load(path)
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(nj.FormatError, match=r"damaged|checksum"):
        step.load_state(path)
