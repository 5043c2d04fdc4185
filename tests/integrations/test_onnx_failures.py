"""What cannot be exported is named, and a file is there whole or not at all."""

import errno
import os
import subprocess
import sys
from dataclasses import dataclass

import onnx
import pytest

import nnjit as nj
from nnjit.io.onnx import file
from nnjit.kernels import Op
from tests.checks import assert_close
from tests.extending.test_decompose import Given
from tests.integrations.onnx_files import session
from tests.nets import floats, mlp


@dataclass(frozen=True)
class RunningSum(Op):
    def infer(self, x):
        return x

    def reference(self, x):
        return x.cumsum(axis=1)


def squash(x):
    return x / (1 + abs(x))


class Logged(nj.Module):
    def forward(self, x):
        nj.lift(print, out=(), pure=False)(x)
        return x


class Unexportable(nj.Module):
    def __init__(self):
        self.body = nj.Sequential(nj.Linear(4), nj.lift(squash), RunningSum(), Logged())
        self.inner = nj.Sequential(nj.foreign(cpu=squash, name="native"))
        self.noisy = nj.Sequential(nj.foreign(fallback=squash, pure=False, name="noisy"))

    def forward(self, x):
        return self.noisy(nj.scan(lambda x, _: (self.inner(self.inner(x)), None), self.body(x), length=2)[0])


def test_all_that_cannot_be_exported_is_named_once_and_nothing_is_written(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"earlier")
    with pytest.raises(nj.FormatError, match="cannot be exported") as raised:
        nj.Model(Unexportable(), (4,), device="reference").export_onnx(path)
    assert [line.partition(":")[0] for line in str(raised.value).splitlines()[1:]] == [
        "- `squash` in layer 'body.1'",
        "- running sum in layer 'body.2'",
        "- `print` in layer 'body.3'",
        "- `native` in layer 'inner.0'",
        "- `noisy` in layer 'noisy.0'",
    ]
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"earlier"


def test_what_a_decomposition_holds_is_named(tmp_path):
    model = nj.Model(nj.Sequential(Given(RunningSum())), (4,), device="reference")
    with pytest.raises(nj.FormatError, match=r"given in layer '0': in its decomposition, running sum .* `decompose`"):
        model.export_onnx(tmp_path / "model.onnx")


class Descending(nj.Module):
    def __init__(self, energy):
        self.energy = energy

    def forward(self, x):
        return x - nj.grad(lambda point: self.energy(point).sum())(self.parameter("point", (1, 4), 1.0))


@pytest.mark.parametrize(
    ("energy", "fault"),
    [
        (nj.Linear(2), "linear input gradient in layer 'energy': it is part of a gradient"),
        (lambda x: nj.scan(lambda x, _: (x * x, None), x, length=2)[0], "scan: its gradient is taken"),
    ],
)
def test_a_gradient_within_a_net_is_named(tmp_path, energy, fault):
    with pytest.raises(nj.FormatError, match=fault):
        nj.Model(Descending(energy), (4,), device="reference").export_onnx(tmp_path / "model.onnx")


def test_a_bad_path(tmp_path):
    model = mlp(device="reference")
    with pytest.raises(nj.DataError, match="`path` must be a str or a Path"):
        model.export_onnx(None)
    with pytest.raises(FileNotFoundError, match="its folder does not exist"):
        model.export_onnx(tmp_path / "missing" / "model.onnx")


def test_without_onnx_the_error_says_what_to_install(tmp_path):
    program = """
import sys
sys.modules["onnx"] = None
import nnjit as nj
nj.Model(nj.Linear(1), (1,), device="reference").export_onnx(sys.argv[1])
"""
    ended = subprocess.run([sys.executable, "-c", program, tmp_path / "model.onnx"], capture_output=True, text=True)
    assert ended.stderr.endswith("`export_onnx` needs onnx, which is not installed: run `pip install onnx`.\n")


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(file, "MOST_BYTES", 10_000)


@pytest.mark.usefixtures("small_limit")
def test_weights_past_the_limit_go_in_a_file_of_their_own(tmp_path):
    x, models = floats(3, 4), {name: mlp(70, 70, 3, device="reference", seed=seed) for seed, name in enumerate("ab")}
    models["a"].export_onnx(tmp_path / "b")
    (tmp_path / "b").rename(tmp_path / "a")
    models["b"].export_onnx(tmp_path / "b")
    assert len(list(tmp_path.glob("b.*.data"))) == 2
    for name, model in models.items():
        assert (tmp_path / name).stat().st_size <= file.MOST_BYTES
        onnx.checker.check_model(tmp_path / name, full_check=True)
        assert_close(session(tmp_path / name).run(None, {"input": x})[0], model.predict(x))


@pytest.mark.usefixtures("small_limit")
@pytest.mark.parametrize(("width", "writes"), [(8, 0), (70, 0), (70, 1)])
def test_a_full_disk_leaves_the_earlier_export(tmp_path, monkeypatch, width, writes):
    mlp(width, width, 3, device="reference").export_onnx(tmp_path / "model.onnx")
    before, room = {path: path.read_bytes() for path in tmp_path.iterdir()}, iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space left"):
        mlp(width, width, 3, device="reference", seed=1).export_onnx(tmp_path / "model.onnx")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
