"""Training steps with fewer launches than kernels: followers, resident steps, and data that is read ahead."""

import contextlib
import itertools
import re
from unittest import mock

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.cuda import open_device
from nnjit.backends.registry import CHAINS, kernel
from nnjit.data.columns import Column
from nnjit.ops.reduce import Reduce
from nnjit.training import feed, windows
from tests import gpu_rig
from tests.checks import assert_close
from tests.cuda.cases import floats
from tests.cuda.gates import compile_gate

X, LABELS = floats(96, 4), np.arange(96) % 3
NETS = {
    "dense": (lambda: nj.Sequential(nj.Linear(32), nj.ReLU(), nj.Linear(3)), X),
    "norms": (lambda: nj.Sequential(nj.Linear(40), nj.BatchNorm(), nj.Dropout(0.2), nj.LayerNorm(), nj.Linear(3)), X),
    "images": (
        lambda: nj.Sequential(nj.Conv2d(4, 3), nj.MaxPool2d(2), nj.Conv2d(4, 2, groups=4), nj.Flatten(), nj.Linear(3)),
        floats(96, 1, 6, 6),
    ),
    "embedding": (
        lambda: nj.Sequential(nj.Embedding(9, 5), nj.Flatten(), nj.Linear(3)),
        np.arange(288).reshape(96, 3) % 7,
    ),
}


def model_of(name="dense", device="cuda", **options):
    net, x = NETS[name]
    options = {"loss": "cross_entropy", "optimizer": nj.optim.SGD(0.1, momentum=0.9), "seed": 0} | options
    return nj.Model(net(), x.shape[1:], input_dtype=x.dtype, device=device, **options)


def fit(model, x=X, **options):
    return model.fit(x, LABELS, **{"batch_size": 32, "epochs": 2, "verbose": False} | options)


def assert_same(model, other, exactly=False):
    for ours, theirs in zip(model.state_dict().values(), other.state_dict().values(), strict=True):
        assert_close(ours, theirs, 0 if exactly else None, floor=1)


def test_followers_change_no_bit_in_either_order_of_blocks(rig):
    from nnjit.backends.cuda import program

    def trained():
        model = model_of(metrics=["accuracy"], optimizer=nj.optim.Adam(clip_norm=0.1))
        with compile_gate(), rig.counting() as counts:
            return model, fit(model), counts

    with mock.patch.object(program, "MOST_FOLLOWERS", 0):
        apart, expected, launches = trained()
    for reverse in False, True:
        with rig.reversed_threads(reverse):
            model, history, counts = trained()
        assert_same(model, apart, exactly=True)
        assert (history["loss"], history["accuracy"]) == (expected["loss"], expected["accuracy"])
        assert counts["kernels"] < 0.6 * launches["kernels"]


def test_a_kernel_that_looks_at_its_grid_cannot_follow(cuda):
    from nnjit.backends.cuda.kernels.reduce_teams import square_chunks
    from nnjit.backends.cuda.one_block import in_one_block

    with pytest.raises(AssertionError, match="square_chunks looks at its grid"):
        in_one_block(square_chunks)


@pytest.mark.parametrize(
    "name", [name if name in ("dense", "norms") else pytest.param(name, marks=pytest.mark.full) for name in NETS]
)
def test_a_resident_step_trains_as_the_reference_does(cuda, name):
    x, reference = NETS[name][1], model_of(name, "reference")
    expected = fit(reference, x)
    for reverse in False, True:
        model = model_of(name, specialize=True)
        with gpu_rig.reversed_threads(reverse), compile_gate():
            assert_close(np.float32(fit(model, x)["loss"]), expected["loss"])
        assert_same(model, reference)
    assert "many steps in one launch" in str(model.explain())


def test_a_resident_chunk_is_one_launch_on_shared_memory(rig):
    model = model_of(specialize=True)
    with rig.recording() as records:
        fit(model)
    with rig.counting() as counts:
        fit(model, epochs=1)
    [record] = records
    assert counts["kernels"] == 1
    assert record.shared > sum(2 * weight.nbytes for weight in model.state_dict().values())
    report = rig.check_compiles(record, (9, 0))
    assert report.stack_bytes == 0
    assert report.ptx.count("ld.shared") > 5 * report.ptx.count("ld.global")


def test_what_does_not_fit_beside_the_weights_stays_in_global_memory(cuda):
    from nnjit.backends.cuda import resident

    model, roomy = model_of(specialize=True), model_of(specialize=True)
    with mock.patch.object(resident, "room", return_value=3000):
        fit(model)
    fit(roomy)
    assert_same(model, roomy, exactly=True)


def test_a_resident_step_that_diverges_keeps_the_steps_before_it(cuda):
    x = X.copy()
    x[70] = 1e38
    models = model_of(specialize=True), model_of(device="cpu")
    for model in models:
        fit(model, shuffle=False)  # so that all three steps are in one chunk
        with pytest.raises(nj.DivergenceError):
            fit(model, x, shuffle=False)
    assert_same(*models)


@pytest.mark.parametrize(
    ("net", "shape", "batch", "reason"),
    [
        (nj.Linear(300), (300,), 1, "bytes of weights and state, and one block takes"),
        (nj.Linear(100), (100,), 200, "4,000,000 multiply-adds"),
        (
            nj.Sequential(nj.LSTM(4, output="last"), nj.Linear(2)),
            (5, 3),
            8,
            "lstm in layer '0' has no kernel that one block can run",
        ),
        (nj.Sequential(nj.Linear(4, device="cpu"), nj.Linear(2)), (3,), 8, "on another device"),
    ],
    ids=["weights", "work", "kernel", "devices"],
)
def test_explain_says_why_a_step_is_not_resident(cuda, net, shape, batch, reason):
    report = str(nj.Model(net, shape, loss="mse", device=cuda, specialize=True).explain(batch_size=batch))
    assert reason in report.partition("Each step has launches of its own")[2]


def test_explain_and_fit_agree_at_the_limit(rig):
    from nnjit.compiler import resident

    with mock.patch.object(resident, "MOST_NODES", 0):
        [ops] = re.findall(r"it has (\d+) ops", str(model_of(specialize=True).explain()))
    with mock.patch.object(resident, "MOST_NODES", int(ops)), rig.recording() as records:
        fit(model_of(specialize=True))
    assert [record.kernel.__name__ for record in records] == ["resident_steps"]
    assert "one launch" not in str(model_of(specialize=True, loss=None).explain())


@pytest.mark.parametrize("specialize", [False, True])
def test_a_users_kernel_for_the_sum_keeps_a_biass_gradient(cuda, specialize):
    def own_sum(program, call):
        calls.append(call)
        built_in.lower(program, call)

    open_device()
    calls, built_in = [], CHAINS[Reduce, "cuda"][0]
    with mock.patch.dict(CHAINS, {(Reduce, "cuda"): list(CHAINS[Reduce, "cuda"])}):
        kernel(Reduce, "cuda", declines=lambda op, *_: None if op == Reduce("sum", (0,)) else "no", tuned=True)(own_sum)
        fit(model_of(specialize=specialize))
    assert len(calls) == 2


def test_a_resident_step_with_nothing_to_do(cuda):
    def step():
        empty.assign(empty + 1)

    empty = nj.Variable(np.zeros(0, np.float32))
    nj.function(step, device=cuda, specialize=True)()
    assert empty.numpy().shape == (0,)


@contextlib.contextmanager
def streamed():
    """In chunks of at most two steps."""
    with mock.patch.object(open_device(), "free_bytes", return_value=100), mock.patch.object(feed, "MOST_STEPS", 2):
        yield


@contextlib.contextmanager
def traffic():
    """Gives a list that gains "turn" or "ahead" for each copy of rows, and "wait" whenever the host waits."""
    calls, context = [], open_device().context

    def noting(owner, name, word):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args: calls.append(word) or real(*args))

    with (
        noting(windows.GpuWindow, "fill", "turn"),
        noting(windows.GpuWindow, "fill_ahead", "ahead"),
        noting(context, "download", "wait"),
        noting(context, "synchronize", "wait"),
    ):
        yield calls


def between_waits(calls):
    return [words for is_wait, group in itertools.groupby(calls, "wait".__eq__) if not is_wait and (words := [*group])]


def test_streamed_rows_are_copied_on_another_stream_before_the_host_waits(rig):
    model, whole = model_of(), model_of()
    fit(whole, batch_size=8, epochs=1)
    with streamed(), traffic() as calls, rig.counting() as counts:
        fit(model, batch_size=8, epochs=1)
    assert_same(model, whole, exactly=True)
    first, *later = between_waits(calls)
    assert first == ["turn", "turn", "ahead", "ahead"]  # there are two columns
    assert later == [["ahead", "ahead"]] * max(len(later), 4)
    assert counts["stream waits"] == calls.count("ahead")


def test_a_buffer_is_not_refilled_while_it_is_read_though_the_step_reports_nothing(cuda):
    def add_up(batch):
        total.assign(total + batch.sum(0))

    total = nj.Variable(np.zeros(4, np.float32))
    step = nj.function(add_up, device=cuda)
    with streamed(), traffic() as calls:
        nj.fit(step, X.round(), batch_size=8, verbose=False)
    assert [words.count("ahead") for words in between_waits(calls)] == [1] * max(calls.count("ahead"), 5)
    np.testing.assert_array_equal(total.numpy(), X.round().sum(0))


def test_an_error_in_reading_ahead_loses_no_step(cuda):
    def take(column, rows):
        if isinstance(rows, np.ndarray) and 64 in rows:
            raise OSError("the disk is gone")
        return real(column, rows)

    class Count(nj.callbacks.Callback):
        def on_step_end(self, step, logs):
            seen.append(step)

    real, seen = Column.take, []
    with streamed(), mock.patch.object(Column, "take", take), pytest.raises(OSError, match="the disk is gone"):
        fit(model_of(), shuffle=False, callbacks=[Count()])
    assert seen == [0, 1]


@pytest.mark.parametrize("specialize", [False, pytest.param(True, marks=pytest.mark.full)])
def test_rows_that_were_read_ahead_are_not_used_for_other_data(cuda, specialize):
    class Stop(nj.callbacks.Callback):
        def on_step_end(self, *_):
            self.model.stop_training = True

    model, whole = model_of(specialize=specialize), model_of(specialize=specialize)
    for each, holding in (model, streamed()), (whole, contextlib.nullcontext()):
        with holding:
            fit(each, shuffle=False, callbacks=[Stop()])
            fit(each, -X, shuffle=False)
    assert_same(model, whole, exactly=True)
