"""Memory and threads stay flat. Each measure has a process of its own, where nothing else allocates."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from nnjit.data import screens
from nnjit.runtime import plan_cache
from tests.gpu_rig import run_python
from tests.nets import blobs, floats, mlp

pytestmark = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="it reads Linux's counters")

NOISE = np.array([4 * 2**20, 1500, 0, 0])  # as `usage` counts


def usage():
    """Resident bytes, Python's live blocks, threads and open files."""
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    return np.array([resident, sys.getallocatedblocks(), *(len(os.listdir(f"/proc/self/{x}")) for x in ("task", "fd"))])


def assert_flat(work, count):
    """The first fifth of the rounds fill the bounded caches."""
    for index in range(count):
        if index == count // 5:
            before = usage()
        work(index)
    growth = usage() - before
    assert (growth <= NOISE).all(), f"bytes, blocks, threads and files grew by {growth}"


def steps_of_fit(count):
    model, (x, y) = mlp(), blobs(400)
    assert_flat(lambda _: model.fit(x, y, batch_size=4, verbose=False), count // 100)
    assert model._runtime.state.steps == count


def single_steps(count):
    model, (x, y) = mlp(), blobs(4)

    def step(index):
        model.optimizer.lr = 1 / (1000 + index)
        model.train_step(x, y)

    assert_flat(step, count)


def models(count):
    x, y = blobs(64)

    def use_and_drop(index):
        model = mlp(200 + index % 20, 200, 3, threads=2, seed=index)
        model.fit(x, y, batch_size=64, verbose=False)
        model.predict(x[:1])

    assert_flat(use_and_drop, count)


def batch_sizes(count):
    model, x = mlp(32, 3, threads=2), floats(count, 4)
    sizes = np.random.default_rng(0).permutation(count) + 1
    plan_cache.MOST_PLANS, screens.MOST_SCREENS = count // 10, count // 10  # so that they are full in time
    assert_flat(lambda index: model.predict(x[: sizes[index]]), count)


@pytest.mark.parametrize(
    "call",
    [
        "steps_of_fit(100_000)",
        "single_steps(5000)",
        "models(100)",
        "batch_sizes(1000)",
        pytest.param("single_steps(100_000)", marks=pytest.mark.full),
        pytest.param("models(1000)", marks=pytest.mark.full),
    ],
)
def test_nothing_grows(call):
    run_python(f"from {__name__} import *; {call}", rig=False)


def test_a_planted_leak_is_seen():
    kept = []
    with pytest.raises(AssertionError, match="grew by"):
        assert_flat(lambda _: kept.append(mlp()), 50)
