import tracemalloc

import numpy as np
import pandas as pd
import pytest

import nnjit as nj
from nnjit.backends.cache import statistics
from tests.checks import assert_close
from tests.nets import assert_same, blobs, cnn, floats, mlp

X = np.random.default_rng(0).integers(2, size=(40, 4)).astype(np.float32)  # exact in every dtype
Y = np.arange(40) % 3


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def mapped(array, folder):
    np.save(folder / f"{array.ndim}.npy", array)
    return np.load(folder / f"{array.ndim}.npy", mmap_mode="r")


def framed(array):
    return pd.Series(array) if array.ndim == 1 else pd.DataFrame(array).astype({0: bool, 1: "Int64", 2: "uint8"})


FORMS = {
    "read-only": read_only,
    "Fortran": np.asfortranarray,
    "flipped": lambda array: array[::-1].copy()[::-1],
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "unaligned": lambda array: np.frombuffer(b"?" + array.tobytes(), array.dtype, offset=1).reshape(array.shape),
    "float16": lambda array: array.astype(np.float16),
    "float64": lambda array: array.astype(np.float64),
    "uint8": lambda array: array.astype(np.uint8),
    "bool": lambda array: array.astype(bool) if array.ndim == 2 else array[:, None],
    "list": lambda array: array.tolist(),
    "frame": framed,
    "mapped": mapped,
}


def everything(x, y):
    model = mlp()
    history = model.fit(x, y, batch_size=16, verbose=False)
    model.train_step(x, y)
    return model.state_dict() | {"steps": np.array(history.steps), "predicted": model.predict(x)}


@pytest.mark.parametrize("small_bytes", [2**20, 100], ids=["small", "large"])
@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_array_gives_the_same_bits_and_compiles_nothing(form, small_bytes, tmp_path, monkeypatch):
    expected = everything(X, Y)
    monkeypatch.setattr("nnjit.training.feed.SMALL_BYTES", small_bytes)
    x, y = (FORMS[form](array, *[tmp_path] * (form == "mapped")) for array in (X, Y))
    before = statistics.copy()
    assert_same(everything(x, y), expected)
    assert statistics == before
    np.testing.assert_array_equal(np.asarray(x, np.float32), X)


def test_a_large_array_is_never_converted_whole():
    x, y = np.ones((50_000, 1000), np.uint8), np.zeros(50_000, np.uint8)
    model = mlp(3, inputs=1000)
    model.train_step(x[:2], y[:2])
    tracemalloc.start()
    model.fit(x, y, batch_size=256, verbose=False), model.evaluate(x, y), model.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes  # a quarter of it in float32


def with_value(value, dtype=np.float32):
    x = X.astype(dtype)
    x[17, 2] = value
    return x


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, Y + 1, "value 3 in row 2, but with 3 outputs a label must be an integer from 0 to 2"),
        (X, Y - 1, "value -1 in row 0"),
        (X, Y / 2, "value 0.5 in row 1"),
        (X, np.where(Y, Y, np.nan), "value nan in row 0"),
        (X, Y.astype(str), "text"),
        (X, Y[:-1], "`x` has 40 rows, but `y` has 39"),
        (X, 1, "single value"),
        (X.astype(complex), Y, "complex"),
        (np.ma.masked_equal(X, 0), Y, "masked"),
        (with_value(np.nan), Y, "nan in row 17, column 2"),
        (with_value(-np.inf), Y, "-inf in row 17, column 2"),
        (with_value(1e300, float), Y, "1e.300 in row 17, column 2, but every value must be finite in float32"),
        (pd.DataFrame(with_value(np.nan), columns=list("abcd")), Y, "row 17, column 'c'"),
        (pd.DataFrame(X).astype({1: str}), Y, "its column 1 is of type"),
        (X[:0], Y[:0], "no rows"),
        (X[:, :3], Y, r"\(rows, 4\), but it has \(40, 3\)"),
        (X[0], Y[:1], "single sample"),
        ([[1, 2, 3, 4], [1]], [0, 0], "not a rectangular"),
        (None, Y, "Python objects"),
    ],
)
def test_bad_data_is_named_before_any_update(x, y, message):
    model = mlp()
    before = model.state_dict()
    for call in model.train_step, model.evaluate, model.loss_and_gradients, model.fit:
        with pytest.raises(ValueError, match=message) as caught:
            call(x, y)
        assert isinstance(caught.value, nj.NnjitError)
    assert_same(model.state_dict(), before)


def test_a_fault_deep_in_a_large_array_gets_its_own_row():
    x = np.zeros((100_000, 4), np.float32)
    x[99_998, 3] = np.nan
    with pytest.raises(nj.DataError, match="row 99998, column 3"):
        mlp().predict(x)


@pytest.mark.parametrize(("sample", "given", "hint"), [((3, 8, 8), (8, 8, 3), "NHWC"), ((1, 8, 8), (8, 8), "None")])
def test_images_in_another_layout(sample, given, hint):
    with pytest.raises(nj.ShapeError, match=hint):
        nj.Model(cnn(), sample, device="cpu").predict(floats(2, *given))


def test_the_columns_of_the_targets_must_stay_in_order(tmp_path):
    model, y = nj.Model(nj.Linear(2), (4,), loss="mse", device="cpu"), pd.DataFrame(X[:, :2], columns=["low", "high"])
    model.fit(X, y, verbose=False)
    model.save(tmp_path / "model")
    assert model.evaluate(X, y.add_prefix("true ")) == model.evaluate(X, y)
    for each in model, nj.load(tmp_path / "model", device="cpu"):
        with pytest.raises(nj.DataError, match="columns 'low', 'high', but `y` has 'high', 'low'"):
            each.evaluate(X, y[["high", "low"]])


def test_the_columns_of_a_frame_must_stay_in_order():
    model, frame = mlp(), pd.DataFrame(X, columns=list("abcd"))
    with pytest.raises(nj.DataError, match="'d', 'c'"):
        model.fit(frame, Y, validation_data=(frame[list("abdc")], Y))
    model.fit(frame[list("bacd")], Y, verbose=False)
    with pytest.raises(nj.DataError, match="columns 'b', 'a', 'c', 'd', but `x` has 'a', 'b', 'c', 'd'"):
        model.predict(frame)
    assert model.predict(X).shape == (40, 3)


@pytest.mark.parametrize(
    ("indices", "message"),
    [([[0, 1], [9, 5]], "index 5 in row 1.*'1' has 5"), ([[0, -1]], "index -1 in row 0"), ([[0, 0.5]], "an integer")],
)
def test_an_index_past_an_embedding(indices, message):
    net = nj.Sequential(lambda x: x[:, 1:], nj.Embedding(5, 2))
    model = nj.Model(net, (2,), input_dtype="int32", device="cpu")
    assert model.predict([[9, 4]]).shape == (1, 1, 2)
    with pytest.raises(nj.DataError, match=message):
        model.predict(indices)


@pytest.mark.parametrize("rows", [1, 65, 1025])
def test_a_batch_equals_its_samples_stacked(rows):
    net = nj.Sequential(nj.Conv2d(5, (3, 2)), nj.ReLU(), nj.MaxPool2d(2), nj.Flatten(), nj.Linear(1))
    model, reference = (nj.Model(net, (3, 7, 9), device=device, seed=0) for device in ("cpu", "reference"))
    x = floats(rows, 3, 7, 9)
    for batch_size in None, 1, 64:
        assert_close(model.predict(x, batch_size=batch_size), reference.predict(x))
    assert model.predict(x).shape == (rows, 1)


def test_a_result_outlives_the_next_call():
    model = mlp()
    first = model.predict(blobs()[0])
    kept = first.copy()
    model.predict(blobs(seed=1)[0])
    np.testing.assert_array_equal(first, kept)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"2.bias": None}, "Missing: '2.bias'"),
        ({"3.bias": np.zeros(3)}, "Unexpected: '3.bias'"),
        ({"2.weight": np.zeros((8, 3))}, "looks transposed"),
        ({"2.bias": [0, np.nan, 0]}, "not finite"),
        ({"2.bias": ["a", "b", "c"]}, "text"),
    ],
)
def test_loading_weights_is_all_or_nothing(change, message):
    model = mlp()
    before, given = model.state_dict(), mlp(seed=1).state_dict() | change
    with pytest.raises(ValueError, match=message):
        model.load_state_dict({name: value for name, value in given.items() if value is not None})
    assert_same(model.state_dict(), before)


def test_loading_can_skip_a_head():
    model, donor = mlp(), mlp(8, 5, seed=1).state_dict()
    expected = model.state_dict() | {name: donor[name] for name in ("0.weight", "0.bias")}
    model.load_state_dict({**donor, "0.bias": donor["0.bias"].tolist(), "1.num_batches_tracked": 3}, skip=["2"])
    assert_same(model.state_dict(), expected)
    with pytest.raises(nj.DataError, match="skip called 'head'"):
        model.load_state_dict(expected, skip=["head"])


def test_columns_are_remembered_from_batches_too_but_not_from_a_refused_fit():
    model, (x, y) = mlp(device="reference"), blobs()
    frame = pd.DataFrame(x, columns=list("abcd"))
    with pytest.raises(nj.DataError, match="monitors"):
        model.fit(frame[list("dcba")], y, callbacks=[nj.callbacks.EarlyStopping()])
    model.fit(iter([(frame, y)]), verbose=False)
    with pytest.raises(nj.DataError, match="fitted on the columns 'a', 'b'"):
        model.predict(frame[list("dcba")])


@pytest.mark.parametrize("paths", [[0], 2, [None]])
def test_paths_must_be_text(paths):
    model = mlp(device="reference")
    with pytest.raises(nj.DataError, match="`skip` must be paths"):
        model.load_state_dict(model.state_dict(), skip=paths)
    with pytest.raises(nj.DataError, match="`paths` must be paths"):
        model.activations(floats(1, 4), paths)


def test_a_quick_prediction_sees_new_weights():
    model, other, x = mlp(), mlp(seed=1), floats(1, 4)
    model.predict(x), model.predict(x)
    model.load_state_dict(other.state_dict())
    np.testing.assert_array_equal(model.predict(x), other.predict(x))
