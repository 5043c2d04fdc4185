"""The accuracy of the functions that formulas call."""

import math
from fractions import Fraction

import numpy as np
import pytest

from nnjit.backends.cpu.trigonometry import HALF_PI, HALF_PI_BITS, REACH
from nnjit.ops.elementwise import Map, Update
from nnjit.scalar import Formula, apply
from nnjit.scalar.primitives import PRIMITIVES
from nnjit.testing import Case
from nnjit.testing.comparison import run
from tests.cuda.scalars import FLOATS, INTEGERS, assert_primitives_match_numpy

FUNCTIONS = ("exp", "expm1", "tanh", "log", "log1p", "erf")
EVERY_FUNCTION = Update(
    Formula.trace(lambda x, *_: [apply(name, x) for name in FUNCTIONS], 1 + len(FUNCTIONS)), np.dtype("float32"), 0
)
UNITS_IN_THE_LAST_PLACE = 4
SEAMS = np.float32([0, 2**-149, 2**-126, 2**-24, 0.5**0.5, 1, 2**0.5, 4, 10, 20, 87, 88.72283, np.finfo("float32").max])


def assert_accurate(bits):
    x = bits.astype(np.uint32).view(np.float32)
    results = run(Case(EVERY_FUNCTION, [x, *(np.zeros_like(x) for _ in FUNCTIONS)]), "cpu")
    for name, actual in zip(FUNCTIONS, results, strict=True):
        with np.errstate(all="ignore"):
            exact = PRIMITIVES[name].numpy(x.astype(np.float64))
            if name == "exp":
                exact[(exact < 1.7e-38) & (actual == 0)] = 0
            rounded = exact.astype(np.float32)
            errors = np.abs(actual - exact) / np.spacing(np.abs(rounded))
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite], err_msg=name)
        worst = np.where(finite, errors, 0).argmax()
        assert not finite[worst] or errors[worst] <= UNITS_IN_THE_LAST_PLACE, (name, x[worst])


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.full) for first in range(128, 2053, 128))]
)
def test_float32_is_accurate_over_its_whole_range(first):
    assert_accurate(np.arange(first, 2**32, 2053))


def test_float32_is_accurate_where_the_method_changes():
    seams = np.concatenate([SEAMS, -SEAMS]).view(np.uint32).astype(np.int64)
    assert_accurate(np.add.outer(seams, np.arange(-2000, 2000)).ravel())


@pytest.mark.parametrize("name", ["exp", "expm1", "tanh"])
def test_float64_exponentials_are_accurate(name):
    random = np.random.default_rng(0)
    anything = random.integers(2**64, size=10**5, dtype=np.uint64).view(np.float64)
    edges = [0, np.inf, -np.inf, np.nan, 709.782712893384, 709.7827128933841, -745.13, -745.14, 20, 40, -40]
    x = np.concatenate([anything, edges, *(random.uniform(-most, most, 10**5) for most in (1, 45, 760))])
    [actual] = run(Case(Map(Formula.trace(lambda x: apply(name, x), 1), x.dtype), [x]), "cpu")
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.longdouble))
        rounded = exact.astype(np.float64)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert (
        np.max(np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))) <= UNITS_IN_THE_LAST_PLACE
    )


def sine_and_cosine(x):
    """In place, as an epilogue is: the sine replaces `x`."""
    op = Update(Formula.trace(lambda x, _: [np.sin(x), np.cos(x)], 2), x.dtype, 0)
    return run(Case(op, [x, np.zeros_like(x)]), "cpu")


def assert_sine_and_cosine_are_accurate(x):
    wider, units = (np.float64, 2) if x.dtype == np.float32 else (np.longdouble, 3)
    for function, actual in zip((np.sin, np.cos), sine_and_cosine(x), strict=True):
        with np.errstate(invalid="ignore"):
            exact = function(x.astype(wider))
        np.testing.assert_array_equal(np.isnan(actual), ~np.isfinite(x))
        errors = np.nan_to_num(np.abs(actual - exact) / np.spacing(np.abs(exact).astype(x.dtype)))
        assert errors.max() <= units, (function, x[errors.argmax()])
        assert not (np.abs(actual) > 1).any()


both_floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@both_floats
def test_sine_and_cosine_are_accurate_over_the_whole_range(dtype):
    random = np.random.default_rng(0)
    anything = np.frombuffer(random.bytes(2**20), dtype)
    spans = [random.uniform(-most, most, 10**5) for most in (1, 7, 1e3, 1e5, REACH, 2 * REACH, 64 * REACH)]
    edges = [0, np.inf, -np.inf, np.nan, np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal, REACH, REACH + 2]
    assert_sine_and_cosine_are_accurate(np.concatenate([anything, np.array(edges, dtype), *map(dtype, spans)]))


@both_floats
def test_sine_and_cosine_keep_their_digits_beside_their_zeros(dtype):
    """These are the floats up to `REACH` that lie closest to a multiple of π/2, where the reduction cancels most."""
    half_pi = Fraction(HALF_PI, 2**HALF_PI_BITS)
    assert math.cos(math.pi / 2) == pytest.approx(half_pi - Fraction(math.pi / 2), rel=1e-15)
    digits, closest = np.finfo(dtype).nmant + 1, []
    for exponent in range(1, REACH.bit_length()):
        step = Fraction(2) ** (exponent - digits)  # between the floats below 2**exponent
        for most in np.geomspace(1, 2**exponent / float(half_pi), 20):
            closest.append(float((half_pi / step).limit_denominator(int(most)).numerator * step))
    multiples = np.concatenate([closest, np.arange(10**5) * (math.pi / 4)]).astype(dtype)
    neighbours = [np.nextafter(multiples, dtype(end)) for end in (0, np.inf)]
    assert_sine_and_cosine_are_accurate(np.concatenate([multiples, -multiples, *neighbours]))


@both_floats
def test_a_huge_angle_changes_no_other_result(dtype):
    x = np.random.default_rng(0).uniform(-100, 100, 5000).astype(dtype)
    x[0] = -0.0
    alone = np.array(sine_and_cosine(x))
    assert alone[:, 0].tobytes() == dtype([-0.0, 1]).tobytes()
    x[1500] = 1e30
    alone[:, 1500] = np.sin(np.float64(x[1500])), np.cos(np.float64(x[1500]))
    np.testing.assert_allclose(beside := np.array(sine_and_cosine(x)), alone, rtol=np.finfo(dtype).eps)
    np.testing.assert_array_equal(np.delete(beside, 1500, 1), np.delete(alone, 1500, 1))


def test_every_angle_in_a_formula_may_be_huge():
    formula = Formula.trace(lambda x, y: np.sin(x) + np.cos(x * y), 2)
    for x, y in (2.0**100, 2.0**-100), (2, 2.0**100):
        for shapes in ((3, 40), (3, 1)), ((3, 1), (3, 40)), ((), ()):
            arrays = [np.full(shape, each, np.float32) for shape, each in zip(shapes, (x, y), strict=True)]
            [actual] = run(Case(Map(formula, np.dtype("float32")), arrays), "cpu")
            np.testing.assert_allclose(actual, math.sin(x) + math.cos(x * y), atol=3e-7)


def test_every_primitive_of_floats(dtype):
    assert_primitives_match_numpy(dtype, FLOATS, "cpu")


def test_every_integral_primitive_of_integers():
    assert_primitives_match_numpy(np.int64, INTEGERS, "cpu")
