"""`nj.fit`: any step in the native epoch loop."""

import signal

import numpy as np
import pytest

import nnjit as nj
from tests.functions.steps import descent, learner, regressor, scalar, squared_error
from tests.nets import assert_near, assert_same, floats

X, Y = floats(50, 4), floats(50, 3, seed=1)


def fit(step, *arrays, **options):
    return nj.fit(step, *arrays or (X, Y), **{"batch_size": 16, "verbose": False} | options)


def test_it_equals_calls_on_the_batches(device):
    ours, twin = learner(device), learner(device)
    history = fit(ours.step, epochs=2, shuffle=False)
    logs = [twin.step(X[at : at + 16], Y[at : at + 16]) for _ in range(2) for at in range(0, 50, 16)]
    assert_same(ours.state(), twin.state())
    assert history.steps == [log["loss"] for log in logs]
    assert list(history) == ["loss", "scale"]
    assert history["scale"][1] == np.average([log["scale"] for log in logs[4:]], weights=[16, 16, 16, 2])


def test_it_equals_the_fit_of_a_model(device):
    model, twin, options = regressor(device), regressor(device), {"epochs": 3, "validation_data": (X[:20], -Y[:20])}
    history = fit(descent(model), seed=0, validation_step=lambda x, y: squared_error(model(x), y), **options)
    expected = twin.fit(X, Y, batch_size=16, verbose=False, **options)
    assert_near(dict(history), dict(expected))
    assert_near(model.state_dict(), twin.state_dict())


def test_nested_results_and_those_of_one_element_are_logged():
    history = fit(lambda x: {"critic": {"loss": x.sum() * 0}, "scale": np.ones(1), "rows": x[:, 0]}, X[:17])
    assert dict(history) == {"critic.loss": [0], "scale": [1]}


def test_a_step_whose_model_was_replaced_is_refused():
    model = regressor()
    step = nj.function(lambda x, y: model.minimize(squared_error(model(x), y)))
    step(X[:16], Y[:16])
    model = regressor(seed=1)
    with pytest.raises(nj.TraceError, match="define the function again"):
        fit(step)


def test_each_epoch_takes_every_row_once_in_a_new_order():
    history = fit(lambda row: {"row": row.sum()}, np.arange(20), batch_size=1, epochs=2, seed=0)
    first, second = history.steps[:20], history.steps[20:]
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second


def test_a_checkpoint_resumes_exactly(tmp_path):
    whole, resumed = learner(), learner(seed=1)
    history = fit(whole.step, epochs=4, callbacks=nj.callbacks.Checkpoint(tmp_path / "{epoch}"))
    resumed.step.load_state(tmp_path / "2")
    rest = fit(resumed.step, epochs=2)
    assert (rest.epochs, rest["loss"]) == (history.epochs[2:], history["loss"][2:])
    assert_same(resumed.state(), whole.state())


def test_early_stopping_restores_the_best_state():
    position = scalar(0)
    history = fit(
        lambda x: position.assign(position + 1),
        X[:16],
        epochs=10,
        validation_data=(X,),
        validation_step=lambda x: {"loss": abs(position - 3)},
        callbacks=nj.callbacks.EarlyStopping(patience=2),
    )
    assert (history["val_loss"], position.numpy()) == ([2, 1, 0, 1, 2], 3)


def test_a_callback_sees_each_step_and_its_changes_count():
    model, seen = regressor(optimizer=nj.optim.SGD(0.1)), []

    class Halt(nj.callbacks.Callback):
        def on_step_end(self, step, logs):
            seen.append((step, model.state_dict()))
            model.optimizer.lr = 0
            self.model.stop_training = step == 2

    fit(descent(model), callbacks=Halt())
    assert [step for step, _ in seen] == [0, 1, 2]
    assert_same(seen[2][1], seen[0][1])


def test_divergence_names_the_batch_and_keeps_the_steps_before():
    ours, twin, y = learner(), learner(), Y.copy()
    y[40] = 1e30
    with pytest.raises(nj.DivergenceError, match="epoch 1, batch 3"):
        fit(ours.step, X, y, shuffle=False)
    fit(twin.step, X[:32], y[:32], shuffle=False)
    assert_same(ours.state(), twin.state())


def test_ctrl_c_leaves_whole_steps():
    a, b = nj.Variable(0), nj.Variable(0)
    step = nj.function(lambda x: (a.assign(a + 1), b.assign(b + 1))[0], "cpu")
    with pytest.raises(KeyboardInterrupt):
        fit(step, X, epochs=5, callbacks=lambda epoch, logs: epoch == 1 and signal.raise_signal(signal.SIGINT))
    assert (a.numpy(), b.numpy(), step.history.epochs) == (8, 8, [0, 1])


@pytest.mark.parametrize(("step", "shown"), [(lambda x: {"gap": x.mean()}, "gap"), (lambda x: None, "1/1")])
def test_progress_shows_what_the_step_returns(step, shown, capsys):
    fit(step, X, verbose=True)
    text = "".join(capsys.readouterr())
    assert shown in text
    assert "nan" not in text
    assert "loss" not in text


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((X,), {}, r"must be a function of \(arrays\[0\]\)"),
        ((X, Y[:9]), {}, "has 9"),
        ((X, np.where(Y > 1, np.nan, Y)), {}, r"arrays\[1\]"),
        ((X, Y), {"validation_data": (X, Y)}, "need each other"),
        ((X, Y), {"batch_size": 0}, "batch_size"),
        ((X, Y), {"callbacks": nj.callbacks.EarlyStopping()}, "val_loss"),
        ((X[:0], Y[:0]), {}, "no rows|empty"),
    ],
)
def test_bad_input_is_refused_before_any_step(arrays, options, message):
    model = regressor()
    with pytest.raises(nj.NnjitError, match=message):
        fit(descent(model), *arrays, **options)
    assert_same(model.state_dict(), regressor().state_dict())
