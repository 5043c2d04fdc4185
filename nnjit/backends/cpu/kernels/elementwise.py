"""Formulas over arrays: into a new one, over variables, and over what another kernel has just written."""

from collections.abc import Iterator

import numpy as np

from nnjit.backends import layouts
from nnjit.backends.cpu.kernels.formula import formula_loop, on_scalars
from nnjit.backends.cpu.program import CpuProgram, Launch, streaming
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat, offsets, steps, walk
from nnjit.ops.elementwise import Map, Update
from nnjit.scalar import Formula

CACHE_LINE = 16  # elements; threads do not share one
NANOSECONDS_A_TERM = 0.03


def _cost(formula: Formula, arrays: list[np.ndarray]) -> float:
    return streaming(*arrays) + NANOSECONDS_A_TERM * len(formula.terms) * arrays[-1].size


@kernel(Map, "cpu", layouts=layouts.elementwise, reuses=lambda op: range(op.formula.arity))
def map_formula(program: CpuProgram, call: Call) -> None:
    everything = [*call.inputs, call.output]
    if not call.output.ndim:
        program.launch(*on_scalars(call.op.formula, call.op.dtype, everything, [len(call.inputs)]))
        return
    shape, strides = walk(call.output, everything)
    # An operand of the output's shape counts as a stream even if it has one element, so a batch of 1 is no new kernel.
    uniform = [x.shape != call.output.shape and not own[-1] for x, own in zip(everything, strides, strict=True)]
    loop = formula_loop(call.op.formula, call.op.dtype, tuple(uniform), (len(call.inputs),))
    arrays = [flat(array) for array in everything]
    starts = np.column_stack([offsets(shape[:-1], own[:-1]) for own in strides])
    cost = _cost(call.op.formula, arrays)
    if len(starts) > 1:
        parts = [(starts[rows], shape[-1]) for rows in program.split(len(starts), cost)]
    else:
        inner = np.array([[own[-1] for own in strides]])
        parts = [(part.start * inner, part.stop - part.start) for part in program.split(shape[-1], cost, CACHE_LINE)]
    program.launch_shards([loop.over_rows(*part, arrays)] for part in parts)


def shares(program: CpuProgram, lengths: list[int], nanoseconds: float) -> list[list[tuple[int, slice]]]:
    """Divide several vectors among threads: for each thread, the vectors' positions and its parts of them.

    A long vector is split as the kernels before and after would split it, and the short ones are dealt out.
    """
    shards: list[list[tuple[int, slice]]] = [[] for _ in range(program.shard_count(nanoseconds))]
    loads = [0] * len(shards)
    for position, length in enumerate(lengths):
        parts = program.split(length, nanoseconds * length / max(sum(lengths), 1), CACHE_LINE)
        for index, part in enumerate(parts):
            shard = index if len(parts) == len(shards) else loads.index(min(loads))
            shards[shard].append((position, part))
            loads[shard] += part.stop - part.start
    return shards


@kernel(Update, "cpu", layouts=layouts.in_place)
def update_in_place(program: CpuProgram, call: Call) -> None:
    op = call.op
    scalars, groups = op.split([flat(array) for array in call.inputs])
    positions = range(op.formula.arity)
    targets = positions[-len(op.formula.results) :]
    if len(groups) == 1 and not call.inputs[-1].ndim:
        program.launch(*on_scalars(op.formula, op.dtype, call.inputs, targets))
        return
    loop = formula_loop(op.formula, op.dtype, tuple(n < op.shared for n in positions), tuple(targets))
    cost = sum(_cost(op.formula, group) for group in groups)
    program.launch_shards(
        [loop.over_vectors([*scalars, *(array[part] for array in groups[index])]) for index, part in shard]
        for shard in shares(program, [len(group[0]) for group in groups], cost)
    )


def epilogue(call: Call, part: slice) -> Iterator[Launch]:
    """The launch, if any, that applies `call`'s epilogue to a part of its flat output."""
    if call.epilogue:
        formula, operands = call.epilogue
        loop = formula_loop(formula, call.output.dtype, (False,) * formula.arity, (formula.arity,))
        yield loop.over_vectors([flat(array)[part] for array in (call.output, *operands, call.output)])


def epilogue_of_samples(call: Call, samples: slice) -> Iterator[Launch]:
    sample_size = steps(call.stored[-1])[0]
    return epilogue(call, slice(samples.start * sample_size, samples.stop * sample_size))


def epilogue_of_lines(call: Call, images: slice, lines: slice) -> Iterator[Launch]:
    """For these lines of each of these images, as the output is stored."""
    if not call.epilogue:
        return
    y = call.stored[-1]
    image_size, line_size = y[0].size, y[0, 0].size
    if lines.stop - lines.start == y.shape[1]:
        yield from epilogue(call, slice(images.start * image_size, images.stop * image_size))
        return
    for start in range(images.start * image_size, images.stop * image_size, image_size):
        yield from epilogue(call, slice(start + lines.start * line_size, start + lines.stop * line_size))


def launch_epilogue(program: CpuProgram, call: Call) -> None:
    """Apply it as a stage of its own, for a kernel whose shards do not each write one stretch of the output."""
    if call.epilogue:
        cost = _cost(call.epilogue.formula, [*call.epilogue.operands, call.output])
        program.launch_shards(epilogue(call, part) for part in program.split(call.output.size, cost, CACHE_LINE))
