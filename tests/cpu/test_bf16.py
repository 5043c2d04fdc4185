"""`precision="bf16"` on the CPU. Where the processor lacks the instruction, it is emulated."""

import itertools
from unittest import mock

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.cpu import host
from nnjit.backends.devices import open_device
from nnjit.ops.dense import Linear, LinearInputGradient, LinearWeightGradient
from nnjit.testing import Case
from nnjit.testing.comparison import run
from nnjit.testing.maker import samples
from nnjit.training import prepared
from tests.checks import assert_close
from tests.gpu_rig import run_python
from tests.nets import floats


def with_bf16(has_it=True):
    open_device("cpu")  # the kernels choose between the instruction and its emulation as they are imported
    return mock.patch.object(host, "HAS_BF16", has_it)


def rounded(x):
    """To 8 significant bits, with ties to even."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.round(256 * fraction) / 256, exponent).astype(x.dtype)


def passes(x, weight, y):
    yield Case(Linear(), [x, weight, y[0]])
    yield Case(LinearInputGradient(), [y, weight])
    yield Case(LinearWeightGradient(), [y, x])


def layer(make):
    rows, inputs, outputs = (make.size(make.choice(70, 300, 1100), least=32) for _ in range(3))
    return Case(Linear(), [make.floats(rows, inputs), make.floats(outputs, inputs), make.floats(rows, outputs)])


def check_every_pass(count):
    """The sums are in float32, so given rounded factors the tolerance is the usual one."""
    layers = [case.arrays for case in samples(layer, "float32", count)]
    layers.append([floats(33, 1041), floats(515, 1041), floats(33, 515)])  # its weight's gradient copies the input
    for arrays, threads in zip(layers, itertools.cycle([2, 1, 3])):
        for case in passes(*arrays):
            with with_bf16():
                [found] = run(case, "cpu", precision="bf16", threads=threads)
            exact = Case(case.op, [*map(rounded, case.arrays[:2]), *case.arrays[2:]])
            assert_close(found, *run(exact, "reference"))


def test_factors_are_rounded_and_sums_are_not():
    check_every_pass(20)


@pytest.mark.full
def test_the_emulation_with_narrower_vectors():
    run_python(f"from {__name__} import *; check_every_pass(10)", rig=False, NNJIT_SIMD="avx2")


def test_ties_go_to_even_and_what_is_not_finite_stays_in_its_row():
    x = np.zeros((32, 33), np.float32)
    x[:5, 32] = 1 + 2.0**-8, 1 + 3 * 2.0**-8, np.inf, np.array(0x7F800001, np.uint32).view(np.float32), 3.4e38
    with with_bf16():
        [y] = run(Case(Linear(), [x, np.ones((32, 33), np.float32)]), "cpu", precision="bf16")
    np.testing.assert_array_equal(y[:, 7], [1, 1 + 2.0**-6, np.inf, np.nan, np.inf] + [0] * 27)


@pytest.mark.parametrize(
    ("has_it", "precision", "dtype"), [(False, "bf16", "f4"), (True, "tf32", "f4"), (True, "bf16", "f8")]
)
def test_otherwise_it_computes_in_full(has_it, precision, dtype):
    case = Case(Linear(), [floats(40, 50).astype(dtype), floats(60, 50).astype(dtype)])
    with with_bf16(has_it):
        np.testing.assert_array_equal(run(case, "cpu", precision=precision), run(case, "cpu"))


@pytest.mark.parametrize("width", [40, 64, 201])
def test_predict_keeps_rounded_weights(width, monkeypatch):
    monkeypatch.setattr(prepared, "FEWEST_BYTES", 0)
    model, x = nj.Model(nj.Linear(width), (77,), precision="bf16", device="cpu"), floats(50, 77)
    for _ in range(2):
        weight, bias = model.state_dict().values()
        with with_bf16():
            assert_close(model.predict(x), rounded(x).astype(float) @ rounded(weight).T + bias)
        model.weights["weight"].assign(floats(width, 77))
