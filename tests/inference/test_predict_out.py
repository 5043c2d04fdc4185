"""`model.predict(x, out=, stream=)`."""

import numpy as np
import pytest

import nnjit as nj
from tests.checks import assert_close
from tests.foreign_arrays import GpuArray, host_traffic, new_stream, on_host, warm_counts
from tests.inference.nets import FEATURES, floats, list_model, mlp, model_of


class TwoOutputs(nj.Module):
    def __init__(self):
        self.table, self.head = nj.Embedding(5, 3), nj.Linear(2)

    def forward(self, indices, x):
        return [self.table(indices), self.head(x)]


def two_outputs(device):
    return model_of(TwoOutputs(), [(2,), (4,)], input_dtype=["int64", "float32"], device=device)


def blank(*shape, dtype=np.float32):
    return np.full(shape, 7, dtype)


@pytest.fixture(params=["host", "gpu"])
def put(request):
    return np.array if request.param == "host" else request.getfixturevalue("cuda") and GpuArray


@pytest.mark.parametrize("batch_size", [None, 2])
def test_out_gets_what_predict_returns(device, put, batch_size):
    model, x = two_outputs(device), [np.int32([[0, 4], [1, 1], [3, 2]]), floats(3, 4, dtype=np.float64)]
    out = [put(blank(3, 2, 3)), put(blank(3, 2))]
    assert model.predict(list(map(put, x)), out=out, batch_size=batch_size) is out
    for ours, expected in zip(out, model.predict(x, batch_size=batch_size), strict=True):
        np.testing.assert_array_equal(on_host(ours), expected)


def test_free_axes_take_any_length(device, put):
    model = model_of(nj.Linear(2), (None, 4), device=device)
    for x in floats(3, 5, 4), floats(3, 1, 4):
        np.testing.assert_array_equal(on_host(model.predict(put(x), out=put(blank(*x.shape[:2], 2)))), model.predict(x))


def test_images_come_out_channels_first(cuda, device):
    model, x = model_of(nj.Conv2d(3, 2), (2, 4, 4), device=device), floats(2, 2, 4, 4)
    np.testing.assert_array_equal(model.predict(GpuArray(x), out=GpuArray(blank(2, 3, 3, 3))).numpy(), model.predict(x))


def test_the_reference_gives_float64_and_a_lone_feature_needs_no_axis(put):
    model, x = mlp(2, features=1, device="reference"), floats(3)
    np.testing.assert_array_equal(on_host(model.predict(put(x), out=put(blank(3, 2, dtype=float)))), model.predict(x))


def test_training_takes_the_rows_as_one_batch(put):
    model, x = model_of(nj.Sequential(nj.BatchNorm(), nj.Dropout(0.5)), (4,)), floats(6, 4)
    out = model.predict(put(x), out=put(blank(6, 4)), training=True, batch_size=2)
    np.testing.assert_array_equal(on_host(out), model.predict(x, training=True))


def test_many_rows_go_in_batches_in_place_and_without_the_host(rig, monkeypatch):
    monkeypatch.setattr("nnjit.training.runtime.ACTIVATION_BYTES", {"cuda": 4 * 16})  # four rows
    model, x, stream = mlp(4, features=4, device="cuda"), floats(10, 4), new_stream()
    state, expected = GpuArray(x), x
    counts = warm_counts(rig, lambda: model.predict(state, out=state, stream=stream), times=1)
    assert not host_traffic(counts)
    assert counts["replays"] == 3
    for _ in range(3):
        expected = model.predict(expected)
    np.testing.assert_array_equal(state.numpy(), expected)


def test_it_keeps_its_place_in_the_callers_stream(cuda):
    model, values, stream = mlp(3, device=cuda), floats(5, FEATURES), new_stream()
    source, x, out = GpuArray(values), GpuArray(0 * values), GpuArray(blank(5, 3))
    model.predict(x, out=out, batch_size=2)
    x.queue_copy(source, stream)
    model.predict(x, out=out, batch_size=2, stream=stream)
    assert_close(out.seen_from(stream), model.predict(values))


@pytest.mark.parametrize("index", [5, -1, 2**62, -(2**63)])
def test_on_a_gpu_a_bad_index_or_value_spoils_only_its_row(rig, index):
    """The rig would raise if a kernel read out of bounds."""
    x, out = floats(2, 4), [GpuArray(blank(2, 2, 3)), GpuArray(blank(2, 2))]
    x[1, 0] = np.nan
    model = two_outputs("cuda")
    model.predict([GpuArray([[0, 1], [index, index]]), GpuArray(x)], out=out)
    for ours, expected in zip(out, model.predict([[[0, 1]], x[:1]]), strict=True):
        assert_close(ours.numpy()[:1], expected)
        assert np.isnan(ours.numpy()[1]).all()
    lists = [GpuArray([[0, -1], [0, 40 * index if abs(index) < 9 else index]]), GpuArray(floats(2, 2))]
    result = list_model(2, device="cuda").predict(lists, out=blank(2, 2))
    assert np.isnan(result).tolist() == [[False, False], [True, True]]


def test_inputs_on_the_host_are_checked_as_ever(put):
    model, out, indices = two_outputs("cpu"), [put(blank(3, 2, 3)), put(blank(3, 2))], np.zeros((3, 2), int)
    bad_indices, bad_x = indices.copy(), floats(3, 4)
    bad_indices[2], bad_x[2] = 5, np.inf
    with pytest.raises(nj.DataError, match="index 5 in row 2"):
        model.predict([bad_indices, put(floats(3, 4))], out=out, batch_size=1)
    with pytest.raises(nj.DataError, match="inf in row 2"):
        model.predict([put(indices), bad_x], out=out, batch_size=1)
    assert all((on_host(each) == 7).all() for each in out)


def test_bad_arguments_are_refused_before_anything_is_written(put):
    model, first = two_outputs("cpu"), put(blank(3, 2, 3))
    x = [put(np.zeros((3, 2), int)), put(floats(3, 4))]
    for out, error, message in [
        (first, nj.DataError, "`out` must be a list of 2 arrays"),
        ([first, put(blank(4, 2))], nj.ShapeError, r"3 rows, but `out\[1\]` has the shape \(4, 2\)"),
        ([first, put(blank(3, 5))], nj.ShapeError, r"shape, \(3, 2\), but it has \(3, 5\)"),
        ([first, put(blank(3, 2, dtype=float))], nj.DataError, "dtype, float32, but it has float64"),
    ]:
        with pytest.raises(error, match=message):
            model.predict(x, out=out, batch_size=2)
    with pytest.raises(nj.ShapeError, match=r"`x\[1\]` must have the shape \(rows, 4\)"):
        model.predict([x[0], put(floats(3, 5))], out=[first, put(blank(3, 2))])
    with pytest.raises(nj.DataError, match="pass `out` too"):
        model.predict(x, stream=0)
    assert (on_host(first) == 7).all()


def test_floats_on_a_gpu_are_not_taken_for_indices(cuda):
    with pytest.raises(nj.DataError, match=r"`x\[0\]` must be int64, but it is float32"):
        two_outputs("cpu").predict([GpuArray(blank(1, 2)), floats(1, 4)], out=[blank(1, 2, 3), blank(1, 2)])


def test_an_out_that_is_shifted_against_its_input_is_refused(cuda):
    model, host, gpu = mlp(4, features=4), floats(4, 4), GpuArray(floats(4, 4))
    for x, out in (host[:3], host[1:]), (gpu.rows(0, 3), gpu.rows(1, 4)):
        with pytest.raises(nj.DataError, match="`out` overlaps `x`"):
            model.predict(x, out=out)


def test_it_cannot_be_traced():
    model = mlp(2)
    with pytest.raises(nj.TraceError, match="cannot be traced"):
        nj.function(lambda x: model.predict(floats(1, FEATURES), out=blank(1, 2)))(1.0)
