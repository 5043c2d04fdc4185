"""The process in which tasks run, one after another. Its argument is the descriptor of its pipe."""

import faulthandler
import sys
import time
import traceback
from multiprocessing.connection import Connection

from benchmarks.card.outcome import Outcome, Status, Task

LAST_WORDS_SECONDS = 1


def serve(pipe: Connection) -> None:
    while True:
        task, deadline = pipe.recv()
        # Just before it is killed, a task that hangs says where.
        faulthandler.dump_traceback_later(max(deadline - time.monotonic() - LAST_WORDS_SECONDS, 1e-3))
        outcome = _attempt(task)
        faulthandler.cancel_dump_traceback_later()
        pipe.send(outcome)


def _attempt(task: Task) -> Outcome:
    try:
        return task()
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return Outcome(Status.FAILED, f"{type(error).__name__}: {str(error).strip()}")


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
