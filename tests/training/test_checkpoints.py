"""The best model is never lost, a callback's memory belongs to one model, and a save that will fail fails first."""

import os
import stat
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

import nnjit as nj
from nnjit.callbacks import Checkpoint, EarlyStopping
from nnjit.io.saving.tensors import file_parts
from tests.nets import assert_same

X, Y = np.ones((2, 1)), np.zeros(2)


@nj.optimizer
def climb(weight, gradient, lr):
    return weight + lr


def rising(seed=0, start="zeros"):
    """Its validation loss is its weight, which goes up by the rate at each epoch."""
    net = nj.Linear(1, bias=False, weight_init=start)
    return nj.Model(net, (1,), loss="mean_bias", optimizer=climb(1.0), device="reference", seed=seed)


def fit(model, callbacks, epochs=1):
    return model.fit(X, Y, epochs=epochs, validation_data=(X, Y), callbacks=callbacks, verbose=False)


def weight_in(path):
    return load_file(path)["weight"].item()


@pytest.mark.parametrize("source", ["best", "last", "weights", "no score"])
def test_a_resumed_run_must_beat_its_best_file(source, tmp_path):
    best, last = tmp_path / "best", tmp_path / "last"
    fit(rising(), [Checkpoint(last), Checkpoint(best, monitor="val_loss")], 2)
    if source == "weights":
        (model := rising(seed=5)).load_state_dict(best)
        fit(model, Checkpoint(best, monitor="val_loss"))
    else:
        model = nj.load(last if source == "last" else best, device="reference")
    if source == "no score":
        model.save(best)
    fit(model, Checkpoint(best, monitor="val_loss"))
    assert weight_in(best) == 1
    model.optimizer.lr = 0.0
    model.load_state_dict({"weight": [[0.5]]})
    fit(model, Checkpoint(best, monitor="val_loss"))
    assert weight_in(best) == 0.5


def test_a_resumed_step_must_beat_its_best_file(tmp_path):
    def run():
        level = nj.Variable(0.0)
        step = nj.function(lambda x: level.assign(level + 1) or {"loss": level + x.sum() * 0}, "reference")
        if (path := tmp_path / "best").exists():
            step.load_state(path)
        nj.fit(step, X, callbacks=Checkpoint(path, monitor="loss"), verbose=False)
        return load_file(path)["variables/0"]

    assert run() == run() == 1


def test_another_model_starts_with_no_score_to_beat(tmp_path):
    checkpoint = Checkpoint(tmp_path / "best", monitor="val_loss")
    fit(rising(), checkpoint)
    fit(rising(start=lambda shape, rng: np.full(shape, 7.0)), checkpoint)
    assert weight_in(tmp_path / "best") == 8
    other = nj.Model(nj.Linear(1, bias_init="ones"), (1,), loss="mse", loss_weights=1e9, device="reference", seed=0)
    for callbacks in (), Checkpoint(tmp_path / "best", monitor="val_loss"):
        history = fit(other, callbacks)
    assert (history["val_loss"][0] > 8, "bias" in load_file(tmp_path / "best")) == (True, True)


def test_fields_in_the_path(tmp_path):
    (folder := tmp_path / "run{lr}").mkdir()
    patterns = "m{epoch:02d}-{val_loss:.2f}", "{epoch}/m{'a': 1}"
    fit(rising(), [Checkpoint(folder / pattern) for pattern in patterns], 2)
    files = {str(path.relative_to(folder).as_posix()) for path in folder.rglob("m*")}
    assert files == {"m01-1.00", "m02-2.00", "1/m{'a': 1}", "2/m{'a': 1}"}


def test_a_resumed_run_finds_its_best_file_by_the_pattern(tmp_path):
    fit(rising(), Checkpoint(tmp_path / "m{epoch}", monitor="val_loss"))
    fit(nj.load(tmp_path / "m1", device="reference"), Checkpoint(tmp_path / "m{epoch}", monitor="val_loss"))
    assert os.listdir(tmp_path) == ["m1"]


@pytest.mark.parametrize("name", ["m{val_los}", "m{loss:d}", ".", "missing/m", "m" * 300, "m{epoch:0300d}"])
def test_a_path_that_cannot_be_saved_to_fails_before_training(name, tmp_path):
    model = rising()
    with pytest.raises((nj.DataError, OSError)):
        fit(model, Checkpoint(tmp_path / name))
    assert (model.state_dict()["weight"], os.listdir(tmp_path)) == (0, [])


def test_a_model_that_cannot_be_saved_fails_before_training(tmp_path):
    metrics = [[lambda prediction, target: 0], [lambda prediction, target: 1]]
    model = nj.Model(
        nj.Sequential(nj.Linear(1), lambda x: (x, x)), (1,), loss="mse", metrics=metrics, device="reference"
    )
    with pytest.raises(nj.FormatError, match="two different things"):
        model.fit(X, [Y, Y], callbacks=Checkpoint(tmp_path / "m"), verbose=False)
    assert model.history is None


def test_min_delta_governs_only_patience():
    model, stopper = rising(), EarlyStopping(patience=2, min_delta=10, mode="max")
    assert fit(model, stopper, 9)["val_loss"] == [1, 2, 3]
    assert (model.state_dict()["weight"], stopper.best_epoch) == (3, 2)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.png")
    (link := tmp_path / "link").symlink_to(pipe)
    model = rising()
    for attempt in (model.save, lambda path: fit(model, Checkpoint(path))):
        for path in pipe, link:
            with pytest.raises(nj.DataError, match="pipe"):
                attempt(path)
    with pytest.raises(nj.DataError, match="pipe"):
        fit(model, nj.callbacks.LivePlot(pipe))
    assert (stat.S_ISFIFO(pipe.stat().st_mode), model.history) == (True, None)


def test_weights_from_a_models_file(tmp_path):
    source, *copies = (nj.Model(nj.Linear(2), (3,), loss="mse", device="reference", seed=seed) for seed in range(3))
    source.train_step(np.ones((1, 3)), np.ones((1, 2)))
    source.save(path := tmp_path / "model")
    for model, given in zip(copies, (path, load_file(path)), strict=True):
        model.load_state_dict(given)
        assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [
        ("BF16", np.uint16([0x3FC0, 0xC000, 0x3B00])),
        ("F8_E5M2", np.uint8([0x3E, 0xC0, 0x18])),
        ("F8_E4M3", np.uint8([0x3C, 0xC0, 0x01])),
    ],
)
def test_weights_in_floats_that_numpy_lacks(dtype, bits, tmp_path):
    header, contents = file_parts({"weight": bits[None]}, {})
    text = bytes(header[8:]).replace(f"U{8 * bits.itemsize}".encode(), dtype.encode())
    (path := tmp_path / "weights").write_bytes(len(text).to_bytes(8, "little") + text + contents)
    model = nj.Model(nj.Linear(1, bias=False), (3,), device="reference")
    model.load_state_dict(str(path))
    assert model.state_dict()["weight"].tolist() == [[1.5, -2, 2**-9]]


def test_saving_takes_one_more_copy(tmp_path):
    model = nj.Model(nj.Linear(1000), (1000,), loss="mse", device="cpu")
    model.train_step(np.ones((1, 1000)), np.ones((1, 1000)))
    model.save(path := tmp_path / "model")
    tracemalloc.start()
    try:
        model.save(path)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * path.stat().st_size
    finally:
        tracemalloc.stop()
