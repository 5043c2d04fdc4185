"""Vectors of *pairs*: two bfloat16 numbers in the place of each float32, which one instruction multiplies and adds."""

from typing import Any

from llvmlite import binding, ir
from numba.extending import intrinsic

from nnjit.backends.cpu import host
from nnjit.backends.cpu.intrinsics import INT32, instruction
from nnjit.backends.cpu.tile import fused_multiply_add, multiplier

HIGH_HALF, QUIET_NAN = 0xFFFF0000, 0x7FC00000


def _words(builder: ir.IRBuilder, vector: ir.Value) -> tuple[ir.Value, ir.Type]:
    kind = ir.VectorType(INT32, vector.type.count)
    return builder.bitcast(vector, kind), kind


def _rounded(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Words whose high halves are the nearest bfloat16 numbers, with ties to even."""
    bits, each = _words(builder, vector)
    is_odd = builder.and_(builder.lshr(bits, each(16)), each(1))
    nearest = builder.add(bits, builder.add(is_odd, each(0x7FFF)))
    return builder.select(builder.fcmp_unordered("uno", vector, vector), each(QUIET_NAN), nearest)


def _paired(builder: ir.IRBuilder, u: ir.Value, v: ir.Value) -> ir.Value:
    low, high = _rounded(builder, u), _rounded(builder, v)
    return builder.bitcast(
        builder.or_(builder.lshr(low, low.type(16)), builder.and_(high, low.type(HIGH_HALF))), u.type
    )


@intrinsic
def pairs_of_lanes(_: Any, u: Any, v: Any) -> Any:
    """(u0 v0, u1 v1, ...)"""
    return instruction(u(u, u), _paired)


@intrinsic
def pairs_of_neighbours(_: Any, u: Any, v: Any) -> Any:
    """(u0 u1, u2 u3, ..., v0 v1, ...)"""
    masks = [ir.VectorType(INT32, u.lanes)(list(range(first, 2 * u.lanes, 2))) for first in (0, 1)]
    return instruction(
        u(u, u), lambda builder, u, v: _paired(builder, *(builder.shuffle_vector(u, v, m) for m in masks))
    )


def _dot_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, sums: ir.Value) -> ir.Value:
    """As assembly, since the types of LLVM's intrinsic differ between its versions."""
    binding.initialize_native_asmparser()
    kind = ir.FunctionType(sums.type, [sums.type] * 3)
    dot = ir.InlineAsm(kind, "vdpbf16ps $2, $1, $0", "=v,v,v,0")
    return builder.call(dot, [a, b, sums], attrs=("nounwind", "readnone"))


def _emulated_dot_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, sums: ir.Value) -> ir.Value:
    """So that the kernels can be tested on any processor."""
    (a_bits, each), (b_bits, _) = _words(builder, a), _words(builder, b)
    for half in (lambda bits: builder.and_(bits, each(HIGH_HALF))), (lambda bits: builder.shl(bits, each(16))):
        x, y = (builder.bitcast(half(bits), sums.type) for bits in (a_bits, b_bits))
        sums = fused_multiply_add(builder, x, y, sums)
    return sums


multiply_add_bf16 = multiplier(_dot_add if host.HAS_BF16 else _emulated_dot_add)
