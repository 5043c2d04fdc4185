"""Traced Python as kernels, on each device."""

import math
import re

import numpy as np
import pytest

import nnjit as nj
from nnjit.ops import activation
from nnjit.ops.elementwise import elementwise
from nnjit.scalar import trace

X = np.float32([-1e4, -89, -2.5, -1, -0.0, 0.3, 1, 7.25, 89, 1e4])
OPTIONS = {"clipped_relu": [6]}


def assert_matches_reference(function, device):
    """Each element by itself, since a tolerance that suits 1e4 would hide all the others."""
    results = []
    for name in (device, "reference"):
        y, pullback = nj.vjp(function, X, device=name)
        results.append(np.array([y, *pullback(np.ones_like(X))]))
    assert np.isfinite(results).all()
    np.testing.assert_allclose(*results, rtol=1e-6, atol=1e-6)


def test_branches_that_overflow_or_are_undefined_where_they_are_not_taken(device):
    def knee(x, period):
        if x < -1:
            return math.exp(x) + math.log(-x)
        return x % period if x < 1 else math.sqrt(max(x - 8, 0)) + math.atan(x)

    formula = trace(knee, 1, period=0.75)
    assert_matches_reference(lambda x: elementwise(formula, x, name=formula.name), device)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("sigmoid", "tanh") else pytest.param(name, marks=pytest.mark.full)
        for name in nj.ops.__all__
        if getattr(nj.ops, name).__module__ == activation.__name__
    ],
)
def test_an_activation_far_from_zero(name, device):
    assert_matches_reference(lambda x: getattr(nj.ops, name)(x, *OPTIONS.get(name, [])), device)


def test_a_gpu_takes_remainders_from_libdevice(rig):
    """The emulator computes LLVM's `frem` exactly and a card does not, so no result could show this."""
    from nnjit.backends.cuda.compile import lower

    with rig.recording() as records:
        y, _ = nj.vjp(lambda x: elementwise(lambda x: x % 0.75 + x // 2, x), X, device="cuda")
    np.testing.assert_array_equal(y, X % np.float32(0.75) + X // 2)
    [record] = records
    code = "\n".join(lower(record.kernel, record.signature, (9, 0)).llvm_strs)
    assert "__nv_fmodf" in code
    assert not re.search(r"\bfrem\b", code)
