"""Many batch sizes: each is planned once, and all share their memory."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

import nnjit as nj
from nnjit.runtime import plan_cache
from nnjit.runtime.executor import Executor
from tests.nets import blobs, floats, mlp


@pytest.fixture
def planning():
    with mock.patch.object(Executor, "plan", autospec=True, side_effect=Executor.plan) as spy:
        yield spy


def test_a_cycle_of_200_sizes_plans_nothing_the_second_time(planning):
    model, (x, y), twice = mlp(3), blobs(200), nj.function(lambda x: x + x, "cpu")
    for _ in range(2):
        planning.reset_mock()
        for rows in range(1, 201):
            model.predict(x[:rows]), model.train_step(x[:rows], y[:rows]), twice(x[:rows])
    assert planning.call_count == 0


def test_a_cycle_longer_than_the_cache_still_mostly_hits(planning, monkeypatch):
    monkeypatch.setattr(plan_cache, "MOST_PLANS", 40)
    model, x = mlp(3), floats(44, 4)
    for _ in range(3):
        planning.reset_mock()
        for rows in range(1, 45):
            model.predict(x[:rows])
    assert 4 <= planning.call_count < 22


def test_memory_is_bounded_by_the_largest_size():
    def held(sizes):
        model, x = mlp(4000, 3), floats(400, 4)
        model.predict(x[:1])
        tracemalloc.start()
        results = [model.predict(x[:rows], batch_size=rows) for rows in [*sizes, sizes[0]]]
        np.testing.assert_array_equal(results[0], results[-1])
        nbytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return nbytes

    held(range(10, 401, 130))  # compiles the kernels
    assert 400 * 4000 * 4 < held(range(10, 401, 10)) < 4.5 * held([400])
