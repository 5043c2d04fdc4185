"""The exponential of a vector of scores, less their largest."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from nnjit.backends.cpu.intrinsics import call_llvm, instruction

LN2_HIGH, LN2_LOW = 355 / 512, -2.1219444005469058e-4  # the first has few bits, so its product with n is exact
DEGREES = {32: 7, 64: 13}  # of the Taylor series, for each width of float


@intrinsic
def exp_of_lanes(_: Any, vector: Any) -> Any:
    """exp(x) for x <= 0, as 2**n * exp(x - n ln 2). What is too small to square is 0, since subnormals are slow."""
    limits = np.finfo(vector.element.name)
    rounder = 1.5 * 2**limits.nmant + limits.maxexp - 1  # adding it leaves n in the low bits, as a biased exponent
    integers = ir.VectorType(ir.IntType(limits.bits), vector.lanes)

    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        def every(number: float) -> ir.Value:
            return vector.llvm([float(number)] * vector.lanes)

        def multiply_add(a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
            return call_llvm(builder, f"llvm.fmuladd.{vector.suffix}", vector.llvm, a, b, c)

        is_negligible = builder.fcmp_ordered("<", x, every(math.log(limits.tiny) / 2))
        x = builder.select(is_negligible, vector.zero, x)
        rounded = multiply_add(x, every(1 / math.log(2)), every(rounder))
        n, series = builder.fsub(rounded, every(rounder)), every(1 / math.factorial(DEGREES[limits.bits]))
        rest = multiply_add(n, every(-LN2_LOW), multiply_add(n, every(-LN2_HIGH), x))
        for degree in reversed(range(DEGREES[limits.bits])):
            series = multiply_add(series, rest, every(1 / math.factorial(degree)))
        power = builder.shl(builder.bitcast(rounded, integers), integers([limits.nmant] * vector.lanes))
        return builder.select(is_negligible, vector.zero, builder.fmul(series, builder.bitcast(power, vector.llvm)))

    return instruction(vector(vector), emit)
