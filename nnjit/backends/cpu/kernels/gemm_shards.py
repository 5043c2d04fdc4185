"""Sharing matrix products among threads."""

from collections.abc import Iterator, Sequence

import numpy as np

from nnjit.backends.cpu.host import lanes
from nnjit.backends.cpu.kernels.elementwise import epilogue, launch_epilogue
from nnjit.backends.cpu.kernels.gemm import PANEL_BYTES, PANEL_VECTORS, ROW_BLOCK, ROW_MULTIPLE, Product, multiply
from nnjit.backends.cpu.kernels.reduce import launch_sum
from nnjit.backends.cpu.program import CACHED_BYTES, CpuProgram, Launch, chunks
from nnjit.backends.registry import Call
from nnjit.backends.strides import flat

NANOSECONDS_A_VECTOR_STEP = 0.3


def new_panel(program: CpuProgram, dtype: np.dtype) -> np.ndarray:
    return program.scratch((PANEL_BYTES // dtype.itemsize,), dtype)


def cost(p: Product) -> float:
    return NANOSECONDS_A_VECTOR_STEP * len(p.a_rows) * len(p.a_depths) * -(-p.width // lanes(p.c.dtype))


def launch_products(program: CpuProgram, call: Call, products: Sequence[Product]) -> None:
    """Compute `call`'s output, a row-major matrix, from products of one size that lie side by side in it.

    The longest way through the product is cut, so that threads read and write the least in common.
    """
    first, dtype = products[0], call.output.dtype
    height, depth, total_cost = len(first.a_rows), len(first.a_depths), len(products) * cost(first)
    shards, panel_width = program.shard_count(total_cost), PANEL_VECTORS * lanes(dtype)
    if shards > 1 and depth > 4 * max(height, first.width) and height * first.width < 8 * depth:
        _launch_by_depth(program, call, products, program.split(depth, total_cost))
        launch_epilogue(program, call)
    elif shards > 1 and first.width >= max(height, shards * panel_width):
        parts = program.split(first.width, total_cost, panel_width)
        program.launch_shards(_launches(program, [p.columns(part) for p in products]) for part in parts)
        launch_epilogue(program, call)
    else:
        parts = program.split(height, total_cost, ROW_MULTIPLE if height > 8 * ROW_MULTIPLE * shards else 1)
        program.launch_shards(_rows_with_epilogue(program, call, products, part) for part in parts)


def _launches(program: CpuProgram, products: Sequence[Product]) -> list[Launch]:
    panel = new_panel(program, products[0].c.dtype)
    return [(multiply, p, panel) for p in products]


def _rows_with_epilogue(program: CpuProgram, call: Call, products: Sequence[Product], part: slice) -> Iterator[Launch]:
    panel, row_size = new_panel(program, call.output.dtype), len(products) * products[0].width
    row_blocks = max(1, CACHED_BYTES // (ROW_BLOCK * row_size * call.output.itemsize))
    for rows in chunks(part, row_blocks * ROW_BLOCK) if call.epilogue else [part]:
        yield from ((multiply, p.rows(rows), panel) for p in products)
        yield from epilogue(call, slice(rows.start * row_size, rows.stop * row_size))


def _launch_by_depth(program: CpuProgram, call: Call, products: Sequence[Product], parts: list[slice]) -> None:
    """Each thread sums some of the terms into an output of its own, and then those are added."""
    output = flat(call.output)
    partials = program.scratch((len(parts), len(output)), output.dtype)
    program.launch_shards(
        _launches(program, [p.depths(part)._replace(c=partial[index * p.width :]) for index, p in enumerate(products)])
        for part, partial in zip(parts, partials, strict=True)
    )
    launch_sum(program, partials[np.newaxis], output[np.newaxis])
