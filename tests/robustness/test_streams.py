"""Nothing depends on the progress bar, a notice or a warning being written."""

import io
import sys
import types
import warnings

import pytest
from tqdm import tqdm

import nnjit as nj
from nnjit.backends import cache
from nnjit.backends.devices import warn_of_unused_gpu
from nnjit.support import notebook
from tests.nets import blobs, mlp


def closed():
    stream = io.TextIOWrapper(io.BytesIO())
    stream.close()
    return stream


class Failing:
    def __init__(self, error):
        self.error = error

    def isatty(self):
        return True

    def write(self, *text):
        raise self.error

    flush = fileno = write


class OnlyWrites:
    text = ""

    def write(self, text):
        self.text += text


STREAMS = {
    "None": lambda: None,
    "closed": closed,
    "a broken pipe": lambda: Failing(BrokenPipeError(32, "Broken pipe")),
    "a window that is gone": lambda: Failing(RuntimeError("The widget has been deleted.")),
    "binary": io.BytesIO,
}


@pytest.mark.parametrize(
    ("name", "kind"), [*(("stderr", kind) for kind in STREAMS), ("stdout", "closed"), ("stdout", "a broken pipe")]
)
def test_fit_trains_whatever_the_streams_are(name, kind, monkeypatch):
    x, y = blobs(64)
    expected = mlp().fit(x, y, epochs=2, verbose=False).steps
    with monkeypatch.context() as patch:
        patch.setattr(sys, name, STREAMS[kind]())
        assert mlp().fit(x, y, epochs=2).steps == expected


def test_a_stream_that_can_only_write_gets_the_bar(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream := OnlyWrites())
        patch.setattr(sys, "stdout", closed())
        mlp().fit(*blobs(64), epochs=2)
    assert "epoch 2/2: 100%" in stream.text


def test_tqdm_write_clears_the_bar(capsys):
    class Remark(nj.callbacks.Callback):
        def on_step_end(self, step, logs):
            tqdm.write("remark", file=sys.stderr)

    mlp().fit(*blobs(32), callbacks=[Remark()])
    assert " \rremark\n" in capsys.readouterr().err


def test_a_kernel_compiles_once_the_terminal_has_gone(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("NNJIT_CACHE_DIR", str(tmp_path))
        patch.setattr(sys, "stderr", Failing(OSError(5, "Input/output error")))
        assert cache.cached("key", lambda: b"code") == b"code"


def test_a_notebooks_output_waits_for_the_streams_to_come_back(monkeypatch):
    shown, output = [], notebook.Output()

    def display(forms, **options):
        sys.stderr.flush()  # as ipykernel does
        shown.append(forms["text/plain"])

    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", None)
        output.show({"text/plain": "first"})
    output.show({"text/plain": "second"})
    assert shown == ["second"]


def test_a_warning_to_a_closed_stderr_is_dropped(unopened):
    shown = []

    def show(message, *details):
        shown.append(str(message))
        closed().write(str(message))  # as Python's own does

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = show
        warn_of_unused_gpu("It is too old.")
    assert shown == ["This machine has a GPU, but device='auto' uses the CPU. It is too old."]
