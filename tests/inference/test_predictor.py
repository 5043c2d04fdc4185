import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba.core.errors import TypingError

import nnjit as nj
from nnjit.backends.cache import statistics
from nnjit.compiler.passes.fold_norms import fold_batch_norms
from nnjit.compiler.plan import Plan
from nnjit.graph import Graph, Node
from nnjit.graph.trace import Trace
from nnjit.kernels import Op, kernel
from nnjit.native import block
from nnjit.native.frozen import inference_graph
from nnjit.native.grouping import MOST_ROWS, group_sizes, next_group, rows_in_a_group
from nnjit.ops.norm import BatchNorm
from tests.checks import assert_close
from tests.inference.nets import FEATURES, floats, list_model, mlp, model_of, with_statistics


@numba.njit(nogil=True)
def compiled_predict(predictor, x, out):
    predictor.predict(x, out)


@numba.njit
def compiled_predict_batch(predictor, xs, outs):
    predictor.predict_batch(xs, outs)


@numba.njit
def copy_of_copy(predictor):
    return predictor.copy().copy()


@pytest.fixture(params=["python", "njit"])
def predict(request):
    return compiled_predict if request.param == "njit" else compiled_predict.py_func


def end_to_end(arrays, dtype):
    arrays = arrays if isinstance(arrays, list) else [arrays]
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], 1).astype(dtype)


def assert_predicts_as(model, x, dtype=np.float32, input_dtype=None):
    """One at a time, as a batch, and by a copy, all against the NumPy definition."""
    predictor = model.predictor()
    xs, expected = (
        end_to_end(x, input_dtype or dtype),
        end_to_end(copy.deepcopy(model).to("reference").predict(x), float),
    )
    singly, together = np.full((2, *expected.shape), np.nan, dtype)
    for row, out in zip(xs, singly, strict=True):
        predictor.predict(row, out)
    predictor.copy().predict_batch(xs, together)
    assert_close(singly, expected)
    assert_close(together, expected)


@given(widths=st.lists(st.integers(1, 300), min_size=2, max_size=4), rows=st.integers(1, 60))
def test_any_mlp_matches_the_reference(widths, rows, dtype):
    assert_predicts_as(mlp(*widths[1:], features=widths[0], dtype=dtype), floats(rows, widths[0]), dtype)


class Residual(nj.Module):
    """Two inputs and three outputs, one of which the kernels keep channels-last."""

    def __init__(self):
        self.conv, self.norm = nj.Conv2d(3, 3, padding=1, bias=False), nj.BatchNorm()
        self.drop, self.head = nj.Dropout(0.5), nj.Linear(4)

    def forward(self, image, vector):
        features = nj.ops.relu(image + self.norm(self.conv(image)))
        return self.head(self.drop(nj.ops.flatten(features))), features, vector


def test_convolutions_residuals_and_several_inputs_and_outputs():
    model = with_statistics(model_of(Residual(), [(3, 5, 4), (2,)]))
    assert_predicts_as(model, [floats(27, 3, 5, 4), floats(27, 2)])


class SharedOutput(nj.Module):
    def __init__(self):
        self.layer, self.norm = nj.Linear(5), nj.BatchNorm()

    def forward(self, x):
        y = self.layer(x)
        return y + self.norm(y)


@pytest.mark.parametrize(
    ("net", "shape", "left"),
    [
        (nj.Sequential(nj.Linear(5), nj.BatchNorm(), nj.ReLU(), nj.Linear(3, bias=False), nj.BatchNorm()), (4,), 0),
        (nj.Sequential(nj.Conv2d(6, 2, groups=2), nj.BatchNorm()), (4, 3, 5), 0),
        (nj.Sequential(nj.Conv1d(3, 2), nj.BatchNorm()), (2, 5), 0),
        (nj.Sequential(nj.Linear(3), nj.BatchNorm()), (3, 3), 1),  # its channels are not the layer's outputs
        (nj.Sequential(nj.Conv2d(2, 1), nj.Flatten(), nj.BatchNorm()), (2, 2, 2), 1),
        (nj.Sequential(nj.BatchNorm(), nj.Linear(3), nj.ReLU(), nj.BatchNorm()), (4,), 2),
        (SharedOutput(), (4,), 1),
    ],
)
def test_batch_norm_is_folded_where_it_can_be(net, shape, left):
    model = with_statistics(model_of(net, shape))
    folded = fold_batch_norms(inference_graph(model._network))
    assert sum(isinstance(node.op, BatchNorm) for node in folded.nodes) == left
    assert_predicts_as(model, floats(3, *shape))


def test_a_net_with_nothing_to_compute():
    assert_predicts_as(model_of(nj.Flatten(), (2, 3)), floats(30, 2, 3))


def test_a_model_on_a_gpu_gives_a_predictor_on_the_cpu(cuda):
    net = nj.Sequential(nj.Linear(9, device=cuda), nj.ReLU(), nj.Linear(2))
    assert_predicts_as(model_of(net, (4,), device=cuda), floats(2, 4))


def test_integer_inputs_take_any_integers_and_are_checked(predict):
    model = model_of(nj.Sequential(lambda x: x - 1, nj.Embedding(10, 3)), (2,), input_dtype="int64")
    assert_predicts_as(model, np.arange(60).reshape(30, 2) % 10 + 1, input_dtype=np.uint8)
    out = np.zeros(6, np.float32)
    with pytest.raises(nj.DataError, match=r"index -1, but with 10 entries an index must be from 0 to 9"):
        predict(model.predictor(), np.array([3, 0]), out)
    assert not out.any()


def test_indices_lie_among_floats(predict):
    model = list_model(3)
    assert_predicts_as(model, [np.arange(90).reshape(30, 3) % (FEATURES + 1) - 1, floats(30, 3)])
    for bad, message in (1.5, "Element 1 .* whole number"), (np.nan, "whole number"), (FEATURES, "index 37"):
        with pytest.raises(nj.DataError, match=message):
            predict(model.predictor(), np.float32([0, bad, 2, 1, 1, 1]), np.zeros(2, np.float32))


def test_one_compiled_function_serves_every_model_and_a_new_shape_compiles_nothing():
    x, out = floats(FEATURES), np.zeros(3, np.float32)
    compiled_predict(mlp(8, 3).predictor(), x, out)
    mlp(8, 3).predict(x[None])  # the first in a process starts the pool
    signatures, kernels = len(compiled_predict.signatures), statistics.total()
    for model in mlp(3), mlp(200, 17, 3):
        compiled_predict(model.predictor(), x, out)
        assert_close(out, model.predict(x[None])[0])
    assert (len(compiled_predict.signatures), statistics.total()) == (signatures, kernels)


@pytest.mark.parametrize(
    ("x", "out", "error", "message"),
    [
        (floats(36), floats(3), nj.ShapeError, "`x` must have 37 elements, but it has 36"),
        (floats(37), floats(4), nj.ShapeError, "`out` must have 3 elements, but it has 4"),
        (np.zeros(37), floats(3), nj.DataError, "`x` must be float32, but it is float64"),
        (floats(37), np.zeros(3), nj.DataError, "`out` must be float32, but it is float64"),
    ],
)
def test_a_wrong_size_or_dtype_raises(predict, x, out, error, message):
    predictor, before = mlp(3).predictor(), out.copy()
    with pytest.raises(error, match=message) as caught:
        predict(predictor, x, out)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    np.testing.assert_array_equal(out, before)
    predict(predictor, floats(37), floats(3))


def test_what_cannot_be_read_or_written_is_refused():
    predictor, frozen = mlp(4).predictor(), np.frombuffer(bytes(16), np.float32)
    for x, out, message in [
        (floats(37), frozen, "read-only"),
        (floats(37), [0.0] * 4, "a list"),
        (floats(37), floats(2, 4)[:, :2], "C-contiguous"),
        (floats(37).astype(">f4"), floats(4), "dtype is >f4"),
        (np.ma.masked_less(floats(37), 0), floats(4), "masked"),
    ]:
        with pytest.raises(nj.DataError, match=message):
            predictor.predict(x, out)
    with pytest.raises(TypingError, match="an array to write into"):
        compiled_predict(predictor, floats(37), frozen)
    with pytest.raises(TypeError, match="Send the model"):
        pickle.dumps(predictor)


@pytest.mark.parametrize("predict_batch", [compiled_predict_batch, compiled_predict_batch.py_func], ids=["njit", "py"])
def test_batches_follow_strides_and_write_nothing_else(predict_batch):
    model, wide = mlp(8, 3), np.zeros((60, 7), np.float32)
    xs, outs = floats(FEATURES, 30).T[::-1], wide[::2, 1::2]
    predict_batch(model.predictor(), xs, outs)
    assert_close(outs, model.predict(xs))
    assert np.count_nonzero(wide) == outs.size
    predict_batch(model.predictor(), xs[:0], outs[:0])
    with pytest.raises(nj.ShapeError, match="`xs` has 30 rows, but `outs` has 29"):
        predict_batch(model.predictor(), xs, outs[1:])


def test_it_is_a_snapshot_until_sync_which_reaches_every_copy():
    def new_model(seed):
        return model_of(nj.Sequential(nj.Linear(5), nj.BatchNorm(), nj.ReLU(), nj.Linear(3)), (4,), seed)

    model, x, out = new_model(0), floats(1, 4), np.zeros(3, np.float32)
    predictor, old = model.predictor(), model.predict(x)[0]
    copies = [predictor, predictor.copy(), copy_of_copy(predictor)]
    model.load_state_dict(with_statistics(new_model(1)).state_dict())
    for expected in old, model.predict(x)[0]:
        for each in copies:
            each.predict(x, out)
            assert_close(out, expected)
        copies[-1].sync(model)


class Folded(nj.Module):
    """Its predictor copies some weights, repacks some, folds batch norms into some, and sums over one."""

    def __init__(self):
        self.body = nj.Sequential(nj.Conv2d(4, 2), nj.BatchNorm(), nj.Flatten(), nj.Linear(40), nj.BatchNorm())
        self.head = nj.Linear(3)

    def forward(self, x):
        return self.head(self.body(x)) + self.parameter("wide", (3, 200), "normal").sum(1)


@pytest.mark.parametrize(("where", "dtype"), [("cpu", "float64"), ("cuda", "float32"), ("reference", "float32")])
def test_sync_traces_and_plans_nothing_and_gives_a_new_predictors_bits(request, monkeypatch, where, dtype):
    where = request.getfixturevalue("cuda") if where == "cuda" else where
    model, other = (model_of(Folded(), (2, 3, 3), seed, dtype=dtype, device=where) for seed in (0, 1))
    predictor, xs, made = model.predictor(), floats(30, 18, dtype=dtype), []
    predictor.sync(other)  # its net is compared with the predictor's, this once
    model.load_state_dict(with_statistics(other).state_dict())
    twin = copy.deepcopy(model)

    def counting(kind):
        original = kind.__init__
        monkeypatch.setattr(kind, "__init__", lambda *args, **named: made.append(kind) or original(*args, **named))

    for kind in Trace, Node, Graph, Plan:
        counting(kind)
    for each in other, twin, model:
        predictor.copy().sync(each)
    assert not made
    fresh, (ours, theirs) = model.predictor(), np.zeros((2, 30, 3), dtype)
    assert made.count(Plan) == len(group_sizes(MOST_ROWS))  # once each
    predictor.predict_batch(xs, ours)
    fresh.predict_batch(xs, theirs)
    np.testing.assert_array_equal(ours, theirs)


class Looping(nj.Module):
    """Its tables have every kind of address: of arrays, calls, a jump's predicate, and indices to check."""

    def __init__(self):
        self.table, self.head = nj.Embedding(5, 3), nj.Linear(3)

    def forward(self, indices):
        return nj.while_loop(lambda y: (y * y).sum() < 100, lambda y: 2 * y, self.head(self.table(indices)))


@pytest.mark.parametrize("kind", ["predictor", "accumulator", "native"])
def test_a_block_holds_no_address_of_what_it_was_built_from(monkeypatch, kind):
    """Any word that points there is one whose relocation is missing, whether or not a run would show it."""
    layouts, gathered = [], block._Layout.gathered
    monkeypatch.setattr(block._Layout, "gathered", lambda self: layouts.append(self) or gathered(self))
    zeroing = SimpleNamespace(empty=np.zeros, uint8=np.uint8)  # or fresh memory could hold old addresses
    monkeypatch.setattr("nnjit.backends.host_memory.np", zeroing)
    model = model_of(Looping(), (2,), input_dtype="int64") if kind != "accumulator" else mlp(20, 3)
    original = nj.function(lambda x: model(x)).native([[0, 1]]) if kind == "native" else getattr(model, kind)()
    twin = original.copy()
    sources = [base for base, _ in layouts[0]._placed.values()]
    for handle, foreign in (original, sources), (twin, [*sources, original._block.memory]):
        words = handle._block.memory.view(np.int64)
        for array in foreign:
            assert not ((words >= array.ctypes.data) & (words < array.ctypes.data + array.nbytes)).any()


def test_sync_refuses_another_net():
    def new_model(slope=0.1, std=1.0, width=2, **options):
        return model_of(nj.Sequential(nj.Linear(width), lambda x: slope * x, nj.Standardize(0, std)), (4,), **options)

    predictor = new_model().predictor()
    predictor.sync(new_model(seed=1))
    for other in new_model(slope=0.2), new_model(std=2.0), new_model(width=3), new_model(dtype="float64"):
        with pytest.raises(nj.DataError, match="another net"):
            predictor.sync(other)


def test_a_copy_keeps_the_weights_alive_and_then_frees_them():
    model, x, out = mlp(300, 3), floats(FEATURES), np.zeros(3, np.float32)
    expected, predictor = model.predict(x[None])[0], model.predictor()
    original, twin = weakref.ref(predictor), copy_of_copy(predictor)
    del model, predictor
    gc.collect()
    twin.predict(x, out)
    assert_close(out, expected)
    assert original() is not None
    del twin
    assert original() is None


@pytest.mark.parametrize("copies", [True, False], ids=["own copies", "one shared"])
def test_threads_get_the_same_bits(copies):
    predictor, xs = mlp(300, 300, 3).predictor(), floats(2000, FEATURES)

    def work(own):
        outs = np.zeros((len(xs), 3), np.float32)
        for x, out in zip(xs, outs, strict=True):
            compiled_predict(own, x, out)
        return outs

    expected = work(predictor)
    with ThreadPoolExecutor(3) as threads:
        for outs in threads.map(work, [predictor.copy() if copies else predictor for _ in range(3)]):
            np.testing.assert_array_equal(outs, expected)


@dataclass(frozen=True)
class Positive(Op):
    def infer(self, x):
        return x


@numba.njit
def copy_if_positive(x, scratch, y):
    if x[0, 0] < 0:
        raise ValueError("negative")
    scratch[0] = x[0, 0]
    y[0, 0] = scratch[0]


@kernel(Positive, "cpu")
def positive(program, call):
    program.launch(copy_if_positive, *call.inputs, np.zeros(1, np.float32), call.output)


def test_a_users_kernel_runs_and_its_error_comes_through(predict):
    predictor, out = model_of(Positive(), (1,)).predictor().copy(), np.zeros(1, np.float32)
    with pytest.raises(nj.DeviceError, match="raised ValueError: negative"):
        predict(predictor, np.float32([-1]), out)
    predict(predictor, np.float32([2]), out)
    assert out[0] == 2


class Recurrent(nj.Module):
    """A loop over a sequence, one that runs until every row is small, and a branch."""

    def __init__(self):
        self.cell = nj.Linear(3)

    def forward(self, x):
        state, _ = nj.scan(lambda state, row: (nj.ops.relu(self.cell(state + row)), None), x[:, 0], x.swapaxes(0, 1))
        state = nj.while_loop(
            lambda state: state.max() > 0.1, lambda state: nj.ops.where(state > 0.1, state / 2, state), state
        )
        return nj.cond(state.max() > 9, lambda: -state, lambda: self.cell(state))


def test_branches_and_loops():
    assert_predicts_as(model_of(Recurrent(), (5, 3)), floats(27, 5, 3))


def test_a_host_function_must_be_compiled():
    def doubled(x):
        return x + x

    assert_predicts_as(model_of(nj.Sequential(nj.Linear(3), nj.lift(numba.njit(doubled))), (2,)), floats(2, 2))
    for net in nj.lift(doubled), lambda x: (nj.lift(doubled, pure=False)(x), x)[1]:
        for make in nj.Model.predictor, nj.Model.accumulator:
            with pytest.raises(nj.DeviceError, match="calls `doubled` in layer '1' through Python"):
                make(model_of(nj.Sequential(nj.Linear(3), net), (2,)))


@dataclass(frozen=True)
class Centered(Op):
    """It mixes rows, and neither its settings nor its shapes show that."""

    def infer(self, x):
        return x

    def reference(self, x):
        return x - x.mean(0) / 2

    decompose = reference


@pytest.mark.parametrize(
    "net",
    [
        lambda x: nj.cond(x.sum() > 0, lambda: x, lambda: -x),
        lambda x: x + x.sum(0),
        lambda x: nj.ops.softmax(x, axis=0),
        lambda x: (x @ x.T) @ x,
        lambda x: x + nj.ops.arange(x.shape[0])[:, None],
        lambda x: nj.ops.dropout(x, 0.5, seed=1),
        lambda x: x + nj.ops.random_uniform(x.shape, seed=1),
        lambda x: Centered()(x),
    ],
)
def test_each_row_of_a_batch_gets_what_it_would_alone(net):
    model, xs = model_of(net, (3,)), floats(30, 3)
    outs = np.empty_like(xs)
    model.predictor().predict_batch(xs, outs)
    assert_close(outs, np.concatenate([model.predict(x[None]) for x in xs]))


def test_every_size_of_batch_is_right_and_its_padding_is_never_seen():
    """A row of zeros would be an index out of range, and so is the row behind `xs`."""
    model = model_of(nj.Sequential(lambda x: x - 1, nj.Embedding(100, 3)), (2,), input_dtype="int64")
    predictor, table = model.predictor(), model.state_dict()["1.weight"]
    for rows in range(1, 2 * MOST_ROWS + 2):
        xs, outs = np.append(1 + np.arange(2 * rows), [0, 0]).reshape(-1, 2), np.zeros((rows + 9, 6), np.float32)
        predictor.predict_batch(xs[:rows], outs[:rows])
        np.testing.assert_array_equal(outs[:rows].reshape(-1, 3), table[: 2 * rows])
        assert not outs[rows:].any()
        with pytest.raises(nj.DataError, match="index -1"):
            predictor.predict_batch(xs, outs[: rows + 1])


@pytest.mark.parametrize(
    ("most", "rows", "groups"),
    [
        (24, 1, [1]),
        (24, 6, [4, 2]),
        (24, 7, [8]),
        (24, 16, [16]),
        (24, 19, [24]),
        (24, 49, [24, 24, 1]),
        (17, 16, [16]),
    ],
)
def test_a_small_batch_runs_in_few_groups(most, rows, groups):
    sizes, chosen = np.array(group_sizes(most)), []
    while sum(chosen) < rows:
        chosen.append(sizes[next_group.py_func(sizes, rows - sum(chosen))])
    assert chosen == groups


def test_the_rows_of_an_ordinary_net_run_in_groups():
    layers = nj.Embedding(9, 4), nj.Conv1d(2, 2), nj.BatchNorm(), nj.MaxPool1d(2), nj.Flatten(), nj.Linear(3)
    network = model_of(nj.Sequential(*layers, nj.Softmax()), (5,), input_dtype="int64")._network
    assert rows_in_a_group(inference_graph(network), network.widest_row) == MOST_ROWS
