"""Register tiles whose factors are pairs of adjacent elements. Each row of such a tile is two vectors."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nnjit.backends.cpu.intrinsics import INT32, call_llvm, instruction
from nnjit.backends.cpu.simd import splat
from nnjit.backends.cpu.tile import INDEX, Tile


def _interleaved(builder: ir.IRBuilder, u: ir.Value, v: ir.Value) -> list[ir.Value]:
    lanes = u.type.count
    masks = ([lane // 2 * 2 + odd + lane % 2 * lanes for lane in range(lanes)] for odd in (0, 1))
    return [builder.shuffle_vector(u, v, ir.VectorType(INT32, lanes)(mask)) for mask in masks]


def _interleaved_rows(builder: ir.IRBuilder, tile: Tile, sums: ir.Value) -> list[list[ir.Value]]:
    return [_interleaved(builder, *(builder.extract_value(sums, [r, v]) for v in (0, 1))) for r in range(tile.rows)]


@intrinsic
def interleaved(_: Any, u: Any, v: Any) -> Any:
    """(u0, v0, u2, v2, ...) and (u1, v1, u3, v3, ...)"""
    both = types.UniTuple(u, 2)
    return instruction(both(u, u), lambda builder, u, v: cgutils.pack_array(builder, _interleaved(builder, u, v)))


@intrinsic
def multiply_add_pairs(_: Any, tile: Any, a: Any, a_starts: Any, a_depth: Any, vectors: Any) -> Any:
    """tile[r, v] + (a[i], a[i + 1], a[i], a[i + 1], ...) * vectors[v], where i is a_starts[r] + a_depth."""
    vector, pair = tile.vector, ir.IntType(2 * tile.vector.element.bitwidth)

    def emit(builder: Any, sums: Any, a: Any, a_starts: Any, a_depth: Any, vectors: Any) -> Any:
        registers, b_row = [], cgutils.unpack_tuple(builder, vectors)
        for r, start in enumerate(cgutils.unpack_tuple(builder, a_starts)):
            both = builder.load(builder.bitcast(builder.gep(a.address(start), [a_depth]), pair.as_pointer()), align=1)
            factor = builder.bitcast(splat(builder, both, vector.lanes // 2), vector.llvm)
            terms = [(factor, b_row[v], builder.extract_value(sums, [r, v])) for v in (0, 1)]
            registers.append([call_llvm(builder, f"llvm.fmuladd.{vector.suffix}", vector.llvm, *t) for t in terms])
        return tile.pack(builder, registers)

    return instruction(tile(tile, a, a_starts, INDEX, vectors), emit)


@intrinsic
def pairs_added(_: Any, tile: Any) -> Any:
    """The tile of one vector a row, in which each pair of lanes has become its sum."""
    narrow = Tile(tile.vector.element, tile.rows, 1)

    def emit(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
        return narrow.pack(builder, [[builder.fadd(*row)] for row in _interleaved_rows(builder, tile, sums)])

    return instruction(narrow(tile), emit)


@intrinsic
def pairs_parted(_: Any, tile: Any) -> Any:
    """The tile of one vector a row, in which each pair of lanes has gone to two rows."""
    tall = Tile(tile.vector.element, 2 * tile.rows, 1)

    def emit(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
        return tall.pack(builder, [[half] for row in _interleaved_rows(builder, tile, sums) for half in row])

    return instruction(tall(tile), emit)
