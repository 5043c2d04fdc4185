"""A group computes what one process does. Each scenario runs on every rank of a real MPI job."""

import copy
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.cpu import CpuDevice
from nnjit.backends.devices import open_device
from nnjit.compiler.engine import Engine, NativeEngine
from nnjit.runtime.call import location_of
from nnjit.training import feed
from tests import gpu_rig
from tests.integrations.ranks import of_every_rank, run_on

ROUNDING = {"rtol": 2e-4, "atol": 2e-6}


def data(rows=47, shape=(6,), classes=3):
    rng = np.random.default_rng(rows)
    return rng.normal(size=(rows, *shape)).astype(np.float32), rng.integers(classes, size=rows)


def classifier(*middle, shape=(6,), **options):
    net = nj.Sequential(nj.Linear(8, bias=not middle), *middle, nj.ReLU(), nj.Linear(3))
    return model_of(net, shape, **options)


def model_of(net, shape, **options):
    defaults = {"loss": "cross_entropy", "optimizer": nj.optim.SGD(0.1, momentum=0.9), "seed": 0}
    return nj.Model(net, shape, **defaults | {"device": "cpu", "threads": 1} | options)


def bits(model):
    snapshot = model._snapshot()
    arrays = {name: array.tobytes() for name, array in (snapshot.weights | snapshot.slots).items()}
    return arrays, snapshot.seed, snapshot.step, snapshot.epochs, snapshot.missed


def assert_same_on_every_rank(thing):
    first, *others = of_every_rank(thing)
    assert others == [first] * len(others)


def assert_matches_one_process(group, model, *arguments, alone=None, tolerance=ROUNDING, **options):
    alone, before = alone or copy.deepcopy(model), model.state_dict()
    expected = alone.fit(*arguments, verbose=False, **options)
    history = model.fit(*arguments, verbose=False, group=group, **options)
    assert (list(history), history.epochs) == (list(expected), expected.epochs)
    np.testing.assert_allclose(history.steps, expected.steps, **tolerance, strict=True)
    for name in expected:
        np.testing.assert_allclose(history[name], expected[name], **tolerance, err_msg=name)
    for name, weight in alone.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[name], weight, **tolerance, err_msg=name)
    assert any((weight != before[name]).any() for name, weight in model.state_dict().items())
    assert_same_on_every_rank((bits(model), dict(history), history.steps))
    return history


@contextmanager
def counted_all_reduces(group):
    """Gives a list of the bytes in each call of MPI's own function."""
    real, sizes = group._communicator, []

    class Counting:
        Bcast = real.Bcast

        def Allreduce(self, source, vector):
            sizes.append(vector.nbytes)
            real.Allreduce(source, vector)

    with mock.patch.object(group, "_communicator", Counting()):
        yield sizes


def in_order(prediction, target):
    """A metric that any other order of the rows would change."""
    return float(np.arange(len(target)) @ prediction[np.arange(len(target)), target]) / len(target)


def uneven_shards(group):
    model = classifier(metrics=["accuracy", "top_2", in_order])
    for rows, batch_size in (47, 11), (45, 11), (46, 11), (5, 1), (7, 32):  # last batches of 3, 1 and 2 rows
        assert_matches_one_process(group, model, *data(rows), batch_size=batch_size, epochs=2, validation_data=data(2))


def weights_of_rows_and_classes(group):
    x, y = data()
    weights = np.random.default_rng(0).exponential(size=len(x))
    weights[:6] = weights[22:33] = 0  # a shard, and then a whole batch, with no weight
    options = {"batch_size": 11, "epochs": 2, "sample_weight": weights, "class_weight": [1, 5, 0.2]}
    assert_matches_one_process(group, classifier(), x, y, shuffle=False, validation_data=(x, y, weights), **options)
    assert_matches_one_process(group, classifier(), x, y, validation_split=0.2, **options)


def optimizers_and_frozen_layers(group):
    optimizer = nj.optim.AdamW(nj.schedules.Cosine(0.02, steps=20), clip_norm=0.1, overrides={"2": {"lr": 0.01}})
    model = classifier(optimizer=optimizer)
    model.freeze("0")
    assert_matches_one_process(group, model, *data(), batch_size=11, epochs=2)
    model.unfreeze()
    assert_matches_one_process(group, model, *data(), batch_size=11, epochs=2)
    assert_matches_one_process(group, classifier(optimizer=nj.optim.SGD(0.5, clip_norm=0.1)), *data(), batch_size=11)


class TwoHeads(nj.Module):
    """Its two biases have one gradient, and `unused` has a constant one."""

    def __init__(self):
        self.words, self.trunk, self.classes, self.numbers = nj.Embedding(3, 8), nj.Linear(8), *map(nj.Linear, (3, 2))
        self.first, self.second, self.unused = nj.Bias(), nj.Bias(), nj.Linear(2)

    def forward(self, x, word):
        hidden = nj.ops.relu(self.first(self.trunk(x)) + self.second(self.words(word)))
        self.unused(hidden)
        return [self.classes(hidden), self.numbers(hidden)]


def several_outputs(group):
    options = {"loss": ["cross_entropy", "mse"], "loss_weights": [1, 0.3], "metrics": [["accuracy"], ["r2", "mae"]]}
    model = model_of(TwoHeads(), [(6,), ()], input_dtype=["float32", "int64"], **options)
    (x, y), weights = data(), list(np.random.default_rng(0).exponential(size=(2, 47)))
    arguments = [x, y[::-1]], [y, x[:, :2]]
    assert_matches_one_process(group, model, *arguments, batch_size=11, sample_weight=weights, validation_split=0.2)
    assert_matches_one_process(group, model, *arguments, batch_size=11, sample_weight=[None, weights[1]])


class Noisy(nj.Module):
    """It draws with the batch on its first axis, on its second, and merged with another."""

    def __init__(self):
        self.first, self.last, self.drop = nj.Linear(8), nj.Linear(3), nj.Dropout(0.3)

    def forward(self, x):
        hidden = self.drop(self.drop(self.first(x)).T).T
        hidden = self.drop(hidden.reshape(-1, 4)).reshape(-1, 8)
        return self.last(hidden + nj.ops.random_uniform(hidden.shape, seed=1))


def dropout(group):
    assert_matches_one_process(group, model_of(Noisy(), (6,)), *data(45), batch_size=11, epochs=2)


def convolutional(**options):
    net = nj.Sequential(nj.Conv2d(4, 3, bias=False), nj.BatchNorm(), nj.ReLU(), nj.Dropout(0.2), nj.Flatten())
    return model_of(nj.Sequential(net, nj.Linear(3)), (2, 5, 4), **options)


def batch_norm(group):
    for rows, batch_size in (47, 11), (45, 11), (12, 4):  # shards of one row have no variance of their own
        assert_matches_one_process(group, classifier(nj.BatchNorm()), *data(rows), batch_size=batch_size)
    for rows in 23, 24:
        assert_matches_one_process(group, convolutional(), *data(rows, (2, 5, 4)), batch_size=11, epochs=2)


def batch_norm_far_from_zero(group):
    model = model_of(nj.Sequential(nj.BatchNorm(momentum=1), nj.Linear(3)), (1,))
    x = np.float32(10000 + np.array([[0], [0.1], [0.2], [0.3]]))
    assert_matches_one_process(group, model, x, [0, 1, 2, 0])
    np.testing.assert_allclose(model.state_dict()["0.running_var"], x.astype(np.float64).var(ddof=1), rtol=1e-5)


class Recurrent(nj.Module):
    def __init__(self):
        self.cell, self.norm, self.drop = nj.Linear(3, bias=False), nj.BatchNorm(), nj.Dropout(0.2)

    def forward(self, x):
        def step(state, row):
            state = self.drop(self.norm(self.cell(state + row)))
            return state, state

        return nj.scan(step, x[:, 0], x.transpose(1, 0, 2))[0]


def batch_norm_and_dropout_in_a_scan(group):
    assert_matches_one_process(group, model_of(Recurrent(), (2, 3)), *data(33, (2, 3)), batch_size=11)


def early_stopping(group):
    stopping, model = nj.callbacks.EarlyStopping(patience=2), classifier()
    options = {"epochs": 30, "batch_size": 11, "validation_split": 0.3, "callbacks": [stopping]}
    history = assert_matches_one_process(group, model, *data(), **options)
    assert len(history.epochs) == stopping.best_epoch + 3 < 30


def batches(group):
    def generate():
        for rows in 11, 1, 7, 2:
            yield *data(rows), *[np.arange(1.0, rows + 1)] * (rows == 7)

    model = classifier(nj.Dropout(0.2), metrics=["accuracy", in_order])
    assert_matches_one_process(group, model, generate, epochs=2, validation_data=generate)
    assert_matches_one_process(group, model, list(generate()), class_weight={0: 3}, validation_data=[data(4)])


def streamed_data(group):
    x, y = data()
    with mock.patch.object(feed, "SMALL_BYTES", 150):
        options = {"batch_size": 11, "sample_weight": np.arange(47.0)}
        assert_matches_one_process(group, classifier(), x.astype(np.float64), y, **options)


def the_reference(group):
    model, tolerance = convolutional(device="reference", optimizer=nj.optim.Adam()), {"rtol": 1e-5, "atol": 1e-7}
    assert_matches_one_process(group, model, *data(23, (2, 5, 4)), batch_size=11, tolerance=tolerance)


def one_all_reduce_a_step(group):
    x, y = data()
    for model, each_step in (classifier(metrics=["accuracy"]), 1), (classifier(nj.BatchNorm()), 3):
        with counted_all_reduces(group) as sizes:
            options = {"sample_weight": y + 1.0, "validation_split": 0.1, "verbose": False, "group": group}
            history = model.fit(x, y, batch_size=11, epochs=3, **options)
        assert len(sizes) == each_step * len(history.steps) == each_step * 12
    model.freeze("1")
    with counted_all_reduces(group) as sizes:
        model.fit([data(11), data(7)], verbose=False, group=group)
    assert len(sizes) == 2


def gradients_are_not_copied(group):
    model, cpu = classifier(), open_device("cpu")
    with mock.patch.object(cpu, "write", wraps=cpu.write) as write:
        history = model.fit(*data(400), batch_size=4, verbose=False, group=group)
    shapes = {weight.shape for weight in model.state_dict().values()}
    assert sum(call.args[0].shape in shapes for call in write.call_args_list) < len(history.steps)


def ranks_with_their_own_pace(group):
    with mock.patch.object(feed, "CHUNK_SECONDS", 10.0 * group.rank):
        assert_matches_one_process(group, classifier(), *data(), batch_size=4, epochs=2)


def ranks_that_start_apart(group):
    model, (x, y) = classifier(nj.BatchNorm(), nj.Dropout(0.2), seed=None), data()
    options = {"batch_size": 11, "validation_split": 0.2}
    assert_matches_one_process(group, model, x, y, alone=of_every_rank(model)[0], **options)
    for trained in 0, 1:  # only one of them has an optimizer's state, and weights that sat out some steps
        model = classifier(seed=group.rank)
        if group.rank == trained:
            model.freeze("0")
            model.fit(x, y, batch_size=11, verbose=False)
            model.unfreeze()
        assert_matches_one_process(group, model, x, y, alone=of_every_rank(model)[0], **options)


class InStep(nj.callbacks.Callback):
    def on_step_end(self, step, logs):
        assert_same_on_every_rank((step, logs, bits(self.model)))


def like_ranks_never_part(group):
    model = classifier(nj.BatchNorm(), optimizer=nj.optim.Adam(clip_norm=0.1))
    model.fit(*data(), batch_size=11, callbacks=[InStep()], verbose=False, group=group)


def ranks_with_other_threads(group):
    net, optimizer = nj.Sequential(nj.Linear(600), nj.ReLU(), nj.Linear(3)), nj.optim.SGD(0.1, clip_norm=0.1)
    model = model_of(net, (200,), optimizer=optimizer, threads=1 + group.rank)
    assert_matches_one_process(group, model, *data(47, (200,)), batch_size=11)


def ranks_whose_weights_lie_differently(group):
    """As they may on different devices."""
    model, alone = classifier(), classifier()
    if group.rank == 1:
        with mock.patch.object(NativeEngine, "best_location", Engine.best_location):
            model = classifier()
    state = model._runtime.state
    assert len(set(of_every_rank(location_of(state.weights["0.weight"]).layout))) == 2
    assert_matches_one_process(group, model, *data(), batch_size=11, alone=alone)


MATCHING = [
    uneven_shards,
    weights_of_rows_and_classes,
    optimizers_and_frozen_layers,
    several_outputs,
    dropout,
    batch_norm,
    batch_norm_far_from_zero,
    batch_norm_and_dropout_in_a_scan,
    early_stopping,
    batches,
    streamed_data,
    the_reference,
    one_all_reduce_a_step,
    gradients_are_not_copied,
    ranks_with_their_own_pace,
    ranks_that_start_apart,
    like_ranks_never_part,
    ranks_with_other_threads,
    ranks_whose_weights_lie_differently,
]


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_match_one_process(ranks, tmp_path):
    run_on(ranks, MATCHING, tmp_path)


def on_gpus_and_mixed(group):
    x, y = data(23, (2, 5, 4))
    CpuDevice.estimate = lambda *_: 1.0  # or "auto" would keep so small a net on the CPU
    for devices in ("auto", "auto"), ("cpu", "cuda"), ("cuda", "cpu"):
        model, alone = (
            convolutional(device=device, optimizer=nj.optim.Adam(clip_norm=1))
            for device in (devices[group.rank], "cpu")
        )
        assert_matches_one_process(group, model, x, y, batch_size=11, sample_weight=y + 1.0, alone=alone)
    assert set(convolutional(device="auto").placement.values()) == {("cuda", "cuda:1")[group.rank]}


def on_two_devices_each(group):
    net = nj.Sequential(nj.Linear(8, device=("cuda", "cpu")[group.rank]), nj.ReLU(), nj.Linear(3, device="cuda"))
    assert_matches_one_process(group, model_of(net, (6,)), *data(22), batch_size=11)


def one_transfer_each_way_a_step(group):
    model, counts = classifier(device="cuda"), []
    for steps in 6, 6, 11:  # the first makes the plan, and the others are a chunk each
        with gpu_rig.counting() as during, mock.patch.object(feed, "CHUNK_SECONDS", 1e6):
            model.fit(*data(11 * steps), batch_size=11, verbose=False, group=group)
        counts.append(during)
    more = counts[2] - counts[1]
    assert (more["downloads"], more["uploads"], more["replays"]) == (5, 5, 10)


def test_gpu_ranks_match_one_process(rig, tmp_path):
    run_on(2, [on_gpus_and_mixed, on_two_devices_each, one_transfer_each_way_a_step], tmp_path, rig=True)
