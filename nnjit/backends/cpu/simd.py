"""One SIMD register as a Numba type, for loops that are too short or too irregular for LLVM to vectorise.

Loads and stores take a flat index and a count of valid elements, and touch nothing past that count. Vectors
take `+`, `-`, `*`, `/` and comparisons; the masks that those give take `&`, `|` and `select`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.host import REGISTER_BYTES, VECTOR_UNIT
from nnjit.backends.cpu.intrinsics import INT32, WORD, Memory, call_llvm, instruction, prefetch

AHEAD = 2048  # elements
ELEMENTS = {types.float32: ir.FloatType(), types.float64: ir.DoubleType()}


class Vector(types.Type):
    def __init__(self, element: types.Float, is_mask: bool = False) -> None:
        self.element, self.lanes = element, 8 * REGISTER_BYTES // element.bitwidth
        self.llvm = ir.VectorType(ir.IntType(1) if is_mask else ELEMENTS[element], self.lanes)
        self.suffix = f"v{self.lanes}f{element.bitwidth}"
        super().__init__(f"{'Mask' if is_mask else 'Vector'}({self.lanes} x {element})")

    @property
    def zero(self) -> ir.Value:
        return self.llvm(None)

    def load(self, builder: ir.IRBuilder, address: ir.Value, count: ir.Value | None = None) -> ir.Value:
        """Lanes from `count` on are zero."""

        def whole() -> ir.Value:
            return builder.load(builder.bitcast(address, self.llvm.as_pointer()), align=1)

        def partial() -> ir.Value:
            name = f"llvm.masked.load.{self.suffix}.p0"
            return call_llvm(builder, name, self.llvm, *self._masked(builder, address, count), self.zero)

        return self._by_count(builder, count, whole, partial)

    def store(self, builder: ir.IRBuilder, value: ir.Value, address: ir.Value, count: ir.Value | None = None) -> None:
        def whole() -> ir.Value:
            builder.store(value, builder.bitcast(address, self.llvm.as_pointer()), align=1)
            return value

        def partial() -> ir.Value:
            name = f"llvm.masked.store.{self.suffix}.p0"
            call_llvm(builder, name, ir.VoidType(), value, *self._masked(builder, address, count))
            return value

        self._by_count(builder, count, whole, partial)

    def _masked(self, builder: ir.IRBuilder, address: ir.Value, count: Any) -> tuple[ir.Value, ...]:
        clipped = call_llvm(builder, "llvm.smin.i64", WORD, count, WORD(self.lanes))
        lane_numbers = ir.VectorType(INT32, self.lanes)(list(range(self.lanes)))
        mask = builder.icmp_signed("<", lane_numbers, splat(builder, builder.trunc(clipped, INT32), self.lanes))
        return builder.bitcast(address, self.llvm.as_pointer()), INT32(1), mask

    def _by_count(
        self, builder: ir.IRBuilder, count: Any, whole: Callable[[], ir.Value], partial: Callable[[], ir.Value]
    ) -> ir.Value:
        if count is None or VECTOR_UNIT.has_masks:
            return whole() if count is None else partial()
        outcomes = []
        with builder.if_else(builder.icmp_signed(">=", count, WORD(self.lanes)), likely=True) as branches:
            for branch, emit in zip(branches, (whole, partial), strict=True):
                with branch:
                    outcomes.append((emit(), builder.block))
        merged = builder.phi(self.llvm)
        for outcome in outcomes:
            merged.add_incoming(*outcome)
        return merged


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(INT32, lanes)(None))


def _define(function: Callable[..., Any], emit: Callable[..., ir.Value], compares: bool = False) -> None:
    def result_type(a: Any, b: Any) -> Vector | None:
        if not (isinstance(a, Vector) and a == b):
            return None
        return Vector(a.element, is_mask=True) if compares else a

    type_callable(function)(lambda context: result_type)
    lower_builtin(function, Vector, Vector)(lambda context, builder, signature, operands: emit(builder, *operands))


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)
_define(operator.and_, ir.IRBuilder.and_)
_define(operator.or_, ir.IRBuilder.or_)
_define(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), compares=True)
_define(operator.eq, lambda builder, a, b: builder.fcmp_ordered("==", a, b), compares=True)
_define(operator.ne, lambda builder, a, b: builder.fcmp_unordered("!=", a, b), compares=True)


@intrinsic
def lanes_of(_: Any, array: Any) -> Any:
    """How many of the array's elements make a vector."""
    return instruction(types.int64(array), lambda builder, _: WORD(Vector(array.dtype).lanes))


@intrinsic
def filled(_: Any, array: Any, value: Any) -> Any:
    """A vector like those of `array`, with `value` in every lane."""
    vector = Vector(array.dtype)
    return instruction(vector(array, array.dtype), lambda builder, _, value: splat(builder, value, vector.lanes))


@intrinsic
def sum_of_lanes(_: Any, vector: Any) -> Any:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        while half := value.type.count // 2:
            parts = (ir.VectorType(INT32, half)(list(range(first, first + half))) for first in (0, half))
            value = builder.fadd(*(builder.shuffle_vector(value, value, part) for part in parts))
        return builder.extract_element(value, INT32(0))

    return instruction(vector.element(vector), emit)


@intrinsic
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    vector = Vector(array.dtype)

    def emit(builder: ir.IRBuilder, array: Memory, index: ir.Value, count: ir.Value) -> ir.Value:
        return vector.load(builder, array.address(index), count)

    return instruction(vector(array, types.int64, types.int64), emit)


@intrinsic
def store(_: Any, array: Any, index: Any, count: Any, vector: Any) -> Any:
    def emit(builder: ir.IRBuilder, array: Memory, index: ir.Value, count: ir.Value, value: ir.Value) -> None:
        vector.store(builder, value, array.address(index), count)

    return instruction(types.void(array, types.int64, types.int64, vector), emit)


@njit
def load_ahead(array: Any, index: int, count: int) -> Any:
    """`load`, for a walk through a large array that zigzags too much for the processor to see where it is going."""
    prefetch(array, index + AHEAD)
    return load(array, index, count)


@njit
def store_ahead(array: Any, index: int, count: int, vector: Any) -> None:
    prefetch(array, index + AHEAD)
    store(array, index, count, vector)
