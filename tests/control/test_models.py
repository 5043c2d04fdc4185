"""Control flow and host functions in a `Module`."""

import pickle

import numpy as np
import pytest

import nnjit as nj
from tests.checks import assert_close
from tests.control.nets import Recurrent, parities

X, Y = np.random.default_rng(0).standard_normal((2, 6, 3), np.float32)


def recurrent(device="cpu", **options):
    net, optimizer = Recurrent(16, 2, **options), nj.optim.Adam(lr=0.02)
    return nj.Model(net, (5, 1), loss="cross_entropy", optimizer=optimizer, device=device, seed=0)


def assert_same_gradients(model, other, x, y):
    (loss, gradients), (other_loss, other_gradients) = (each.loss_and_gradients(x, y) for each in (model, other))
    assert loss == pytest.approx(other_loss, rel=1e-5)
    assert gradients.keys() == other_gradients.keys()
    for name, gradient in gradients.items():
        assert_close(gradient, other_gradients[name])


def test_a_recurrent_net_learns_parity():
    x, y = parities(256)
    model = recurrent()
    model.fit(x, y, epochs=60, verbose=False)
    assert (model.predict(x).argmax(1) == y).all()


@pytest.mark.parametrize(("device", "cell"), [("cpu", None), ("cuda", None), ("cpu", "cuda"), ("cuda", "cpu")])
def test_a_recurrent_net_has_the_gradients_of_the_reference(device, cell, cuda):
    model = recurrent(device, cell_device=cell)
    assert model.placement == {"from_input": device, "from_state": cell or device, "head": device}
    assert_same_gradients(model, recurrent("reference"), *parities(7))


def test_moving_a_model_drops_the_pins_inside_its_loops(cuda):
    assert set(recurrent(cell_device=cuda).to("cpu").placement.values()) == {"cpu"}


def shifted(x):
    return np.roll(x, 1, axis=1)


def unshifted(x, cotangent):
    return np.roll(cotangent, -1, axis=1)


shift = nj.lift(shifted, grad=unshifted)
squash = nj.foreign(cpu=np.tanh, fallback=nj.ops.tanh)


class Everything(nj.Module):
    def __init__(self):
        self.first, self.second, self.norm = nj.Linear(3), nj.Linear(3), nj.LayerNorm()

    def forward(self, x):
        def body(state):
            turn, x = state
            ones = nj.ops.broadcast_to(np.float32(1), x.shape)
            return turn + 1, nj.cond(turn == 0, lambda: squash(self.first(x)), lambda: shift(self.second(x)) + ones)

        return self.first(self.norm(nj.while_loop(lambda state: state[0] < 3, body, (0, x), max_steps=4)[1]))


class Unrolled(Everything):
    def forward(self, x):
        x = nj.ops.tanh(self.first(x))
        for _ in range(2):
            x = self.second(x)[:, [2, 0, 1]] + 1
        return self.first(self.norm(x))


def build(net, device="cpu"):
    return nj.Model(net, (3,), loss="mse", device=device, seed=0)


def test_layers_first_used_inside_train_as_they_do_unrolled(device):
    model, unrolled = build(Everything(), device), build(Unrolled(), "reference")
    unrolled.load_state_dict(model.state_dict())
    assert_same_gradients(model, unrolled, X, Y)


def test_reports_show_what_is_inside():
    model = build(Everything())
    assert "second" in str(model.summary())
    for text in "start of a loop", "Python call", "`tanh` uses its `cpu=` link":
        assert text in str(model.explain())


def test_saving_and_loading(tmp_path):
    model = build(Everything())
    model.train_step(X, Y)
    model.save(path := tmp_path / "model")
    with pytest.raises(nj.FormatError, match=r"functions=\[shifted\]"):
        nj.load(path, functions=[squash])
    with pytest.raises(nj.FormatError, match=r"nj\.lift"):
        nj.load(path, functions=[squash, shifted])
    loaded = nj.load(path, device="cpu", functions=[shift, squash])
    assert [loaded.train_step(X, Y) for _ in range(2)] == [model.train_step(X, Y) for _ in range(2)]
    np.testing.assert_array_equal(loaded.predict(X[:1]), model.predict(X[:1]))


def test_pickling():
    model, (x, _) = recurrent(), parities(3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(x), model.predict(x))


def test_a_scan_over_the_batch():
    model = build(lambda x: nj.scan(lambda total, row: (total + row,) * 2, np.zeros(3, np.float32), x)[1])
    assert_close(model.predict(X), X.cumsum(0))
    assert_close(model.backward(X, Y)[0], Y[::-1].cumsum(0)[::-1])


def test_dropout_draws_a_mask_for_each_turn_and_backward_uses_the_same():
    dropout = nj.Dropout(0.5)

    def net(x):
        def inner(*_):
            return nj.scan(lambda *_: (None, dropout(x)), None, length=2)

        return nj.scan(inner, None, length=2)[1].reshape(4, x.shape[0], 64).swapaxes(0, 1)

    model, ones = nj.Model(net, (64,), device="cpu", seed=0), np.ones((1, 64), np.float32)
    [masks] = model.predict(ones, training=True)
    assert len({mask.tobytes() for mask in masks}) == 4
    np.testing.assert_array_equal(model.backward(ones, np.ones((1, 4, 64)))[0][0], masks.sum(0))
    assert (model.predict(ones) == 1).all()


class Normalised(nj.Module):
    """One batch norm runs before, inside and after nested loops. Another is in a branch that is never taken."""

    def __init__(self, unrolled=False):
        self.cell, self.norm, self.idle = nj.Linear(3, bias=False), nj.BatchNorm(momentum=0.3), nj.BatchNorm()
        self.unrolled = unrolled

    def step(self, x, _=None):
        return (nj.ops.tanh(self.norm(self.cell(x))),) * 2

    def forward(self, x):
        def body(state):
            turn, x = state
            return turn + 1, nj.cond(turn < 5, lambda: nj.scan(self.step, x, length=2)[1][1], lambda: self.idle(x))

        x = self.step(x)[0]
        if self.unrolled:
            for _ in range(4):
                x = self.step(x)[0]
        else:
            x = nj.while_loop(lambda state: state[0] < 2, body, (0, x), max_steps=3)[1]
        return self.step(x)[0]


@pytest.mark.parametrize("frozen", [False, True], ids=["training", "frozen"])
def test_batch_norm_inside_trains_as_it_does_unrolled(device, frozen, tmp_path):
    model, unrolled = (
        nj.Model(net, (3,), loss="mse", optimizer=nj.optim.SGD(0.1), device=where, seed=0)
        for net, where in [(Normalised(), device), (Normalised(unrolled=True), "reference")]
    )
    first = model.state_dict()
    unrolled.load_state_dict(first, skip=["idle"])
    model.save(tmp_path / "model")
    model = nj.load(tmp_path / "model", device=device)
    for each in model, unrolled:
        (each.freeze if frozen else each.unfreeze)("norm")
        each.train_step(X, Y)
        each.apply_gradients(each.loss_and_gradients(Y, X)[1])
    for name, expected in (first | unrolled.state_dict()).items():
        assert_close(model.state_dict()[name], expected, 1e-4)
    assert_close(model.predict(X), unrolled.predict(X), 1e-4)


def test_batch_norm_in_the_test_of_a_loop_is_refused():
    net = nj.Sequential(lambda x: nj.while_loop(lambda x: net.norm(x).sum() > 1, nj.ops.relu, x))
    net.norm = nj.BatchNorm()
    with pytest.raises(nj.TraceError, match=r"`BatchNorm` cannot be used in the test of `while_loop`.*LayerNorm"):
        build(net)


class Tokens(nj.Module):
    def __init__(self):
        self.table = nj.Embedding(5, 2)

    def forward(self, tokens):
        return nj.scan(lambda _, token: (None, self.table(token)), None, tokens.T)[1].sum(0)


def test_the_indices_that_a_scan_reads_are_checked():
    model, tokens = nj.Model(Tokens(), (3,), input_dtype="int64", device="cpu"), np.ones((3, 3), int)
    model.predict(tokens)
    tokens[2, 0] = 5
    with pytest.raises(nj.DataError, match="index 5 in row 2, but layer 'table' has 5 entries"):
        model.predict(tokens)
    with pytest.raises(nj.DataError, match="index 5"):
        model.predictor().predict(tokens[2], np.empty(2, np.float32))


def test_impure_calls_run_once_a_batch_in_a_net_and_in_a_loss(tmp_path):
    log = []
    note = nj.lift(lambda tag, x: log.append((int(tag), len(x))), out=(), pure=False, name="note")

    def loss(prediction, target):
        note(1, prediction)
        return (prediction * target).sum(1)

    model = nj.Model(nj.Sequential(lambda x: note(0, x) or x, nj.Linear(3)), (3,), loss=loss, device="cpu")
    model.save(tmp_path / "model")
    for each in model, nj.load(tmp_path / "model", device="cpu", functions=[note]):
        each.fit(X, Y, batch_size=4, verbose=False)
        each.predict(X)
    assert log == [(0, 4), (1, 4), (0, 2), (1, 2), (0, 6)] * 2


def test_an_exception_in_a_step_changes_nothing():
    def picky(x):
        if len(x) == 2:
            raise KeyError("two rows")
        return x

    model = build(nj.Sequential(nj.Linear(3), nj.lift(picky, grad=lambda x, cotangent: cotangent)))
    before = model.evaluate(X, Y)["loss"]
    with pytest.raises(KeyError, match="two rows"):
        model.fit(X, Y, batch_size=2, verbose=False)
    assert model.train_step(X, Y) == pytest.approx(before, rel=1e-6)
