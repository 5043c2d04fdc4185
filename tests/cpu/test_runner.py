"""The loop that runs programs, and its pool of threads."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from nnjit.backends.cpu import open_device
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import atomic_add, atomic_read
from nnjit.backends.cpu.program import MOST_ROWS
from nnjit.backends.cpu.runner import ASLEEP, POOL, WAKE_UPS, _now, native
from nnjit.backends.device import Settings
from nnjit.ops.jumps import End, Enter
from tests.gpu_rig import run_python

SHARDS = 5


def recorded(*stages, threads=3):
    program = open_device().program(Settings(threads))
    for stage in stages:
        program.launch_shards([launch] for launch in stage)
    program.finish()
    return program


@njit
def add_total(source, target, index):
    if source[index] < 0:
        raise ValueError("negative")
    total = 1
    for i in range(len(source)):
        total += (i + index) * source[i]
    target[index] = total % 1009


def relay(threads=3):
    """Every shard reads all that the stage before wrote, so a shard that is early, late or repeated shows."""
    a, b = np.zeros((2, SHARDS), np.int64)
    stages = ([(add_total, *pair, index) for index in range(SHARDS)] for pair in ((a, b), (b, a)))
    return recorded(*stages, threads=threads), a, b


def after(rounds):
    state, factors = np.zeros(SHARDS, np.int64), np.add.outer(np.arange(SHARDS), np.arange(SHARDS))
    for _ in range(2 * rounds):
        state = (1 + factors @ state) % 1009
    return state


def assert_relays(rounds=500):
    program, a, _ = relay()
    program.run(rounds)
    np.testing.assert_array_equal(a, after(rounds))


@pytest.mark.parametrize("rounds", [0, 1, 5000])
def test_stages_run_in_order(rounds):
    assert_relays(rounds)


def test_an_empty_program_runs():
    program = recorded()
    program.run(3)
    assert program.nbytes == 0


@pytest.mark.parametrize("shard", [0, SHARDS - 1])
def test_an_exception_stops_the_run_and_leaves_the_pool_working(shard):
    program, a, _ = relay()
    a[shard] = -1
    with pytest.raises(ValueError, match="negative"):
        program.run(10)
    assert a[shard] == -1
    a[:] = 0
    program.run(10)
    np.testing.assert_array_equal(a, after(10))


def test_callers_in_several_threads():
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(assert_relays, range(300, 340)))) == 40


@njit
def meet(counters, shards):
    """Counts a meeting only if all the shards are running at the same time."""
    atomic_add(counters, 0, 1)
    for _ in range(10**8):
        if atomic_read(counters, 0) == shards:
            atomic_add(counters, 1, 1)
            return


def wait_until_all_sleep():
    while POOL.state[ASLEEP] < POOL.helpers:
        time.sleep(0.001)
    assert (POOL.state[ASLEEP], POOL.state[WAKE_UPS]) == (POOL.helpers, 0)


def assert_helpers_take_part(threads=2):
    counters = np.zeros(2, np.int64)
    program = recorded([(meet, counters, threads)] * threads, threads=threads)
    for _ in range(100):  # a helper may have no core to run on
        counters[:] = 0
        wait_until_all_sleep()
        program.run()
        if counters[1] == threads:
            return
    raise AssertionError("some thread ran two shards")


@pytest.mark.parametrize("threads", [2, 4])
def test_one_stage_wakes_a_helper_for_each_shard(threads):
    assert_helpers_take_part(threads)


def test_no_wake_up_is_lost_or_left_over():
    """The pauses are around the time that a helper takes to fall asleep, so stages come as it does."""
    program, a, _ = relay(threads=SHARDS)
    for pause in np.random.default_rng(0).uniform(0, 0.001, 500):
        program.run()
        time.sleep(pause)
    np.testing.assert_array_equal(a, after(500))
    assert_helpers_take_part(SHARDS)


@pytest.mark.parametrize(
    "last_line", ["wait_until_all_sleep()", "threading.Thread(target=program.run, args=(10**12,), daemon=True).start()"]
)
def test_the_interpreter_exits_whether_helpers_sleep_or_work(last_line):
    code = f"from {__name__} import *; program, _, _ = relay(); program.run(); {last_line}; print(POOL.helpers)"
    assert run_python(code, rig=False).strip() == str(SHARDS - 1)


@njit
def read_clock(pool, cursor):
    cursor[0] = _now(pool, cursor)


def test_the_clock_agrees_with_pythons():
    cursor = np.full(5, -1)  # shows if the padding of a `timespec` is taken for a part of it
    read, tick = native(read_clock, POOL.state, cursor), 10**9 * time.get_clock_info("time").resolution
    before = time.time_ns()
    read()
    assert -tick <= cursor[0] - before <= time.time_ns() - before + tick


@njit
def count_slowly(turns):
    for _ in range(10**6):
        atomic_read(turns, 0)
    turns[0] += 1


def test_ctrl_c_stops_a_loop_of_slow_turns_before_its_budget_of_rows_is_spent():
    program, turns = open_device().program(Settings(1)), np.zeros(1, np.int64)
    program.jump(Enter(repeats=True))
    program.launch(count_slowly, turns)
    program.jump(End())
    program.finish()

    def interrupt_once_under_way():
        while not turns[0]:
            time.sleep(0.001)
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt_once_under_way, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        program.run()
    assert turns[0] < MOST_ROWS // 2  # a turn is a stage and a jump


FORKING = f"""
import os, signal, threading, time
from {__name__} import *

assert_helpers_take_part()
inherited, a, _ = relay()
busy, _, _ = relay()
threading.Thread(target=busy.run, args=(10**12,), daemon=True).start()
time.sleep(0.05)
if os.fork() == 0:
    signal.alarm(120)
    inherited.run(200)
    assert (a == after(200)).all()
    assert_helpers_take_part()
    os._exit(0)
print(os.wait()[1], flush=True)
assert_relays()
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_child_forked_in_the_middle_of_a_run_works():
    assert run_python(FORKING, rig=False).strip() == "0"


class Settled(NamedTuple):
    scale: np.float32
    shape: tuple[int, int]


@njit
def take_everything(out, strided, flag, small, real, settled):
    out[0], out[1], out[2], out[3] = strided[1, 2], flag, small, real
    out[4], out[5] = settled.scale, settled.shape[1]


def test_every_kind_of_argument_arrives():
    out, strided = np.zeros(6), np.arange(24.0).reshape(4, 6)[::-1, ::2]
    recorded([(take_everything, out, strided, True, np.int32(-3), -0.1, Settled(np.float32(-2.5), (1, -7)))]).run()
    assert out.tolist() == [16, 1, -3, -0.1, -2.5, -7]
