import sys
from types import SimpleNamespace

import matplotlib
import numpy as np
import pytest

import nnjit as nj
from nnjit.training import live_plot
from tests.nets import assert_same, blobs, mlp

matplotlib.use("agg")


@pytest.fixture
def drawings(monkeypatch):
    """How many steps there had been at each drawing, on a clock that a drawing moves by 0.5 s."""
    record = SimpleNamespace(steps=[], now=0.0)

    def curves(history, **options):
        record.steps.append(len(history.steps))
        record.now += 0.5
        return SimpleNamespace(savefig=lambda *args, **options: None)

    monkeypatch.setattr(live_plot, "curves", curves)
    monkeypatch.setattr(live_plot, "time", SimpleNamespace(monotonic=lambda: record.now))
    return record


@pytest.mark.parametrize(("interval", "steps"), [(0, [1, 6, 11, 16, 20]), (8, [9, 17, 20]), (100, [20])])
def test_drawing_waits_for_the_interval_and_for_ten_times_its_own_cost(drawings, interval, steps, tmp_path):
    def batches():
        for _ in range(20):
            drawings.now += 1
            yield blobs()

    mlp().fit(batches, callbacks=nj.callbacks.LivePlot(tmp_path / "loss.png", interval=interval), verbose=False)
    assert drawings.steps == steps


def test_it_writes_an_image_and_changes_no_result(tmp_path):
    plain, plotted, path = mlp(), mlp(), tmp_path / "loss.svg"
    plain.fit(*blobs(), epochs=2, validation_split=0.2, verbose=False)
    plotted.fit(*blobs(), epochs=2, validation_split=0.2, callbacks=nj.callbacks.LivePlot(path, interval=0))
    assert "validation" in path.read_text()
    assert_same(plotted.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        (None, nj.DataError, "needs a file"),
        ("loss.txt", nj.DataError, "must end in"),
        ("no such folder/loss.png", FileNotFoundError, "does not exist"),
        (3, nj.DataError, "must be a str"),
    ],
)
def test_nowhere_to_draw_is_refused_before_training(path, error, message):
    model = mlp()
    with pytest.raises(error, match=message):
        model.fit(*blobs(), callbacks=nj.callbacks.LivePlot(path))
    assert model.history is None


def test_a_folder_is_refused_before_training(tmp_path):
    model, folder = mlp(), tmp_path / "loss.png"
    folder.mkdir()
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        model.fit(*blobs(), callbacks=nj.callbacks.LivePlot(folder))
    assert model.history is None


def test_a_lone_step_can_be_seen():
    history = nj.History()
    history.steps.append(1.0)
    [line] = history.plot().axes[0].lines
    assert line.get_marker() == "."


def test_without_matplotlib_there_is_a_hint(monkeypatch):
    painters = "matplotlib", "nnjit.training.inspection.drawing.painting"
    for name in [name for name in sys.modules if name.startswith(painters)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for use in mlp().draw, nj.History().plot, lambda: mlp().fit(*blobs(), callbacks=nj.callbacks.LivePlot("loss.png")):
        with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
            use()


def test_steps_lie_within_their_epochs():
    model = mlp()
    model.fit(*blobs(), verbose=False)
    history = model.fit(*blobs(), epochs=2, batch_size=15, verbose=False)
    by_epoch, by_step = history.plot().axes[0].lines
    assert list(by_epoch.get_xdata()) == [2, 3]
    np.testing.assert_array_equal(by_step.get_xydata().T, [np.arange(1.25, 3.1, 0.25), history.steps])
