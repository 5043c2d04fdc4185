"""Running tasks in other processes, so that a crash, a hang or a spoilt CUDA context ends only the task at fault."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from multiprocessing.connection import wait
from pathlib import Path

from benchmarks.card.outcome import Outcome, Status, Task

CHECKOUT = Path(__file__).parents[2]
EXIT_SECONDS = 2  # the longest wait for a process to end, since one that is stuck in the driver may never


class Worker:
    """A process that leads a group of its own, and the task that it was last given."""

    def __init__(self) -> None:
        self.pipe, far_end = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (`kill` closes it)
        self._bytes_read = 0
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-m", "benchmarks.card.worker", str(far_end.fileno())],
                cwd=CHECKOUT,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # or each worker's NumPy would take every core
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )

    def start(self, name: str, task: Task, seconds: float) -> None:
        self.name, self.seconds, self.deadline = name, seconds, time.monotonic() + seconds
        with contextlib.suppress(ConnectionError):  # `outcome` reports a worker that has died
            self.pipe.send((task, self.deadline))

    def outcome(self) -> Outcome | None:
        """That of the task, unless it is still running and has time left."""
        if self.pipe.poll():
            try:
                return self.pipe.recv()
            except (EOFError, ConnectionError):
                self.wait(EXIT_SECONDS)
                return Outcome(Status.FAILED, f"its process {describe_exit(self._process.returncode)}")
        if time.monotonic() >= self.deadline:
            return Outcome(Status.OUT_OF_TIME, f"killed after {self.seconds:.0f} s")
        return None

    def new_output(self) -> str:
        descriptor = self._output.fileno()
        output = os.pread(descriptor, os.fstat(descriptor).st_size - self._bytes_read, self._bytes_read)
        self._bytes_read += len(output)
        return output.decode(errors="replace")

    def kill(self) -> None:
        """End the process, and all that it has started."""
        if not self.pipe.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self.pipe.close()
            self._output.close()

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)


def describe_exit(status: int | None) -> str:
    if status is None:
        return "stopped answering"
    return f"died ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"


def run(tasks: Mapping[str, Task], lanes: int, deadline: float, record: Callable[[str, Outcome, str], None]) -> None:
    """Run up to `lanes` tasks at a time, and `record` the name, the outcome and the output of each, even after Ctrl-C.

    While others wait, a task gets only half of the time that is left, so one that hangs leaves time for the rest.
    A worker goes on to another task unless its last was at fault: on a card, an illegal access fails all later calls.
    """
    waiting = deque(tasks)
    workers: list[Worker] = []
    idle: list[Worker] = []
    busy: list[Worker] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < lanes:
                if (seconds := deadline - time.monotonic()) <= 0:
                    record(waiting.popleft(), Outcome(Status.OUT_OF_TIME, "no time was left to start it"), "")
                    continue
                if not idle:
                    workers.append(Worker())
                    idle.append(workers[-1])
                others_wait = len(busy) + len(waiting) > lanes
                idle[-1].start(waiting[0], tasks[waiting[0]], seconds / 2 if others_wait else seconds)
                busy.append(idle.pop())
                waiting.popleft()
            soonest = min((worker.deadline for worker in busy), default=0)
            wait([worker.pipe for worker in busy], max(0, soonest - time.monotonic()))
            for worker in list(busy):
                if outcome := worker.outcome():
                    record(worker.name, outcome, worker.new_output())
                    busy.remove(worker)
                    if outcome.status.is_fault:
                        worker.kill()
                    else:
                        idle.append(worker)
    finally:
        unfinished = {worker.name: worker.new_output() for worker in busy} | dict.fromkeys(waiting, "")
        _end(workers)
        for name, output in unfinished.items():
            record(name, Outcome(Status.INTERRUPTED, "interrupted"), output)


def _end(workers: list[Worker]) -> None:
    """None may linger into the next stage, which may be timed."""
    for worker in workers:
        worker.kill()
    patience = time.monotonic() + EXIT_SECONDS
    for worker in workers:
        worker.wait(patience - time.monotonic())
