"""The checks catch the faults that they are for."""

import sys
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given

import nnjit as nj
from nnjit.kernels import Op, kernel, njit
from nnjit.ops.reduce import Reduce
from nnjit.testing import Case, arrays, assert_close, cases, check_op, gradcheck
from nnjit.testing.maker import samples
from tests import checks
from tests.nets import assert_near

FAULTS = ("none", "inexact", "skips the last", "accumulates", "writes its input", "past 64", "gradient", "backward")


@dataclass(frozen=True)
class Triple(Op):
    fault: str = "none"

    def infer(self, x):
        return x

    def reference(self, x):
        return 3 * x

    def gradient(self, node, cotangent):
        if self.fault == "gradient":
            return [3.0001 * cotangent]
        return [Triple("inexact" if self.fault == "backward" else "none")(cotangent)]


@njit
def triple(x, y, fault):
    for i in range(len(y) - (fault == 2)):
        y[i] = (3.0001 if fault == 1 else 3) * x[i % 64 if fault == 5 else i] + (y[i] if fault == 3 else 0)
    if fault == 4:
        x[0] = 0


@kernel(Triple, "cpu")
def launch_triple(program, call):
    program.launch(triple, call.inputs[0], call.output, FAULTS.index(call.op.fault))


def recipe_for(fault):
    return lambda make: Case(Triple(fault), [make.floats(make.size(100))])


def test_a_sound_op_passes():
    check_op(recipe_for("none"), "cpu")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("inexact", r"float32\(1,\).* on cpu: Not equal"),
        ("skips the last", "nan location"),
        ("accumulates", "nan location"),
        ("writes its input", "Input 0 was written to"),
        ("past 64", "on cpu: Not equal"),
        ("gradient", "argument 0: it gives a slope of"),
        ("backward", "on cpu, the gradient of input 0"),
    ],
)
def test_a_planted_fault_is_caught(fault, message):
    with pytest.raises(AssertionError, match=message):
        check_op(recipe_for(fault), "cpu")


def test_a_missing_twin_is_not_passed_over(cuda):
    with pytest.raises(nj.DeviceError, match="no cuda kernel is registered for Triple"):
        check_op(recipe_for("none"))


@given(arrays(least_axes=1))
def test_gradcheck_of_a_function_with_several_results(x):
    gradcheck(lambda x, mask: (nj.ops.where(mask, x, -np.inf), nj.ops.softmax(x), x > 9), x, x > 0)


def test_gradcheck_refuses_to_check_nothing():
    with pytest.raises(nj.DataError, match="no argument holds floats"):
        gradcheck(nj.ops.tanh, [1, 2])
    with pytest.raises(nj.DataError, match="no result holds floats"):
        gradcheck(lambda x: x > 0, [1.0])
    with pytest.raises(AssertionError, match="nan"):
        gradcheck(nj.ops.log, [-1.0])


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([1.0], [[1.0]]), ([np.nan], [1.0]), ([np.inf], [-np.inf]), ([1 + 1e-13], [1.0]), ([10**17], [10**17 + 1])],
)
def test_assert_close_is_strict(actual, expected):
    assert_close(np.array(actual), actual)
    with pytest.raises(AssertionError):
        assert_close(np.array(actual), expected)


def test_samples_repeat_and_span_the_sizes():
    first, second = ([len(case.arrays[0]) for case in samples(recipe_for("none"), "float32", 50)] for _ in range(2))
    assert first == second
    assert first[0] == 1
    assert 80 < max(first) <= 100
    assert {len(case.arrays[0]) for case in samples(recipe_for("none"), "float32", 50, few=True)} == {1, 2, 3}


def test_without_hypothesis_strategies_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    with pytest.raises(ImportError, match="pip install hypothesis"):
        cases(recipe_for("none"))


@dataclass(frozen=True)
class Faint(Op):
    """x / 1e7. The planted fault is a gradient of the wrong sign, which errs by less than 1e-6."""

    sign: int

    def infer(self, x):
        return x

    def reference(self, x):
        return 1e-7 * x

    def gradient(self, node, cotangent):
        return [self.sign * 1e-7 * cotangent]


def slope_of_op(testing, op):
    testing.check_op(Case(op, [np.ones(2)]), devices=[])


def slope_of_function(testing, op):
    testing.gradcheck(op, np.ones(2))


def slope_of_layer(testing, op):
    testing.check_layer(lambda x: op(x), (1,), devices=[], x=[[1.0]])


def gradient_itself(testing, op):
    testing.assert_close(nj.grad(nj.function(op, "cpu"))(np.float32(1)), 1e-7)


@pytest.mark.parametrize("check", [slope_of_op, slope_of_function, slope_of_layer, gradient_itself])
def test_our_checks_see_a_small_wrong_gradient_that_the_released_defaults_pass(check):
    check(checks, Faint(+1))
    check(nj.testing, Faint(-1))
    with pytest.raises(AssertionError):
        check(checks, Faint(-1))


def test_dicts_are_compared_relative_to_each_array():
    with pytest.raises(AssertionError, match="small"):
        assert_near({"large": [1.0], "small": [-1e-6]}, {"large": [1.0], "small": [1e-6]})


def test_a_sum_that_cancels_is_held_to_the_size_of_its_terms():
    case = Case(Reduce("sum", (0,)), [np.float32([1e-3, 1e-9, -1e-3])])
    checks.assert_matches_reference([np.array(1e-9 + 1e-10, np.float32)], case)
    with pytest.raises(AssertionError):
        checks.assert_matches_reference([np.array(1e-7, np.float32)], case)
