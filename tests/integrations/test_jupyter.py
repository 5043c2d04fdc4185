"""Cells that run in a real kernel, and the notebooks as they are committed."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
SETUP = """
import itertools, tempfile, time
from unittest import mock
import nnjit as nj
from nnjit.backends import cache
from tests.nets import blobs, mlp

def compile_one(*unused):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict("os.environ", NNJIT_CACHE_DIR=folder):
        cache.cached("key", bytes)

x, y = blobs()
model = mlp(metrics=["accuracy"])
model.fit(x, y, validation_split=0.2, verbose=False)
model.fit(x, y, verbose=False)
model.predict(x)
"""


class Ran(NamedTuple):
    saved: list  # the outputs that a file would hold
    live: list  # the text of each display and update, in turn

    @property
    def texts(self):
        return [output.get("text") or output.data["text/plain"] for output in self.saved]


class Watcher(NotebookClient):
    def process_message(self, message, cell, index):
        if message["msg_type"] in ("display_data", "update_display_data"):
            self.live.append(message["content"]["data"]["text/plain"])
        return super().process_message(message, cell, index)


@pytest.fixture(scope="module")
def run():
    client = Watcher(nbformat.v4.new_notebook(), kernel_name="python3", timeout=300)

    def run(source):
        client.live, cells = [], client.nb.cells
        cells.append(nbformat.v4.new_code_cell(source))
        return Ran(client.execute_cell(cells[-1], len(cells) - 1).outputs, client.live)

    with client.setup_kernel(cwd=ROOT, env={name: value for name, value in os.environ.items() if name != "MPLBACKEND"}):
        run(SETUP)
        yield run


def test_a_bar_is_one_output_that_ends_full_and_needs_no_script(run):
    ran = run("history = model.fit(x, y, epochs=3, validation_split=0.2)")
    [bar], [accuracy] = ran.saved, run("print(f\"{history['val_accuracy'][-1]:.4g}\")").texts
    assert bar.data.keys() == {"text/plain", "text/html"}
    assert ran.live[0] == "epoch 1/3: starting"
    assert re.fullmatch(rf"epoch 3/3: 6 steps in .*, val_accuracy={accuracy.strip()}", bar.data["text/plain"])
    assert '<progress value="6" max="6"' in bar.data["text/html"]
    assert set(re.findall(r"<(\w+)", bar.data["text/html"])) == {"div", "progress", "b", "br"}


def test_a_bar_moves_while_fit_runs(run):
    live = run("model.fit(x, y, epochs=3, callbacks=lambda *_: time.sleep(0.15));").live
    assert any(text.startswith("epoch 2/3: 3 steps") and " left, loss=" in text for text in live)


def test_a_bar_of_unknown_length_comes_to_rest(run):
    [bar] = run("model.fit(lambda: (blobs() for _ in range(4)));").saved
    assert '<progress value="4" max="4"' in bar.data["text/html"]


@pytest.mark.parametrize(
    ("action", "ending"),
    [("model.stop_training = True", "stopped early"), ("raise KeyboardInterrupt", "interrupted"), ("1 / 0", "failed")],
)
def test_a_bar_says_why_it_ended(run, action, ending):
    [text] = run(f"""
def act(epoch, logs):
    {action}
try:
    model.fit(x, y, epochs=3, callbacks=act)
except (KeyboardInterrupt, ZeroDivisionError):
    pass
""").texts
    assert text.startswith("epoch 1/3: 2 steps")
    assert ending in text


def test_short_fits_share_a_line_and_send_little_but_long_ones_keep_theirs(run):
    ran = run("""
clock = mock.Mock(**{"monotonic.return_value": 0})
def fit(epochs, seconds):
    def wait(epoch, logs):
        clock.monotonic.return_value += seconds / epochs
    model.fit(x, y, epochs=epochs, callbacks=wait)
with mock.patch("nnjit.display.progress.time", clock):
    for _ in range(300):
        fit(1, 0)
    fit(2, 5), fit(3, 5), fit(1, 0), fit(4, 0)
""")
    assert [text[:9] for text in ran.texts] == [*4 * ["epoch 1/1"], "epoch 2/2", "epoch 3/3", "epoch 4/4"]
    assert "in place of 296 short fits" in ran.texts[4]
    assert len(ran.live) < 30
    assert len(run("model.fit(x, y), model.fit(x, y);").saved) == 2


def test_the_compile_notice_is_one_output_that_ends_empty(run):
    ran = run("compile_one(), compile_one();")
    assert "nnjit is compiling kernels for their first use (1 so far)..." in ran.live
    assert [output.data for output in ran.saved] == [{"text/plain": "", "text/html": ""}]


def test_in_fit_the_notice_is_in_the_bar(run):
    ran = run("model.fit(x, y, callbacks=compile_one);")
    assert any(text.startswith("epoch 1/1: compiling kernels") for text in ran.live)
    [text] = ran.texts
    assert "of it compiling" in text


def test_nothing_is_shown_when_all_is_cached_or_fit_is_not_verbose(run):
    assert run("mlp().predict(x); model.fit(x, y, callbacks=compile_one, verbose=False);") == ([], [])


@pytest.mark.parametrize("thing", ["model", "model.summary()", "model.explain()"])
def test_reports_are_html_with_text_beside_it(run, thing):
    result = run(thing).saved[-1]
    assert "<table>" in result.data["text/html"]
    assert result.data["text/plain"] + "\n" == "".join(run(f"print({thing})").texts)


@pytest.mark.parametrize("figure", ["model.draw()", "model.history.plot()", "model.profile(x).plot()"])
@pytest.mark.parametrize("rest", ["", "\npass"], ids=["as the result", "before the end"])
def test_a_figure_is_shown_once(run, figure, rest):
    assert sum("image/png" in output.data for output in run(figure + rest).saved) == 1


def test_the_live_plot_is_one_image_that_changes(run):
    ran = run("model.fit(x, y, epochs=2, callbacks=nj.callbacks.LivePlot(interval=0), verbose=False);")
    [plot] = ran.saved
    assert plot.data["image/png"].startswith("iVBOR")
    assert len(ran.live) >= 2


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_committed_notebook_was_run_in_order_and_holds_nothing_of_its_machine(path):
    text = path.read_text()
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(cell["metadata"] for cell in cells)
    assert not re.search(r"[ \"'](/(home|root|tmp|usr|work|Users)/)|\"stderr\"|\"error\"", text)
    assert len(text) < 400_000
