"""Recording the launches of a product: one, or three if its operands are packed."""

import numpy as np

from nnjit.backends.cuda.kernels.elementwise import apply_epilogue
from nnjit.backends.cuda.kernels.epilogue import Finish, finishing
from nnjit.backends.cuda.kernels.gemm import float64, packed, packing
from nnjit.backends.cuda.kernels.gemm.column_sums import ColumnSums
from nnjit.backends.cuda.kernels.gemm.kernel import Schedule, product_kernel, shared_bytes
from nnjit.backends.cuda.kernels.gemm.matrices import Matrix, Product, covering, is_aligned
from nnjit.backends.cuda.kernels.gemm.output import NO_ROW, Output
from nnjit.backends.cuda.kernels.gemm.splits import Tree, nodes_in_tree
from nnjit.backends.cuda.kernels.gemm.staging import STEP, threads_for
from nnjit.backends.cuda.kernels.gemm.tiling import Tiling, choose_tiling, tiles_of
from nnjit.backends.cuda.kernels.reduce import summed_in_parts
from nnjit.backends.cuda.kernels.scalar import code_of
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, Epilogue, lower_part
from nnjit.backends.strides import as_matrix, flat
from nnjit.ops.reduce import Reduce

# A formula is written out for each of a thread's sums. Past either count in all, it gets a launch of its own.
MOST_EPILOGUE_OPERATIONS, MOST_EPILOGUE_LOADS = 320, 128


def launch_product(
    program: CudaProgram,
    product: Product,
    precision: str,
    target: Array,
    bias: Array | None,
    epilogue: Epilogue | None,
    column_sums: Array | None = None,
) -> None:
    """`column_sums` gets the sum of each column of the right operand's array."""
    tiling = choose_tiling(product, precision, program.device)
    rows, sums = (tiling.side, tiling.side**2 // threads_for(tiling.side)) if tiling else (packed.ROWS, packed.SUMS)
    apart = epilogue if epilogue and not _is_short(epilogue, sums) else None
    finish, extras = finishing(None if apart else epilogue, target.dtype)
    data = flat(target)
    output = _output(program, product, data, rows, bias, extras)
    if tiling:
        wanted = ColumnSums(as_matrix(product.right.array), data[:0] if column_sums is None else column_sums)
        _launch_tiled(program, product, precision, output, finish, tiling, wanted)
    else:
        _launch_packed(program, product, precision, output, finish)
        if column_sums is not None:
            lower_part(program, Call(Reduce("sum", (0,)), [product.right.array], [column_sums], [(0, 1), (0,)]))
    if apart:
        apply_epilogue(program, apart, target)


def launch_float64_product(program: CudaProgram, product: Product, target: Array, bias: Array | None) -> None:
    side = float64.SIDE
    left, right = product.left.operand(program, side), product.right.operand(program, side)
    schedule, tiles = _schedule(program, product, side), int(tiles_of(product, side).sum()) // product.groups
    with summed_in_parts(program, flat(target), int(product.left.depth.lengths.max())) as parts:
        output = _output(program, product, flat(parts), side, bias, ())
        grid = tiles, len(parts), product.groups
        program.launch(float64.float64_product, grid, THREADS, left, right, output, schedule)


def _output(
    program: CudaProgram, product: Product, data: Array, rows: int, bias: Array | None, extras: tuple
) -> Output:
    """For tiles of so many rows."""
    return Output(
        data=data,
        starts=program.constant(product.left.outer.padded(product.starts.astype(np.uint32), rows, NO_ROW)),
        columns=np.uint32(product.columns),
        in_quads=is_aligned(data, product.columns),
        bias=data[:0] if bias is None else bias,
        extras=extras,
    )


def _is_short(epilogue: Epilogue, sums: int) -> bool:
    operations, loads = len(code_of(epilogue.formula).lines), len(epilogue.operands)
    return sums * operations <= MOST_EPILOGUE_OPERATIONS and sums * loads <= MOST_EPILOGUE_LOADS


def _launch_tiled(
    program: CudaProgram,
    product: Product,
    precision: str,
    output: Output,
    finish: Finish,
    tiling: Tiling,
    also: ColumnSums,
) -> None:
    side, splits, crews = tiling
    left, right = product.left.operand(program, side), product.right.operand(program, side)
    schedule = _schedule(program, product, side)
    tiles = (len(output.starts) // side + bool(also.totals.size)) * int(schedule.tiles_across)
    nodes = tiles * product.groups, nodes_in_tree(splits)
    tree = Tree(program.scratch((*nodes, side * side), np.float32), program.constant(np.zeros(nodes, np.uint32)))
    is_plain = finish is finishing(None, output.data.dtype).finish  # one kernel serves all that have no epilogue
    kernel = product_kernel(side, precision, finish, can_sum_columns=is_plain)
    grid, block = (tiles, splits, product.groups), (threads_for(side), crews)
    program.launch(
        kernel, grid, block, left, right, output, schedule, tree, also, shared=shared_bytes(side, precision, crews)
    )


def _schedule(program: CudaProgram, product: Product, side: int) -> Schedule:
    steps = covering(product.left.depth.lengths, STEP)
    # With one section, going without the table spares every block a wait for memory.
    table = _spans(product, side, steps).reshape(-1)[: None if len(steps) > 1 else 0]
    return Schedule(np.uint32(covering(product.columns, side)), np.uint32(steps.sum()), program.constant(table))


def _spans(product: Product, side: int, lengths: np.ndarray) -> np.ndarray:
    """For each row of tiles, the start and the length of its section of the depth, given every section's length."""
    sections = np.stack([np.cumsum(lengths) - lengths, lengths], axis=1).astype(np.uint32)
    return np.repeat(sections, covering(product.left.outer.lengths, side), axis=0)


def _launch_packed(program: CudaProgram, product: Product, precision: str, output: Output, finish: Finish) -> None:
    """A tile of the left operand holds only its own section of the depth, and one of the right holds them all."""
    stages = covering(product.left.depth.lengths, packed.stage_depth(precision))
    spans = _spans(product, packed.ROWS, stages)
    whole = np.tile(np.array([0, stages.sum()], np.uint32), (covering(product.columns, packed.COLUMNS), 1))
    left = _pack(program, product.left, spans, precision, is_left=True)
    right = _pack(program, product.right, whole, precision, is_left=False)
    kernel, grid = packed.packed_kernel(precision, finish), (len(right), len(left))
    args = left, right, program.constant(spans), output
    program.launch(kernel, grid, packed.THREADS, *args, shared=packed.SHARED_BYTES)


def _pack(program: CudaProgram, matrix: Matrix, spans: np.ndarray, precision: str, is_left: bool) -> Array:
    """A copy of `matrix` as `packed_product` takes it. Each tile has the stages that its row of `spans` gives."""
    side = packed.ROWS if is_left else packed.COLUMNS
    depth, stages = packed.stage_depth(precision), int(spans[:, 1].max())
    tiles, strips, steps_each = len(spans), side // packing.STRIP, depth // STEP
    shape = tiles, stages * packed.STAGE_SLICES, strips, packing.SLICE
    copy = program.scratch(shape, np.float32 if precision == "full" else np.uint32)
    operand, order = matrix.operand(program, side, depth), program.constant(packing.word_order(precision, is_left))
    grid, in_steps = (stages * steps_each, tiles * strips), program.constant(spans * np.uint32(steps_each))
    program.launch(packing.pack_kernel(precision), grid, packing.THREADS, operand, in_steps, order, copy)
    return copy.reshape(tiles, stages, packed.STAGE_SLICES * strips * packing.SLICE)
