"""What a user sees of a job: its output, its files, its errors, and how it ends."""

import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import nnjit as nj
from nnjit.compiler import settings
from nnjit.distributed import files
from nnjit.io import saving
from tests.integrations.ranks import finished, of_every_rank, run_on, run_script, start_script
from tests.integrations.test_distributed import (
    assert_matches_one_process,
    assert_same_on_every_rank,
    bits,
    classifier,
    data,
    model_of,
)


def fit(group, model, *arguments, **options):
    return model.fit(*arguments or data(), **{"batch_size": 11, "verbose": False, "group": group} | options)


class AtStep(nj.callbacks.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, step, logs):
        if step == self.step:
            self.action(self.model)


def on_last_rank(group, *callbacks):
    return callbacks if group.rank == group.size - 1 else ()


def mismatches_change_nothing(group):
    (x, y), is_odd = data(), group.rank == group.size - 1
    frozen = classifier()
    frozen.freeze("0")
    models = {
        r"the weight '0.weight': float32\[8, 6\] against float32\[9, 6\]": model_of(
            nj.Sequential(nj.Linear(9), nj.ReLU(), nj.Linear(3)), (6,)
        ),
        "what the net computes": model_of(nj.Sequential(nj.Linear(8), nj.Tanh(), nj.Linear(3)), (6,)),
        "the net's inputs": classifier(dtype="float64"),
        "the loss, its weights or the metrics": classifier(metrics=["accuracy"]),
        "the optimizer: 'SGD' against 'Adam'": classifier(optimizer="adam"),
        "the optimizer's `lr`: 0.1 against 0.2": classifier(optimizer=nj.optim.SGD(0.2, momentum=0.9)),
        "the frozen weights": frozen,
        "whether they use device='reference'": classifier(device="reference"),
    }
    calls = {
        r"the shape of `x`: float32\[47, 6\] against float32\[46, 6\]": {"x": x[1:], "y": y[1:]},
        "the values of `x`. Each rank takes its own part": {"x": x[::-1]},
        "the values of `y`": {"y": 2 - y},
        "the shape of `sample_weight`": {"sample_weight": y + 1.0},
        "`batch_size`: 32 against 5": {"batch_size": 5},
        "`epochs`: 1 against 2": {"epochs": 2},
        "`shuffle`": {"shuffle": False},
        "the number of rows that `validation_split` leaves": {"validation_split": 0.5},
        "whether they validate": {"validation_data": (x, y)},
    }
    cases = [*((text, odd, {}) for text, odd in models.items()), *((t, classifier(), o) for t, o in calls.items())]
    for text, odd_model, options in cases:
        model = odd_model if is_odd else classifier(seed=1)
        before = bits(model)
        with pytest.raises(nj.DataError, match=f"^Ranks 0 and {group.size - 1} differ in {text}"):
            model.fit(**{"x": x, "y": y, "group": group} | (options if is_odd else {}))
        assert bits(model) == before
        assert model.history is None


def what_one_rank_refuses_all_do(group):
    model, (x, y) = classifier(seed=group.rank), data()
    before, x[5, 2] = bits(model), np.nan if group.rank == 1 else x[5, 2]
    with pytest.raises(nj.DataError, match=f"^{'Rank 1 failed: ' * (group.rank != 1)}`x` has the value nan in row 5"):
        fit(group, model, x, y)
    with pytest.raises(nj.NnjitError, match="batch_size"):
        fit(group, model, batch_size=-group.rank or 11)
    with pytest.raises(nj.RankError if group.rank else FileNotFoundError, match="its folder does not exist"):
        fit(group, model, callbacks=[nj.callbacks.Checkpoint("missing/model.safetensors")])
    with pytest.raises(nj.RankError, match="Rank 0 is at `barrier`, but rank 1 at the start of `fit`"):
        fit(group, model) if group.rank else group.barrier()
    assert bits(model) == before


def batches_that_differ(group):
    for odd, text in ([], "whether `x` has another batch"), ([data(9)], "the shape of `batch 1 of x: x`"):
        model = classifier()
        with pytest.raises(nj.DataError, match=text):
            fit(group, model, iter([data(11), *(odd if group.rank == 1 else [data(11)])]))
        assert len(model.history.steps) == 1
        assert_same_on_every_rank(bits(model))


def a_change_on_one_rank(group):
    slower = AtStep(1, lambda model: setattr(model.optimizer, "lr", 0.01))
    with pytest.raises(nj.DataError, match=r"the optimizer's `lr`: 0\.1 against 0\.01"):
        fit(group, classifier(), callbacks=on_last_rank(group, slower))
    assert_matches_one_process(group, classifier(), *data(), batch_size=11, callbacks=[slower])


class Branching(nj.Module):
    def __init__(self):
        self.norm, self.last = nj.BatchNorm(), nj.Linear(3)

    def forward(self, x):
        return self.last(nj.cond(x.sum() > -1e9, self.norm, lambda x: x, x))


def batch_norm_in_a_branch(group):
    model = model_of(Branching(), (6,))
    with pytest.raises(nj.TraceError, match="The batch norm 'norm' is in a `cond`"):
        fit(group, model)
    model.freeze("norm")
    assert_matches_one_process(group, model, *data(), batch_size=11)


def divergence_in_one_shard(group):
    x, _ = data()
    y = x[:, :3].copy()
    y[32] = 1e30  # the last row of the third batch
    for arguments in (x, y), ([(x[at : at + 11], y[at : at + 11]) for at in range(0, 47, 11)],):
        model, alone = classifier(loss="mse"), classifier(loss="mse")
        for each, own in (model, group), (alone, None):
            with pytest.raises(nj.DivergenceError, match=r"^Training diverged in epoch 1, batch 3\."):
                fit(own, each, *arguments, shuffle=False)
        np.testing.assert_allclose(model.history.steps, alone.history.steps, rtol=1e-5)
        assert_same_on_every_rank(bits(model))
        assert len(fit(group, model, x, x[:, :3]).steps) == 5


def one_rank_stops_all(group):
    model, stop = classifier(), AtStep(6, lambda model: setattr(model, "stop_training", True))
    history = fit(group, model, epochs=9, callbacks=on_last_rank(group, stop))
    assert (len(history.steps), history.epochs, model.stop_training) == (7, [0, 1], True)
    at_end = on_last_rank(group, lambda epoch, logs: setattr(model, "stop_training", True))
    assert fit(group, model, epochs=9, callbacks=at_end).epochs == [2]
    assert_same_on_every_rank(bits(model))


def ctrl_c_on_one_rank(group):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, interrupt = classifier(seed=None), AtStep(6, lambda model: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(group, model, epochs=9, callbacks=on_last_rank(group, interrupt))
    assert len(model.history.steps) == 7
    assert_same_on_every_rank(bits(model))


def failures_that_are_caught(group):
    def fail(*arguments):
        if group.rank == 1:
            raise ZeroDivisionError("on purpose")

    def generate():
        yield data(11)
        fail()
        yield data(11)

    class AtEnd(nj.callbacks.Callback):
        on_train_end = fail

    model = classifier()
    calls = [{"callbacks": [each]} for each in (fail, AtStep(6, fail), AtEnd())] + [{"validation_data": generate}]
    for arguments, options in [*((data(), options) for options in calls), ([generate], {})]:
        with pytest.raises(nj.RankError if group.rank != 1 else ZeroDivisionError, match="on purpose") as caught:
            fit(group, model, *arguments, **options)
        assert group.rank == 1 or "in fail" in caught.value.__notes__[0]
        assert_same_on_every_rank(bits(model))


def only_rank_zero_runs_some_callbacks(group):
    seen = []
    quiet = AtStep(0, seen.append)
    quiet.rank_zero_only = True
    fit(group, classifier(), callbacks=[quiet])
    assert of_every_rank(len(seen)) == [1] + [0] * (group.size - 1)


def only_rank_zero_saves(group):
    model = classifier(seed=None)
    with mock.patch.object(saving, "write", wraps=saving.write) as write:
        callbacks = [nj.callbacks.Checkpoint("{epoch}.model"), lambda epoch, logs: model.save("own.model")]
        fit(group, model, epochs=2, callbacks=callbacks)
        if group.rank == 0:
            model.save("guarded.model")
        model.save("last.model")
        assert bits(nj.load("last.model", device="cpu")) == bits(nj.load("2.model", device="cpu")) == bits(model)
    assert of_every_rank(write.call_count) == [6] + [0] * (group.size - 1)


def no_model_is_lost(group):
    model = classifier()
    fit(group, model)
    model.save(f"rank-{group.rank}.model")
    if group.rank == 1:
        model.save("only-1.model")
    group.barrier()
    assert all(Path(name).is_file() for name in ("only-1.model", *(f"rank-{n}.model" for n in range(group.size))))
    if group.rank == 0:
        model.save("twice.model")
    model.load_state_dict(classifier().state_dict())
    model.save("twice.model")
    assert bits(nj.load("twice.model", device="cpu")) == bits(model)
    if group.rank == 1:
        model.train_step(*data(11))
        with pytest.raises(nj.DataError, match="that of rank 1 differs from it by now"):
            model.save("shared.model")
    else:
        model.save("shared.model")


def trained(group):
    model = classifier()
    fit(group, model)
    return model


def rank_zeros_file_is_never_replaced(group):
    model = trained(group)
    model.save("awaited.model")
    if group.rank == 0:
        model.save("unawaited.model")
    group.barrier()
    if group.rank == 1:
        model.train_step(*data(11))
        for path in "awaited.model", "unawaited.model":
            with pytest.raises(nj.DataError, match="differs from it by now"):
                model.save(path)
    group.barrier()
    fit(group, model)
    if group.rank == 1:  # the file is out of date now
        model.save("awaited.model")


def an_earlier_save_is_not_taken_for_this_one(group):
    model = trained(group)
    if group.rank == 0:
        model.save("earlier.model")
        time.sleep(0.3)
    model.optimizer.lr = 0.5
    model.save("earlier.model")
    assert nj.load("earlier.model", device="cpu").optimizer.lr == 0.5


def a_slow_rank_zero_is_waited_for(group):
    model = trained(group)
    if group.rank == 0:
        model.save("slow.model")
    group.barrier()
    model.optimizer.lr = 0.5
    if group.rank == 0:
        time.sleep(0.3)
    with mock.patch.object(files, "PATIENCE_SECONDS", 0):
        model.save("slow.model")
    assert nj.load("slow.model", device="cpu").optimizer.lr == 0.5


def own_and_shared_paths_in_turn(group):
    model = trained(group)
    with mock.patch.object(saving, "write", wraps=saving.write) as write:
        model.save(f"own-{group.rank}.model")
        for _ in range(2):
            model.train_step(*data(11))
            model.save("latest.model")
    assert of_every_rank(write.call_count) == [3] + [1] * (group.size - 1)


def checkpoints_of_a_lone_fit_wait_for_nobody(group):
    model, path = trained(group), f"lone-{group.rank}.model"
    with mock.patch.object(group._messages, "peek", side_effect=AssertionError("It waits.")):
        fit(None, model, *data(11 + group.rank), callbacks=[nj.callbacks.Checkpoint(path)])
    assert bits(nj.load(path, device="cpu")) == bits(model)
    assert model._group is group


def only_rank_zero_exports(group):
    model = trained(group)
    with mock.patch("nnjit.io.onnx.file.write_atomically", wraps=saving.file.write_atomically) as write:
        model.export_onnx("model.onnx")
    assert Path("model.onnx").is_file()
    assert of_every_rank(write.call_count) == [1] + [0] * (group.size - 1)


def ranks_share_the_cores(group):
    cores = len(os.sched_getaffinity(0))
    assert 1 <= classifier(threads=None)._runtime.state.engine.settings.threads <= max(1, cores // group.size)


def test_ranks_act_as_one(tmp_path):
    scenarios = [
        mismatches_change_nothing,
        what_one_rank_refuses_all_do,
        batches_that_differ,
        a_change_on_one_rank,
        batch_norm_in_a_branch,
        divergence_in_one_shard,
        one_rank_stops_all,
        ctrl_c_on_one_rank,
        failures_that_are_caught,
        only_rank_zero_runs_some_callbacks,
        only_rank_zero_saves,
        no_model_is_lost,
        rank_zeros_file_is_never_replaced,
        an_earlier_save_is_not_taken_for_this_one,
        a_slow_rank_zero_is_waited_for,
        own_and_shared_paths_in_turn,
        checkpoints_of_a_lone_fit_wait_for_nobody,
        only_rank_zero_exports,
        ranks_share_the_cores,
    ]
    run_on(3, scenarios, tmp_path)


@pytest.mark.parametrize(
    ("own", "of_mpiexec", "quota", "threads"), [(16, 16, 99, 4), (4, 16, 99, 4), (2, 2, 99, 1), (16, 16, 8, 2)]
)
def test_a_rank_takes_its_share_of_the_cores(own, of_mpiexec, quota, threads, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(f"{quota} 1")
    monkeypatch.setenv("MPI_LOCALNRANKS", "4")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(of_mpiexec if pid else own)))
    assert settings.usable_cores(tmp_path) == threads


SCRIPT = """
import os, signal, sys, time
import numpy as np
import nnjit as nj

nj.distributed.group.GRACE_SECONDS = {grace}
assert "mpi4py" not in sys.modules

def fail(at):
    if at == {at!r} and os.environ["PMI_RANK"] == "1":
        {how}

def lifted(x):
    fail("step")
    return x

def batches():
    yield x, y
    fail("generator")
    yield x, y

class Net(nj.Module):
    def __init__(self):
        self.last = nj.Linear(3)

    def forward(self, x):
        return self.last(nj.lift(lifted)(x))

x, y = np.ones((22, 6), np.float32), np.arange(22) % 3
model = nj.Model(Net(), (6,), loss="cross_entropy", device="cpu")
fail("before world")
group = nj.distributed.world()
fail("before fit")
model.fit(batches, epochs=2, callbacks=[lambda epoch, logs: fail("callback")], group=group)
fail("after fit")
model.save("model.safetensors")
if {at!r} == "while others wait":
    fail("while others wait")
    time.sleep(9999)
if group.rank == 0:
    print("ranks:", group.size)
"""
RAISE, EXIT, KILL = "raise ZeroDivisionError('on purpose')", "sys.exit(3)", "os.kill(os.getpid(), signal.SIGKILL)"


def script(at=None, how="pass"):
    return SCRIPT.format(at=at, how=how, grace=0.5 if at == "while others wait" else 300)


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_script_runs_with_and_without_mpiexec(ranks, tmp_path):
    job = run_script(ranks, script("after fit", "sys.exit()") if ranks else script(), tmp_path)
    assert (job.returncode, job.stdout) == (0, f"ranks: {ranks or 1}\n"), job.stderr
    assert job.stderr.count("epoch 2/2: 4step") == 1
    assert nj.load(tmp_path / "model.safetensors", device="cpu", functions={"lifted": nj.lift(lambda x: x)})


@pytest.mark.parametrize(
    ("at", "how"),
    [
        *((at, RAISE) for at in ("before world", "step", "generator", "after fit", "while others wait")),
        *((at, EXIT) for at in ("before world", "callback", "while others wait")),
        ("before fit", "sys.exit()"),
        ("step", KILL),
    ],
)
def test_a_failing_rank_ends_the_job(at, how, tmp_path):
    job = run_script(2, script(at, how), tmp_path)
    assert job.returncode != 0
    if how == RAISE:
        assert "ZeroDivisionError: on purpose" in job.stderr
        assert f'fail("{at}")' in job.stderr
    assert (tmp_path / "model.safetensors").is_file() == (at in ("after fit", "while others wait"))


def test_an_exit_that_is_caught_is_no_failure(tmp_path):
    source = """
        import contextlib, sys
        import nnjit

        try:
            sys.exit(2)
        except SystemExit as error:
            assert error.code == 2
    """
    assert run_script(2, source, tmp_path).returncode == 0


def test_ctrl_c_at_mpiexec_leaves_time_to_save(tmp_path):
    source = """
        import nnjit as nj
        from tests.integrations.test_distributed import classifier, data

        model, group = classifier(), nj.distributed.world()
        say = lambda epoch, logs: epoch or group.rank or print("training", flush=True)
        try:
            model.fit(*data(), batch_size=11, epochs=10**9, callbacks=[say], verbose=False, group=group)
        except KeyboardInterrupt:
            model.save("model.safetensors")
    """
    job = start_script(2, source, tmp_path)
    assert job.stdout.readline() == "training\n"
    job.send_signal(signal.SIGINT)
    job = finished(job)
    assert (job.returncode, job.stderr) == (0, "")
    assert nj.load(tmp_path / "model.safetensors", device="cpu")._epochs > 0


def test_another_mpis_launcher_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    job = run_script(None, "import nnjit; nnjit.distributed.world()", tmp_path)
    assert "RankError: `mpiexec` started 4 ranks, but MPI sees only this one" in job.stderr


def test_without_mpi4py_there_is_a_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ModuleNotFoundError, match="run `pip install mpi4py mpich`"):
        nj.distributed.world.__wrapped__()  # this process may have its group already


def test_a_group_is_what_world_gives():
    with pytest.raises(nj.DataError, match=r"`group` must be `nj.distributed.world\(\)` or None, but got 4"):
        fit(4, classifier())
