"""A scalar function gives Python's answer, or is refused; and it is read anew for each model."""

import copy
import math
import numbers
import pickle

import numpy as np
import pytest

import nnjit as nj
from nnjit.scalar import trace

STEPS = np.arange(1, 200)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda step: int(step) & 1,
        lambda step: (step | 4) ^ 9,
        lambda step: -~step,
        lambda step: 1 / (1 << step // 2),
        lambda step: step >> 3,
        lambda step: (step > 5) & (step < 9) ^ True,
        lambda step: 0.1 ** math.floor(math.log10(step * 10)),
    ],
)
def test_integers_in_a_schedule(schedule):
    np.testing.assert_allclose(nj.optim.SGD(schedule).lr(STEPS), list(map(schedule, STEPS.tolist())), rtol=1e-13)


def test_a_mask_wider_than_float32_in_an_activation():
    layer = nj.activation(lambda x: (int(x) * 2654435761 & 0xFFFFFFFF) >> 20)()
    expected = [(n * 2654435761 & 0xFFFFFFFF) >> 20 for n in (1, 2, 77)]
    assert nj.Model(layer, (3,), device="cpu").predict([[1, 2, 77]]).tolist() == [expected]


def matching(x):
    match x > 0:
        case True:
            return x
    return 0


def catching(x):
    try:
        return math.gamma(abs(x) + 1)
    except Exception:
        return 0


def guarding(x):
    try:
        return 1 / x
    except ZeroDivisionError:
        return 0


def overflowing(x):
    try:
        return math.exp(x)
    except OverflowError:
        return 1e30


@pytest.mark.parametrize(
    "function",
    [
        *(matching, catching, guarding, overflowing),
        lambda x: x if isinstance(x, float) else 0,
        lambda x: x if isinstance(x, numbers.Real) else 0,
        lambda x: 1e-9 * x if (x > 0) is True else 0,
        lambda x: 2000 if (x > 2000) is True else x,
        lambda x: x if x < 500 or hasattr(x, "real") else 0,
    ],
)
def test_code_that_can_tell_a_traced_number_is_refused(function):
    with pytest.raises(nj.TraceError, match=r"(?s)Python gives.*test_like_python\.py"):
        trace(function, 1)


@pytest.mark.parametrize(
    "function", [lambda x: x & 1, lambda x: ~x, lambda x: x >> 1, lambda x: np.maximum(x, 0, out=x)]
)
def test_what_python_refuses_is_refused(function):
    with pytest.raises(nj.TraceError):
        trace(function, 1)


def test_a_schedule_is_tried_at_step_0():
    with pytest.raises(nj.TraceError, match=r"For \(0\)"):
        nj.optim.SGD(guarding)


def test_numpys_tests_add_up_as_pythons_do():
    milestones = np.array([3, 5])
    assert nj.optim.SGD(lambda step: (step >= milestones[0]) + (step >= milestones[1])).lr(9) == 2


def test_a_fallback_with_the_same_answer_is_traced():
    def tanh(x):
        try:
            return 1 - 2 / (math.ldexp(math.exp(2 * x), 0) + 1)
        except Exception:
            return np.tanh(x)

    assert trace(tanh, 1) == trace(np.tanh, 1)


def test_chaos_and_jumps_are_not_taken_for_a_difference():
    def logistic(x):
        for _ in range(80):
            x = 3.9 * (x % 1) - 3.9 * (x % 1) ** 3
        return x + round(x + 0.35, 1)

    assert trace(logistic, 1).arity == 1


def test_a_new_model_reads_globals_and_closures_anew():
    scale = 1.0
    layer = nj.activation(lambda x: scale * x)()
    loss = nj.loss(lambda prediction, target: scale * prediction)()
    rule = nj.optimizer(lambda weight, gradient, lr: weight + lr * scale)
    optimizer = rule(nj.schedules.Sequence([lambda step: scale, 0.0], [5]))
    net = nj.Sequential(nj.Linear(1, bias=False, weight_init="ones"), layer)

    def results(model):
        return model.train_step([[1]], [0]), model.state_dict()["0.weight"].item()

    def built(net):
        return nj.Model(net, (1,), loss=loss, optimizer=optimizer, device="reference")

    old, copied = built(net), copy.deepcopy(net)
    scale = 3.0
    assert results(built(net)) == results(built(copied)) == (9, 10)
    assert results(pickle.loads(pickle.dumps(old))) == results(old) == (1, 2)


def test_functions_that_a_loop_defines_and_options_keep_their_values():
    layers, factors = [], [5.0]
    for k in 2, 3, 4:
        layers.append(nj.activation(lambda x: k * x)())  # noqa: B023
    layers.append(nj.activation(lambda x, factors: factors[0] * x)(factors))
    factors[0] = 0
    assert nj.Model(nj.Sequential(layers), (1,), device="reference").predict([[1]]) == 120
