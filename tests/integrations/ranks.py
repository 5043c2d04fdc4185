"""Running functions, or a script, on real MPI processes."""

import importlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
HANG_SECONDS = 400  # a first run compiles every kernel
# MPICH spins while it waits, and there may be more ranks than cores.
ENVIRONMENT = {
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "64",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT),
}


def start(ranks, *arguments, folder):
    """Python under `mpiexec`, or with None for `ranks` on its own."""
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks)] if ranks else []
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [*launcher, sys.executable, *arguments]
    return subprocess.Popen(command, cwd=folder, env=os.environ | ENVIRONMENT, text=True, **pipes)


def finished(job):
    try:
        stdout, stderr = job.communicate(timeout=HANG_SECONDS)
    except subprocess.TimeoutExpired:
        job.send_signal(signal.SIGTERM)  # which `mpiexec` passes on
        raise AssertionError("The job hung:\n" + "".join(job.communicate())) from None
    return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)


def start_script(ranks, source, folder):
    (folder / "train.py").write_text(textwrap.dedent(source))
    return start(ranks, "train.py", folder=folder)


def run_script(ranks, source, folder):
    return finished(start_script(ranks, source, folder))


def run_on(ranks, scenarios, folder, rig=False):
    """Call each function with the group, on every rank of one job, and fail if one of them raises."""
    names = [f"{scenario.__module__}:{scenario.__name__}" for scenario in scenarios]
    job = finished(start(ranks, "-m", __name__, *["--rig"] * rig, *names, folder=folder))
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.split() == names
    assert not job.stderr, job.stderr


def of_every_rank(thing):
    """Through MPI itself, so that the answer does not rest on what is being tested."""
    from mpi4py import MPI

    return MPI.COMM_WORLD.allgather(thing)


def main(names):
    import nnjit as nj

    if "--rig" in names:
        importlib.import_module("tests.gpu_rig").install()
        names.remove("--rig")
    group = nj.distributed.world()
    for name in names:
        module, function = name.split(":")
        getattr(importlib.import_module(module), function)(group)
        group.barrier()
        if group.rank == 0:
            print(name, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
