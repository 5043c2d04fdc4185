"""Ops that users define."""

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import pytest

import nnjit as nj
from nnjit.kernels import Op, kernel, njit
from tests.manual.pages import run_examples

X = np.arange(6.0)
LARGE_TABLE = np.arange(200_000.0)


def test_the_worked_example(cuda, monkeypatch, tmp_path):
    page = run_examples("kernels.md", tmp_path, monkeypatch, on_cpu=False)
    page.test_running_sum()
    y, pullback = nj.vjp(lambda x: 2 * page.running_sum(x), X.reshape(2, 3), device=cuda)
    assert y.tolist() == [[0, 2, 6], [6, 14, 24]]
    assert pullback(np.ones((2, 3)))[0].tolist() == [[6, 4, 2]] * 2

    nj.Model(nj.Sequential(page.running_sum), (3,), device="cpu").save(tmp_path / "model")
    loaded = nj.load(tmp_path / "model", functions=[page.RunningSum])
    assert loaded.predict([[1, 2, 3]]).tolist() == [[1, 3, 6]]


@dataclass(frozen=True)
class Launching(Op):
    function: Any
    extras: tuple = ()

    def infer(self, x):
        return x


@kernel(Launching, "cpu")
def launch_on_halves(program, call):
    halves = zip(np.split(call.inputs[0], 2), np.split(call.output, 2), strict=True)
    program.launch_shards([(call.op.function, *half, *call.op.extras)] for half in halves)


def launched(function, *extras):
    return nj.vjp(Launching(function, extras), X, device="cpu")[0].tolist()


def test_an_ordinary_function_may_allocate_print_and_return(capfd):
    @numba.njit
    def doubles(x, y, factor=2):
        both = [x[0], x[1]]
        print("from a kernel", len(both))
        result = x * factor
        for i in range(len(y)):
            y[i] = result[i]
        return result

    assert launched(doubles) == [0, 2, 4, 6, 8, 10]
    assert capfd.readouterr().out.count("from a kernel") == 2


def test_a_declared_signature_converts_the_arguments():
    @numba.njit("void(float64[:], float64[:], float64)")
    def shifts(x, y, by):
        for i in range(len(y)):
            y[i] = x[i] + by

    assert launched(shifts, 10) == [10, 11, 12, 13, 14, 15]


def test_an_exception_keeps_its_computed_arguments():
    @numba.njit
    def refuses(x, y):
        if x[0] > 0:
            raise IndexError("too large", x[0])

    with pytest.raises(IndexError) as caught:
        launched(refuses)
    assert caught.value.args == ("too large", 3.0)


def test_an_address_is_never_kept_on_disk():
    def looks_up(x, y):
        for i in range(len(y)):
            y[i] = LARGE_TABLE[int(x[i]) + 1]

    with pytest.raises(TypeError, match="Pass the array as an argument"):
        launched(njit(looks_up))
    assert launched(numba.njit(looks_up)) == [1, 2, 3, 4, 5, 6]


def test_mistakes_are_explained():
    with pytest.raises(TypeError, match="must be decorated with `@njit`"):
        launched(lambda x, y: None)
    with pytest.raises(TypeError, match="but got str"):
        launched(njit(lambda x, y, text: None), "3")
    with pytest.raises(TypeError, match="subclass of `Op`"):
        kernel(Launching(None), "cpu")
    with pytest.raises(nj.DeviceError, match="'cpu' or for 'cuda', but got 'gpu'"):
        kernel(Launching, "gpu")
