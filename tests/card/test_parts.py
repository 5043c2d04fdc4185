"""What the rehearsal's small sizes and mild faults leave untested."""

import re
import subprocess
import time
from functools import partial

import pytest

from benchmarks.card import markdown, pool
from benchmarks.card.command import deadline_of
from benchmarks.card.outcome import Outcome, StageResult, Status
from benchmarks.card.sizes import Sizes
from benchmarks.card.stages import MULTIPLIERS, STAGES, TRAINERS, Run
from benchmarks.card.tasks import sanitizer, timing
from benchmarks.card.tasks.probe import Card
from benchmarks.contenders import GRAPHS, NNJIT, Settings
from tests.card import torch_cuda
from tests.card.rehearsal import SIZES

PASS = partial(Outcome, Status.PASSED)


def statuses(tasks, seconds):
    found = {}
    pool.run(tasks, 1, time.monotonic() + seconds, lambda name, outcome, _: found.update({name: outcome.status}))
    return found


def test_a_task_that_hangs_leaves_time_for_the_next():
    tasks = {"hangs": partial(time.sleep, 1000), "next": PASS}
    assert statuses(tasks, seconds=8) == {"hangs": Status.OUT_OF_TIME, "next": Status.PASSED}


def test_no_task_starts_after_the_deadline():
    assert statuses({"late": PASS}, seconds=0) == {"late": Status.OUT_OF_TIME}


def test_the_chosen_stages_share_all_the_time():
    assert sum(stage.share for stage in STAGES.values()) == 100
    stages = ["demo", "racecheck"]
    assert [deadline_of(name, stages, start=100, now=110, end=200) for name in stages] == [150, 200]


def test_the_sanitizers_tools_divide_the_time_that_is_left():
    now, seconds = 260, []
    for tool in "memcheck", "synccheck", "initcheck", "racecheck":
        seconds.append(deadline_of(tool, list(STAGES), start=0, now=now, end=480) - now)
        now += seconds[-1]
    assert seconds == pytest.approx([70, 50, 50, 50])


def collected(has_tensor_cores, shard=0, shards=1):
    command = sanitizer.pytest_command(Sizes().sanitized_tests, has_tensor_cores, shard, shards)
    command[command.index("--gpu")] = "-qq"  # which needs no card, and lists one test a line
    listing = subprocess.run(
        [*command, "--collect-only"], cwd=pool.CHECKOUT, capture_output=True, text=True, check=True
    )
    return [line for line in listing.stdout.splitlines() if "::" in line]


def test_the_shards_hold_each_test_that_a_card_sanitizes_once():
    everything = collected(has_tensor_cores=True)
    assert {name.partition("[")[0] for name in everything} == set(Sizes().sanitized_tests)
    assert sorted(collected(True, 0, 2) + collected(True, 1, 2)) == sorted(everything)
    assert collected(has_tensor_cores=False) == [name for name in everything if not re.search("tf32|bf16", name)]


CLEAN, PASSED = "[sanitizer] ERROR SUMMARY: 0 errors\n", "=== 7 passed, 1 skipped in 3.0s ===\n"
HAZARD = "[sanitizer] Warning: Race reported\n[sanitizer] RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)\n"


@pytest.mark.parametrize(
    ("output", "exit_status", "status", "text"),
    [
        (PASSED + CLEAN, 0, Status.PASSED, "7 passed"),
        (PASSED + HAZARD, 0, Status.FAILED, "Warning: Race reported"),
        (PASSED, 0, Status.FAILED, "with no summary"),
        ("FAILED tests/a.py::test_b - wrong\n" + PASSED + CLEAN, 1, Status.FAILED, "test_b - wrong"),
        ("ERROR: --gpu needs a real card.\n" + CLEAN, 4, Status.FAILED, "needs a real card"),
        ("[sanitizer] Error: process didn't terminate successfully\n" + CLEAN, 11, Status.FAILED, "didn't terminate"),
        ("=== 3 skipped in 3.0s ===\n" + CLEAN, 0, Status.NOT_RUN, "skipped"),
        ("[sanitizer] Error: Device not supported. Please refer to\n", 1, Status.NOT_RUN, "does not support"),
    ],
    ids=["clean", "warning", "no summary", "failed test", "usage", "crash", "all skipped", "unsupported"],
)
def test_the_sanitizers_verdict(output, exit_status, status, text):
    outcome = sanitizer.judge(f"[sanitizer] COMPUTE-SANITIZER\n{output}", exit_status)
    assert outcome.status is status
    assert text in outcome.text


@pytest.mark.parametrize(
    ("last_words", "status", "text", "passes"),
    [
        ("", Status.OUT_OF_TIME, "killed", 1),
        ("PASSED [ 50%]\n" + CLEAN, Status.OUT_OF_TIME, "killed", 2),
        ("FAILED [ 50%]\n", Status.FAILED, "tests/a.py::test_c", 0),
        ("[sanitizer] Invalid __global__ read\nPASSED [ 50%]\n", Status.FAILED, "Invalid __global__ read", 0),
    ],
)
def test_the_verdict_on_a_shard_that_was_killed(last_words, status, text, passes):
    output = " ".join(sanitizer.sanitizer_command("memcheck", 0)) + "\n[sanitizer] COMPUTE-SANITIZER\n"
    output += f"tests/a.py::test_b[two words] PASSED [ 25%]\ntests/a.py::test_c {last_words}"
    outcome = sanitizer.judge_killed(Outcome(Status.OUT_OF_TIME, "killed"), output)
    assert (outcome.status, outcome.text, outcome.passes) == (status, text, passes)


def test_a_pytorch_without_cuda_is_not_run(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    outcome = timing.with_pytorch(PASS)
    assert outcome.status is Status.NOT_RUN
    assert "cannot use CUDA" in outcome.text


def test_a_graph_that_is_fed_no_new_rows_loses_the_comparison_of_losses(monkeypatch):
    """So the stand-in for CUDA graphs is strict enough for the rehearsal to mean something."""
    torch_cuda.install_graphs(monkeypatch.setattr)
    train = partial(timing.time_training, workload=SIZES.workloads[0], settings=Settings("cpu", 1), sizes=SIZES)
    ours = train(NNJIT).value
    assert timing.compare_losses({NNJIT: ours, GRAPHS: train(GRAPHS).value}, "full").status is Status.PASSED
    monkeypatch.setattr("benchmarks.contenders.torch_graphs.Trainer.step", lambda self, rows: self.graph.replay())
    with pytest.raises(SystemExit, match="on the same batches"):
        timing.compare_losses({NNJIT: ours, GRAPHS: train(GRAPHS).value}, "full")


def test_the_worst_report_is_short_enough_to_paste_and_names_no_folder():
    fault = Outcome(Status.FAILED, "OSError: cannot open '/home/ada/nnjit/a.py' | `b` " + "and so on " * 99 + "\nmore")
    results = {name: StageResult({f"task {n}": fault for n in range(60)}, seconds=100) for name in STAGES}
    times = [0.000123, 0.00123, 0.0123]
    for name in TRAINERS:
        results[name].outcomes |= {each.name: PASS(value=timing.Training(times, 1, 1)) for each in Sizes().workloads}
    for name in MULTIPLIERS:
        results[name].outcomes |= {each: PASS(value=timing.Matmul(times, 1e-7)) for each in ("full", "tf32", "bf16")}
    report = markdown.with_card(Run(Card("A card", 2**36, True, []), Sizes(), "full", results))
    assert len(report) < 10_500  # what some remote shells return, less the lines of progress
    assert "cannot open 'a.py' ¦ 'b' and so on" in report
    assert "ada" not in report
    assert "- and 932 more" in report
