"""Sharing matrix products among threads."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nnjit.backends.cpu.host import lanes
from nnjit.backends.cpu.kernels.elementwise import epilogue, launch_epilogue
from nnjit.backends.cpu.kernels.gemm import BLOCK_ROW_BYTES, DEPTH, ROW_MULTIPLE, Product, multiply
from nnjit.backends.cpu.kernels.panels import TILE_ROWS, launch_packing, packed_shape, panel_width
from nnjit.backends.cpu.kernels.reduce import launch_sum
from nnjit.backends.cpu.precompile import precompile
from nnjit.backends.cpu.program import CACHED_BYTES, CpuProgram, Form, Launch, chunks, even_parts
from nnjit.backends.registry import Call
from nnjit.backends.strides import flat

NANOSECONDS_A_VECTOR_STEP = 0.3
TILES_A_PANEL = 2  # to fetch and pack a panel takes about as long as these
ROW_BLOCK = 264  # enough rows to repay packing `b` for them


def new_block(program: CpuProgram, dtype: np.dtype) -> np.ndarray:
    """The scratch of one thread's products."""
    return program.scratch((DEPTH * BLOCK_ROW_BYTES // dtype.itemsize,), dtype)


def product_cost(height: int, depth: int, width: int, dtype: np.dtype) -> float:
    return NANOSECONDS_A_VECTOR_STEP * height * depth * -(-width // lanes(dtype))


def cost(p: Product) -> float:
    return product_cost(len(p.a_rows), len(p.a_depths), p.width, p.c.dtype)


def precompile_form(program: CpuProgram, form: Form, weight: np.ndarray) -> None:
    """A wider layer may have its weight packed by `form`, so that is compiled now."""
    row = weight[:1]
    precompile(program, (form, row.dtype), lambda stage: form(stage, row, np.empty(packed_shape(row), row.dtype)))


def with_prepared_weight(program: CpuProgram, p: Product, weight: np.ndarray) -> Product:
    """The product, whose `b` is the row-major matrix `weight`, with that packed ahead of time where it can be."""
    precompile_form(program, launch_packing, weight)
    if p.width > panel_width(weight.dtype) and program.can_prepare(weight):
        return p.by_packed(program.in_form(launch_packing, weight, packed_shape(weight)))
    return p


def launch_products(program: CpuProgram, call: Call, products: Sequence[Product], kernel: Any = multiply) -> None:
    """Compute `call`'s output, a row-major matrix, from products of one size that lie side by side in it.

    The longest way through the product is cut, so that threads read and write the least in common.
    """
    first, dtype = products[0], call.output.dtype
    height, depth, total_cost = len(first.a_rows), len(first.a_depths), len(products) * cost(first)
    shards, width = program.shard_count(total_cost), panel_width(dtype)
    is_deep = depth > 4 * max(height, first.width) and height * first.width < 8 * depth
    if shards > 1 and is_deep:
        _launch_by_depth(program, call, kernel, products, program.split(depth, total_cost))
        launch_epilogue(program, call)
    elif first.width >= height and (across := _shards_across(height, -(-first.width // width), shards)) > 1:
        parts = itertools.product(
            even_parts(first.width, across, width), even_parts(height, shards // across, TILE_ROWS)
        )
        program.launch_shards(_launches(program, kernel, [p.columns(n).rows(m) for p in products]) for n, m in parts)
        launch_epilogue(program, call)
    else:
        bands = program.split(height, total_cost, ROW_MULTIPLE if height > 8 * ROW_MULTIPLE * shards else 1)
        program.launch_shards(
            _rows_with_epilogue(call, kernel, products, part, new_block(program, dtype)) for part in bands
        )


def _shards_across(height: int, panels: int, shards: int) -> int:
    """Into how many parts to cut the columns, for the least work in a shard. The rows are cut for the rest."""

    def work(across: int) -> int:
        tiles_down = -(-height // (TILE_ROWS * (shards // across)))
        return -(-panels // across) * (tiles_down + TILES_A_PANEL)

    return min(range(min(panels, shards), 0, -1), key=work)


def _launches(program: CpuProgram, kernel: Any, products: Sequence[Product]) -> list[Launch]:
    block = new_block(program, products[0].c.dtype)
    return [(kernel, p, block) for p in products]


def _rows_with_epilogue(
    call: Call, kernel: Any, products: Sequence[Product], part: slice, block: np.ndarray
) -> Iterator[Launch]:
    """A cacheful of rows at a time, where anything returns to them."""
    row_size = len(products) * products[0].width
    row_blocks = max(1, CACHED_BYTES // (ROW_BLOCK * row_size * call.output.itemsize))
    returns = call.epilogue or len(products[0].a_depths) > DEPTH
    for rows in chunks(part, row_blocks * ROW_BLOCK) if returns else [part]:
        yield from ((kernel, p.rows(rows), block) for p in products)
        yield from epilogue(call, slice(rows.start * row_size, rows.stop * row_size))


def _launch_by_depth(
    program: CpuProgram, call: Call, kernel: Any, products: Sequence[Product], parts: list[slice]
) -> None:
    """Each thread sums some of the terms into an output of its own, and then those are added."""
    output = flat(call.output)
    partials = program.scratch((len(parts), len(output)), output.dtype)
    program.launch_shards(
        _launches(
            program, kernel, [p.depths(part)._replace(c=partial[index * p.width :]) for index, p in enumerate(products)]
        )
        for part, partial in zip(parts, partials, strict=True)
    )
    launch_sum(program, partials[np.newaxis], output[np.newaxis])
