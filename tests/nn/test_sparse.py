"""Tables with `sparse=True`, and `padding_idx`. tests/peers/test_sparse.py holds the updates to PyTorch's."""

import copy
import dataclasses
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.registry import unfused
from nnjit.compiler.engine import NativeEngine
from nnjit.io import saving
from nnjit.ops.collective import Shard
from nnjit.ops.index import Lookup
from nnjit.ops.sparse_update import UpdateRows
from nnjit.training import tasks
from tests.checks import assert_close
from tests.nets import assert_same
from tests.nn.sparse_nets import WIDTH, Bag, Branched, ListsInALoop, Nested, Scanned, TwoViews, batch, built

NETS = Bag, TwoViews, Scanned, Nested, Branched, ListsInALoop
TABLE, QUIETLY = "table.weight", {"shuffle": False, "verbose": False}


def assert_alike(model, expected):
    for name, array in model.state_dict().items():
        assert_close(array, expected.state_dict()[name])


def rows_of(model):
    table = model.state_dict()[TABLE]
    return table if table.shape[1] == WIDTH else table.T


def descent(model):
    @nj.function
    def step(x, y):
        model.minimize(loss := ((model(x) - y) ** 2).mean())
        return loss

    return step


@pytest.fixture
def passes_over(monkeypatch):
    """For a length: the nodes of all plans so far that have such an axis, other than lookups and sparse updates."""
    working, schedule = [], NativeEngine.schedule

    def recording(engine, graph):
        graph, steps = schedule(engine, graph)
        working.extend(node for node in graph.nodes if steps[node].choice.kernel or node.op.name == "transfer")
        return graph, steps

    def find(length):
        assert any(isinstance(node.op, UpdateRows) for node in working)
        others = (node for node in working if not isinstance(unfused(node)[0], Lookup | UpdateRows))
        return [node for node in others if any(length in value.shape for value in (*node.inputs, *node.outputs))]

    monkeypatch.setattr(NativeEngine, "schedule", recording)
    return find


@pytest.mark.parametrize("rows", [2, 1009])
@pytest.mark.parametrize("kind", NETS)
def test_clipped_sgd_gives_what_it_does_for_a_dense_table(kind, rows):
    optimizer = nj.optim.SGD(0.3, clip_norm=0.5)
    sparse, dense = (built(kind, rows, layer={"sparse": flag}, optimizer=optimizer) for flag in (True, False))
    for seed in range(4):
        data = batch(rows=rows, seed=seed)
        assert sparse.train_step(*data) == pytest.approx(dense.train_step(*data))
    assert_alike(sparse, dense)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.full] * (kind is not TwoViews)) for kind in NETS]
)
def test_a_device_matches_the_reference_and_makes_no_pass_over_the_table(kind, device, passes_over):
    ours, expected = (
        built(kind, 101, device=where, optimizer=nj.optim.Adam(0.01, eps=1e-3, clip_norm=0.5))
        for where in (device, "reference")
    )
    x, y = batch(8, 101)
    for model in ours, expected:
        model.train_step(x, y)
        model.fit(x, y, batch_size=3, **QUIETLY)
        model.fit(x, y, batch_size=3, accumulate=2, **QUIETLY)
    assert_alike(ours, expected)
    assert passes_over(101) == []


def test_minimize_is_train_step(passes_over):
    ours, expected = built(TwoViews, 101, device="cpu"), built(TwoViews, 101)
    step = descent(ours)
    for x, y in batch(rows=101), batch(rows=101, seed=1):
        step(x, y.astype(np.float32)), expected.train_step(x, y)
    assert_alike(ours, expected)
    assert passes_over(101) == []


@pytest.mark.full
def test_minimize_in_a_branch_in_a_loop(device):
    ours, expected = built(Bag, device=device), built(Bag)
    step, (x, y) = descent(ours), batch(6)

    @nj.function
    def steps(xs, ys, takes):
        def body(total, row):
            return total + nj.cond(row[2], step, lambda x, y: y.sum(), row[0], row[1]), None

        return nj.scan(body, np.float32(0), (xs, ys, takes))[0]

    steps(x.reshape(3, 2, -1), y.reshape(3, 2, 1).astype(np.float32), np.array([True, False, True]))
    expected.train_step(x[:2], y[:2]), expected.train_step(x[4:], y[4:])
    assert_alike(ours, expected)


def test_a_function_resumes_exactly(tmp_path):
    whole, resumed = built(Bag), built(Bag, seed=1)
    first, second, (x, y) = descent(whole), descent(resumed), batch(9)
    nj.fit(first, x, y, batch_size=2, verbose=False)
    first.save_state(tmp_path / "state")
    second.load_state(tmp_path / "state")
    for step in first, second:
        nj.fit(step, x, y, batch_size=2, verbose=False)
    assert_same(resumed.state_dict(), whole.state_dict())


@pytest.mark.full
def test_tables_of_one_column_on_two_devices(cuda, passes_over):
    class Factors(nj.Module):
        def __init__(self, rows):
            self.users = nj.Embedding(rows, 1, sparse=True, device=cuda)
            self.items, self.dense = nj.DiffLinear(1, in_features=rows, sparse=True), nj.Embedding(2, 1)

        def forward(self, x):
            return self.users(x[:, 0]) * self.items.sparse(x[:, 1:]) + self.dense(x[:, 0] % 2)

    ours, expected = (built(Factors, 101, layer={}, device=where) for where in ("cpu", "reference"))
    for model in ours, expected:
        model.fit(*batch(8, 101), batch_size=3, accumulate=2, **QUIETLY)
    assert_alike(ours, expected)
    assert passes_over(101) == []
    for model in ours, expected:
        model.apply_gradients(model.loss_and_gradients(*batch(8, 101))[1])
    assert_alike(ours, expected)


@nj.optimizer
def shrinking(weight, gradient, count, lr=0.1):
    return 0.9 * weight - lr * gradient / (1 + count), count + 1


@pytest.mark.parametrize(
    "optimizer",
    [
        nj.optim.SGD(0.1, momentum=0.9, weight_decay=0.1),
        nj.optim.RMSprop(momentum=0.5, centered=True),
        nj.optim.AdamW(0.1, amsgrad=True, eps=1e-30),
        shrinking(),
    ],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_an_optimizer_applies_its_formula_to_the_rows_used_and_to_no_others(optimizer):
    sparse, dense = (built(Bag, layer={"sparse": flag}, optimizer=optimizer) for flag in (True, False))
    first, y = rows_of(sparse), np.ones((1, 1))
    for x in [[1, 2, 2, 7]], [[7, 1, 2, 1]]:
        sparse.train_step(x, y), dense.train_step(x, y)
    assert_close(rows_of(sparse)[[1, 2, 7]], rows_of(dense)[[1, 2, 7]])
    before = rows_of(sparse)
    sparse.train_step([[2, 3, 3, 3]], y)
    assert np.flatnonzero((rows_of(sparse) != before).any(1)).tolist() == [2, 3]
    assert np.flatnonzero((rows_of(sparse) != first).any(1)).tolist() == [1, 2, 3, 7]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("padding", [20, -3])
@pytest.mark.parametrize("kind", [Bag, Scanned])
def test_the_padding_row_starts_as_zeros_and_stays_so(kind, padding, sparse):
    model = built(kind, layer={"sparse": sparse, "padding_idx": padding, "weight_init": 0.5})
    assert np.flatnonzero((rows_of(model) == 0).all(1)).tolist() == [20]
    model.train_step([[20, 1, 20, 0]], [[1.0]])
    assert not rows_of(model)[20].any()
    assert (rows_of(model)[:2] != 0.5).all()


def test_padding_is_no_use_of_a_row():
    table, optimizer = np.ones((23, WIDTH)), nj.optim.SGD(0.1, weight_decay=0.5)
    bag = built(Bag, layer={"sparse": True, "padding_idx": 0, "weight_init": table}, optimizer=optimizer)
    for model in bag, built(TwoViews, layer={"sparse": True, "weight_init": table.T}, optimizer=optimizer):
        model.train_step([[0, 0, 0, 0]], [[1.0]])
        np.testing.assert_array_equal(rows_of(model), table)


@pytest.mark.parametrize("kind", [Bag, TwoViews])
def test_accumulating_is_one_larger_batch(kind):
    ours, expected = (built(kind, optimizer=nj.optim.Adam(0.1)) for _ in range(2))
    x, y = batch(17)
    ours.fit(x, y, batch_size=2, accumulate=3, epochs=2, **QUIETLY)
    expected.fit(x, y, batch_size=6, epochs=2, **QUIETLY)
    assert_alike(ours, expected)


def test_accumulating_batches_that_grow_and_shrink():
    ours, expected = built(Bag, length=None), built(Bag, length=None, layer={"sparse": False})
    batches = [batch(size, length=length) for size, length in [(2, 1), (1, 2), (1, 3), (3, 9), (1, 1), (2, 2), (9, 9)]]
    for model in ours, expected:
        model.optimizer = nj.optim.SGD(0.5)
        model.fit(batches, accumulate=2, epochs=2, verbose=False)
    assert_alike(ours, expected)


@pytest.mark.parametrize("kind", [Bag, TwoViews])
def test_gradients_are_dense_and_applying_them_skips_the_rows_of_zeros(kind):
    stepped, by_hand, traced = (built(kind, dtype="float64") for _ in range(3))

    @nj.function
    def step(x, y):
        traced.apply_gradients(gradients := nj.gradients(((traced(x) - y) ** 2).mean(), traced.weights))
        return gradients

    for seed in range(3):
        x, y = batch(seed=seed)
        x = 7 * (x // 8) + 2  # so that no value of a list is 0
        stepped.train_step(x, y)
        by_hand.apply_gradients(gradients := by_hand.loss_and_gradients(x, y)[1])
        assert_close(step(x, y)[TABLE], gradients[TABLE])
        assert gradients[TABLE].shape == stepped.weights[TABLE].shape
    assert_alike(by_hand, stepped), assert_alike(traced, stepped)


@pytest.mark.parametrize(("kind", "axis"), [(Bag, 0), (TwoViews, 1)])
def test_indexing_the_weight_is_a_lookup_for_any_optimizer(kind, axis):
    model, optimizer = built(kind, dtype="float64"), nj.optim.SGD(0.25, weight_decay=1)
    table, expected = model.weights[TABLE], rows_of(model)

    @nj.function
    def step(at):
        def add(total, index):
            return total + (table[(slice(None),) * axis + (index,)] ** 2).sum(), None

        optimizer.minimize(nj.scan(add, ((table.T if axis else table)[at[0]] ** 2).sum(), at[1:])[0], table)

    step(np.array([[3, -1], [22, 5]]))
    expected[[3, 5, 22]] *= [[0.25], [0.25], [-0.25]]
    assert_close(rows_of(model), expected)


def test_a_frozen_table_stays_and_counts_only_its_own_steps():
    late, early = built(Bag), built(Bag)
    first = rows_of(late)
    late.freeze("table")
    late.train_step(*batch())
    np.testing.assert_array_equal(rows_of(late), first)
    late.unfreeze()
    early.load_state_dict(late.state_dict())
    late.train_step(*batch(seed=1)), early.train_step(*batch(seed=1))
    assert_close(rows_of(late), rows_of(early))


@pytest.mark.parametrize("where", ["reference", pytest.param("cpu", marks=pytest.mark.full)])
def test_a_table_that_the_loss_ignores_stays(where):
    class Ignoring(Bag):
        def features(self, x):
            return nj.ops.stop_gradient(self.table(x).mean(1))

    model = built(Ignoring, device=where, optimizer=nj.optim.AdamW())
    first = rows_of(model)
    model.train_step(*batch()), model.fit(*batch(), accumulate=2, batch_size=1, **QUIETLY)
    np.testing.assert_array_equal(rows_of(model), first)


def test_a_step_whose_rows_overflow_changes_nothing(device):
    model, (x, _) = built(Bag, device=device), batch()
    table = model.weights[TABLE]
    step = nj.function(lambda x, scale: model.minimize(((table[x] - nj.ops.stop_gradient(table[x])) * scale).sum()))
    step(x, np.float32(1))
    before = model._snapshot()
    with pytest.raises(nj.DivergenceError):
        step(x, np.float32(3e38))
    assert_same(model.state_dict(), before.weights)
    assert_same(model._snapshot().slots, before.slots)


@pytest.mark.parametrize("kind", [Bag, TwoViews])
def test_a_copy_or_a_file_resumes_exactly(kind, tmp_path):
    model = built(kind, device="cpu", layer={"sparse": True} | ({"padding_idx": 4} if kind is Bag else {}))
    model.train_step(*batch())
    model.save(tmp_path / "model")
    twins = nj.load(tmp_path / "model", device="cpu"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).to("cpu")
    for each in model, *twins:
        each.train_step([[4, 5, 6, 4]], [[1.0]])
    for twin in twins:
        assert_same(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize("sparse", [{TABLE: 2}, {"head.bias": 0}, {"other": 0}, {TABLE: "0"}])
def test_a_file_that_marks_no_table_is_refused(sparse, tmp_path):
    snapshot = built(Bag)._snapshot()
    saving.write(tmp_path / "model", snapshot._replace(network=dataclasses.replace(snapshot.network, sparse=sparse)))
    with pytest.raises(nj.FormatError, match=r"sparse table|belongs"):
        nj.load(tmp_path / "model")


class Tied(Bag):
    def features(self, x):
        return nj.ops.linear(self.table(x).mean(1), self.table.parameter("weight", (23, WIDTH), 0.0))


class Full(TwoViews):
    def features(self, x):
        return self.table(x[:, :1] * np.ones(23, np.float32))


@pytest.mark.parametrize("kind", [Tied, Full])
def test_a_table_that_is_also_used_whole_predicts_but_trains_only_frozen(kind):
    model, (x, y) = built(kind), batch()
    before = model.state_dict()
    assert_close(model.predict(x), built(kind, layer={}).predict(x))
    with pytest.raises(nj.TraceError, match=r"'table.weight' has `sparse=True`.* also used as a whole"):
        model.train_step(x, y)
    assert_same(model.state_dict(), before)
    model.freeze("table")
    assert model.train_step(x, y) > model.train_step(x, y)


def test_a_ranks_step_is_refused_unless_the_table_is_frozen():
    model, shard = built(Bag), Shard(SimpleNamespace(rank=0, size=2), 4)
    runtime = model._runtime
    forms = runtime.kind_of(model._checker.labelled(*batch(4))).forms

    def trace():
        return runtime.trace(runtime.training_task(tasks.train)._replace(shard=shard), forms, 4)

    with pytest.raises(nj.TraceError, match=r"A group cannot train 'table\.weight', which has `sparse=True`"):
        trace()
    model.freeze("table")
    assert trace().writes


@pytest.mark.full
def test_an_accumulator_takes_a_sparse_layer():
    class Board(TwoViews):
        def features(self, x):
            return self.table.sparse(x)

    model, (x, y) = built(Board, device="cpu"), batch()
    model.train_step(x, y)
    accumulator, out = model.accumulator(), np.empty(1, np.float32)
    accumulator.refresh_sparse(x[0], np.ones(4, np.float32))
    accumulator.evaluate(out)
    assert_close(out, model.predict(x)[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nj.Embedding(4, 2, padding_idx=4), "must be below `num_embeddings`, 4, but got 4"),
        (lambda: nj.Embedding(4, 2, padding_idx=-5), "`padding_idx` must be an integer of at least -4, but got -5"),
        (lambda: nj.Embedding(4, 2, padding_idx=1.0), "`padding_idx` must be an integer"),
        (lambda: nj.Embedding(4, 2, sparse="yes"), "`sparse` must be True or False"),
        (lambda: nj.DiffLinear(4, sparse=1), "`sparse` must be True or False"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(nj.DataError, match=message):
        make()


def test_the_options_show():
    assert repr(nj.Embedding(4, 2, padding_idx=0, sparse=True)) == "Embedding(4, 2, padding_idx=0, sparse=True)"
    assert repr(copy.deepcopy(nj.DiffLinear(4, sparse=True))) == "DiffLinear(4, sparse=True)"
    with pytest.raises(nj.TraceError, match=r"write `Embedding\(4, 2, padding_idx=0\)`"):
        nj.Embedding(4, 2, 0)


def test_one_update_an_epoch_needs_room_only_for_the_epochs_batches():
    def trained(accumulate):
        net = nj.Sequential(nj.Embedding(20, 4, sparse=True), nj.Flatten(), nj.Linear(1))
        model = nj.Model(net, (2,), input_dtype="int64", loss="mse", device="reference", seed=0)
        model.fit(np.arange(18).reshape(9, 2), np.ones(9), batch_size=4, accumulate=accumulate, **QUIETLY)
        return model.state_dict()

    assert_same(trained(10**12), trained(3))
