"""A recurrent layer's steps, forward and backward.

Each thread takes its own sequences through all of their steps, so none ever waits for another. It works on a *group*
of them at a time, with their state in scratch memory. They are in order of falling length, and steps are counted from
where each sequence starts, in either direction. So those that a step involves are always the first of the group.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import lanes
from nnjit.backends.cpu.kernels.cells import add, cell_passes, copy
from nnjit.backends.cpu.kernels.copy import clear
from nnjit.backends.cpu.kernels.dense import tiled_linear
from nnjit.backends.cpu.kernels.few_rows import MOST_ROWS, few_rows_linear
from nnjit.backends.cpu.kernels.gemm_shards import NANOSECONDS_A_VECTOR_STEP
from nnjit.backends.cpu.kernels.panels import TILE_ROWS
from nnjit.backends.cpu.kernels.ragged import launch_clearing, launch_ragged_product, real_length
from nnjit.backends.cpu.kernels.repeated_product import Packed, add_product, packed
from nnjit.backends.cpu.program import CpuProgram, Launch
from nnjit.backends.layouts import OUTPUTS_LAST, ROW_MAJOR, fixed
from nnjit.backends.registry import Call, kernel
from nnjit.ops.cells import CELLS, CellName
from nnjit.ops.dense import Linear
from nnjit.ops.recurrent import Recurrent, RecurrentGradient

GROUP = 6 * TILE_ROWS


class Share(NamedTuple):
    """One thread's sequences, longest first."""

    rows: np.ndarray
    lengths: np.ndarray
    reverse: bool


class Residuals(NamedTuple):
    """Each is (batch, steps, features). A cell that keeps nothing more has `previous` again for `kept`."""

    previous: np.ndarray
    gates: np.ndarray
    kept: np.ndarray


class State(NamedTuple):
    """Each part is (sequences, features). A cell with no `c` has `h` again."""

    h: np.ndarray
    c: np.ndarray


@njit
def sort_by_length(lengths: np.ndarray, slots: np.ndarray, counts: np.ndarray, share: Share) -> None:
    """Put the k-th longest sequence at `slots[k]`, by a counting sort. `counts` has room for each possible length."""
    steps, longer = len(counts) - 1, 0
    for length in range(steps + 1):
        counts[length] = 0
    for row in range(len(lengths)):
        counts[real_length(lengths[row], steps)] += 1
    for length in range(steps, -1, -1):
        counts[length], longer = longer, longer + counts[length]
    for row in range(len(lengths)):
        length = real_length(lengths[row], steps)
        slot = slots[counts[length]]
        share.rows[slot], share.lengths[slot] = row, length
        counts[length] += 1


@njit
def _count_longer(lengths: np.ndarray, step: int) -> int:
    count = 0
    while count < len(lengths) and lengths[count] > step:
        count += 1
    return count


@njit
def _load_state(source: State, rows: np.ndarray, group: State) -> None:
    """A part with a single row serves every sequence."""
    for n in range(len(rows)):
        copy(source.h[min(rows[n], len(source.h) - 1)], group.h[n], source.h.shape[1])
        copy(source.c[min(rows[n], len(source.c) - 1)], group.c[n], source.c.shape[1])


@njit
def _store_state(group: State, rows: np.ndarray, target: State) -> None:
    for n in range(len(rows)):
        copy(group.c[n], target.c[rows[n]], target.c.shape[1])  # first, since the target's `c` may be its `h`
        copy(group.h[n], target.h[rows[n]], target.h.shape[1])


@functools.cache
def _forward_kernel(name: CellName, dtype: np.dtype) -> Any:
    cell = cell_passes(name, dtype)[0]

    @njit
    def recur(
        share: Share,
        weight: Packed,
        bias: np.ndarray,
        first: State,
        y: np.ndarray,
        last: State,
        residuals: Residuals,
        group: State,
        products: np.ndarray,
        starts: np.ndarray,
    ) -> None:
        """`residuals.gates` comes with the input's products. `starts` has those of the rows of `h` and `products`."""
        previous, gates, kept = residuals
        for start in range(0, len(share.rows), GROUP):
            rows, lengths = share.rows[start : start + GROUP], share.lengths[start : start + GROUP]
            _load_state(first, rows, group)
            for step in range(lengths[0]):
                count = _count_longer(lengths, step)
                for n in range(count):
                    copy(bias, products[n], len(bias))
                add_product(group.h, starts[0, :count], weight, products, starts[1, :count], step)
                for n in range(count):
                    at, h = (rows[n], lengths[n] - 1 - step if share.reverse else step), group.h[n]
                    copy(h, previous[at], len(h))
                    cell(gates[at], products[n], h, group.c[n], kept[at])
                    copy(h, y[at], len(h))
            _store_state(group, rows, last)

    return recur


@functools.cache
def _backward_kernel(name: CellName, dtype: np.dtype) -> Any:
    cell, count_of_products = cell_passes(name, dtype)[1], CELLS[name].products

    @njit
    def recur_backward(
        share: Share,
        weight: Packed,
        dy: np.ndarray,
        dlast: State,
        residuals: Residuals,
        dproducts: tuple[np.ndarray, np.ndarray],
        totals: tuple[np.ndarray, np.ndarray],
        dfirst: State,
        group: State,
        starts: np.ndarray,
    ) -> None:
        """`starts` has room for those of a step's rows of `dhidden`, and then those of the rows of `group.h`."""
        (previous, gates, kept), (dinput, dhidden) = residuals, dproducts
        for start in range(0, len(share.rows), GROUP):
            rows, lengths = share.rows[start : start + GROUP], share.lengths[start : start + GROUP]
            _load_state(dlast, rows, group)
            for n in range(len(rows)):
                clear(totals[0][rows[n]]), clear(totals[1][rows[n]])
            for step in range(lengths[0] - 1, -1, -1):
                count = _count_longer(lengths, step)
                for n in range(count):
                    at = rows[n], lengths[n] - 1 - step if share.reverse else step
                    cell(group.h[n], group.c[n], dy[at], previous[at], gates[at], kept[at], dinput[at], dhidden[at])
                    for which in range(count_of_products):
                        add(dproducts[which][at], totals[which][at[0]], weight.depth)
                    starts[0, n] = (at[0] * dy.shape[1] + at[1]) * weight.depth
                    starts[1, n] = n * weight.width
                add_product(dhidden, starts[0, :count], weight, group.h, starts[1, :count], step)
            _store_state(group, rows, dfirst)

    return recur_backward


def _launch_shares(
    program: CpuProgram,
    call: Call,
    weight: Packed,
    y: np.ndarray,
    lengths: np.ndarray | None,
    launch: Callable[[Share], Launch],
) -> None:
    """Deal the sequences of a batch like `y` out to the threads, and record the `launch` of each share."""
    (batch, steps), reverse = y.shape[:2], call.op.reverse
    cost = NANOSECONDS_A_VECTOR_STEP * batch * steps * weight.depth * weight.width / lanes(y.dtype)
    parts = program.split(batch, cost)
    if lengths is None:
        whole = Share(np.arange(batch), np.full(batch, steps), reverse)
    else:
        # Dealt back and forth in order of length, so that every thread gets about as many steps.
        threads = np.resize([*range(len(parts)), *range(len(parts))[::-1]], batch)
        ends = np.bincount(threads).cumsum().tolist()
        parts, slots = list(map(slice, [0, *ends], ends)), threads.argsort(kind="stable").argsort()
        whole = Share(program.scratch((batch,), np.int64), program.scratch((batch,), np.int64), reverse)
        program.launch(sort_by_length, lengths, slots, program.scratch((steps + 1,), np.int64), whole)
    program.launch_shards([launch(Share(whole.rows[part], whole.lengths[part], reverse))] for part in parts)


def _state(parts: Sequence[np.ndarray]) -> State:
    return State(parts[0], parts[-1])


def _residuals(previous: np.ndarray, gates: np.ndarray, kept: np.ndarray | None = None) -> Residuals:
    return Residuals(previous, gates, previous if kept is None else kept)


@kernel(Recurrent, "cpu", layouts=fixed(ROW_MAJOR, OUTPUTS_LAST, OUTPUTS_LAST))
def recurrent_by_rows(program: CpuProgram, call: Call) -> None:
    op: Recurrent = call.op
    x, weight_ih, weight_hh, bias_ih, bias_hh, first, lengths = op.split(call.inputs)
    (y, *last), saved = call.outputs[: -op.residual_count], call.outputs[-op.residual_count :]
    residuals, (batch, steps, hidden) = _residuals(*saved), y.shape
    if lengths is None:
        linear = Call(Linear(), [x, weight_ih, bias_ih], [residuals.gates], [(0, 1, 2), OUTPUTS_LAST, (0,), (0, 1, 2)])
        (few_rows_linear if batch * steps <= MOST_ROWS else tiled_linear)(program, linear)
    else:
        launch_clearing(program, lengths, y, *saved)
        launch_ragged_product(program, x, weight_ih.T, bias_ih, lengths, residuals.gates)
    weight, recur = packed(program, weight_hh.T, steps), _forward_kernel(op.cell, x.dtype)
    starts = np.outer([hidden, weight.width], np.arange(GROUP))

    def launch(share: Share) -> Launch:
        size = min(GROUP, len(share.rows))
        group, products = program.scratch((2, size, hidden), x.dtype), program.scratch((size, weight.width), x.dtype)
        return recur, share, weight, bias_hh, _state(first), y, _state(last), residuals, State(*group), products, starts

    _launch_shares(program, call, weight, y, lengths, launch)


@kernel(RecurrentGradient, "cpu")
def recurrent_gradient_by_rows(program: CpuProgram, call: Call) -> None:
    op: RecurrentGradient = call.op
    weight_hh, dy, dlast, saved, lengths = op.split(call.inputs)
    dproducts, totals, dfirst = op.split_outputs(call.outputs)
    if lengths is not None:
        launch_clearing(program, lengths, *dproducts)
    weight, recur = packed(program, weight_hh, dy.shape[1]), _backward_kernel(op.cell, dy.dtype)
    arrays = (
        dy,
        _state(dlast),
        _residuals(*saved),
        (dproducts[0], dproducts[-1]),
        (totals[0], totals[-1]),
        _state(dfirst),
    )

    def launch(share: Share) -> Launch:
        group = program.scratch((2, min(GROUP, len(share.rows)), weight.width), dy.dtype)
        return recur, share, weight, *arrays, State(*group), program.scratch((2, GROUP), np.int64)

    _launch_shares(program, call, weight, dy, lengths, launch)
