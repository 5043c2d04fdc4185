"""Models in a function: their live weights, their updates, and the guard against divergence."""

import copy
import pickle

import numpy as np
import pytest

import nnjit as nj
from tests.checks import assert_close
from tests.functions.steps import descent, learner, regressor, scalar, squared_error
from tests.nets import assert_near, assert_same, floats, stateful

X, Y = floats(16, 4), floats(16, 3, seed=1)


def assert_trains_alike(step, model, twin, steps=2):
    for _ in range(steps):
        assert_close(step(X, Y)["loss"], np.array(twin.train_step(X, Y)))
    assert_near(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("where", ["device", "reference"])
def test_minimize_is_train_step(where, device):
    model = regressor(device if where == "device" else where)
    assert_trains_alike(descent(model), model, copy.deepcopy(model))


def test_training_moves_the_statistics_and_draws_new_masks(device):
    model = stateful(device)
    run, before = nj.function(lambda x: (model(x, training=True), model(x, training=True))), model.state_dict()
    outputs = [*run(X), *run(X)]
    assert len({output.tobytes() for output in outputs}) == 4
    mean = (X @ before["0.weight"].T + before["0.bias"]).mean(0)
    assert_close(model.state_dict()["1.running_mean"], (1 - 0.9**4) * mean)
    assert_close(nj.function(model)(X), model(X))


def test_a_model_is_live_on_plain_arrays_but_predict_is_a_constant():
    model = regressor()
    both, first = nj.function(lambda: (model(X), model.predict(X))), model.predict(X)
    both()
    model.train_step(X, Y)
    live, constant = both()
    assert_close(live, model.predict(X))
    np.testing.assert_array_equal(constant, first)


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(regressor(seed=5).state_dict()),
    "lr": lambda model: setattr(model.optimizer, "lr", 0.01),
    "momentum": lambda model: setattr(model.optimizer, "momentum", 0.5),
    "optimizer": lambda model: setattr(model, "optimizer", nj.optim.Adam(0.01)),
    "freeze": lambda model: model.freeze("0"),
    "to": lambda model: model.to("cuda"),
    "train_step": lambda model: model.train_step(X, Y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_counts_from_the_next_call(change, cuda):
    model, twin = regressor(), regressor()
    step = descent(model)
    assert_trains_alike(step, model, twin)
    CHANGES[change](model), CHANGES[change](twin)
    assert_trains_alike(step, model, twin)


def test_a_new_rate_or_new_weights_trace_nothing():
    model, traces = regressor(), []
    step = nj.function(lambda x, y: traces.append(model.minimize(squared_error(model(x), y))))
    for change in "lr", "load_state_dict", "train_step":
        step(X, Y)
        CHANGES[change](model)
    step(X, Y)
    assert len(traces) == 1


def test_weights_that_a_user_holds_follow_a_move(cuda):
    model, optimizer = regressor(), nj.optim.SGD(0.1, momentum=0.5)
    bias = model.weights["2.bias"]
    shrink, first = nj.function(lambda: optimizer.minimize((bias * bias).sum() / 2, [bias])), bias.numpy()
    shrink()
    model.to(cuda)
    shrink()
    assert_close(model.state_dict()["2.bias"], first * (0.9 - 0.1 * (0.5 + 0.9)))


def test_a_tied_weight_is_there_once():
    layer = nj.Linear(4)
    model = nj.Model(nj.Sequential(layer, layer), (4,), device="cpu")
    assert list(model.weights) == ["0.weight", "0.bias"]


def test_two_models_descend_one_loss_from_the_same_point(device):
    encoder, decoder = regressor(device), regressor(device, inputs=3, seed=1)

    class Both(nj.Module):
        def __init__(self):
            self.parts = [nj.Sequential(nj.Linear(8), nj.ReLU(), nj.Linear(3)) for _ in range(2)]

        def forward(self, x):
            return self.parts[1](self.parts[0](x))

    def joined():
        return {f"parts.{n}.{k}": w for n, part in enumerate((encoder, decoder)) for k, w in part.state_dict().items()}

    def step(x, y, models=(decoder, encoder)):
        loss = squared_error(decoder(encoder(x)), y)
        for model in models:
            model.minimize(loss)

    whole = nj.Model(Both(), (4,), loss="mse", optimizer=encoder.optimizer, device="reference")
    whole.load_state_dict(joined())
    for _ in range(2):
        nj.function(step)(X, Y), whole.train_step(X, Y)
    assert_near(joined(), {name: weight.astype(np.float32) for name, weight in whole.state_dict().items()})

    def products(*models):
        return nj.function(lambda x, y: step(x, y, models)).explain(X, Y).lower().count("linear")

    assert products(decoder, encoder) < products(decoder) + products(encoder) - products_of_forward(encoder, decoder)


def products_of_forward(encoder, decoder):
    return nj.function(lambda x: decoder(encoder(x))).explain(X).lower().count("linear")


def test_other_models_are_constants():
    student, teacher = regressor(), regressor(seed=1)
    twin, before = copy.deepcopy(student), teacher.state_dict()
    nj.function(lambda x: student.minimize(squared_error(student(x), teacher(x))))(X)
    twin.train_step(X, teacher.predict(X))
    assert_near(student.state_dict(), twin.state_dict())
    assert_same(teacher.state_dict(), before)


def test_minimize_in_a_branch_and_in_a_loop(device):
    model = stateful(device, loss="mse", metrics=[], optimizer=nj.optim.SGD(0.1, momentum=0.9))
    twin = copy.deepcopy(model)
    one = descent(model)

    @nj.function
    def steps(xs, ys, wanted):
        def body(_, batch):
            x, y, is_wanted = batch
            return None, nj.cond(is_wanted, lambda: one(x, y)["loss"], lambda: x.sum() * 0)

        return nj.scan(body, None, (xs, ys, wanted))[1]

    xs, ys, wanted, alone = floats(4, 16, 4), floats(4, 16, 3), np.array([True, False, True, True]), descent(twin)
    expected = [alone(x, y)["loss"] if is_wanted else 0 for x, y, is_wanted in zip(xs, ys, wanted, strict=True)]
    assert_close(steps(xs, ys, wanted), np.array(expected, np.float32))
    assert_near(model.state_dict(), twin.state_dict(), 1e-4)


def test_gradients_can_be_changed_and_applied(device):
    model, twin = regressor(device), regressor(device)

    @nj.function
    def step(x, y):
        gradients = nj.gradients(squared_error(model(x), y), model.weights)
        model.apply_gradients({name: 2 * gradient for name, gradient in gradients.items()})

    step(X, Y)
    twin.apply_gradients({name: 2 * gradient for name, gradient in twin.loss_and_gradients(X, Y)[1].items()})
    assert_near(model.state_dict(), twin.state_dict())


def test_an_optimizer_on_variables_is_the_same_as_on_a_model(device):
    optimizer = nj.optim.Adam(nj.schedules.Cosine(0.1, 5), clip_norm=0.5)
    twin = nj.Model(nj.Linear(3), (4,), loss="mse", optimizer=optimizer, device=device, seed=0)
    own = {name: nj.Variable(array) for name, array in twin.state_dict().items()}
    step = nj.function(
        lambda x, y: optimizer.minimize(squared_error(x @ own["weight"].T + own["bias"], y), own), device
    )
    for _ in range(3):
        step(X, Y), twin.train_step(X, Y)
    assert_near({name: variable.numpy() for name, variable in own.items()}, twin.state_dict())


@pytest.mark.parametrize("poison", [np.nan, 1e30])
def test_a_call_that_diverges_is_as_if_it_had_not_been_made(poison, device):
    ours, twin = learner(device), learner(device)
    ours.step(X, Y), twin.step(X, Y)
    with pytest.raises(nj.DivergenceError, match="`step`"):
        ours.step(X, Y * np.float32(poison))
    assert_same(ours.state(), twin.state())
    assert np.isfinite(ours.step(X, Y)["loss"])
    assert ours.state()["calls"] == 2


def test_what_came_before_a_divergence_stands(device):
    first, second, before, after = regressor(device), regressor(device), scalar(0), scalar(0)
    twin, untouched = copy.deepcopy(first), second.state_dict()

    @nj.function
    def step(x, y):
        before.assign(1)
        first.minimize(squared_error(first(x), y))
        second.minimize(squared_error(second(x), y / 0))
        first.minimize(squared_error(first(x), y))
        after.assign(1)

    with pytest.raises(nj.DivergenceError):
        step(X, Y)
    twin.train_step(X, Y)
    assert (before.numpy(), after.numpy()) == (1, 0)
    assert_near(first.state_dict(), twin.state_dict())
    assert_same(second.state_dict(), untouched)


def test_a_loop_on_state_ends_when_it_diverges(device):
    step, count = descent(regressor(device)), nj.Variable(0)

    def body(state):
        step(X, Y * np.nan), count.assign(count + 1)

    with pytest.raises(nj.DivergenceError):
        nj.function(lambda: nj.while_loop(lambda _: count < 3, body, None))()


def test_statistics_that_are_not_finite_hold_back_what_follows():
    model, other, count = stateful(), regressor(), scalar(0)
    for change in lambda: count.assign(1), lambda: other.minimize(other(X).sum()):
        with pytest.raises(nj.DivergenceError):
            nj.function(lambda x, change=change: (model(x, training=True), change()))(X * np.nan)
    assert count.numpy() == 0
    assert_same(other.state_dict(), regressor().state_dict())


def test_a_weight_that_no_gradient_reaches_has_no_momentum():
    model = regressor()
    descent(model)(X, Y)
    before, weights = model.state_dict(), model.weights
    nj.function(lambda: model.minimize(weights["0.bias"].sum() + nj.ops.stop_gradient(weights["2.bias"]).sum()))()
    assert [name for name, array in model.state_dict().items() if (array != before[name]).any()] == ["0.bias"]


def test_another_optimizer_leaves_frozen_weights_and_statistics():
    model, optimizer = stateful(), nj.optim.AdamW(0.1)
    step = nj.function(lambda x: optimizer.minimize((model(x) ** 2).sum(), model.weights))

    def changed():
        before, _ = model.state_dict(), step(X)
        return {name for name, array in model.state_dict().items() if (array != before[name]).any()}

    everything = changed()
    model.freeze("0", "1")
    assert changed() == {"4.weight", "4.bias"}
    model.unfreeze()
    assert changed() == everything == {name for name in model.weights if "running" not in name}


class Agent:
    def __init__(self):
        self.model, self.scale, self.optimizer = regressor(), scalar(1), nj.optim.Adam(0.1)
        self.bias = self.model.weights["2.bias"]

    @nj.function(seed=0)
    def learn(self, x):
        loss = squared_error(self.scale * self.model(x), nj.ops.random_normal((16, 3)))
        self.model.minimize(loss)
        self.optimizer.minimize(loss, self.scale)
        return loss + self.bias.sum()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_a_method_belongs_to_its_object_and_a_copy_goes_on_alike(clone):
    agent = Agent()
    first = agent.learn(X)
    twin = clone(agent)
    assert [agent.learn(X) for _ in range(3)] == [twin.learn(X) for _ in range(3)]
    assert Agent().learn(X) == first
    assert clone(doubled) is doubled


@nj.function
def doubled(x):
    return x + x


def test_only_a_subclass_may_set_weights():
    class Old(nj.Model):
        pass

    old = Old(nj.Linear(1), (4,), device="cpu")
    old.weights = [1, 2]
    assert old.to("cpu").weights == [1, 2]
    with pytest.raises(nj.DataError, match="load_state_dict"):
        regressor().weights = {}


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model, x: (model(x), model.load_state_dict(model.state_dict())), "only once"),
        (lambda model, x: (setattr(model.optimizer, "lr", 0.5), model(x)), "only once"),
        (lambda model, x: model.minimize(model(x)), "Reduce it"),
        (lambda model, x: model.minimize(0.5), "one traced float"),
        (lambda model, x: model.minimize((x.sum() - model.predict(X)).sum()), "`predict` gives a constant"),
        (lambda model, x: model(x[:, :2]), r"\(4,\)|4"),
        (lambda model, x: model(x, x), "1 input"),
        (lambda model, x: model.apply_gradients({"0.weight": x}), "no gradient for"),
        (lambda model, x: nj.optim.SGD(0.1).minimize(x.sum(), [x]), "Variable"),
    ],
)
def test_misuse_is_explained(use, message):
    model = regressor()
    with pytest.raises(nj.NnjitError, match=message):
        nj.function(lambda x: use(model, x))(X)


def test_minimize_needs_a_function():
    with pytest.raises(nj.TraceError, match=r"only inside an `nj\.function`"):
        regressor().minimize(1.0)
