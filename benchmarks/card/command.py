"""Check, train, sanitize and race nnjit on an NVIDIA GPU, within a time limit, and write a report in Markdown."""

import argparse
import contextlib
import dataclasses
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TextIO

from benchmarks import race
from benchmarks.card import markdown, pool
from benchmarks.card.outcome import Outcome, StageResult, Status, Task
from benchmarks.card.sizes import Sizes
from benchmarks.card.stages import STAGES, Run
from benchmarks.card.tasks import sanitizer
from benchmarks.card.tasks.probe import find_card
from nnjit.compiler.settings import usable_cores
from nnjit.support.files import write_atomically

MINUTES, CORE_MINUTES = 8, 48  # the default limit is the longer of these
MARGIN_SECONDS = 10  # for starting, and for ending the last processes. It takes at most a tenth of the limit.
PROBE_SHARE = 0.25
INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(arguments: Sequence[str] | None = None, sizes: Sizes = Sizes()) -> int:  # noqa: B008 (it is frozen)
    """The exit status is 1 if there is no card, or if any stage fails, runs out of time or is interrupted."""
    options = _parser(sizes).parse_args(arguments)
    limit = 60 * options.minutes
    end = time.monotonic() + limit - min(MARGIN_SECONDS, limit / 10)
    for number in INTERRUPTS:
        signal.signal(number, _interrupt)
    options.out.mkdir(parents=True, exist_ok=True)
    report = options.out / "report.md"
    report.unlink(missing_ok=True)
    with (options.out / "log.txt").open("w", buffering=1, encoding="utf-8") as log:
        has_passed = _run(options, sizes, end, report, log)
    print(f"\n{report.read_text(encoding='utf-8')}")
    print(f"This is {report}, and all that the stages printed is in {log.name}.", file=sys.stderr)
    return 0 if has_passed else 1


def _parser(sizes: Sizes) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card", description=__doc__)
    workloads = [workload.name for workload in sizes.workloads]
    minutes = max(MINUTES, CORE_MINUTES / usable_cores())
    parser.add_argument("--out", type=Path, default=Path("build/card"), help="a folder; default: %(default)s")
    parser.add_argument("--minutes", type=_minutes, default=minutes, help="the time limit; default: %(default).3g")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, metavar="STAGE", help="of %(choices)s")
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads, help="default: all")
    parser.add_argument("--precision", choices=race.LOSS_TOLERANCE, default="full", help="of training; default: full")
    return parser


def _minutes(text: str) -> float:
    if not 0 < float(text) <= 24 * 60:
        raise argparse.ArgumentTypeError(f"expected more than 0 and at most a day, got {text}")
    return float(text)


def _interrupt(*_: object) -> None:
    """Only the first signal counts. A second must not cut short the killing of workers, or the report."""
    for number in INTERRUPTS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _run(options: argparse.Namespace, sizes: Sizes, end: float, report: Path, log: TextIO) -> bool:
    probe, start = StageResult(), time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):
        _run_stage("probe", {"card": find_card}, 1, start + PROBE_SHARE * (end - start), probe, log)
    if probe.status is not Status.PASSED:
        write_atomically(report, markdown.without_card(probe.outcomes["card"]).encode())
        return False

    workloads = tuple(workload for workload in sizes.workloads if workload.name in options.workloads)
    results = {name: StageResult() for name in STAGES if name in options.stages}
    run = Run(probe.values["card"], dataclasses.replace(sizes, workloads=workloads), options.precision, results)
    start = time.monotonic()
    try:
        for name in results:
            write_atomically(report, markdown.with_card(run).encode())
            stage, deadline = STAGES[name], deadline_of(name, list(results), start, time.monotonic(), end)
            _run_stage(name, stage.tasks(run), run.lanes if stage.is_parallel else 1, deadline, results[name], log)
    except KeyboardInterrupt:
        return False
    finally:
        write_atomically(report, markdown.with_card(run).encode())
    return not any(result.status.is_fault for result in results.values())


def deadline_of(name: str, stages: Sequence[str], start: float, now: float, end: float) -> float:
    """A stage may use the time that earlier ones have saved, but never the shares of later ones.

    Any of the sanitizer's tools could use up all that was saved, so they divide what is left.
    """
    shares, place = [STAGES[stage].share for stage in stages], stages.index(name)
    if STAGES[name].is_sanitizer:
        return now + (end - now) * shares[place] / sum(shares[place:])
    return start + (end - start) * sum(shares[: place + 1]) / sum(shares)


def _run_stage(
    name: str, tasks: Mapping[str, Task], lanes: int, deadline: float, result: StageResult, log: TextIO
) -> None:
    def record(task: str, outcome: Outcome, output: str) -> None:
        if outcome.status in (Status.OUT_OF_TIME, Status.INTERRUPTED) and name in STAGES and STAGES[name].is_sanitizer:
            outcome = sanitizer.judge_killed(outcome, output)
        result.outcomes[task] = outcome
        log.write(f"##### {name}, {task}: {outcome.status}. {outcome.text}\n{output}\n")

    start = time.monotonic()
    print(f"{name}, with up to {max(0, deadline - start):.0f} s: ", end="", file=sys.stderr, flush=True)
    try:
        pool.run(tasks, lanes, deadline, record)
    finally:
        result.seconds = time.monotonic() - start
    print(f"{result.status} in {result.seconds:.0f} s", file=sys.stderr)
