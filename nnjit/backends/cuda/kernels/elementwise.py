"""Kernels generated from a formula. Shapes, strides and constants are arguments, so they compile nothing."""

from collections.abc import Sequence

import numpy as np

from nnjit.backends import layouts
from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.kernels.chunks import chunk_table
from nnjit.backends.cuda.kernels.grid import launch_over, split
from nnjit.backends.cuda.kernels.scalar import code_of, constants, generated, numbered
from nnjit.backends.cuda.kernels.team import needs_whole_gpu
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS, my_share
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, Epilogue, kernel
from nnjit.backends.strides import flat, walk
from nnjit.ops.elementwise import Map, Update
from nnjit.scalar import Formula
from nnjit.scalar.emit import Code


def apply_formula(
    program: CudaProgram, formula: Formula, dtype: np.dtype, operands: Sequence[Array], outputs: Sequence[Array]
) -> None:
    """outputs = formula(*operands), with broadcasting. The outputs lie alike, and may be among the operands."""
    code = code_of(formula)
    shape, strides = walk(outputs[0], operands)
    # A row for each loop, outermost first: its length, then each operand's step.
    loops = np.array([shape, *strides], np.int64).T
    launch_over(
        program,
        generated(_strided_source(code, len(operands)), dtype, my_share=my_share, split=split, uint64=np.uint64),
        outputs[0].size,
        program.constant(loops[:0:-1]),
        *loops[0, 1:],
        *map(flat, (*operands, *outputs)),
        *constants(code, dtype),
        may_follow=outputs[0].ndim <= 1,
    )


def apply_epilogue(program: CudaProgram, epilogue: Epilogue, output: Array) -> None:
    """In a launch of its own, for a kernel that does not apply it."""
    data = flat(output)
    apply_formula(program, epilogue.formula, data.dtype, [data, *map(flat, epilogue.operands)], [data])


def _strided_source(code: Code, arity: int) -> str:
    """Arrays that lie alike have no inner loops, so they cost no division and no look at the table.

    An unsigned index spares the test for one that counts from the end.
    """
    operands = range(arity)
    parameters = [
        *numbered("outer_step{}", operands),
        *numbered("operand{}", operands),
        *numbered("output{}", range(len(code.results))),
        *numbered("c{}", range(len(code.constants))),
    ]
    lines = [
        f"def map_elements(inner_loops, {', '.join(parameters)}):",
        "    for index in my_share(output0.size):",
        "        outer = index",
        *(f"        at{n} = 0" for n in operands),
        "        for loop in range(inner_loops.shape[0]):",
        "            if outer == 0: break",  # keeps the loop from being unrolled, which would cost registers
        "            outer, position = split(outer, inner_loops[loop, 0])",
        *(f"            at{n} += position * inner_loops[loop, {n + 1}]" for n in operands),
        *(f"        x{n} = number(operand{n}[uint64(at{n} + outer * outer_step{n})])" for n in operands),
        *(f"        {line}" for line in code.lines),
        *(f"        output{n}[uint64(index)] = {result}" for n, result in enumerate(code.results)),
    ]
    return "\n".join(lines)


@kernel(Map, "cuda", layouts=layouts.elementwise)
def portable_map(program: CudaProgram, call: Call) -> None:
    apply_formula(program, call.op.formula, call.op.dtype, call.inputs, call.outputs)


@kernel(Update, "cuda", layouts=layouts.in_place)
def portable_update(program: CudaProgram, call: Call) -> None:
    formula = call.op.formula
    scalars, groups = call.op.split(call.inputs)
    for group in groups:
        if group[0].size:
            apply_formula(program, formula, call.op.dtype, [*scalars, *group], group[-len(formula.results) :])


@kernel(Update, "cuda", layouts=layouts.in_place, declines=needs_whole_gpu, tuned=True)
def one_launch_update(program: CudaProgram, call: Call) -> None:
    op, code = call.op, code_of(call.op.formula)
    scalars, groups = op.split(call.inputs)
    if len(groups) == 1 and groups[0][0].size == 1:  # a counter, which can follow another kernel
        portable_update(program, call)
        return
    chunks = chunk_table(program, groups)
    update = generated(_chunked_source(code, op.shared, op.formula.arity), op.dtype, array_at=ptx.array_at)
    program.launch_blocks(update, len(chunks), chunks, *map(flat, scalars), *constants(code, op.dtype))


def _chunked_source(code: Code, shared: int, arity: int) -> str:
    scalars, arrays = range(shared), range(shared, arity)
    overwritten = arrays[-len(code.results) :]
    parameters = [*numbered("scalar{}", scalars), *numbered("c{}", range(len(code.constants)))]
    lines = [
        f"def update_chunks(chunks, {', '.join(parameters)}):",
        "    length = chunks[cuda.blockIdx.x, 0]",
        *(f"    x{n} = number(scalar{n}[0])" for n in scalars),
        *(f"    array{n} = array_at(chunks[cuda.blockIdx.x, {n - shared + 1}], length, number)" for n in arrays),
        f"    for index in range(cuda.threadIdx.x, length, {THREADS}):",
        *(f"        x{n} = array{n}[index]" for n in arrays),
        *(f"        {line}" for line in code.lines),
        *(f"        array{n}[index] = {result}" for n, result in zip(overwritten, code.results, strict=True)),
    ]
    return "\n".join(lines)
