"""A traced function computes what Python computes."""

import functools
import math
import random
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from math import exp

import numba
import numpy as np
import pytest

from nnjit import TraceError
from nnjit.scalar import trace

X = np.array([-7.5, -2, -1, -0.3, 0, 0.4, 1, 2.5, 6])
FLOAT64 = np.dtype(np.float64)


def values(formula, *arrays):
    return formula.evaluate([np.asarray(array, float) for array in arrays], FLOAT64)


def slope(formula, x):
    return values(formula.pullback(0), 1, *values(formula, x), x)[0]


def helper(x, squash=math.tanh, *, grow=math.exp):
    return squash(x) if x > 0 else grow(x)


def recursive(x, depth=3):
    return x if depth == 0 else math.sin(recursive(x, depth - 1))


def closing_over(function):
    def again(x, depth=2):
        return function(again(x, depth - 1)) if depth else x

    return again


def imports_inside(x):
    import math as m
    from math import cos

    return m.sin(x) + cos(x)


def in_place(x):
    y = x
    y += 1
    y *= x
    return y - x


def without_else(x):
    if x < 0:
        y = -1.0
    elif 0 <= x < 1:
        y = x
    elif x >= 1:
        y = math.sqrt(x)
    return y


def three_ways(x):
    if x * x > x:
        return 1
    if x == x * x:
        return 2
    if x > x * x:
        return 3
    raise AssertionError


def with_shared_state():
    scale = 1

    def scaled(x):
        return scale * x

    def function(x):
        nonlocal scale
        scale = 2 if x > 0 else 3
        return scaled(x)

    return function


class Base:
    def squash(self, x):
        return math.tanh(x)


class Scaled(Base):
    scale = 3

    def __call__(self, x):
        return self.scale * self.squash(x)


scaled = Scaled()
jitted = numba.njit(lambda x: math.exp(x) if x < 0 else x)

FUNCTIONS = {
    "if": lambda x: x if x > 0 else math.tanh(x),
    "and, or, not": lambda x: 1 if (x > 0 and not x > 2) or x < -5 else x,
    "or of numbers": lambda x: x or 5,
    "chained comparison": lambda x: x * x if -1 < x <= 1 else abs(x),
    "min and max": lambda x: max(min(x, 1), -1, x / 2) + min([x, 0]) + max(x * k for k in (1, 2)),
    "max with a key": lambda x: max(x, 1, key=abs),
    "remainder": lambda x: x % 2 + x % -3 + 7 % (x + 8) + x // 2 + sum(divmod(x, 1.5)),
    "conversions": lambda x: float(x > 0) + int(x) + round(x) + np.float64(x) + float("2"),
    "isinstance": lambda x, k=2.0: x * k if isinstance(k, int | float) and not isinstance(k, int) else x,
    "numpy": lambda x: np.where(np.float64(0) < x, np.clip(x, 1, 2), np.float32(2) * np.sign(x)),
    "from math import": lambda x: exp(x),
    "constants of math": lambda x: sum(x * math.pi for _ in range(math.floor(2.5))),
    "a constant": lambda x: 2,
    "a boolean": lambda x: x > 0,
    "helper": lambda x: helper(x) + helper(-x),
    "recursion": recursive,
    "closure": closing_over(math.atan),
    "nonlocal": with_shared_state(),
    "identity of a helper": lambda x, inner=helper: x if inner is helper else -x,
    "a type as a dtype": lambda x: x * np.zeros(1, float).dtype.kind.count("f") + np.ones(2, int).dtype.kind.count("i"),
    "imports inside": imports_inside,
    "in place": in_place,
    "no else": without_else,
    "no last return": three_ways,
    "partial": functools.partial(helper, grow=math.cos),
    "object": scaled,
    "global object": lambda x: scaled(x) + scaled.squash(x),
    "njit": lambda x: jitted(x),
    "a function of math": math.tanh,
    "a ufunc": np.tanh,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_computes_what_python_does(name):
    function = FUNCTIONS[name]
    expected = [(jitted.py_func if name == "njit" else function)(float(x)) for x in X]
    np.testing.assert_allclose(values(trace(function, 1), X)[0], expected, rtol=1e-14)


def test_options_and_tuples():
    def step(weight, gradient, lr=0.1, clip=False):
        if clip and gradient > 1:
            gradient = 1
        return weight - lr * gradient, gradient

    assert trace(step, 2).name == "step"
    assert trace(step, 2, "descent").name == "descent"
    assert values(trace(step, 2, lr=0.5), 1, 4) == [-1, 4]
    assert values(trace(step, 2, lr=0.5, clip=True), 1, 4) == [0.5, 1]


def test_it_needs_no_source_and_sees_edits():
    cell = {}
    exec("import math\ndef inner(x): return math.exp(x)\ndef outer(x): return scale * inner(x)\nscale = 2", cell)
    assert values(trace(cell["outer"], 1), 0) == [2]
    exec("def inner(x): return math.sin(x) + 3\nscale = 5", cell)
    assert values(trace(cell["outer"], 1), 0) == [15]


def test_modules_are_unchanged_even_during_the_trace():
    module = types.ModuleType("mine")
    module.seen, module.look = [], lambda: vars(module).copy()
    exec("import math\ndef f(x):\n global count; count = 1; seen.append(look()); return math.exp(x)", vars(module))
    before = vars(module).copy()
    assert trace(lambda x: module.f(x), 1) == trace(np.exp, 1)
    assert module.seen == [before] * max(1, len(module.seen))
    assert vars(module) == before
    assert sys.modules["math"].exp is exp


def test_it_runs_once_for_each_path():
    runs = []

    def staircase(x):
        runs.append(x)
        first = 1 if x > 0 else 2 if x > -1 else 3
        return max(first, x) + (1 if x > 0 else 0)

    trace(staircase, 1)
    assert sum(not isinstance(x, float) for x in runs) == 3


def test_threads_trace_at_once():
    with ThreadPoolExecutor(4) as pool:
        formulas = list(pool.map(lambda _: trace(without_else, 1), range(40)))
    assert set(formulas) == {trace(without_else, 1)}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: math.sqrt(x) if x > 0 else 0,
        lambda x: np.where(x > 0, np.sqrt(x), 0),
        lambda x: math.sqrt(max(x, 0)),
        lambda x: (2 * np.clip(x, 0, None)) ** 0.5 / math.sqrt(2),
        lambda x: math.exp(0.5 * math.log(x)) if x > 0 else math.floor(-x / 10) ** 0.5,
    ],
)
def test_an_unused_branch_leaks_no_nan(function):
    formula = trace(function, 1)
    np.testing.assert_allclose(values(formula, [-4, 4])[0], [0, 2])
    np.testing.assert_allclose(slope(formula, [-4, 4]), [0, 0.25])


@pytest.mark.parametrize(
    "function", [lambda x: max(x, 0), lambda x: max(0, x), lambda x: min(x, 0), lambda x: min(0, 1, x), without_else]
)
def test_nan_is_kept(function):
    assert np.isnan(values(trace(function, 1), np.nan)[0])


def endless(x):
    while x > 1:
        x /= 2
    return x


def raises(x):
    if x < 0:
        raise ValueError("negative")
    return x


def forgets(x):  # noqa: RET503
    if x < 0:
        return x


def uses_gamma(x):
    y = x + 1
    return math.gamma(y)


@pytest.mark.parametrize(
    ("function", "culprit", "offset", "message"),
    [
        (endless, endless, 1, "more than 256 paths"),
        (raises, raises, 2, "ValueError: negative"),
        (forgets, forgets, 0, "returns None"),
        (lambda x: 2 * uses_gamma(x), uses_gamma, 2, "`gamma` is not among"),
        (lambda x: [1, 2][x], None, 0, "cannot be an index"),
        (lambda x: np.array([x, x]).sum(), None, 0, "element of an array"),
        (lambda x: x * np.ones(3), None, 0, "single numbers"),
        (lambda x: np.add.reduce(x), None, 0, "plain call"),
        (lambda x: "x", None, 0, "single numbers"),
        (lambda x: (), None, 0, "at least one"),
        (lambda x: (x, x) if x > 0 else x, None, 0, "returns 2 numbers, and another 1"),
        (lambda x, y: x, None, 0, "missing 1 required"),
        (lambda x: x * random.random(), None, 0, "drawn once"),
        (lambda x: x * np.random.rand(), None, 0, "drawn once"),  # noqa: NPY002
        (lambda x: sum(1 if math.sin(k * x) > 0 else 0 for k in range(20)), None, 0, "more than 256 paths"),
    ],
)
def test_an_error_points_at_the_line(function, culprit, offset, message):
    with pytest.raises(TraceError, match=message) as caught:
        trace(function, 1)
    line = (culprit or function).__code__.co_firstlineno + offset
    assert f'File "{__file__}", line {line},' in str(caught.value)
