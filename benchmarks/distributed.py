"""From which size of net and batch a group pays. It starts two ranks, over shared memory and then over TCP.

Under `mpiexec` it measures the ranks that it finds itself among, and so your own network.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import nnjit as nj
from benchmarks import options, race, report
from nnjit.distributed.group import Group
from nnjit.support import launcher

TRANSPORTS = {
    "Shared memory": {},
    "TCP on loopback": {
        "MPIR_CVAR_NOLOCAL": "1",
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
    },
}
LENGTHS = (10**3, 10**4, 10**5, 10**6, 10**7)
WIDTHS, BATCHES = (32, 128, 512, 1024), (32, 256, 1024)
TURN_SECONDS = 0.2
FLOPS = 5e10  # roughly, to choose the number of steps


def all_reduce_milliseconds(length: int, rounds: int) -> float:
    from mpi4py import MPI

    vector, repeats, times = np.zeros(length, np.float32), max(2, min(1000, 10**7 // length)), []
    for _ in range(1 + rounds):
        MPI.COMM_WORLD.Barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, vector)
        times.append(1e3 * (time.perf_counter() - start) / repeats)
    return median(times[1:])


def all_reduce_row(length: int, rounds: int) -> dict[str, str]:
    milliseconds = all_reduce_milliseconds(length, rounds)
    return {
        "Parameters": f"{length:,}",
        "All-reduce, ms": report.figure(milliseconds),
        "GB/s": report.figure(4 * length / milliseconds / 1e6),
    }


def dense_model(width: int, threads: int) -> nj.Model:
    net = nj.Sequential(nj.Linear(width), nj.ReLU(), nj.Linear(width), nj.ReLU(), nj.Linear(10))
    return nj.Model(net, (width,), loss="cross_entropy", device="cpu", threads=threads, seed=0)


def training_row(group: Group, width: int, batch: int, rounds: int) -> dict[str, str]:
    """The other ranks sleep while rank 0 times a single process."""
    parameters = sum(weight.size for weight in dense_model(width, 1).state_dict().values())
    steps = max(10, min(2000, int(TURN_SECONDS * FLOPS / (6 * parameters * batch))))
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((steps * batch, width), np.float32), rng.integers(10, size=steps * batch)

    def epoch(threads: int, rows: int, **settings: object) -> Callable[[], object]:
        model, part = dense_model(width, threads), slice(steps * rows)
        return partial(model.fit, x[part], y[part], batch_size=rows, verbose=False, **settings)

    one, shard, threads, ranks = "1 thread", "1 thread on a shard", f"{group.size} threads", f"{group.size} ranks"
    alone = {one: epoch(1, batch), shard: epoch(1, max(1, batch // group.size)), threads: epoch(group.size, batch)}
    contenders = alone | {ranks: epoch(1, batch, group=group)}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name in race.turns(contenders, 1 + rounds, f"width {width}, batch {batch}"):
        group.barrier()
        start = time.perf_counter()
        if name == ranks or group.rank == 0:
            contenders[name]()
        times[name].append(1e3 * (time.perf_counter() - start) / steps)
    step = {name: median(each[1:]) for name, each in times.items()}  # the first turn compiles
    group.barrier()
    estimate = step.pop(shard) + all_reduce_milliseconds(parameters, rounds)
    return {
        "Parameters": f"{parameters:,}",
        "Batch": f"{batch:,}",
        **{f"{name}, ms": report.figure(milliseconds) for name, milliseconds in step.items()},
        "By the rule, ms": report.figure(estimate),
        "Ranks over 1 thread": f"{step[one] / step[ranks]:.2f}x",
    }


def measure(rounds: int) -> None:
    group = nj.distributed.world()
    all_reduces = [all_reduce_row(length, rounds) for length in LENGTHS]
    steps = [training_row(group, width, batch, rounds) for width in WIDTHS for batch in BATCHES]
    if group.rank == 0:
        print(report.table(all_reduces), report.table(steps), sep="\n\n", end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_rounds(parser, default=5)
    arguments = parser.parse_args()
    if launcher.ranks() > 1:
        measure(arguments.rounds)
        return
    mpiexec = Path(sys.executable).with_name("mpiexec")
    if not mpiexec.exists():
        raise SystemExit('This benchmark needs MPICH: pip install -e ".[mpi]"')
    for title, environment in TRANSPORTS.items():
        print(f"{title}:", end="\n\n", flush=True)
        command = [mpiexec, "-n", "2", sys.executable, "-m", "benchmarks.distributed", *sys.argv[1:]]
        subprocess.run(command, env=os.environ | environment, check=True)


if __name__ == "__main__":
    main()
