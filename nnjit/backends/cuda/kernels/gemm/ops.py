"""The registry's entries: for each op, one on tensor cores, one in plain float32, and one in float64."""

import math
from collections.abc import Sequence
from functools import partial

from nnjit.backends.cuda.device import CudaDevice
from nnjit.backends.cuda.kernels import depthwise
from nnjit.backends.cuda.kernels.gemm import passes
from nnjit.backends.cuda.kernels.gemm.launch import launch_float64_product, launch_product
from nnjit.backends.cuda.kernels.gemm.matrices import MOST_PIXELS, Product
from nnjit.backends.cuda.kernels.gemm.tiling import SIDES
from nnjit.backends.cuda.kernels.team import needs_whole_gpu
from nnjit.backends.cuda.program import MAX_GRID, CudaProgram
from nnjit.backends.device import Array, Settings
from nnjit.backends.layouts import (
    OUTPUTS_LAST,
    ROW_MAJOR,
    LayoutRule,
    fixed,
    images_by_filters,
    images_by_images,
    matrices,
    weight_and_bias,
)
from nnjit.backends.registry import Call, any_formula, kernel
from nnjit.backends.strides import matrix_starts
from nnjit.graph import Op, Spec
from nnjit.ops.conv import Conv2d, Conv2dInputGradient, Conv2dWeightGradient, Convolution
from nnjit.ops.dense import Linear, LinearInputGradient, LinearWeightGradient
from nnjit.ops.matrix_product import Matmul
from nnjit.ops.weight_and_bias import WeightAndBiasGradients
from nnjit.ops.window import Window

MOST_ELEMENTS = 2**31 - 256  # which leaves room to fill out a table
MOST_SECTION_ENTRIES = 2**22  # 32 MiB for each operand
DEPTHWISE_GROUPS = 8  # with fewer, a narrow output wastes as much of a tile
FEWEST_RESULTS = 128  # in each matrix of a stack: an eighth of the smallest tile
ONE_PIXEL = Window.over((1, 1), size=1, stride=1, padding=0, dilation=1)

PASSES = {
    Linear: passes.forward,
    LinearInputGradient: passes.input_gradient,
    LinearWeightGradient: passes.weight_gradient,
    Conv2d: passes.forward,
    Conv2dInputGradient: passes.input_gradient,
    Conv2dWeightGradient: passes.weight_gradient,
}
LAYOUTS: dict[type[Op], LayoutRule] = {
    Linear: fixed(ROW_MAJOR, OUTPUTS_LAST),
    LinearInputGradient: fixed(ROW_MAJOR, OUTPUTS_LAST),
    LinearWeightGradient: fixed(output=OUTPUTS_LAST),
    Conv2d: images_by_filters,
    Conv2dInputGradient: images_by_filters,
    Conv2dWeightGradient: images_by_images,
    WeightAndBiasGradients: weight_and_bias,
    Matmul: matrices,
}


def tiled_product(program: CudaProgram, call: Call) -> None:
    _lower(program, call, "full")


def tensor_core_product(program: CudaProgram, call: Call) -> None:
    _lower(program, call, program.settings.precision)


def tiled_float64_product(program: CudaProgram, call: Call) -> None:
    product, output, bias = _as_product(call)
    launch_float64_product(program, product, output, bias)


def _lower(program: CudaProgram, call: Call, precision: str) -> None:
    column_sums = None
    if isinstance(call.op, WeightAndBiasGradients):
        column_sums, call = call.outputs[1], Call(call.op.product, call.inputs, call.outputs[:1], call.layouts[:3])
    product, output, bias = _as_product(call)
    launch_product(program, product, precision, output, bias, call.epilogue, column_sums)


def _as_product(call: Call) -> tuple[Product, Array, Array | None]:
    """The product, the array that it fills, and its bias."""
    if isinstance(call.op, Matmul):
        return passes.stack(matrix_starts(call), *call.inputs), call.output, None
    first, second, *bias, output = call.stored
    arrays = [first, second, output]
    if isinstance(call.op, Convolution):
        window, groups = call.op.window, call.op.groups
    else:
        window, groups = ONE_PIXEL, 1
        weight = 2 if isinstance(call.op, LinearWeightGradient) else 1
        arrays = [a[None, None] if i == weight else a.reshape(-1, 1, 1, a.shape[-1]) for i, a in enumerate(arrays)]
    return PASSES[type(call.op)](window, groups, *arrays), output, bias[0] if bias else None


def _unsuited(
    op: Op, specs: Sequence[Spec], device: CudaDevice, settings: Settings, dtype: str = "float32"
) -> str | None:
    if reason := needs_whole_gpu(op, specs, device, settings):
        return reason
    if isinstance(op, Convolution) and not depthwise.objection(op, specs, device, settings):
        return "a depthwise convolution would leave its tiles nearly empty"
    if specs[0].dtype != dtype:
        return f"it takes {dtype}, not {specs[0].dtype}"
    if (largest := max(spec.size for spec in (*specs, op.infer(*specs)))) > MOST_ELEMENTS:
        return f"an array of {largest:,} elements is past its 32-bit indices"
    if isinstance(op, Convolution):
        if op.window.padded[0] * op.window.padded[1] > MOST_PIXELS:
            return f"it takes padded images of up to {MOST_PIXELS:,} pixels, not {op.window.padded}"
        if op.groups > MAX_GRID[2]:
            return f"it takes up to {MAX_GRID[2]:,} groups, not {op.groups:,}"
    if isinstance(op, Matmul):
        entries = math.prod(op.infer(*specs).shape[:-2]) * (max(specs[0].shape[-2:]) + SIDES[-1])
        if entries > MOST_SECTION_ENTRIES:
            return f"its matrices would need tables of {entries:,} entries"
    if isinstance(op, Conv2dInputGradient):
        entries = passes.taps_in_sections(op.window) * specs[1].shape[0] // op.groups
        if entries > MOST_SECTION_ENTRIES:
            return f"a window of {op.window.size} would need tables of {entries:,} entries"
    return None


def _product_of(op: Op) -> Op:
    return op.product if isinstance(op, WeightAndBiasGradients) else op


def _unsuited_to_tiles(
    op: Op, specs: Sequence[Spec], device: CudaDevice, settings: Settings, dtype: str = "float32"
) -> str | None:
    op = _product_of(op)
    if isinstance(op, Convolution) and op.groups >= DEPTHWISE_GROUPS:
        weight = op.weight_spec(*specs)
        if weight.shape[1] == 1:
            return "groups of one channel would leave its tiles nearly empty"
    if isinstance(op, Matmul) and specs[0].shape[-2] * specs[1].shape[-1] < FEWEST_RESULTS:
        return "matrices this small would leave its tiles nearly empty"
    return _unsuited(op, specs, device, settings, dtype)


def _unsuited_to_tensor_cores(op: Op, specs: Sequence[Spec], device: CudaDevice, settings: Settings) -> str | None:
    if settings.precision == "full":
        return 'it rounds its inputs, and the precision is "full"'
    if reason := _unsuited(_product_of(op), specs, device, settings):
        return reason
    if device.compute_capability < (8, 0):
        return "{} needs compute capability 8.0, not {}.{}".format(settings.precision, *device.compute_capability)
    return None


_unsuited_to_float64 = partial(_unsuited_to_tiles, dtype="float64")

for _op, _layouts in LAYOUTS.items():
    if _op is not WeightAndBiasGradients:
        kernel(_op, "cuda", layouts=_layouts, declines=_unsuited_to_float64, tuned=True)(tiled_float64_product)
    for _lowering, _declines in (tiled_product, _unsuited_to_tiles), (tensor_core_product, _unsuited_to_tensor_cores):
        kernel(_op, "cuda", layouts=_layouts, declines=_declines, fuses=any_formula, tuned=True)(_lowering)
