"""What users hold works, or is refused by name. No missing value becomes a number."""

import numpy as np
import pandas as pd
import pytest

import nnjit as nj
from nnjit.training import feed
from tests.nets import assert_same

X = np.random.default_rng(0).standard_normal((64, 4)).astype(np.float32)
Y = X.sum(1)


def linear(**options):
    return nj.Model(nj.Linear(1), (4,), loss="mse", device="cpu", seed=0, **options)


class Stream:
    """As a `DataLoader` over an `IterableDataset`."""

    def __len__(self):
        raise TypeError("object of type 'Stream' has no len()")

    def __iter__(self):
        return iter([(X[:40], Y[:40]), (X[40:], Y[40:])])


def test_batches_whose_len_raises():
    model = linear()
    history = model.fit(Stream(), epochs=2, validation_data=Stream())
    assert history["val_loss"][-1] == model.evaluate(Stream())["loss"] == pytest.approx(model.evaluate(X, Y)["loss"])


class Tensor:
    """As PyTorch's, when it requires a gradient."""

    requires_grad, dtype = True, "torch.float32"

    def __init__(self, array):
        self.detach = lambda: array

    def __array__(self, *arguments, **options):
        raise RuntimeError("Can't call numpy() on Tensor that requires grad.")


USES = {
    "predict": lambda x: linear().predict(x),
    "op": lambda x: nj.ops.sum(x),
    "function": lambda x: nj.function(lambda x: nj.ops.stack(x) if isinstance(x, list) else x * 1, "cpu")(x),
    "variable": lambda x: nj.Variable(x).numpy(),
    "fit": lambda x: nj.fit(lambda x: x.mean(), x, seed=0, verbose=False)["loss"],
}


@pytest.mark.parametrize("use", USES)
def test_tensors_that_require_gradients(use):
    for given in Tensor(X[:3]), [Tensor(row) for row in X[:3]]:
        np.testing.assert_array_equal(USES[use](given), USES[use](X[:3]))


class Stored:
    """As an h5py data set, or with a mask a netCDF variable."""

    def __init__(self, array, chunks=None):
        self.array, self.shape, self.dtype, self.chunks, self.most_rows = array, array.shape, array.dtype, chunks, 0

    def __getitem__(self, rows):
        assert isinstance(rows, slice)
        self.most_rows = max(self.most_rows, len(self.array[rows]))
        return self.array[rows]

    def __array__(self, *arguments, **options):
        return self[:]


MASKED = np.ma.masked_array(X[:3], X[:3] == X[1, 2])


@pytest.mark.parametrize("use", USES)
def test_a_masked_value_is_refused(use):
    for given in MASKED, list(MASKED), Stored(MASKED):
        with pytest.raises(nj.DataError, match="masked"):
            USES[use](given)


@pytest.mark.parametrize(("dtype", "input_dtype"), [("Float32", None), ("Int64", "int64"), ("boolean", "bool")])
def test_a_missing_value_in_a_frame_is_refused(dtype, input_dtype):
    model = nj.Model(lambda x: x * 1.0, (1,), input_dtype=input_dtype, device="reference")
    with pytest.raises(nj.DataError, match="row 1, column 'a'"):
        model.predict(pd.DataFrame({"a": pd.array([1, None], dtype)}))


@pytest.mark.parametrize("chunks", [None, (8, 4)])
def test_an_array_in_a_file_is_read_a_few_batches_at_a_time(chunks, monkeypatch):
    monkeypatch.setattr(feed, "SMALL_BYTES", 512)
    monkeypatch.setattr("nnjit.data.stored.GAP_BYTES", 0)
    monkeypatch.setattr("nnjit.data.stored.READ_BYTES", 256)
    monkeypatch.setattr("nnjit.data.columns.Column.chunks.__defaults__", (64,))
    stored, models = Stored(X, chunks), (linear(), linear())
    for model, x in zip(models, (stored, X), strict=True):
        model.fit(x, Y, epochs=2, batch_size=4, validation_split=0.25, verbose=False)
    assert_same(*(model.state_dict() for model in models))
    np.testing.assert_array_equal(models[0].predict(stored, batch_size=16), models[1].predict(X, batch_size=16))
    assert stored.most_rows == 16
