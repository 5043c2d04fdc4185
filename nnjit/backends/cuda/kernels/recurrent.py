"""A recurrent layer as one launch for all steps. Each block has a sequence of its own, and waits for no other.

Arrays of gates are seen as (batch, steps, gates, hidden). The state lives in the array of the last state.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy import uint32

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.device import CudaDevice
from nnjit.backends.cuda.kernels.cells import GRADIENTS, STEPS
from nnjit.backends.cuda.kernels.grid import ceil_divide, split
from nnjit.backends.cuda.kernels.team import WARP, needs_whole_gpu
from nnjit.backends.cuda.kernels.vectors import ACCESSES, lanes_for
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import device_function
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array, Settings
from nnjit.backends.layouts import OUTPUTS_LAST, ROW_MAJOR, fixed, natural
from nnjit.backends.registry import Call, kernel, lower_part
from nnjit.graph import Spec
from nnjit.ops.cells import CELLS, CellName
from nnjit.ops.dense import Linear
from nnjit.ops.recurrent import Recurrent, RecurrentGradient
from nnjit.ops.reduce import Reduce

MOST_WEIGHTS = 2**20  # every block reads them all at each step, so past this a product for each step is faster
MOST_READS = 2**27  # and so it is past this many for the whole batch
WIDEST = 2048  # what the first leaves for all the gates together
MOST_THREADS = 512  # which leaves each 128 registers
SHORTEST_SLICE = 16  # terms for a thread


class Course(NamedTuple):
    """Which steps each sequence has, and how its product with the weight is shared out."""

    lengths: Array  # or empty, if there is no padding
    reverse: bool
    slices: int  # of the product's depth


@device_function
def _real_steps(course: Course, steps: int) -> int:
    length = course.lengths[cuda.blockIdx.x] if course.lengths.size else steps
    return length if 0 <= length <= steps else steps


@device_function
def _mine(count: int) -> range:
    return range(cuda.threadIdx.x, count, cuda.blockDim.x)


@device_function
def _clear(padding: Array) -> None:
    for index in _mine(padding.size):
        padding.flat[index] = 0


@functools.cache
def _multiplying(lanes: int) -> Callable[[Array, Array, int, Array], None]:
    load, store = ACCESSES[lanes]

    @device_function
    def multiply(state: Array, matrix: Array, slices: int, partial_sums: Array) -> None:
        """Leave `state @ matrix` in `partial_sums`, for `_total` to read. The whole block must call it."""
        depth, columns = uint32(matrix.shape[0]), uint32(matrix.shape[1])
        run, totals = split(depth + slices - 1, slices)[0], cuda.local.array(lanes, matrix.dtype)
        cuda.syncthreads()
        for task in _mine(slices * columns // lanes):
            slice_, column = split(task * lanes, columns)
            weights = ptx.onward(matrix, column)
            for lane in range(lanes):
                totals[lane] = 0
            term, end = uint32(slice_ * run), uint32(min((slice_ + 1) * run, depth))
            while term < end:
                factors = load(weights, uint32(term * columns))
                for lane in range(lanes):
                    totals[lane] += state[term] * factors[lane]
                term = uint32(term + 1)
            store(partial_sums, task * lanes, totals)
        cuda.syncthreads()

    return multiply


@device_function
def _total(partial_sums: Array, slices: int, columns: int, column: int) -> Any:
    total = partial_sums[column]
    for slice_ in range(1, slices):
        total += partial_sums[slice_ * columns + column]
    return total


@functools.cache
def _forward_kernel(name: CellName, lanes: int) -> Kernel:
    multiply = _multiplying(lanes)
    step, count, has_c, keeps = STEPS[name], CELLS[name].gates, CELLS[name].states > 1, CELLS[name].keeps

    @cuda.jit(launch_bounds=(MOST_THREADS, 1))
    def recur(
        course: Course, weight: Array, bias: Array, first: tuple, y: Array, last: tuple, residuals: tuple
    ) -> None:
        h, partial_sums = cuda.shared.array(WIDEST, y.dtype), cuda.shared.array(WIDEST, y.dtype, alignment=16)
        from_hidden = cuda.local.array(count, y.dtype)
        row, (hidden, width), length = cuda.blockIdx.x, weight.shape, _real_steps(course, y.shape[1])
        before, gates, kept, c = residuals[0][row], residuals[1][row], residuals[-1][row], last[-1][row]
        for unit in _mine(hidden):
            h[unit] = first[0][min(row, len(first[0]) - 1), unit]
            c[unit] = first[-1][min(row, len(first[-1]) - 1), unit]
        for taken in range(length):
            t = length - 1 - taken if course.reverse else taken
            multiply(h, weight, course.slices, partial_sums)
            for unit in _mine(hidden):
                for gate in range(count):
                    column = gate * hidden + unit
                    from_hidden[gate] = _total(partial_sums, course.slices, width, column) + bias[column]
                new_h, new_c, to_keep = step(gates[t, :, unit], from_hidden, h[unit], c[unit])
                before[t, 0, unit] = h[unit]
                y[row, t, unit] = h[unit] = new_h
                if has_c:
                    c[unit] = new_c
                if keeps:
                    kept[t, 0, unit] = to_keep
        for unit in _mine(hidden):
            last[0][row, unit] = h[unit]
        _clear(y[row, length:])
        for residual in residuals:
            _clear(residual[row, length:])

    return recur


@functools.cache
def _backward_kernel(name: CellName, lanes: int) -> Kernel:
    multiply = _multiplying(lanes)
    gradient, count, has_c = GRADIENTS[name], CELLS[name].gates, CELLS[name].states > 1

    @cuda.jit(launch_bounds=(MOST_THREADS, 1))
    def recur_back(
        course: Course, weight: Array, dy: Array, dlast: tuple, residuals: tuple, dproducts: tuple, dfirst: tuple
    ) -> None:
        dgates, partial_sums = cuda.shared.array(WIDEST, dy.dtype), cuda.shared.array(WIDEST, dy.dtype, alignment=16)
        dhidden = cuda.local.array(count, dy.dtype)
        row, hidden, length = cuda.blockIdx.x, weight.shape[1], _real_steps(course, dy.shape[1])
        before, gates, kept = residuals[0][row], residuals[1][row], residuals[-1][row]
        dh, dc = dfirst[0][row], dfirst[-1][row]
        for unit in _mine(hidden):
            dh[unit], dc[unit] = dlast[0][row, unit], dlast[-1][row, unit]
        for taken in range(length):
            t = taken if course.reverse else length - 1 - taken
            for unit in _mine(hidden):
                residual = before[t, 0, unit], gates[t, :, unit], kept[t, 0, unit]
                dinput = dproducts[0][row, t, :, unit]
                old_dh, old_dc = gradient(dh[unit] + dy[row, t, unit], dc[unit], *residual, dinput, dhidden)
                dh[unit] = old_dh
                if has_c:
                    dc[unit] = old_dc
                for gate in range(count):
                    dproducts[-1][row, t, gate, unit] = dgates[gate * hidden + unit] = dhidden[gate]
            multiply(dgates, weight, course.slices, partial_sums)
            for unit in _mine(hidden):
                dh[unit] += _total(partial_sums, course.slices, hidden, unit)
        for each in dproducts:
            _clear(each[row, length:])

    return recur_back


def _declines(
    op: Recurrent | RecurrentGradient, specs: Sequence[Spec], device: CudaDevice, settings: Settings
) -> str | None:
    weight = op.split(specs).weight_hh
    batch = specs[isinstance(op, RecurrentGradient)].shape[0]
    if weight.size > MOST_WEIGHTS or batch * weight.size > MOST_READS:
        return f"a recurrent weight of {weight.shape} is too large for each of {batch} sequences to read alone"
    return needs_whole_gpu(op, specs, device, settings)


def _launch(
    program: CudaProgram, call: Call, kernel_for: Callable[[CellName, int], Kernel], matrix: Array, *args: Any
) -> None:
    """Launch `kernel(course, matrix, *args)`, where each step multiplies a vector by `matrix`."""
    (depth, columns), lengths = matrix.shape, call.op.split(call.inputs).lengths
    lanes = lanes_for(program, matrix)
    slices = max(1, min(MOST_THREADS * lanes // columns, depth // SHORTEST_SLICE))
    course = Course(program.scratch((0,), "int64") if lengths is None else lengths, call.op.reverse, slices)
    threads = min(ceil_divide(slices * columns // lanes, WARP) * WARP, MOST_THREADS)
    program.launch(kernel_for(call.op.cell, lanes), len(call.outputs[0]), threads, course, matrix, *args)


def _by_gate(arrays: Sequence[Array], hidden: int) -> tuple[Array, ...]:
    return tuple(array.reshape(*array.shape[:2], -1, hidden) for array in arrays)


@kernel(Recurrent, "cuda", layouts=fixed(ROW_MAJOR, OUTPUTS_LAST, OUTPUTS_LAST), declines=_declines, tuned=True)
def recurrent_by_block(program: CudaProgram, call: Call) -> None:
    x, weight_ih, weight_hh, bias_ih, bias_hh, first, _ = call.op.split(call.inputs)
    y, last, residuals = call.outputs[0], call.outputs[1 : 1 + len(first)], call.outputs[1 + len(first) :]
    lower_part(
        program, Call(Linear(), [x, weight_ih, bias_ih], [residuals[1]], [natural(3), OUTPUTS_LAST, (0,), natural(3)])
    )
    arrays = bias_hh, tuple(first), y, tuple(last), _by_gate(residuals, y.shape[2])
    _launch(program, call, _forward_kernel, weight_hh.T, *arrays)


@kernel(RecurrentGradient, "cuda", declines=_declines, tuned=True)
def recurrent_gradient_by_block(program: CudaProgram, call: Call) -> None:
    weight_hh, dy, dlast, residuals, _ = call.op.split(call.inputs)
    (dproducts, totals, dfirst), hidden = call.op.split_outputs(call.outputs), dy.shape[2]
    arrays = dy, tuple(dlast), _by_gate(residuals, hidden), _by_gate(dproducts, hidden), tuple(dfirst)
    _launch(program, call, _backward_kernel, weight_hh, *arrays)
    for terms, total in zip(dproducts, totals, strict=True):
        lower_part(program, Call(Reduce("sum", (1,)), [terms], [total], [natural(3), natural(2)]))
