"""Adding up a tile whose depth was divided: among the crews of a block, and among blocks. The order is fixed."""

from typing import NamedTuple

from numpy import uint32

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.kernels.gemm.staging import QUAD, ZERO
from nnjit.backends.cuda.kernels.grid import ceil_divide
from nnjit.backends.cuda.threads import inline, is_last_block
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array

FAN_IN = 16  # the most parts that one block adds up


class Crew(NamedTuple):
    """This thread's, among those of its block. Where there is only one, these are constants and cost no register."""

    rank: int
    crews: int
    threads: int


class Tree(NamedTuple):
    """Each tile's parts, level after level: one from each block, then one for each `FAN_IN` of those, and so on."""

    parts: Array  # (tiles of all groups, nodes, words of a tile)
    arrivals: Array  # (tiles of all groups, nodes)


def nodes_in_tree(splits: int) -> int:
    return splits + nodes_in_tree(ceil_divide(splits, FAN_IN)) if splits > 1 else 0


@inline
def _put(part: Array, sums: Array, threads: int) -> None:
    own, flat = ptx.onward(part, uint32(cuda.threadIdx.x * QUAD)), ptx.onward(sums, 0)
    for i in range(0, sums.size, QUAD):
        ptx.store4(own, i * threads, (flat[i], flat[i + 1], flat[i + 2], flat[i + 3]))


@inline
def _add(part: Array, sums: Array, threads: int) -> None:
    own, flat = ptx.onward(part, uint32(cuda.threadIdx.x * QUAD)), ptx.onward(sums, 0)
    for i in range(0, sums.size, QUAD):
        quad = ptx.load4(own, i * threads)
        for j in range(QUAD):
            flat[i + j] += quad[j]


@inline
def clear(sums: Array) -> None:
    for i in range(sums.size):
        ptx.onward(sums, 0)[i] = ZERO


@inline
def add_crews(crew: Crew, sums: Array) -> None:
    """The first crew gets the sums of all. They pass through the memory of the stages."""
    if crew.crews == 1:
        return
    shared, words = cuda.shared.array(0, sums.dtype, alignment=16), sums.size * crew.threads
    cuda.syncthreads()
    if crew.rank:
        _put(ptx.onward(shared, uint32((crew.rank - 1) * words)), sums, crew.threads)
    cuda.syncthreads()
    for other in range(0 if crew.rank else crew.crews - 1):
        _add(ptx.onward(shared, uint32(other * words)), sums, crew.threads)


@inline
def add_blocks(crew: Crew, tree: Tree, sums: Array) -> bool:
    """Whether this block is the one that ends with the sums of all. The last of each `FAN_IN` goes on for them."""
    tile = uint32(cuda.blockIdx.z * cuda.gridDim.x + cuda.blockIdx.x)
    level, node, count = uint32(0), uint32(cuda.blockIdx.y), uint32(cuda.gridDim.y)
    while count > 1:
        first = uint32(node // FAN_IN * FAN_IN)
        siblings = uint32(min(uint32(count - first), uint32(FAN_IN)))
        if crew.rank == 0:
            _put(tree.parts[tile, uint32(level + node)], sums, crew.threads)
        if not is_last_block(tree.arrivals[tile], level + first, siblings):
            return False
        clear(sums)
        for sibling in range(crew.rank, siblings, crew.crews):
            _add(tree.parts[tile, uint32(level + first + sibling)], sums, crew.threads)
        add_crews(crew, sums)
        level, node, count = uint32(level + count), uint32(node // FAN_IN), uint32((count + FAN_IN - 1) // FAN_IN)
    return True
