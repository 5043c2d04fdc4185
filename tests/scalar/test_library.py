"""Every function that can be traced, against the original, and its derivative against finite differences."""

import inspect
import math
import pickle

import numpy as np
import pytest

import nnjit as nj
from nnjit.ops.arithmetic import ONLY_INTEGERS
from nnjit.scalar import trace
from nnjit.scalar.expression import COMPOSITES
from nnjit.scalar.primitives import PRIMITIVES

FLOAT64 = np.dtype(np.float64)
MAGNITUDES = np.array([0, 1e-200, 1e-9, 0.3, 0.5, 1, 1.5, 2.5, 3, 40, 1e200, np.inf])
HARD = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.nan]])
SMOOTH = np.array([-2.3, -0.71, -0.13, 0.29, 0.83, 1.9])
NAMES = (PRIMITIVES | COMPOSITES).keys() - ONLY_INTEGERS  # those are in tests/ops/test_like_numpy.py
UFUNCS = sorted(name for name in NAMES if isinstance(getattr(np, name, None), np.ufunc))
MATH = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh degrees erf erfc exp exp2 expm1 fabs floor "
    "fmod hypot isfinite isinf isnan log log10 log1p log2 pow radians sin sinh sqrt tan tanh trunc"
)


@pytest.mark.parametrize("name", UFUNCS)
def test_a_ufunc_on_hard_numbers(name):
    ufunc = getattr(np, name)
    arrays = np.meshgrid(*[HARD] * ufunc.nin)
    with np.errstate(all="ignore"):
        expected = np.array(ufunc(*arrays), float)
    actual = np.reshape(trace(ufunc, ufunc.nin).evaluate(arrays, FLOAT64), expected.shape)
    if name == "arctan2":  # of two infinities it is NaN here
        expected[np.isinf(arrays).all(axis=0)] = np.nan
    np.testing.assert_allclose(actual, expected, rtol=1e-13)


@pytest.mark.parametrize("name", MATH.split())
def test_a_function_of_math(name):
    function = getattr(math, name)
    numbers = [1.7 if name == "acosh" else 0.7, -0.3][
        : 2 if name in ("atan2", "copysign", "fmod", "hypot", "pow") else 1
    ]
    [actual] = trace(function, len(numbers)).evaluate(list(map(np.array, numbers)), FLOAT64)
    assert actual == pytest.approx(float(function(*numbers)), rel=1e-14)


def test_a_logarithm_to_a_base():
    assert trace(lambda x: math.log(x, 3), 1).evaluate([np.array(81.0)], FLOAT64) == [pytest.approx(4)]


def assert_derivatives(formula, arrays):
    [output] = formula.evaluate(arrays, FLOAT64)
    for position in range(formula.arity):
        [above], [below] = (
            formula.evaluate([x + step * (at == position) for at, x in enumerate(arrays)], FLOAT64)
            for step in (1e-6, -1e-6)
        )
        defined = np.isfinite(above - below)
        [actual] = formula.pullback(position).evaluate([np.array(2.0), output, *arrays], FLOAT64)
        assert defined.any()
        np.testing.assert_allclose(actual[defined], (above - below)[defined] / 1e-6, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("name", [*(name for name in UFUNCS if name != "divmod"), "erf", "erfc"])
def test_a_derivative(name):
    function = getattr(np, name, None) or getattr(math, name)
    arity = getattr(function, "nin", 1)
    assert_derivatives(trace(function, arity), np.meshgrid(*[SMOOTH, SMOOTH * 1.1][:arity]))


@pytest.mark.parametrize(
    ("function", "point"),
    [
        *((function, [0]) for function in (np.arcsinh, np.arcsin, np.arccos, np.sinh, np.arctanh)),
        (np.logaddexp, [1, 1]),
        (np.hypot, [0, 2]),
        (np.hypot, [2, 2]),
        (np.arctan2, [1, 0]),
        (np.arctan2, [0, 1]),
    ],
)
def test_a_derivative_at_a_seam(function, point):
    assert_derivatives(trace(function, len(point)), [np.array([x], float) for x in point])


def test_a_formula_pickles():
    formula = trace(lambda x: math.asinh(x) if x > 0 else x % 2, 1)
    assert pickle.loads(pickle.dumps(formula)) == formula


@pytest.mark.parametrize("name", [name for name in UFUNCS if name in nj.ops.__all__])
def test_an_op_is_numpy_function(name):
    ufunc, op = getattr(np, name), getattr(nj.ops, name)
    arrays = np.meshgrid(*[SMOOTH] * len(inspect.signature(op).parameters), sparse=True)
    with np.errstate(all="ignore"):
        expected = ufunc(*arrays)
    for function in (op, ufunc):
        actual, _ = nj.vjp(lambda *values, function=function: 1.0 * function(*values), *arrays, device="reference")
        np.testing.assert_allclose(actual, expected, rtol=1e-13)


def test_clip_and_round_of_arrays():
    def function(x, high):
        return np.clip(x, -1, high) + nj.ops.clip(x, max=0) + nj.ops.round(x, 1) + sum(divmod(x, 2))

    high = SMOOTH[::-1]
    expected = np.clip(SMOOTH, -1, high) + np.minimum(SMOOTH, 0) + SMOOTH.round(1) + SMOOTH // 2 + SMOOTH % 2
    np.testing.assert_allclose(nj.vjp(function, SMOOTH, high, device="reference")[0], expected)


def test_element_wise_ops_work_within_a_scalar_function():
    formula = trace(lambda x: nj.ops.maximum(0.25, nj.ops.sigmoid(x)) + nj.ops.leaky_relu(x, 0.5), 1)
    expected = np.maximum(0.25, 1 / (1 + np.exp(-SMOOTH))) + np.maximum(SMOOTH, SMOOTH / 2)
    np.testing.assert_allclose(formula.evaluate([SMOOTH], FLOAT64)[0], expected)
