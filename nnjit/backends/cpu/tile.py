"""Blocks of SIMD registers: the accumulator of a matrix product, and a square to transpose."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from nnjit.backends.cpu.intrinsics import INT32, WORD, Memory, call_llvm, instruction
from nnjit.backends.cpu.simd import Vector, splat

INDEX = types.int64

Step = Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]  # emits a * b + c, for vectors


def fused_multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    bits = 32 if a.type.element == ir.FloatType() else 64
    return call_llvm(builder, f"llvm.fmuladd.v{a.type.count}f{bits}", a.type, a, b, c)


class Tile(types.Type):
    """`rows` x `vectors` registers. Python loops over them here unroll into straight code."""

    def __init__(self, element: types.Float, rows: int, vectors: int) -> None:
        self.vector, self.rows, self.vectors = Vector(element), rows, vectors
        self.llvm = ir.ArrayType(ir.ArrayType(self.vector.llvm, vectors), rows)
        super().__init__(f"Tile({rows} x {vectors} x {self.vector})")

    def pack(self, builder: ir.IRBuilder, registers: list[list[ir.Value]]) -> ir.Value:
        return cgutils.pack_array(builder, [cgutils.pack_array(builder, row) for row in registers])

    def plus_products(
        self,
        builder: ir.IRBuilder,
        sums: ir.Value,
        column: Iterable[ir.Value],
        row: list[ir.Value],
        step: Step = fused_multiply_add,
    ) -> ir.Value:
        """sums[r, v] + column[r] * row[v]"""
        return self.pack(
            builder,
            [
                [step(builder, a, b, builder.extract_value(sums, [r, v])) for v, b in enumerate(row)]
                for r, a in enumerate(column)
            ],
        )

    def across(self, builder: ir.IRBuilder, start: ir.Value, width: Any = None) -> list[tuple[ir.Value, Any]]:
        """The address and count of each vector in a row of `width` elements. Only the last may be partial."""
        firsts = [WORD(index * self.vector.lanes) for index in range(self.vectors)]
        counts = [None] * (self.vectors - 1) + [None if width is None else builder.sub(width, firsts[-1])]
        return [(builder.gep(start, [first]), count) for first, count in zip(firsts, counts, strict=True)]


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: Tile) -> None:
        super().__init__(manager, tile, tile.llvm)


@intrinsic(prefer_literal=True)
def zero_tile(_: Any, like: Any, rows: Any, vectors: Any) -> Any:
    tile = Tile(like.dtype, rows.literal_value, vectors.literal_value)
    return instruction(tile(like, rows, vectors), lambda *_: tile.llvm(None))


@intrinsic
def add_row(_: Any, tile: Any, array: Any, start: Any, width: Any) -> Any:
    """tile[r, :width] + array[start : start + width], for every row r."""

    def emit(builder: ir.IRBuilder, sums: ir.Value, array: Memory, start: ir.Value, width: ir.Value) -> ir.Value:
        row = [tile.vector.load(builder, *place) for place in tile.across(builder, array.address(start), width)]
        registers = [
            [builder.fadd(builder.extract_value(sums, [r, v]), addend) for v, addend in enumerate(row)]
            for r in range(tile.rows)
        ]
        return tile.pack(builder, registers)

    return instruction(tile(tile, array, INDEX, INDEX), emit)


def _elements(builder: ir.IRBuilder, array: Memory, first: ir.Value, count: int) -> list[ir.Value]:
    last, places = builder.sub(array.size, WORD(1)), (builder.add(first, WORD(n)) for n in range(count))
    return [array[call_llvm(builder, "llvm.smin.i64", WORD, place, last)] for place in places]


@intrinsic
def row_starts(_: Any, tile: Any, a_rows: Any, first_row: Any) -> Any:
    """a_rows[first_row + r] for each row r of the tile. Rows past the last repeat the last."""

    def emit(builder: ir.IRBuilder, _: ir.Value, a_rows: Memory, first_row: ir.Value) -> ir.Value:
        return cgutils.pack_array(builder, _elements(builder, a_rows, first_row, tile.rows))

    return instruction(types.UniTuple(INDEX, tile.rows)(tile, a_rows, INDEX), emit)


@intrinsic
def column_tile(_: Any, tile: Any, array: Any, first_row: Any) -> Any:
    """A tile like this one with array[first_row + r] all along its row r. Rows past the last repeat the last."""

    def emit(builder: ir.IRBuilder, _: ir.Value, array: Memory, first_row: ir.Value) -> ir.Value:
        values = _elements(builder, array, first_row, tile.rows)
        return tile.pack(builder, [[splat(builder, value, tile.vector.lanes)] * tile.vectors for value in values])

    return instruction(tile(tile, array, INDEX), emit)


def _factors(builder: ir.IRBuilder, tile: Tile, a: Memory, starts: ir.Value, depth: ir.Value) -> Iterator[ir.Value]:
    for start in cgutils.unpack_tuple(builder, starts):
        yield splat(builder, builder.load(builder.gep(a.address(start), [depth])), tile.vector.lanes)


def multiplier(step: Step) -> Any:
    """The intrinsic for tile[r, :] + a[a_starts[r] + a_depth] * b[b_start:], where `step` does that to each vector."""

    @intrinsic
    def multiply_add(_: Any, tile: Any, a: Any, a_starts: Any, a_depth: Any, b: Any, b_start: Any) -> Any:
        def emit(builder: Any, sums: Any, a: Any, a_starts: Any, a_depth: Any, b: Any, b_start: Any) -> Any:
            b_row = [tile.vector.load(builder, *place) for place in tile.across(builder, b.address(b_start))]
            return tile.plus_products(builder, sums, _factors(builder, tile, a, a_starts, a_depth), b_row, step)

        return instruction(tile(tile, a, a_starts, INDEX, b, INDEX), emit)

    return multiply_add


multiply_add = multiplier(fused_multiply_add)


@intrinsic
def multiply_add_some(_: Any, tile: Any, a: Any, a_starts: Any, a_depth: Any, b: Any, b_start: Any, width: Any) -> Any:
    """`multiply_add`, which reads only `width` elements of `b`."""

    def emit(builder: Any, sums: Any, a: Any, a_starts: Any, a_depth: Any, b: Any, b_start: Any, width: Any) -> Any:
        b_row = [tile.vector.load(builder, *place) for place in tile.across(builder, b.address(b_start), width)]
        return tile.plus_products(builder, sums, _factors(builder, tile, a, a_starts, a_depth), b_row)

    return instruction(tile(tile, a, a_starts, INDEX, b, INDEX, INDEX), emit)


@intrinsic
def multiply_add_lanes(_: Any, tile: Any, a: Any, a_starts: Any, b: Any, b_starts: Any, at: Any, count: Any) -> Any:
    """tile[r, v] + a[a_starts[r] + at :][:count] * b[b_starts[v] + at :][:count], lane by lane."""

    def emit(builder: Any, sums: Any, a: Any, a_starts: Any, b: Any, b_starts: Any, at: Any, count: Any) -> Any:
        def vectors(array: Memory, starts: ir.Value) -> Iterator[ir.Value]:
            for start in cgutils.unpack_tuple(builder, starts):
                yield tile.vector.load(builder, builder.gep(array.address(start), [at]), count)

        return tile.plus_products(builder, sums, vectors(a, a_starts), list(vectors(b, b_starts)))

    return instruction(tile(tile, a, a_starts, b, b_starts, INDEX, INDEX), emit)


@intrinsic
def write_tile(_: Any, tile: Any, c: Any, c_rows: Any, first_row: Any, column: Any, width: Any, adds: Any) -> Any:
    """Store tile[r, :width] at c[c_rows[first_row + r] + column], or add it there, for the rows that exist."""

    def emit(builder: Any, sums: Any, c: Any, c_rows: Any, first_row: Any, column: Any, width: Any, adds: Any) -> None:
        for r in range(tile.rows):
            row = builder.add(first_row, WORD(r))
            with builder.if_then(builder.icmp_signed("<", row, c_rows.size), likely=True):
                places = tile.across(builder, c.address(builder.add(c_rows[row], column)), width)
                values, before = [builder.extract_value(sums, [r, v]) for v in range(tile.vectors)], builder.block
                with builder.if_then(adds):
                    totals = [
                        builder.fadd(x, tile.vector.load(builder, *at)) for x, at in zip(values, places, strict=True)
                    ]
                    after = builder.block
                merged = [builder.phi(tile.vector.llvm) for _ in values]
                for phi, value, total, place in zip(merged, values, totals, places, strict=True):
                    phi.add_incoming(value, before)
                    phi.add_incoming(total, after)
                    tile.vector.store(builder, phi, *place)

    return instruction(types.void(tile, c, c_rows, INDEX, INDEX, INDEX, types.boolean), emit)


@intrinsic
def transpose_square(_: Any, source: Any, source_at: Any, target: Any, target_at: Any, size: Any) -> Any:
    """target[j, i] = source[i, j], for a block of `size` (rows, columns) cut down to a vector each way.

    Each `at` is the block's (start, step between rows).
    """
    vector = Vector(source.dtype)
    lanes, half = vector.lanes, vector.lanes // 2
    interleavings = [
        ir.VectorType(INT32, lanes)([first + lane // 2 + lane % 2 * lanes for lane in range(lanes)])
        for first in (0, half)
    ]

    def emit(builder: Any, source: Any, source_at: Any, target: Any, target_at: Any, size: Any) -> None:
        def address(array: Memory, at: ir.Value, row: ir.Value) -> ir.Value:
            start, step = cgutils.unpack_tuple(builder, at)
            return array.address(builder.add(start, builder.mul(step, row)))

        height, width = cgutils.unpack_tuple(builder, size)
        last = builder.sub(height, WORD(1))
        indices = [call_llvm(builder, "llvm.smin.i64", WORD, WORD(row), last) for row in range(lanes)]
        rows = [vector.load(builder, address(source, source_at, index), width) for index in indices]
        for _ in range(lanes.bit_length() - 1):  # log2(lanes) perfect shuffles transpose a square
            rows = [
                builder.shuffle_vector(rows[i], rows[i + half], mask) for i in range(half) for mask in interleavings
            ]
        for index, row in enumerate(rows):
            with builder.if_then(builder.icmp_signed("<", WORD(index), width), likely=True):
                vector.store(builder, row, address(target, target_at, WORD(index)), height)

    pair = types.UniTuple(INDEX, 2)
    return instruction(types.void(source, pair, target, pair, pair), emit)
