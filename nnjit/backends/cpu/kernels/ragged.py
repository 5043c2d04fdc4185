"""Matrix products over the real steps of a ragged batch. Their tables of offsets are made at run time."""

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.kernels.copy import clear
from nnjit.backends.cpu.kernels.gemm import Product, multiply
from nnjit.backends.cpu.kernels.gemm_shards import cost, new_block
from nnjit.backends.cpu.kernels.panels import panel_width
from nnjit.backends.cpu.program import CpuProgram, Launch, streaming
from nnjit.backends.cpu.simd import lanes_of, load, store
from nnjit.backends.layouts import OUTPUTS_LAST, fixed
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat
from nnjit.ops.ragged import RaggedInputGradient, RaggedWeightGradient


@njit
def real_length(length: int, steps: int) -> int:
    return length if 0 <= length <= steps else steps


@njit
def clear_padding(sequences: np.ndarray, lengths: np.ndarray) -> None:
    """`sequences` is (batch, steps, features)."""
    for row in range(len(sequences)):
        for step in range(real_length(lengths[row], sequences.shape[1]), sequences.shape[1]):
            clear(sequences[row, step])


@njit
def list_steps(
    lengths: np.ndarray, steps: int, share: tuple, widths: tuple, offsets: np.ndarray, count: np.ndarray
) -> None:
    """Write where the real steps start in two arrays of `widths` features, and how many there are.

    Only an even part of them is listed: `share` is its number, and how many parts there are.
    """
    total = 0
    for row in range(len(lengths)):
        total += real_length(lengths[row], steps)
    start, stop, place = total * share[0] // share[1], total * (share[0] + 1) // share[1], 0
    for row in range(len(lengths)):
        length = real_length(lengths[row], steps)
        for step in range(max(start - place, 0), min(stop - place, length)):
            for n in range(2):
                offsets[n, place + step - start] = (row * steps + step) * widths[n]
        place += length
    count[0] = stop - start


@njit
def gather_rows(source: np.ndarray, starts: np.ndarray, count: np.ndarray, target: np.ndarray) -> None:
    width = target.shape[1]
    for row in range(count[0]):
        for j in range(0, width, lanes_of(source)):
            store(target, row * width + j, width - j, load(source, starts[row] + j, width - j))


@njit
def multiply_listed(p: Product, height: np.ndarray, depth: np.ndarray, block: np.ndarray) -> None:
    """The product, cut down to its first `height[0]` rows and `depth[0]` terms."""
    a_rows, a_depths, c_rows = p.a_rows[: height[0]], p.a_depths[: depth[0]], p.c_rows[: height[0]]
    left, right, result = (p.a, a_rows, a_depths), (p.b, p.b_depth_step, 1), (p.c, c_rows, p.width, p.bias)
    multiply(Product(*(left + right + result + (False, 1, (0, 0, 0), 0))), block)


def launch_clearing(program: CpuProgram, lengths: np.ndarray, *arrays: np.ndarray) -> None:
    """Write zeros to the padding of these batches of sequences."""
    parts = program.split(len(lengths), streaming(*arrays) / 2)
    program.launch_shards([(clear_padding, array[part], lengths[part]) for array in arrays] for part in parts)


def launch_ragged_product(
    program: CpuProgram, x: np.ndarray, matrix: np.ndarray, bias: np.ndarray, lengths: np.ndarray, y: np.ndarray
) -> None:
    """y = x @ matrix + bias on the real steps. All are row-major, and an empty bias means none."""
    (batch, steps, depth), width = x.shape, y.shape[2]
    every = np.arange(batch * steps)
    whole = Product(flat(x), every, np.arange(depth), flat(matrix), width, 1, flat(y), every, width, bias)
    shards = min(program.shard_count(cost(whole)), len(every))

    def shard(number: int) -> list[Launch]:
        offsets, count = program.scratch((2, -(-len(every) // shards)), np.int64), program.scratch((1,), np.int64)
        own = whole._replace(a_rows=offsets[0], c_rows=offsets[1])
        return [
            (list_steps, lengths, steps, (number, shards), (depth, width), offsets, count),
            (multiply_listed, own, count, np.array([depth]), new_block(program, y.dtype)),
        ]

    program.launch_shards(map(shard, range(shards)))


@kernel(RaggedInputGradient, "cpu")
def ragged_input_gradient(program: CpuProgram, call: Call) -> None:
    cotangent, weight, lengths = call.inputs
    launch_ragged_product(program, cotangent, weight, weight[0, :0], lengths, call.output)
    launch_clearing(program, lengths, call.output)


@kernel(RaggedWeightGradient, "cpu", layouts=fixed(output=OUTPUTS_LAST))
def ragged_weight_gradient(program: CpuProgram, call: Call) -> None:
    """Each thread takes some of the cotangent's columns. It copies their real steps together, as `gemm` needs `b`."""
    (cotangent, x, lengths), c = call.inputs, flat(call.output)
    (batch, steps, height), width = x.shape, cotangent.shape[2]
    offsets, count = program.scratch((2, batch * steps), np.int64), program.scratch((1,), np.int64)
    rows = np.arange(height)
    whole = Product(flat(x), rows, offsets[0], flat(cotangent), width, 1, c, rows * width, width, c[:0])

    def shard(part: slice) -> list[Launch]:
        own = whole.columns(part)
        b = program.scratch((batch * steps, own.width), c.dtype)
        product = own._replace(b=flat(b), b_depth_step=own.width)
        return [
            (gather_rows, own.b, offsets[1], count, b),
            (multiply_listed, product, np.array([height]), count, new_block(program, c.dtype)),
        ]

    program.launch(list_steps, lengths, steps, (0, 1), (height, width), offsets, count)
    program.launch_shards(map(shard, program.split(width, cost(whole), panel_width(c.dtype))))
