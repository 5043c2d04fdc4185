"""The one matrix product that linear layers and convolutions share, in all three passes.

    c[c_rows[m] + n] = bias[n] + sum over k of a[a_rows[m] + a_depths[k]] * b[k * b_depth_step + n * b_column_step]

Tables of offsets let `a` be a matrix, its transpose, or the windows of an image, with no copy. `b` is taken a *block*
at a time, which is packed as panels and stays in the second-level cache while all the rows of `a` pass.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import REGISTER_BYTES
from nnjit.backends.cpu.kernels.panels import PANEL_VECTORS, Panels, pack_columns, pack_rows, panel_width
from nnjit.backends.cpu.kernels.sweeps import Coming, Left, Sums, sweeper
from nnjit.backends.cpu.simd import lanes_of
from nnjit.backends.cpu.tile import multiply_add

DEPTH, BLOCK_ROW_BYTES = 256, max(512, 16 * REGISTER_BYTES)  # the size of a block
LARGE_BYTES = 512 * 1024  # of a `b` that the second-level cache will not hold
ROW_MULTIPLE = 24  # of every tile's height


class Product(NamedTuple):
    a: np.ndarray
    a_rows: np.ndarray
    a_depths: np.ndarray
    b: np.ndarray
    b_depth_step: int
    b_column_step: int  # this step or the other is 1
    c: np.ndarray
    c_rows: np.ndarray
    width: int
    bias: np.ndarray  # empty for none
    accumulates: bool = False  # add to `c`, whose rows may then overlap
    repeats: int = 1  # how many products like this one there are
    strides: tuple[int, int, int] = (0, 0, 0)  # from each of them to the next, in `a`, `b` and `c`
    b_panel_step: int = 0  # if `b` is packed already

    def rows(self, part: slice) -> Product:
        return self._replace(a_rows=self.a_rows[part], c_rows=self.c_rows[part])

    def columns(self, part: slice) -> Product:
        """If `b` is packed, they must start with a panel."""
        panels = part.start // panel_width(self.c.dtype)
        b = self.b[panels * self.b_panel_step if self.b_panel_step else part.start * self.b_column_step :]
        return self._replace(b=b, c=self.c[part.start :], width=part.stop - part.start, bias=self.bias[part])

    def depths(self, part: slice) -> Product:
        """These terms of the sum. The bias goes with the first."""
        b, bias = self.b[part.start * self.b_depth_step :], self.bias[:0] if part.start else self.bias
        return self._replace(a_depths=self.a_depths[part], b=b, bias=bias)

    def some(self, part: slice) -> Product:
        """These of the repeats."""
        a, b, c = (x[part.start * step :] for x, step in zip((self.a, self.b, self.c), self.strides, strict=True))
        return self._replace(a=a, b=b, c=c, repeats=part.stop - part.start)

    def by_packed(self, packed: np.ndarray) -> Product:
        """The same, where `b` is an array of the `packed_shape`."""
        count, depth, width = packed.shape[-3:]
        strides = self.strides[0], count * depth * width, self.strides[2]
        steps = {"b_depth_step": width, "b_column_step": 1, "b_panel_step": depth * width}
        return self._replace(b=packed.reshape(-1), strides=strides, **steps)


class Block(NamedTuple):
    repeat: int
    column: int
    width: int
    first: int  # of the terms
    depth: int


@njit
def _block_at(repeat: int, column: int, first: int, size: tuple[int, int, int]) -> Block:
    """The block that starts there or, past an edge, the next. `size` has the depth and width of `b`, and a block's."""
    depth, width, block_width = size
    if first and first >= depth:
        column, first = column + block_width, 0
    if column >= width:
        repeat, column = repeat + 1, 0
    return Block(repeat, column, min(block_width, width - column), first, min(DEPTH, depth - first))


def multiplier(multiply_add: Any, pack_rows: Any, pack_columns: Any, terms: int = 1) -> Any:
    """The kernel that computes a `Product` by steps of the intrinsic `multiply_add`.

    If a step takes several `terms`, so does each of `a_depths` and `b_depth_step`, and the packers join those of `b`.
    """
    sweep = sweeper(multiply_add)

    @njit
    def coming(b: np.ndarray, block: Block, depth_step: int, column_step: int, is_wanted: bool) -> Coming:
        """The memory of a block that starts at `b`."""
        if column_step == 1:
            return Coming(b, terms * block.depth * is_wanted, block.width, depth_step // terms)
        return Coming(b, block.width * is_wanted, terms * block.depth, column_step)

    @njit
    def multiply(p: Product, scratch: np.ndarray) -> None:
        lanes, size = lanes_of(p.c), (len(p.a_depths), p.width, BLOCK_ROW_BYTES // p.c.itemsize)
        width = PANEL_VECTORS * lanes
        panel_step = p.b_panel_step or width * p.b_column_step
        is_compact = terms == p.b_column_step == 1 and p.b_depth_step <= 2 * width and p.width % lanes == 0
        # The processor sees for itself where a walk through packed panels is going.
        prefetches = not p.b_panel_step and p.repeats * size[0] * size[1] * p.b.itemsize > LARGE_BYTES
        block, b = _block_at(0, 0, 0, size), p.b
        while block.repeat < p.repeats:
            panels = Panels(b, panel_step, p.b_depth_step)
            if not (p.b_panel_step or is_compact):
                vectors = -(-block.width // lanes)
                panels = Panels(scratch, block.depth * width, min(vectors * lanes, width))
                if p.b_column_step == 1:
                    pack_rows(b, p.b_depth_step, block.depth, block.width, panels, vectors)
                else:
                    pack_columns(b, p.b_column_step, block.depth, block.width, panels, vectors)
            a = Left(p.a[block.repeat * p.strides[0] :], p.a_rows, p.a_depths[block.first : block.first + DEPTH])
            c, is_first = p.c[block.repeat * p.strides[2] + block.column :], block.first == 0
            sums = Sums(
                c, p.c_rows, block.width, p.bias[block.column : p.width * is_first], p.accumulates or not is_first
            )

            block = _block_at(block.repeat, block.column, block.first + DEPTH, size)
            b = p.b[block.repeat * p.strides[1] + block.column // width * panel_step + block.first * p.b_depth_step :]
            sweep(
                a,
                panels,
                sums,
                coming(b, block, p.b_depth_step, p.b_column_step, prefetches and block.repeat < p.repeats),
            )

    return multiply


multiply = multiplier(multiply_add, pack_rows, pack_columns)
