"""Threads, forked and spawned workers, and processes that share a cache. Forks happen in a process of their own."""

import faulthandler
import hashlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends import cache
from tests.gpu_rig import run_python
from tests.nets import assert_same, blobs, floats, mlp, stateful

PATIENCE = 200  # seconds after which a child counts as hung

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")


def run_alone(call, **environment):
    return run_python(f"from {__name__} import *\n{call}", rig=False, **environment)


def wide():
    """Large enough that its kernels are shared between threads."""
    return mlp(300, 300, 3, threads=2)


def digest(model):
    return hashlib.sha256(b"".join(weight.tobytes() for weight in model.state_dict().values())).hexdigest()


def train(model):
    x, y = blobs(600)
    losses = model.fit(x, y, batch_size=200, epochs=2, verbose=False).steps
    return digest(model), losses, model.predict(x).tolist()


def in_a_fork(function):
    if (child := os.fork()) == 0:
        faulthandler.register(signal.SIGALRM, chain=True)  # shows where it hung
        signal.alarm(PATIENCE)
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def test_eight_threads_get_the_serial_answers():
    model, start = wide(), threading.Barrier(8)
    inputs = [floats(rows, 4, seed=seed) for seed in range(4) for rows in (1, 3, 16, 65, 200)]
    expected = [model.predict(x) for x in inputs]

    def predict_all(seed):
        start.wait()
        for index in np.random.default_rng(seed).integers(len(inputs), size=100):
            np.testing.assert_array_equal(model.predict(inputs[index]), expected[index])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(predict_all, range(8)))


def test_models_that_train_side_by_side_get_the_bits_that_they_would_alone():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: train(wide()), range(4))) == [train(wide())] * 4


def train_in_a_worker(method):
    model = wide()
    train(model)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as workers:
        assert workers.submit(train, model).result(PATIENCE) == train(model)


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_a_worker_trains_on_from_where_the_parent_was(method):
    run_alone(f"train_in_a_worker({method!r})")


def fork_while_training():
    model, twin, (x, y) = wide(), wide(), blobs(200)
    many = np.tile(x, (100, 1)), np.tile(y, 100)
    options = {"batch_size": 200, "epochs": 10**9, "shuffle": False, "verbose": False}
    twin.train_step(x, y)
    trainer = threading.Thread(target=model.fit, args=many, kwargs=options, daemon=True)
    trainer.start()

    def use_the_model():
        while twin._runtime.state.steps < model._runtime.state.steps:
            twin.train_step(x, y)
        assert_same(model.state_dict(), twin.state_dict())
        model._epochs = 0
        assert train(model) == train(twin)
        model.to("reference")

    for _ in range(3):
        steps = model._runtime.state.steps
        while model._runtime.state.steps < steps + 3:
            time.sleep(0.001)
        in_a_fork(use_the_model)
    model.stop_training = True
    trainer.join()


@needs_fork
def test_a_fork_during_another_threads_fit_gets_the_model_between_two_steps():
    run_alone("fork_while_training()")


def add_one():
    assert nj.vjp(lambda x: x + 1, np.float32([1, 2]), device="cpu")[0].tolist() == [2, 3]


def fork_while(moment):
    """The other thread is made to linger, so that the fork is sure to come in the middle."""
    reached, cached, import_module = threading.Event(), cache.cached, nj.backends.devices.importlib.import_module

    def lingering(function):
        def linger(*args):
            if not reached.is_set():
                reached.set()
                time.sleep(0.05)
            return function(*args)

        return linger

    if moment == "compiling":
        cache.cached = lingering(cached)
    else:
        nj.backends.devices.importlib.import_module = lingering(import_module)
    other = threading.Thread(target=add_one)
    other.start()
    assert reached.wait(PATIENCE)
    time.sleep(0.1)
    in_a_fork(add_one)
    other.join()


@needs_fork
@pytest.mark.parametrize("moment", [pytest.param("importing", marks=pytest.mark.full), "compiling"])
def test_a_fork_during_another_threads_first_call_can_compile(moment, tmp_path):
    run_alone(f"fork_while({moment!r})", NNJIT_CACHE_DIR=tmp_path)


@needs_fork
def test_a_fork_from_a_callback_works():
    run_alone("model = wide(); model.fit(*blobs(), callbacks=[lambda *_: in_a_fork(lambda: train(model))], verbose=0)")


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="this system has no clock for a thread")
def test_idle_helpers_use_no_cpu():
    train(wide())
    helpers = [thread for thread in threading.enumerate() if thread.name == "nnjit helper"]
    assert helpers

    def nanoseconds_used():
        return [time.clock_gettime_ns(time.pthread_getcpuclockid(helper.ident)) for helper in helpers]

    for _ in range(100):  # on a busy machine they may take a while to get to bed
        before = nanoseconds_used()
        time.sleep(0.2)
        if nanoseconds_used() == before:
            return
    pytest.fail("the helpers never slept")


def start_together(folder, count):
    Path(folder, str(os.getpid())).touch()
    deadline = time.monotonic() + PATIENCE
    while len(os.listdir(folder)) < count and time.monotonic() < deadline:
        time.sleep(0.01)
    add_one()
    print(cache.statistics["compiled"])


@pytest.mark.full
def test_four_processes_start_together_on_an_empty_cache(tmp_path):
    (tmp_path / "ready").mkdir()
    call, folder = f"start_together({str(tmp_path / 'ready')!r}, 4)", tmp_path / "cache"
    with ThreadPoolExecutor(4) as threads:
        compiled = list(threads.map(lambda _: int(run_alone(call, NNJIT_CACHE_DIR=folder)), range(4)))
    assert sum(compiled) >= len(list(folder.iterdir())) > 0
    assert all(entry.is_file() for entry in folder.iterdir())
    assert int(run_alone(call, NNJIT_CACHE_DIR=folder)) == 0


def seeded_results():
    """With shuffling, dropout, batch norm, a schedule, and sums that are shared between threads."""
    return [hashlib.sha256(repr(train(model)).encode()).hexdigest() for model in (stateful(threads=2), wide())]


def test_one_seed_and_thread_count_give_the_same_bits_in_any_process():
    on_one_core = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);" * hasattr(os, "sched_setaffinity")
    expected = seeded_results()
    assert run_alone("print(*seeded_results())", PYTHONHASHSEED=1).split() == expected
    assert run_alone(on_one_core + "print(*seeded_results())", PYTHONHASHSEED=2).split() == expected
    assert train(stateful(seed=1)) != train(stateful(seed=0))
