"""Fetching a batch, and logging a result."""

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import prefetch
from nnjit.backends.cpu.program import CpuProgram, streaming
from nnjit.backends.registry import Call, kernel
from nnjit.ops.feed import Record, TakeBatch


@njit
def take_rows(data: np.ndarray, batches: np.ndarray, step: np.ndarray, first: int, batch: np.ndarray) -> None:
    """Copy this step's rows into `batch`, and prefetch the next step's: shuffled rows are in no cache."""
    rows, next_rows = batches[step[0], first:], batches[min(step[0] + 1, len(batches) - 1), first:]
    for row in range(len(batch)):
        prefetch(data, next_rows[row] * data.shape[1])
        source, target = data[np.uint64(rows[row])], batch[row]
        for i in range(len(target)):
            target[i] = source[i]


@njit
def put_row(log: np.ndarray, step: np.ndarray, value: np.ndarray) -> None:
    for i in range(len(value)):
        log[step[0], i] = value[i]


@kernel(TakeBatch, "cpu")
def take_batch(program: CpuProgram, call: Call) -> None:
    data, batches, step = call.inputs
    data, batch = data.reshape(len(data), -1), call.output.reshape(len(call.output), -1)
    program.launch_shards(
        [(take_rows, data, batches, step.reshape(1), rows.start, batch[rows])]
        for rows in program.split(len(batch), streaming(batch, batch))
    )


@kernel(Record, "cpu")
def record(program: CpuProgram, call: Call) -> None:
    log, step, value = call.inputs
    program.launch(put_row, log.reshape(len(log), -1), step.reshape(1), value.reshape(-1))
