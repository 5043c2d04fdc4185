"""Each mistake gets an error that shows the user's line and says what to use."""

import math
import operator

import numpy as np
import pytest

import nnjit as nj

X = np.array([0.5, -1, 2], np.float32)


def leaked_from(construct):
    kept = []
    construct(lambda x: kept.append(x + 1) or x)
    return kept[0]


def predicting(x):
    return nj.Model(nj.Linear(2), (3,), device="reference").predict(x[None])


def forever(state):
    return True


MISTAKES = [
    (lambda x: x if x.sum() > 0 else -x, nj.TraceError, "`nj.cond` for `if`, `nj.while_loop` for `while`"),
    (lambda x: float(x[0]), nj.TraceError, "nj.lift"),
    (lambda x: math.sin(x[0]), nj.TraceError, "nj.lift"),
    (lambda x: x.sum().item(), nj.TraceError, "nj.lift"),
    (lambda x: range(x.argmax()), nj.TraceError, "nj.while_loop"),
    (lambda x: round(x[0]), nj.TraceError, "nj.ops"),
    (lambda x: np.add(x, 1, out=np.zeros(3)), nj.TraceError, "This use of numpy.add"),
    (lambda x: np.asarray(x), nj.TraceError, "nj.lift"),
    (lambda x: X[x.argmax()], nj.TraceError, "nj.ops"),
    (lambda x: np.median(x), nj.TraceError, "nj.lift"),
    (lambda x: np.add.accumulate(x), nj.TraceError, "nj.lift"),
    (lambda x: operator.setitem(x, 0, 1), nj.TraceError, "nj.ops.where"),
    (predicting, nj.TraceError, "to a model.*nj.lift"),
    (lambda x: leaked_from(lambda f: nj.cond(True, f, f, x)) * 2, nj.TraceError, "branch `if_true` of `cond`"),
    (lambda x: leaked_from(lambda f: nj.while_loop(forever, f, x)), nj.TraceError, "body of `while_loop`"),
    (lambda x: nj.cond(x > 0, abs, abs, x), nj.ShapeError, r"`cond` must be one truth value.*\(3,\).*where"),
    (lambda x: nj.cond(True, lambda: x, lambda: x[1:]), nj.ShapeError, r"`cond`.*float32\[3\].*float32\[2\]"),
    (lambda x: nj.cond(True, lambda: x, lambda: x > 0), nj.ShapeError, "`cond`.*astype"),
    (lambda x: nj.cond(True, lambda: x, lambda: (x, x)), nj.ShapeError, r"`cond`.*array and.*\(array, array\)"),
    (lambda x: nj.cond(True, x, -x), nj.TraceError, "`if_true` of `cond` must be a function"),
    (lambda x: nj.cond(True, lambda: "a", lambda: "b"), nj.TraceError, "`cond`, but got a str"),
    (lambda x: nj.while_loop(forever, lambda s: (s[0], s[1][1:]), (0, x)), nj.ShapeError, r"`while_loop`.*state\[1\]"),
    (lambda x: nj.while_loop(forever, lambda s: None, x), nj.ShapeError, "`while_loop`.*it gives None"),
    (lambda x: nj.while_loop(lambda s: s > 0, abs, x), nj.ShapeError, "`while_loop` must be one truth value"),
    (lambda x: nj.scan(lambda c, x: c + x, 0.0, x), nj.TraceError, r"`scan` must return \(carry, y\)"),
    (lambda x: nj.scan(lambda c, x: (c, x), 0.0, (x, x[1:])), nj.ShapeError, "`scan` needs `xs` of one length"),
    (lambda x: nj.scan(lambda c, _: (c, c), 0.0), nj.ShapeError, "`length`"),
    (lambda x: nj.grad(abs)(x), nj.ShapeError, "`grad` needs one float"),
    (lambda x: nj.grad(abs)(x.argmax()), nj.TraceError, "`grad` needs floats"),
]


@pytest.mark.parametrize(("mistake", "error", "advice"), MISTAKES)
def test_a_mistake_is_explained(mistake, error, advice):
    with pytest.raises(error, match=advice) as caught:
        nj.function(mistake, "reference")(X)
    assert f"{__file__}:" in str(caught.value)


def test_the_line_is_the_one_with_the_mistake():
    def body(x):
        while x.sum() < 9:
            x = x + 1

    with pytest.raises(nj.TraceError, match=rf":{body.__code__.co_firstlineno + 1}: while x.sum\(\) < 9:"):
        nj.while_loop(forever, body, X)


def test_a_value_cannot_outlive_its_function():
    kept = leaked_from(lambda f: nj.function(f, "reference")(X))
    with pytest.raises(nj.TraceError, match="was made in a call of `lambda`"):
        nj.function(lambda x: x + kept, "reference")(X)


def test_a_gradient_needs_max_steps():
    with pytest.raises(nj.TraceError, match="give `while_loop` a `max_steps=`"):
        nj.grad(lambda x: nj.while_loop(lambda x: x < 9, lambda x: 2 * x, x))(1.0)
