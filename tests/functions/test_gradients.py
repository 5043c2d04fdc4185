"""Gradients of any order: for variables, over a batch, inside `forward`, and inside a loss that is minimized."""

import numpy as np
import pytest

import nnjit as nj
from nnjit import ops
from tests.checks import assert_close
from tests.functions.steps import scalar
from tests.nets import assert_near, floats

X = floats(8, 2)


def tanh_net(device, **options):
    return nj.Model(nj.Sequential(nj.Linear(5), nj.Tanh(), nj.Linear(1)), (2,), device=device, seed=0, **options)


def slopes(weights, x):
    """The gradient of `tanh_net` for each row of its input."""
    return (1 - np.tanh(x @ weights["0.weight"].T + weights["0.bias"]) ** 2) * weights["2.weight"] @ weights["0.weight"]


def differences(function, weights, step=1e-6):
    found = {name: np.zeros(array.shape) for name, array in weights.items()}
    for name, gradient in found.items():
        for index in np.ndindex(gradient.shape):
            change = np.zeros_like(gradient)
            change[index] = step
            above, below = (function(weights | {name: weights[name] + sign * change}) for sign in (1, -1))
            gradient[index] = (above - below) / (2 * step)
    return found


def widened(model):
    return {name: array.astype(float) for name, array in model.state_dict().items()}


def test_gradients_are_nested_as_the_variables_and_differentiable(device):
    a, b, unused = scalar(3), scalar(2), nj.Variable(floats(2))

    def derivatives():
        first = nj.gradients(a * a * a * b, {"a": a, "rest": [b, unused]})
        return first, nj.gradients(first["a"], (a, b))

    first, second = nj.function(derivatives, device)()
    assert (first["a"], first["rest"][0], first["rest"][1].tolist(), second) == (54, 27, [0, 0], (36, 27))


def test_a_loss_keeps_its_gradient_after_an_assignment():
    a = scalar(3)

    def derivative():
        loss = a * a
        a.assign(a * 10)
        return nj.gradients(loss, a)

    assert nj.function(derivative, "cpu")() == 6


@pytest.mark.parametrize(
    "control", [lambda f: nj.cond(True, f, f), lambda f: nj.scan(lambda *_: (None, f()), None, length=2)[1]]
)
def test_a_gradient_through_a_region_that_assigns_the_variable_is_refused(control):
    a = scalar(3)

    def square_and_advance():
        square = a * a
        a.assign(a + 1)
        return square

    with pytest.raises(nj.TraceError, match="also assigns it"):
        nj.function(lambda: nj.gradients(control(square_and_advance).sum(), a), "cpu")()
    later = nj.function(
        lambda: nj.gradients(0 * ops.stop_gradient(control(square_and_advance)).sum() + a * a, a), "cpu"
    )
    assert later() == 2 * a.numpy() > 6


def test_an_update_by_hand_diverges_too():
    a = scalar(3)
    with pytest.raises(nj.DivergenceError):
        nj.function(lambda x: a.assign(a - nj.gradients(a * x, a)), "cpu")(np.float32("nan"))
    assert a.numpy() == 3


def test_value_and_grad_and_stop_gradient():
    value, gradient = nj.value_and_grad(lambda x: (ops.stop_gradient(x) * x).sum())(X)
    assert_close(value, (X * X).sum())
    assert_close(gradient, X)


def test_a_gradient_penalty_is_minimized(device):
    model = tanh_net(device, optimizer=nj.optim.SGD(1))
    before = widened(model)
    nj.function(lambda x: model.minimize((nj.grad(lambda x: model(x).sum())(x) ** 2).mean()))(X)
    expected = differences(lambda weights: (slopes(weights, X) ** 2).mean(), before)
    assert_near(model.state_dict(), {name: before[name] - expected[name] for name in before})


class Force(nj.Module):
    """The gradient of an energy, for each sample."""

    def __init__(self):
        self.energy = nj.Sequential(nj.Linear(5), nj.Tanh(), nj.Linear(1))

    def forward(self, x):
        return nj.grad(lambda x: self.energy(x).sum())(x)


def test_a_net_with_a_gradient_over_the_batch_trains_saves_and_predicts(device, tmp_path):
    model = nj.Model(Force(), (2,), loss="mse", device=device, seed=0)
    weights = {name.removeprefix("energy."): array for name, array in widened(model).items()}
    expected = differences(lambda weights: ((slopes(weights, X) - X) ** 2).mean(), weights)
    assert_near(model.loss_and_gradients(X, X)[1], {f"energy.{name}": each for name, each in expected.items()})
    model.save(tmp_path / "model")
    for rows in 1, 8:
        assert_close(nj.load(tmp_path / "model", device=device).predict(X[:rows]), slopes(weights, X[:rows]), 1e-5)
    out = np.empty(2, np.float32)
    model.predictor().predict(X[0], out)
    assert_close(out, slopes(weights, X)[0], 1e-5)


@pytest.mark.parametrize("has_other_pool", [False, True])
def test_a_rewrite_elsewhere_leaves_the_residuals_of_a_loop_alone(has_other_pool, device):
    w = np.random.default_rng(0).standard_normal((3, 1, 1, 4, 4))

    def pooled(w):
        return nj.scan(
            lambda s, v: (s + ops.max_pool2d(ops.relu(v), 3, stride=1, padding=1).sum(), None), w.sum() * 0, w
        )[0]

    class Net(nj.Module):
        def forward(self, x):
            x = ops.max_pool2d(ops.relu(x), 2) if has_other_pool else x
            return x.sum((2, 3)) + nj.grad(pooled)(self.parameter("w", w.shape, 0.0)).sum()

    model = nj.Model(Net(), (1, 2, 2), device=device)
    model.load_state_dict({"w": w})
    assert model.predict(np.zeros((1, 1, 2, 2))).item() == 45


def test_gradients_needs_a_function_and_floats():
    with pytest.raises(nj.TraceError, match=r"use `nj\.grad`"):
        nj.Model(lambda x: nj.gradients(x.sum(), x), (2,), device="cpu")
    with pytest.raises(nj.TraceError, match=r"`variables\[1\]` is int64"):
        nj.function(lambda x, n: nj.gradients(x.sum(), [x, n]), "cpu")(X, 1)
