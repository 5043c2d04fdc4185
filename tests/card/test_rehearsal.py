"""The whole of `make card`, on the rig."""

import os
import re
import signal
import subprocess
import sys

import pytest

from benchmarks.card.pool import CHECKOUT
from benchmarks.card.stages import STAGES
from benchmarks.workloads import WORKLOADS
from nnjit import check


def start(out, options="", module="tests.card.rehearsal", **environment):
    command = [sys.executable, "-m", module, "--out", out, *options.split()]
    return subprocess.Popen(command, cwd=CHECKOUT, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def finish(process, out):
    """The exit status and the report, which must be printed as well as written."""
    printed, _ = process.communicate()
    print(printed, (out / "log.txt").read_text())  # for whoever reads a failure of the test
    assert printed.strip() == (out / "report.md").read_text().strip()
    assert str(CHECKOUT) not in printed
    return process.returncode, printed


def table(report, corner):
    """The rows of the table whose first heading is `corner`, by their first cells."""
    [lines] = [block.splitlines() for block in report.split("\n\n") if block.startswith(f"| {corner} ")]
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


def results(report):
    return {name: row["Result"] for name, row in table(report, "Stage").items()}


@pytest.fixture
def hang_pipe(tmp_path):
    os.mkfifo(tmp_path / "hang")
    return tmp_path / "hang"


def test_every_stage_passes(rig, tmp_path):
    status, report = finish(start(tmp_path), tmp_path)
    assert status == 0
    assert results(report) == dict.fromkeys(STAGES, "passed")
    assert report.strip().startswith("**This is a rehearsal on an emulated card. Its times mean nothing.**")
    assert re.search(r"Card: Stand-in GPU, .* Driver 0.0-stand-in, for CUDA 13.0\n.*\n.*numba 0\..*torch 2\.", report)
    stages, training, matmuls = (table(report, corner) for corner in ("Stage", "Workload", "Precision"))
    assert stages["kernels"]["Found"] == f"checks: {len(list(check.checks('cuda')))} passed"
    assert stages["memcheck"]["Found"] == "tests: 2 passed"
    assert (list(training), list(matmuls)) == (list(WORKLOADS), ["full", "tf32", "bf16"])
    assert not any("-" in row.values() for row in (*training.values(), *matmuls.values()))
    assert {path.name for path in tmp_path.iterdir()} == {"report.md", "log.txt"}


def test_the_race_runs_at_another_precision(rig, tmp_path):
    options = "--precision bf16 --workloads mlp --stages train-gpu torch-graphs losses"
    status, report = finish(start(tmp_path, options), tmp_path)
    assert status == 0
    assert set(results(report).values()) == {"passed"}
    assert 'A training step at precision "bf16"' in report


def test_each_fault_shows_and_hides_no_other(rig, tmp_path):
    options = "--workloads tiny --stages kernels demo train-gpu train-cpu losses matmul memcheck synccheck"
    planted = "bad_kernels crashing_demo wrong_loss rounding_matmul memcheck"
    status, report = finish(start(tmp_path, options, PLANTED_FAULTS=planted), tmp_path)
    stages = table(report, "Stage")
    assert status == 1
    assert results(report) == dict.fromkeys(stages, "FAILED") | dict.fromkeys(
        ("train-gpu", "train-cpu", "synccheck"), "passed"
    )
    assert stages["kernels"]["Found"] == "checks: 3 passed, 4 failed"
    assert re.search("Softmax: illegal_.: DeviceError: .*ILLEGAL_ADDRESS", stages["kernels"]["First fault"])
    assert "Softmax: wrong: AssertionError: Case(Softmax(" in report
    assert "Softmax: crashing: its process died (Segmentation fault)" in report
    assert "its process died" in stages["demo"]["First fault"]
    assert "before training: the contenders' losses differ" in stages["losses"]["First fault"]
    assert "full: the product is off by" in stages["matmul"]["First fault"]
    assert "Invalid __global__ write of size 4 bytes at planted_kernel" in stages["memcheck"]["First fault"]
    assert table(report, "Workload")["tiny"]["Faster device"] in ("cpu", "cuda")
    assert re.search(r'faults.py", line \d+ in crash', (tmp_path / "log.txt").read_text())


def test_a_demo_that_learns_nothing_fails(rig, tmp_path):
    status, report = finish(start(tmp_path, "--stages demo", PLANTED_FAULTS="untrained_demo"), tmp_path)
    assert status == 1
    assert "an accuracy of 10.0% is below" in table(report, "Stage")["demo"]["First fault"]


def test_a_hang_is_killed_with_its_children_and_leaves_later_stages_their_time(rig, tmp_path, hang_pipe):
    options = "--minutes 1 --workloads tiny --stages demo train-cpu"
    process = start(tmp_path, options, PLANTED_FAULTS="hanging_demo", HANG_PIPE=hang_pipe)
    assert hang_pipe.read_text() == ""
    status, report = finish(process, tmp_path)
    assert status == 1
    assert results(report) == {"demo": "OUT OF TIME", "train-cpu": "passed"}
    assert re.search(r'faults.py", line \d+ in hang', (tmp_path / "log.txt").read_text())


def test_the_tests_that_killed_shards_had_passed_are_counted(rig, tmp_path):
    process = start(tmp_path, "--minutes 0.7 --stages racecheck", PLANTED_FAULTS="hanging_shards")
    status, report = finish(process, tmp_path)
    assert status == 1
    assert re.fullmatch("tests: 4 passed, [12] out of time", table(report, "Stage")["racecheck"]["Found"])


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_the_report_is_written_after_each_stage_and_printed_after_an_interrupt(rig, tmp_path, hang_pipe, interrupt):
    planted = {"PLANTED_FAULTS": "bare_t4 hanging_demo", "HANG_PIPE": hang_pipe}
    process = start(tmp_path, "--stages kernels demo matmul", **planted)
    with hang_pipe.open() as hang:
        assert results((tmp_path / "report.md").read_text())["kernels"] == "passed"
        process.send_signal(interrupt)
        assert hang.read() == ""
    status, report = finish(process, tmp_path)
    assert status == 1
    assert results(report) == {"kernels": "passed", "demo": "INTERRUPTED", "matmul": "not run"}


def test_what_cannot_run_is_not_passed_and_says_why(rig, tmp_path):
    options = "--workloads tiny --stages kernels train-gpu torch-graphs losses matmul cublas memcheck"
    status, report = finish(start(tmp_path, options, PLANTED_FAULTS="bare_t4"), tmp_path)
    stages = table(report, "Stage")
    assert status == 0
    assert {name: row["Found"] for name, row in stages.items() if row["Result"] == "not run"} == {
        "torch-graphs": "PyTorch is not installed",
        "losses": "fewer than two contenders trained",
        "cublas": "PyTorch is not installed",
        "memcheck": "compute-sanitizer is not on PATH",
    }
    assert stages["kernels"]["Found"] == "checks: 4 passed, 1 not run (the kernel declines every case on this card)"
    assert table(report, "Workload")["tiny"]["Over graphs"] == "-"
    assert list(table(report, "Precision")) == ["full"]
    assert "tf32 and bf16 are not run" in report
    assert "Driver of unknown release" in report


@pytest.mark.parametrize("environment", [{"CUDA_VISIBLE_DEVICES": ""}, {"NUMBA_ENABLE_CUDASIM": "1"}], ids=str)
def test_without_a_card_it_says_so_and_runs_nothing(tmp_path, environment):
    status, report = finish(start(tmp_path, module="benchmarks.card", **environment), tmp_path)
    assert status == 1
    assert report.strip().startswith("**`make card` found no NVIDIA GPU")
    assert "| Stage" not in report
