"""Training on batches whose lengths differ."""

import gc

import numpy as np
import pytest

import nnjit as nj
from nnjit.data import screens
from nnjit.runtime import plan_cache
from nnjit.runtime.executor import Executor
from tests.nets import assert_near, floats
from tests.training.test_devices import on_gpu


def tagger(shape=(None, 4), device="reference", loss="cross_entropy", **options):
    net = nj.Sequential(nj.Linear(3))
    return nj.Model(net, shape, loss=loss, optimizer=nj.optim.SGD(0.5), device=device, seed=0, **options)


def tagged(rows, length):
    x = floats(rows, length, 4, seed=length)
    return x, x[..., :3].argmax(-1)


def test_fit_on_arrays_is_that_of_the_fixed_model(device):
    free = tagger(device=device, metrics=["accuracy"])
    for length in 5, 1:
        fixed = tagger((length, 4), device, metrics=["accuracy"])
        fixed.load_state_dict(free.state_dict())
        options = {"batch_size": 4, "shuffle": False, "validation_split": 0.2, "verbose": False}
        ours, theirs = (model.fit(*tagged(10, length), **options) for model in (free, fixed))
        assert [ours[name] for name in ("loss", "val_accuracy")] == [theirs[name] for name in ("loss", "val_accuracy")]
        assert_near(free.state_dict(), fixed.state_dict(), 0)


def test_fit_on_batches_of_differing_lengths_is_a_step_on_each(device):
    batches, validation = [tagged(rows, length) for rows, length in ((4, 3), (2, 9), (4, 1))], tagged(8, 20)
    fitted, stepped = (tagger(device=device, metrics=["accuracy"]) for _ in range(2))
    history = fitted.fit(batches, epochs=10, validation_data=validation, verbose=False)
    assert history.steps == pytest.approx([stepped.train_step(*each) for _ in range(10) for each in batches])
    assert history["val_accuracy"][-1] == stepped.evaluate(*validation)["accuracy"] > 0.8


def test_arrays_on_the_gpu(cuda):
    ours, theirs = tagger(device=cuda), tagger(device=cuda)
    for x, y in tagged(4, 3), tagged(4, 9):
        assert ours.train_step(on_gpu(x), on_gpu(y)) == theirs.train_step(x, y)


def test_metrics_over_differing_lengths():
    def largest(prediction, target):
        return np.abs(prediction - target).max((1, 2))

    model = tagger(loss="mse", metrics=["r2", "mae", largest])
    model.optimizer.lr = 0
    batches = [(floats(n, length, 4), floats(n, length, 3, seed=1)) for n, length in ((2, 3), (3, 1), (1, 3), (2, 6))]
    history = model.fit(batches, validation_data=batches, verbose=False)
    errors = [row for x, y in batches for row in model.predict(x) - y]
    targets = np.concatenate([y.reshape(-1, 3) for _, y in batches])
    expected = {
        "loss": np.mean([np.mean(row**2) for row in errors]),
        "mae": np.mean([np.abs(row).mean() for row in errors]),
        "largest": np.mean([np.abs(row).max() for row in errors]),
        "r2": np.mean(1 - (np.concatenate(errors) ** 2).mean(0) / targets.var(0)),
    }
    for name, value in expected.items():
        assert [history[name][0], history[f"val_{name}"][0]] == pytest.approx([value] * 2, rel=1e-5), name


def test_weights_for_each_position_mask_the_padding():
    model, (x, y) = tagger(), tagged(2, 6)
    masked = model.evaluate(x, y, sample_weight=np.tile(np.arange(6) < 4, (2, 1)).astype(float))
    assert masked == pytest.approx(model.evaluate(x[:, :4], y[:, :4]))


def test_the_classes_may_lie_along_a_free_axis():
    net = nj.Sequential(nj.Linear(1), lambda x: x[..., 0])
    model = nj.Model(net, (None, 4), loss="cross_entropy", metrics=["accuracy"], device="reference")
    assert model.evaluate(floats(2, 1, 4), np.zeros(2, int)) == {"loss": 0, "accuracy": 1}
    with pytest.raises(nj.DataError, match="from 0 to 2"):
        model.evaluate(floats(2, 3, 4), np.array([0, 3]))


@pytest.mark.parametrize(
    ("loss", "target_shape"),
    [
        (lambda p, t: ((p - t) ** 2).sum(1) / p.shape[1], lambda n: (n, 3)),
        (lambda p, t: (p.sum(2) - t) ** 2, lambda n: (n,)),
        (lambda p, t: (p.mean(1) - t) ** 2, lambda n: (3,)),
    ],
)
def test_a_users_loss_is_saved_for_every_length(loss, target_shape, tmp_path):
    model = tagger(loss=loss)
    model.train_step(floats(2, 3, 4), floats(2, *target_shape(3)))
    model.save(tmp_path / "model")
    loaded = nj.load(tmp_path / "model", device="reference")
    for length in 1, 6:
        x, y = floats(2, length, 4), floats(2, *target_shape(length))
        assert loaded.evaluate(x, y)["loss"] == pytest.approx(loss(model.predict(x), y).mean(), rel=1e-5)


def test_a_cycle_of_lengths_is_traced_once(monkeypatch):
    model, batches = tagger(device="cpu"), [tagged(2, length) for length in range(1, 81)]
    for x, y in batches:
        model.predict(x), model.train_step(x, y)
    monkeypatch.delattr(Executor, "trace")
    monkeypatch.delattr(type(model._checker), "inputs")
    for x, y in batches:
        model.predict(x), model.train_step(x, y)


def test_what_is_kept_for_each_length_is_bounded(monkeypatch):
    monkeypatch.setattr(plan_cache, "MOST_PLANS", 4)
    monkeypatch.setattr(screens, "MOST_SCREENS", 4)
    model = tagger()
    for length in range(1, 40):
        assert model.predict(floats(2, length, 4)).shape == (2, length, 3)
    gc.collect()
    assert len(model._runtime._kinds) <= 8


def test_longer_rows_are_predicted_in_smaller_batches():
    model = tagger()
    kinds = (model._runtime.kind_of(model._checker.inputs(floats(1, length, 4))) for length in (2**8, 2**16))
    assert [kind.inference_batch for kind in kinds] == [1024, 4]


def test_reports():
    net = nj.Sequential(nj.Conv1d(2, 100, stride=2), nj.GlobalAvgPool())
    model = nj.Model(net, (1, None), loss="mse", device="cpu")
    assert "(batch, 2, n1 // 2 - 49)" in model.summary()
    assert "for a batch of 32, n1 = 128" in model.explain()
    assert "float32[32, 2, 1, 51]" in model.explain(input_shape=(1, 200))
    assert "(batch, 1, n1)" in [text.get_text() for text in model.draw().axes[0].texts]
    assert "linear" in str(tagger(device="cpu").profile(*tagged(2, 5)))
