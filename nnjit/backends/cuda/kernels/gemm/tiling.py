"""Choosing how a product is cut up, by a rough count of cycles.

The constants come from instruction counts and typical latencies, not from timings.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from nnjit.backends.cuda.device import CudaDevice
from nnjit.backends.cuda.kernels.gemm import packed
from nnjit.backends.cuda.kernels.gemm.kernel import most_crews, shared_bytes
from nnjit.backends.cuda.kernels.gemm.matrices import Product, covering
from nnjit.backends.cuda.kernels.gemm.packing import STRIP
from nnjit.backends.cuda.kernels.gemm.splits import FAN_IN, nodes_in_tree
from nnjit.backends.cuda.kernels.gemm.staging import STEP
from nnjit.backends.cuda.program import MAX_GRID

SIDES = (32, 64, 128)
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
CREWS = (1, 2, 4, 8)
MOST_PART_FLOATS = 2**24  # of scratch memory, for all the splits together
MOST_PACKED_FLOATS = 2**26  # for the copies of both operands

PRODUCTS_PER_CYCLE = {"full": 128, "tf32": 512, "bf16": 1024}  # on one multiprocessor
LOAD_CYCLES = 3  # in a step, for each row of the tile
LATENCY_CYCLES = 600  # of global memory: no step is quicker, however idle the multiprocessor
OVERHEAD_STEPS = 2  # to fill the first stage and to write the tile
MEETING_CYCLES = 2500  # for blocks to write their parts, and learn which is the last
PART_FLOATS_PER_CYCLE = 8  # that one block reads back
LAUNCH_CYCLES = 4000
PACKED_EFFICIENCY = 0.92
PACKED_FLOATS_PER_CYCLE = 1.5  # read and written, on one multiprocessor


class Tiling(NamedTuple):
    side: int
    splits: int = 1  # the blocks that share a tile's depth
    crews: int = 1  # in each of them


def choose_tiling(product: Product, precision: str, device: CudaDevice) -> Tiling | None:
    """The fastest for `matrix_product`, or None if packing the operands is faster still."""
    tilings = map(Tiling._make, itertools.product(SIDES, SPLITS, CREWS))
    possible = [tiling for tiling in tilings if _fits(tiling, product, precision, device)]
    cycles, best = min((_cycles(tiling, product, precision, device.multiprocessors), tiling) for tiling in possible)
    return None if _packed_cycles(product, precision, device) < cycles else best


def tiles_of(product: Product, side: int) -> np.ndarray:
    """How many tiles each section has, in all groups."""
    return covering(product.left.outer.lengths, side) * covering(product.columns, side) * product.groups


def _fits(tiling: Tiling, product: Product, precision: str, device: CudaDevice) -> bool:
    side, splits, crews = tiling
    if splits * crews == 1:
        return True
    return (
        crews <= most_crews(side)
        and (splits * crews - 1) * STEP < product.left.depth.lengths.max()
        and tiles_of(product, side).sum() * nodes_in_tree(splits) * side * side <= MOST_PART_FLOATS
        and shared_bytes(side, precision, crews) <= device.shared_bytes
    )


def _cycles(tiling: Tiling, product: Product, precision: str, multiprocessors: int) -> float:
    side, splits, crews = tiling
    blocks = tiles_of(product, side) * splits
    steps = covering(product.left.depth.lengths, STEP * splits * crews) + OVERHEAD_STEPS
    step_cycles = crews * (side * side * STEP / PRODUCTS_PER_CYCLE[precision] + side * LOAD_CYCLES)
    busiest = covering(blocks.sum(), multiprocessors) * np.average(steps, weights=blocks) * step_cycles
    slowest = steps.max() * max(step_cycles, LATENCY_CYCLES)
    return max(busiest, slowest) + (crews > 1) * LATENCY_CYCLES / 2 + _tree_cycles(side, splits)


def _tree_cycles(side: int, splits: int) -> float:
    if splits == 1:
        return 0
    level = MEETING_CYCLES + min(splits, FAN_IN) * side * side / PART_FLOATS_PER_CYCLE
    return level + _tree_cycles(side, covering(splits, FAN_IN))


def _packed_cycles(product: Product, precision: str, device: CudaDevice) -> float:
    depths = covering(product.left.depth.lengths, packed.stage_depth(precision)) * packed.stage_depth(precision)
    down, across = covering(product.left.outer.lengths, packed.ROWS), covering(product.columns, packed.COLUMNS)
    rows, columns = int(down.sum()) * packed.ROWS, across * packed.COLUMNS
    floats = rows * int(depths.max()) + columns * int(depths.sum())
    fits = 0 < floats <= MOST_PACKED_FLOATS and rows > 0 and max(rows, columns) <= MAX_GRID[1] * STRIP
    if not (product.groups == 1 and fits and device.compute_capability >= (8, 0)):
        return math.inf
    products = packed.ROWS * packed.COLUMNS * (np.average(depths, weights=down) + OVERHEAD_STEPS * STEP)
    multiplying = covering(down.sum() * across, device.multiprocessors) * products / PRODUCTS_PER_CYCLE[precision]
    packing = 2 * LAUNCH_CYCLES + floats / (PACKED_FLOATS_PER_CYCLE * device.multiprocessors)
    return multiplying / PACKED_EFFICIENCY + packing
