"""Fetching a batch and logging a result. The step is read on the device, so one graph serves every step."""

import numpy as np

from nnjit.backends.cuda import ptx, simulator
from nnjit.backends.cuda.array import IndirectMemory
from nnjit.backends.cuda.kernels.chunks import address_table
from nnjit.backends.cuda.kernels.grid import launch_over, split
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import my_share
from nnjit.backends.cuda.toolkit import SIMULATED, cuda
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat
from nnjit.ops.feed import Record, TakeBatch

array_at = simulator.array_at if SIMULATED else ptx.array_at


def _as_rows(array: Array) -> Array:
    return array.reshape(len(array), -1)


@cuda.jit
def gather_rows(pointer: Array, batches: Array, step: Array, batch: Array) -> None:
    data, width = array_at(pointer[0], pointer[1], batch), batch.shape[1]
    for index in my_share(batch.size):
        row, column = split(index, width)
        batch[row, column] = data[batches[step[0], row] * width + column]


@kernel(TakeBatch, "cuda")
def portable_take_batch(program: CudaProgram, call: Call) -> None:
    """The data is reached through a pointer, so that the graph also serves the next data set."""
    data, batches, step = call.inputs
    is_indirect = isinstance(data.owner, IndirectMemory)
    pointer = data.owner.pointer if is_indirect else address_table(program, np.array([data.address, data.size]), data)
    batch = _as_rows(call.output)
    launch_over(program, gather_rows, batch.size, pointer, batches, flat(step), batch, may_follow=True)


@cuda.jit
def write_row(log: Array, step: Array, value: Array) -> None:
    for column in my_share(value.size):
        log[step[0], column] = value[column]


@kernel(Record, "cuda")
def portable_record(program: CudaProgram, call: Call) -> None:
    log, step, value = call.inputs
    launch_over(program, write_row, value.size, _as_rows(log), flat(step), flat(value), may_follow=True)
