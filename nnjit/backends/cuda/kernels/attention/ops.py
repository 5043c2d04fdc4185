"""The registry's entries. What they decline runs as the op's decomposition."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.device import CudaDevice
from nnjit.backends.cuda.kernels.attention import passes
from nnjit.backends.cuda.kernels.attention.scores import Rules
from nnjit.backends.cuda.kernels.attention.tiles import BAND, SQUARE_WORDS, THREADS, TILE, Heads, tile_words
from nnjit.backends.cuda.kernels.grid import ceil_divide
from nnjit.backends.cuda.kernels.team import needs_whole_gpu
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.device import Array, Settings
from nnjit.backends.layouts import Layouts, natural
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat, steps
from nnjit.graph import Layout, Spec
from nnjit.ops.attention import Attending, Attention, AttentionGradient, Operands

MOST_BANDS, MOST_ELEMENTS = 4, 2**30


def _operands(op: Attending, inputs: Sequence[Any]) -> Operands:
    return op.operands(inputs[isinstance(op, AttentionGradient) :])


def _bands(x: Operands) -> int:
    return ceil_divide(max(x.key.shape[3], x.value.shape[3]), BAND)


def _shared_bytes(op: Attending, bands: int) -> int:
    tiles = passes.BACKWARD_TILES if isinstance(op, AttentionGradient) else passes.FORWARD_TILES
    return 4 * (tiles * tile_words(bands) + SQUARE_WORDS)


def _declines(op: Attending, specs: Sequence[Spec], device: CudaDevice, settings: Settings) -> str | None:
    bands = _bands(_operands(op, specs))
    if specs[0].dtype != np.float32:
        return f"it takes float32, not {specs[0].dtype}"
    if max(math.prod(specs[0].shape[:3]) * bands * BAND, *(spec.size for spec in specs)) > MOST_ELEMENTS:
        return "its arrays are past its 32-bit indices"
    if bands > MOST_BANDS:
        return f"it takes heads of up to {MOST_BANDS * BAND} features"
    if _shared_bytes(op, bands) > device.shared_bytes:
        return f"heads this wide need {_shared_bytes(op, bands):,} bytes of shared memory"
    return needs_whole_gpu(op, specs, device, settings)


def _layouts(op: Attending, specs: Sequence[Spec], given: Sequence[Layout]) -> Layouts:
    """Heads may stay where a projection left them, if their features lie together. Results lie as their operands do."""
    wanted = [layout if layout[3:] == (3,) else natural(len(layout)) for layout in given]
    return wanted, wanted[1:4] if isinstance(op, AttentionGradient) else wanted[:1]


def _heads(array: Array) -> Heads:
    broadcasting = tuple(0 if length == 1 else step for length, step in zip(array.shape, steps(array), strict=True))
    return Heads(flat(array), tuple(map(np.int32, array.shape)), tuple(map(np.uint32, broadcasting)))


def _launch(program: CudaProgram, call: Call, kernel_for: Callable[[int], Kernel], rows: Array, *args: Any) -> None:
    """Launch `kernel(inputs, *args)` with a block for each tile of `rows`."""
    op, x = call.op, _operands(call.op, call.inputs)

    def or_empty(array: Array | None, ndim: int, dtype: type) -> Array:
        return program.device.empty((0,) * ndim, dtype) if array is None else array

    mask = _heads(or_empty(x.mask, 4, np.float32))
    integers = or_empty(x.key_length, 1, np.int64), or_empty(x.seeds, 3, np.int64)
    rules = Rules(np.float32(op.scale), op.causal, op.threshold, np.float32(op.kept_scale), mask, *integers)
    inputs = passes.Inputs(_heads(x.query), _heads(x.key), _heads(x.value), rules)
    blocks, bands = math.prod(rows.shape[:2]) * ceil_divide(rows.shape[2], TILE), _bands(x)
    program.launch(kernel_for(bands), blocks, THREADS, inputs, *args, shared=_shared_bytes(op, bands))


@kernel(Attention, "cuda", layouts=_layouts, declines=_declines, tuned=True)
def tiled_attention(program: CudaProgram, call: Call) -> None:
    _launch(program, call, passes.forward_kernel, call.output, _heads(call.output))


@kernel(AttentionGradient, "cuda", layouts=_layouts, declines=_declines, tuned=True)
def tiled_attention_gradient(program: CudaProgram, call: Call) -> None:
    cotangent, (dquery, dkey, dvalue) = _heads(call.inputs[0]), call.outputs
    statistics = program.scratch((*dquery.shape[:3], 3), np.float32)
    _launch(program, call, passes.query_gradient_kernel, dquery, cotangent, statistics, _heads(dquery))
    _launch(program, call, passes.key_gradient_kernel, dkey, cotangent, statistics, _heads(dkey), _heads(dvalue))
