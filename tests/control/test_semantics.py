"""What functions, branches and loops compute, case by case."""

import os
import signal
import sys
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.cache import statistics
from nnjit.compiler.engine import NativeEngine
from tests.checks import assert_close, gradcheck

X = np.array([0.5, -1, 2], np.float32)
W = np.random.default_rng(0).uniform(-0.5, 0.5, (3, 3)).astype(np.float32)


def test_a_function_takes_and_gives_trees():
    Pair = namedtuple("Pair", "left right")
    run = nj.function(lambda pair, by: {"sum": pair.left + pair.right["x"], "rest": [by * pair.left, None, 7]}, "cpu")
    result = run(Pair(X, {"x": X}), by=0.5)
    np.testing.assert_array_equal(result["sum"], 2 * X, strict=True)
    np.testing.assert_array_equal(result["rest"][0], X / 2, strict=True)
    assert result["rest"][1:] == [None, 7]


def test_a_function_is_traced_once_for_each_set_of_shapes():
    shapes = []
    run = nj.function(lambda x: shapes.append(x.shape) or x + x, "cpu")
    first = run(X)
    for x in X + 1, X[:2], X:
        np.testing.assert_array_equal(run(x), 2 * x)
    np.testing.assert_array_equal(run([1, 2, 3]), [2, 4, 6], strict=True)
    assert shapes == [(3,), (2,), (3,)]
    np.testing.assert_array_equal(first, 2 * X)


def collatz(n):
    def step(state):
        n, steps = state
        return nj.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

    return nj.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def test_a_loop_tests_first(device):
    run = nj.function(collatz, device)
    assert [run(n) for n in (1, 6, 27)] == [0, 8, 111]


def test_callers_in_several_threads_do_not_share_a_plan():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(nj.function(collatz, "cpu"), [27, 6, 871] * 30)) == [111, 8, 178] * 30


def test_outside_a_trace_each_runs_at_once():
    assert collatz(6) == 8
    assert nj.cond(False, lambda n: n, lambda n: n + 1, 2) == 3
    total, sums = nj.scan(lambda total, n: (total + n,) * 2, 0, np.arange(4))
    assert (total, sums.tolist()) == (6, [0, 1, 3, 6])


@pytest.mark.parametrize(("max_steps", "turns"), [(0, 0), (3, 3), (10**12, 5)])
def test_max_steps_ends_a_loop(max_steps, turns):
    assert nj.function(lambda n: nj.while_loop(lambda i: i < n, lambda i: i + 1, 0, max_steps), "cpu")(5) == turns


def test_a_state_changes_all_at_once(device):
    def rotate(a, b, c):
        return nj.scan(lambda state, _: ((state[1], state[2].T, state[0]), None), (a, b, c), length=4)[0]

    for actual, expected in zip(nj.function(rotate, device)(W, 2 * W, 3 * W), (2 * W.T, 3 * W, W.T), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_a_state_may_read_its_own_transpose(device):
    run = nj.function(lambda x: nj.scan(lambda x, _: (x + x.T, None), x, length=2)[0], device)
    assert_close(run(W), 2 * (W + W.T))


def test_ops_that_merge_keep_their_dtypes_and_the_old_state(device):
    def turn(x, signs, count, flags, total):
        above = x > total
        return x - signs, above.astype(x.dtype), count + (count % 3 == 0) + 1, ~flags | (x < 0), total + x.max() * 0.25

    state = first = X, X, np.int64(0), X > 1, np.float32(0)
    for _ in range(4):
        state = turn(*state)
    run = nj.function(lambda *state: nj.scan(lambda state, _: (turn(*state), None), state, length=4)[0], device)
    for actual, expected in zip(run(*first), state, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_scan_of_no_rows_gives_its_carry(device):
    carry, ys = nj.function(lambda h, xs: nj.scan(lambda h, x: (h + x, h), h, xs), device)(X, W[:0])
    np.testing.assert_array_equal(carry, X)
    assert ys.shape == (0, 3)


def test_a_python_number_takes_the_dtype_that_it_meets():
    def program(xs):
        total, _ = nj.scan(lambda total, x: (total + x, None), 0, xs)
        return total, nj.cond(total > 0, lambda: 0, lambda: total)

    assert [(x.item(), x.dtype) for x in nj.function(program, "cpu")(X)] == [(1.5, np.float32), (0, np.float32)]


def recurrence(w, xs, reverse=False):
    def step(h, x):
        h = np.tanh(w @ h + x)
        return h, nj.cond(h.sum() > 0, lambda: h * h, lambda: h)

    last, ys = nj.scan(step, xs[0], xs, reverse=reverse)
    return last.sum() + (ys * xs).sum()


def halving(w, xs):
    return nj.while_loop(lambda x: (x * x).sum() > 0.1, lambda x: np.tanh(x @ w), xs, max_steps=50).sum()


@pytest.mark.parametrize("fn", [recurrence, lambda w, xs: recurrence(w, xs, reverse=True), halving])
def test_first_and_second_gradients_match_finite_differences(fn):
    gradcheck(fn, W, 3 * W.T)
    gradcheck(nj.grad(fn, argnums=(0, 1)), W, 3 * W.T)


def test_the_branch_not_taken_puts_no_nan_in_a_gradient():
    slope = nj.grad(nj.function(lambda x: nj.cond(x > 0, np.sqrt, lambda x: 3 * x, x), "cpu"))
    assert [slope(np.float32(x)) for x in (-1, 0, 4)] == [3, 3, 0.25]


def test_a_gradient_counts_only_the_argument_it_is_for():
    def outer(x):
        return nj.grad(lambda y: (x * y).sum())(x)

    np.testing.assert_array_equal(nj.function(outer, "reference")(X), X)
    by_name = nj.grad(nj.function(lambda p: (p["a"] * p["b"]).sum(), "reference"))({"a": X, "b": 2 * X})
    assert {name: x.tolist() for name, x in by_name.items()} == {"a": (2 * X).tolist(), "b": X.tolist()}


def test_what_no_gradient_flows_through_needs_none():
    opaque = nj.lift(np.cos)

    def fn(x, fixed):
        (x, _, fixed), _ = nj.scan(
            lambda s, _: ((s[0] * s[2], opaque(s[0]), opaque(s[2])), None), (x, x, fixed), length=2
        )
        return (x * opaque(fixed)).sum()

    assert_close(nj.grad(nj.function(fn, "reference"))(X, X), X * np.cos(X) * np.cos(np.cos(np.cos(X))), 1e-6)


def test_a_loop_on_the_cpu_stays_out_of_python():
    run, calls = nj.function(collatz, "cpu"), []
    run(1)
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        steps = run(63_728_127)
    finally:
        sys.setprofile(None)
    assert steps == 949
    assert 0 < calls.count("call") < 200


@pytest.mark.skipif(os.name != "posix", reason="it sends itself a signal")
def test_ctrl_c_stops_an_endless_loop_and_leaves_it_usable():
    run = nj.function(collatz, "cpu")
    assert run(6) == 8
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012 (the signal may come at any time after the start)
            timer.start()
            run(0)
    finally:
        signal.signal(signal.SIGINT, before)
    assert run(27) == 111


def test_a_new_length_compiles_nothing():
    slope = nj.grad(nj.function(recurrence, "cpu"))
    slope(W, W)
    compiled = statistics["compiled"]
    slope(np.tile(W, (2, 2)), np.tile(W, (5, 2)))
    assert statistics["compiled"] == compiled


def test_a_scan_on_a_gpu_never_waits_for_it_and_uploads_its_rows_once(rig):
    on_the_host = nj.function(lambda xs: xs + xs, "cpu")
    run = nj.function(lambda xs: nj.scan(lambda h, x: (h + x, None), X, on_the_host(xs))[0], "cuda")
    run(xs := np.tile(W, (10, 1)))
    with rig.counting() as counts:
        assert_close(run(xs), X + 2 * xs.sum(0))
    assert (counts["uploads"], counts["downloads"], counts["allocations"]) == (1, 1, 0)


def test_a_weight_and_its_gradient_are_not_copied_at_each_turn():
    lines = str(nj.grad(nj.function(recurrence, "cpu")).explain(W, W)).splitlines()
    depth, copies = 0, []
    for line in lines:
        depth += ("start of" in line) - (line.split()[:1] == ["end"])
        copies += [depth] * ("relayout" in line)
    assert set(copies) == {0}


def test_an_op_on_plain_arrays_keeps_its_plan(monkeypatch):
    plans, plan = [], NativeEngine.plan
    monkeypatch.setattr(NativeEngine, "plan", lambda *args: plans.append(1) or plan(*args))
    x = np.arange(77, dtype=np.float32)
    nj.ops.add(x, 2), nj.ops.add(x, 2)  # the first op also loads the kernels
    plans.clear()
    first = nj.ops.add(x, 2)
    np.testing.assert_array_equal(nj.ops.add(-x, 2), 2 - x)
    assert not plans
    np.testing.assert_array_equal(nj.ops.add(x, 3), x + 3)
    np.testing.assert_array_equal(first, x + 2)


def test_a_python_float_in_a_state_narrows_to_what_the_body_gives():
    def last(x):
        return nj.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, x[s[0]]), (0, -np.inf))[1]

    result = nj.function(last, "cpu")(X)
    assert (result, result.dtype) == (2, np.float32)

    def late(x, wide):
        return nj.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + wide, x[0] * s[0]), (0, 0.0))[1]

    assert nj.function(late, "cpu")(X, np.float64(1)).dtype == np.float64


def test_a_dict_keeps_its_order_and_a_branch_or_a_body_may_give_another():
    def program(named):
        chosen = nj.cond(named["b"] < 0, lambda: named, lambda: {"a": named["a"] + 1, "b": named["b"]})
        last = nj.while_loop(lambda s: s["a"] < 9, lambda s: {"a": 2 * s["a"], "b": s["b"] + 1}, chosen)
        return nj.ops.stack(list(named.values())), last

    run = nj.function(program, "reference")
    stacked, last = run({"b": 1, "a": 2})
    assert (stacked.tolist(), list(last.items())) == ([1, 2], [("b", 3), ("a", 12)])
    assert run({"a": 2, "b": 1})[0].tolist() == [2, 1]


def test_a_scan_takes_a_list_of_numbers_as_an_array():
    run = nj.function(lambda: nj.scan(lambda total, x: (total + x,) * 2, 0, [1, 2, 3])[1], "reference")
    assert run().tolist() == [1, 3, 6]
