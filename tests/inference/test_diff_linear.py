import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnjit as nj
from tests.checks import assert_close
from tests.inference.nets import FEATURES, FromLists, dense, floats, list_model, model_of


class Changed(nj.Module):
    """A list, or with `x` that input changed by the list. The names are those of `Whole`."""

    def __init__(self, width, in_features=None):
        self.layer = nj.DiffLinear(width, in_features=in_features)

    def forward(self, indices, values, x=None):
        return self.layer.sparse(indices, values) if x is None else self.layer.update(self.layer(x), indices, values)


class Whole(nj.Module):
    def __init__(self, width):
        self.layer = nj.Linear(width)

    def forward(self, x):
        return self.layer(x)


def lists(rows, length, dtype=np.float32):
    return np.random.default_rng(rows).integers(-1, FEATURES, (rows, length)), floats(rows, length, dtype=dtype)


@pytest.mark.parametrize("updates", [False, True], ids=["sparse", "update"])
@settings(max_examples=12)
@given(rows=st.integers(1, 20), length=st.integers(1, 50), width=st.integers(1, 200))
def test_outputs_and_gradients_equal_those_of_the_dense_form(device, dtype, updates, rows, length, width):
    indices, values = lists(rows, length, dtype)
    before, upstream = floats(rows, FEATURES, seed=1, dtype=dtype) * updates, floats(rows, width, seed=2, dtype=dtype)
    inputs = [indices, values, before][: 2 + updates]
    shapes, dtypes = [x.shape[1:] for x in inputs], [x.dtype for x in inputs]
    net = Changed(width, None if updates else FEATURES)
    model = model_of(net, shapes, input_dtype=dtypes, dtype=dtype, device=device)
    whole = model_of(Whole(width), (FEATURES,), seed=1, dtype="float64", device="reference")
    whole.load_state_dict(model.state_dict())

    x = before + dense(indices, values.astype(float))
    assert_close(model.predict(inputs), whole.predict(x))
    (dindices, dvalues, *dbefore), gradients = model.backward(inputs, upstream)
    dx, expected = whole.backward(x, upstream)
    assert dindices is None
    assert_close(dvalues, np.take_along_axis(dx, indices, 1) * (indices >= 0))
    for gradient in dbefore:
        assert_close(gradient, dx)
    assert gradients.keys() == expected.keys()
    for name in expected:
        assert_close(gradients[name], expected[name])


def test_it_trains_from_lists_as_linear_does_from_rows_and_survives_a_file(tmp_path):
    options = {"loss": "mse", "optimizer": nj.optim.SGD(0.05)}
    (indices, values), y = lists(64, 5), floats(64, 2, seed=3)
    model = list_model(5, **options)
    whole = model_of(nj.Sequential(nj.Linear(20), nj.ReLU(), nj.Linear(2)), (FEATURES,), **options)
    whole.load_state_dict(dict(zip(whole.state_dict(), model.state_dict().values(), strict=True)))
    losses = model.fit([indices, values], y, epochs=3, verbose=False)["loss"]
    assert losses == pytest.approx(whole.fit(dense(indices, values), y, epochs=3, verbose=False)["loss"], rel=1e-5)
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model")
    loaded = nj.load(tmp_path / "model", device="cpu")
    np.testing.assert_array_equal(loaded.predict([indices, values]), model.predict([indices, values]))


def test_values_default_to_ones_and_the_bias_is_optional():
    model, (indices, _) = model_of(FromLists(bias=False), (6,), input_dtype="int64"), lists(4, 6)
    weights = model.state_dict()
    hidden = np.maximum(dense(indices, np.ones((4, 6))) @ weights["first.weight"].T, 0)
    assert_close(model.predict(indices), hidden @ weights["head.weight"].T + weights["head.bias"])


@pytest.mark.parametrize("bad", [-2, FEATURES])
def test_a_bad_index_is_named_before_any_update(bad):
    model, (indices, values) = list_model(5, loss="mse"), lists(8, 5)
    indices[6, 2], before = bad, model.state_dict()
    with pytest.raises(nj.DataError, match=rf"index {bad} in row 6, but layer 'first' .* from -1 to 36"):
        model.fit([indices, values], floats(8, 2), batch_size=2, verbose=False)
    np.testing.assert_equal(model.state_dict(), before)
    with pytest.raises(nj.DataError, match=rf"holds {bad} at \[6, 2\], .* from -1 to 36"):
        nj.ops.sparse_linear(indices, values, before["first.weight"])


@pytest.mark.parametrize(
    ("net", "shapes", "dtypes", "error", "message"),
    [
        (Changed(3), [(5,), (5,)], ["int64", "float32"], nj.ShapeError, r"write `DiffLinear\(3, in_features=...\)`"),
        (Changed(3, 9), [(5,), (5,)], None, nj.DataError, "expected integer indices.*input_dtype"),
        (Changed(3, 9), [(5,), (4,)], ["int64", "float32"], nj.ShapeError, "a value for each index"),
        (nj.DiffLinear(3, in_features=9), (8,), None, nj.ShapeError, "expected 9 features"),
    ],
)
def test_a_net_that_does_not_fit_says_why(net, shapes, dtypes, error, message):
    with pytest.raises(error, match=message):
        model_of(net, shapes, input_dtype=dtypes)


class Updated(Changed):
    def forward(self, previous, indices, deltas):
        return self.layer.update(previous, indices, deltas)


def test_a_layer_that_only_updates_has_the_weights_of_linear(device, tmp_path):
    options = {"input_dtype": ["float32", "int64", "float32"], "loss": "mse", "device": device}
    model, whole = model_of(Updated(3, FEATURES), [(3,), (5,), (5,)], **options), model_of(Whole(3), (FEATURES,), 1)
    model.load_state_dict(whole.state_dict())
    x, (indices, deltas) = floats(4, FEATURES), lists(4, 5)
    inputs = [whole.predict(x), indices, deltas]
    assert_close(model.predict(inputs), whole.predict(x + dense(indices, deltas)))
    model.save(tmp_path / "model")
    model = nj.load(tmp_path / "model", device=device)
    model.train_step(inputs, floats(4, 3))
    np.testing.assert_array_equal(model.state_dict()["layer.bias"], whole.state_dict()["layer.bias"])


def test_a_full_input_inside_a_branch_gives_the_width():
    class Branching(Changed):
        def forward(self, x, indices):
            return nj.cond(True, lambda: self.layer(x) + self.layer.sparse(indices), lambda: x[:, :3])

    model = model_of(Branching(3), [(9,), (5,)], input_dtype=["float32", "int64"], device="reference")
    assert model.state_dict()["layer.weight"].shape == (3, 9)
