"""`model.predict` of very few rows: its kernel, and its shortcut past the checks that cannot fail again."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnjit as nj
from nnjit.backends.cpu.kernels.few_rows import MOST_ROWS
from nnjit.data.examples import Checker
from nnjit.ops.dense import Linear
from nnjit.testing import Case
from tests.checks import assert_close, check_op
from tests.inference.nets import FEATURES, floats, list_model, mlp, model_of


@given(rows=st.integers(1, MOST_ROWS), seed=st.integers(0, 2**16), has_bias=st.booleans(), threads=st.integers(1, 3))
def test_the_kernel_matches_the_reference(dtype, rows, seed, has_bias, threads):
    depth, width = np.random.default_rng(seed).integers(1, 900, 2).tolist()
    width = 1 if seed % 4 == 0 else width
    arrays = [floats(*shape, seed=n, dtype=dtype) for n, shape in enumerate([(rows, depth), (width, depth), (width,)])]
    check_op(Case(Linear(), arrays[: 2 + has_bias]), "cpu", threads=threads, gradient=False)


def test_the_kernel_takes_only_few_rows_and_keeps_its_epilogue_when_shared():
    model, x = mlp(700, 3, features=900, threads=3), floats(MOST_ROWS + 1, 900)
    assert "few_rows_linear: it is for at most" in model.explain(batch_size=MOST_ROWS + 1)
    assert "tiled_linear" not in model.explain(batch_size=MOST_ROWS)
    assert_close(model.predict(x[:MOST_ROWS]), model.predict(x)[:MOST_ROWS])


@pytest.mark.parametrize("given_dtype", ["float32", "float64", ">f4", "float16", "uint8", "bool"])
def test_the_shortcut_gives_the_same_bits_in_a_new_array(monkeypatch, given_dtype):
    model, xs = mlp(8, 3), abs(floats(FEATURES, 2)).astype(given_dtype).T[:, None]
    expected = [model.predict(x, batch_size=1) for x in xs]
    model.predict(xs[0])
    monkeypatch.delattr(Checker, "inputs")
    np.testing.assert_array_equal([model.predict(x) for x in xs], expected, strict=True)


@pytest.mark.parametrize(("dtype", "bad"), [("float32", np.nan), ("float32", -np.inf), ("float64", 1e300)])
def test_the_shortcut_drops_no_check(dtype, bad):
    model, x = mlp(8, 3), floats(1, FEATURES, dtype=dtype)
    expected = model.predict(x)
    with pytest.raises(nj.DataError, match="masked"):
        model.predict(np.ma.masked_less(x, 0))
    with pytest.raises(nj.ShapeError, match="For a single sample"):
        model.predict(x[0])
    with pytest.raises(nj.DataError, match="row 0, column 36, but every value must be finite"):
        model.predict(np.where(np.arange(FEATURES) == 36, bad, x))
    np.testing.assert_array_equal(model.predict(x), expected)


def test_the_shortcut_checks_integers():
    shifted = model_of(nj.Sequential(lambda x: x - 1, nj.Embedding(4, 2)), (1,), input_dtype="int64")
    plain, values = model_of(nj.Embedding(4, 2), (1,), input_dtype="int64"), floats(1, 2)
    for model, good, bad, message in [
        (list_model(2), [np.array([[-1, 36]]), values], [np.array([[0, 37]]), values], "index 37"),
        (list_model(2), [np.array([[-1, 36]]), values], [np.array([[-2, 0]]), values], "index -2"),
        (shifted, np.array([[4]]), np.array([[0]]), "index -1"),
        (plain, np.array([[1.0]]), np.array([[1.5]]), "must be an integer"),
    ]:
        np.testing.assert_array_equal(model.predict(good), model.predict(good))
        with pytest.raises(nj.DataError, match=message):
            model.predict(bad)


def test_the_shortcut_follows_the_weights_and_serves_many_threads():
    model, other, xs = mlp(300, 3), mlp(300, 3, seed=1), floats(2000, 1, FEATURES)
    model.predict(xs[0])
    model.load_state_dict(other.state_dict())
    with ThreadPoolExecutor(3) as threads:
        assert_close(np.concatenate(list(threads.map(model.predict, xs))), other.predict(xs[:, 0]))
