"""A shard of the tests under one of compute-sanitizer's tools."""

import importlib.util
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.card.outcome import Outcome, Status
from benchmarks.card.pool import describe_exit

PREFIX = "[sanitizer]"  # its own, a row of equals signs, is also pytest's
NO_FINDINGS = re.compile(r"(ERROR|RACECHECK) SUMMARY: 0 ")
FIRST_PORT, PORTS_EACH = 49152, 16
MEMCHECK_FLAGS = (
    *("--report-api-errors", "no"),  # nnjit checks each call itself, and expects some to fail
    *("--padding", "256"),  # or an overrun could land in the next allocation
)


def sanitize(tool: str, tests: Sequence[str], has_tensor_cores: bool, shard: int, shards: int) -> Outcome:
    if not shutil.which("compute-sanitizer"):
        return Outcome(Status.NOT_RUN, "compute-sanitizer is not on PATH")
    if missing := [package for package in ("pytest", "hypothesis") if not importlib.util.find_spec(package)]:
        return Outcome(Status.NOT_RUN, f"the tests need {' and '.join(missing)}")
    command = [*sanitizer_command(tool, shard), *pytest_command(tests, has_tensor_cores, shard, shards)]
    print(*command)
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as process:
        for line in process.stdout or ():
            print(line, end="")  # as it comes, so that the log has it even if time runs out
            lines.append(line)
    return judge("".join(lines), process.returncode)


def sanitizer_command(tool: str, shard: int) -> list[str]:
    return [
        "compute-sanitizer",
        *("--tool", tool),
        *("--error-exitcode", "1"),
        *("--target-processes", "all"),  # the interpreter may be behind a launcher
        *("--launch-timeout", "0"),  # on a busy host Python can take long to reach CUDA
        *("--port", str(FIRST_PORT + PORTS_EACH * shard)),
        *("--prefix", PREFIX),
        *("--print-limit", "20"),
        *("--show-backtrace", "device"),  # the host's shows only the interpreter's C
        *(MEMCHECK_FLAGS if tool == "memcheck" else ()),
    ]


def pytest_command(tests: Sequence[str], has_tensor_cores: bool, shard: int, shards: int) -> list[str]:
    return [
        *(sys.executable, "-u", "-m", "pytest", "--gpu", "-v", "--tb=short", "--color=no", "-p", "no:cacheprovider"),
        *("-p", "benchmarks.card.tasks.shard", "--shard", str(shard), str(shards)),
        *("-m", "not full", "--hypothesis-profile", "sanitized"),
        *(() if has_tensor_cores else ("-k", "not tf32 and not bf16")),
        *tests,
    ]


def judge(output: str, status: int) -> Outcome:
    """To pass, the sanitizer must say that it found nothing, and pytest that tests passed."""
    said = _said(output)
    if any("Device not supported" in line for line in said):
        return Outcome(Status.NOT_RUN, "compute-sanitizer does not support this device")
    is_clean = any(map(NO_FINDINGS.match, said))
    if said and not is_clean:
        return Outcome(Status.FAILED, " ".join(said[:2]))  # what happened, and in which kernel
    if failure := re.search(r"^(?:FAILED|ERROR):? (.*)", output, re.MULTILINE):
        return Outcome(Status.FAILED, failure[1])
    if status or not is_clean:
        return Outcome(
            Status.FAILED, said[0] if said else f"compute-sanitizer {describe_exit(status)}, with no summary"
        )
    if passed := re.search(r"\b(\d+) passed", output):
        return Outcome(Status.PASSED, passed[0], count=int(passed[1]))
    return Outcome(Status.NOT_RUN, "pytest skipped every test of a shard")


def judge_killed(outcome: Outcome, output: str) -> Outcome:
    """What a shard had found when it was killed. It has no summary, but pytest gives each test's result as it ends."""
    if findings := [line for line in _said(output) if not NO_FINDINGS.match(line)]:
        return Outcome(Status.FAILED, " ".join(findings[:2]))
    if failure := re.search(r"^(\S+::.*) (?:FAILED|ERROR)\b", output, re.MULTILINE):
        return Outcome(Status.FAILED, failure[1])
    return replace(outcome, count=len(re.findall(r"^\S+::.* PASSED\b", output, re.MULTILINE)))


def _said(output: str) -> list[str]:
    """The sanitizer's lines, less its banner. The prefix also stands in the command, which is printed first."""
    return re.findall(rf"(?<!--prefix ){re.escape(PREFIX)} +(?!COMPUTE-SANITIZER)(\S.*)", output)
