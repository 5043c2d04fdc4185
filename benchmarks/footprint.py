"""What a new process costs: the time to its first training step, with a warm and an empty cache, and its memory."""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median

from benchmarks import contenders, options, race, report
from benchmarks.contenders import COMPILED, NNJIT, PYTORCH
from benchmarks.workloads import WORKLOADS

MODULES = contenders.PLAIN | {COMPILED: "benchmarks.contenders.torch_compiled_net"}
# PyTorch keeps its precompiled headers in the temporary folder, whatever its cache is.
CACHE_VARIABLES = ("NNJIT_CACHE_DIR", "NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")


def run(contender: str, workload: str, steps: int, threads: int, **environment: str) -> tuple[float, int]:
    """The seconds from launching a process to the end of its last step, and its peak memory in bytes."""
    command = [sys.executable, "-m", "benchmarks.one_epoch", MODULES[contender], workload, str(steps), str(threads)]
    environment = {"PYTHONDONTWRITEBYTECODE": ""} | environment  # pip compiles what it installs, but not a checkout
    start = time.perf_counter()
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        line = process.stdout.readline()
        seconds = time.perf_counter() - start
    if process.returncode:
        raise SystemExit(f"{contender} failed to train {workload}.")
    return seconds, int(line)


def warm_seconds(contender: str, workload: str, threads: int) -> float:
    return run(contender, workload, 1, threads)[0]


def cold_seconds(contender: str, workload: str, threads: int) -> float:
    with tempfile.TemporaryDirectory() as empty:
        return run(contender, workload, 1, threads, **dict.fromkeys(CACHE_VARIABLES, empty))[0]


def peak_megabytes(contender: str, workload: str, threads: int) -> float:
    return run(contender, workload, WORKLOADS[workload].steps, threads)[1] / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_threads(parser)
    options.add_rounds(parser, default=3)
    parser.add_argument(
        "--cold-rounds",
        type=int,
        default=1,
        help="those of torch.compile, or 0 for no empty cache; default: %(default)s",
    )
    arguments = parser.parse_args()
    options.require("torch")
    print(report.machine(), end="\n\n", flush=True)

    def row(title: str, measure: Callable[[str, str, int], float], workload: str, peer: str) -> dict[str, str]:
        if measure is not cold_seconds:
            measure(NNJIT, workload, arguments.threads)  # Fills the cache.
        values: dict[str, list[float]] = {NNJIT: [], peer: []}
        for name in race.turns(values, arguments.cold_rounds if peer == COMPILED else arguments.rounds, title):
            values[name].append(measure(name, workload, arguments.threads))
        ratio = median(values[NNJIT]) / median(values[peer])
        return {
            "Measure": title,
            "Workload": workload,
            NNJIT: report.median_and_range(values[NNJIT]),
            "Peer": f"{report.median_and_range(values[peer])}, {peer}",
            "nnjit over peer": f"{ratio:.2f}",
        }

    rows = [row("First step, warm cache, s", warm_seconds, name, PYTORCH) for name in ("mlp", "lenet")]
    if arguments.cold_rounds > 0:
        pairs = itertools.product((PYTORCH, COMPILED), ("mlp", "lenet"))
        rows += [row("First step, empty cache, s", cold_seconds, name, peer) for peer, name in pairs]
    rows.append(row("Peak memory, MB", peak_megabytes, "cnn", PYTORCH))
    print(report.table(rows))
    print(f"\nMedians (and ranges) with threads={arguments.threads}. Times run from the launch of Python.\n")


if __name__ == "__main__":
    main()
