"""The notice while kernels compile, outside a notebook."""

import io
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest

import nnjit as nj
from nnjit.backends import cache
from nnjit.backends.cpu.compile import bind
from tests.nets import blobs, mlp


class Terminal(io.StringIO):
    def isatty(self):
        return True

    @property
    def line(self):
        """What is to be seen of it."""
        line, column = [], 0
        for character in self.getvalue():
            if character in "\b\r":
                column = (column - 1) * (character == "\b")
            else:
                line[column : column + 1], column = [character], column + 1
        return "".join(line).rstrip()


@pytest.fixture
def compile_one(monkeypatch, tmp_path):
    """Compiles something new, or what has this key, and gives what stderr showed meanwhile."""
    keys = itertools.count()

    def compile_one(key=None):
        with monkeypatch.context() as patch:
            patch.setenv("NNJIT_CACHE_DIR", str(tmp_path))
            return cache.cached(key or str(next(keys)), lambda: getattr(sys.stderr, "line", "").encode()).decode()

    return compile_one


def terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    return sys.stderr


def test_a_terminal_shows_it_only_meanwhile_and_keeps_its_line(compile_one, monkeypatch):
    screen = terminal(monkeypatch)
    screen.write("Loading: ")
    assert compile_one("key").startswith("Loading: nnjit is compiling kernels")
    screen.write("done")
    assert screen.line == "Loading: done"
    written = screen.getvalue()
    compile_one("key")
    assert screen.getvalue() == written


def test_it_goes_away_when_compiling_fails(monkeypatch):
    screen = terminal(monkeypatch)
    with pytest.raises(numba.TypingError):
        bind(numba.njit(lambda: open("file")))  # noqa: SIM115
    assert "compiling" in screen.getvalue()
    assert screen.line == ""


def test_a_gpu_kernel_has_it_too(cuda, monkeypatch, tmp_path):
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path))
    screen = terminal(monkeypatch)
    nj.Model(nj.activation(lambda x: x * x * x * x - abs(x))(), (1,), device=cuda).predict([[1.0]])
    assert "compiling" in screen.getvalue()


def test_logs_and_other_threads_get_none(compile_one, capsys, monkeypatch):
    compile_one()
    assert capsys.readouterr() == ("", "")
    screen = terminal(monkeypatch)
    with ThreadPoolExecutor() as pool:
        pool.submit(compile_one).result()
    assert screen.getvalue() == ""


def test_fit_has_it_in_the_bar_unless_it_is_not_verbose(compile_one, monkeypatch):
    model, seen = mlp(), []
    screen = terminal(monkeypatch)
    model.fit(*blobs(), callbacks=lambda epoch, logs: compile_one(), verbose=False)
    assert screen.getvalue() == ""
    model.fit(*blobs(), callbacks=lambda epoch, logs: seen.append(compile_one()))
    assert seen[0].startswith("epoch 1/1")
    assert "compiling kernels" in seen[0]
    assert "compiling" not in screen.line
