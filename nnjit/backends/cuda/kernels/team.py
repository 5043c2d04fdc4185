"""Teams: neighbouring threads that reduce something together, by shuffles within a warp.

A team is `depth` rows of `width` threads, and it combines the values in each of its columns. A row of an
array takes a team of width 1; the columns of a matrix take a wide one, so that its reads coalesce. Short
reductions take small teams, many to a block. The order of combining is fixed, so results repeat bit for bit.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nnjit.backends.cuda.context import Kernel
from nnjit.backends.cuda.device import CudaDevice
from nnjit.backends.cuda.kernels.grid import ceil_divide, split
from nnjit.backends.cuda.kernels.scalar import larger
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import THREADS, device_function, my_thread
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array, Settings
from nnjit.graph import Op, Spec

WARP = 32
ALL_LANES = 0xFFFFFFFF
TERMS_PER_THREAD = 4  # with fewer, combining costs more than reading


def needs_real_gpu(op: Op, specs: Sequence[Spec], device: CudaDevice, settings: Settings) -> str | None:
    return "Numba's simulator runs only portable kernels" if device.simulated else None


def needs_whole_gpu(op: Op, specs: Sequence[Spec], device: CudaDevice, settings: Settings) -> str | None:
    """For a kernel that looks at its own grid."""
    return "it needs a grid of its own" if settings.one_block else needs_real_gpu(op, specs, device, settings)


class Team(NamedTuple):
    depth: int
    width: int

    @classmethod
    def fitting(cls, terms: int, columns: int = 1) -> "Team":
        """The team for reducing `terms` elements in each of `columns` adjacent columns."""
        width = min(_power_of_two(columns), WARP)
        return cls(min(_power_of_two(ceil_divide(terms, TERMS_PER_THREAD)), THREADS // width), width)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def launch_teams(
    program: CudaProgram, kernel: Kernel, team: Team, tasks: int, columns: int, *args: Any, may_follow: bool = False
) -> None:
    """Launch `kernel(team, *args)` with enough teams, side by side, to cover `columns` for each task."""
    threads = tasks * ceil_divide(columns, team.width) * team.depth * team.width
    program.launch_blocks(kernel, ceil_divide(threads, THREADS), team, *args, may_follow=may_follow)


@device_function
def my_place(team: Team, columns: int) -> tuple[int, int, int]:
    """This thread's task, its rank among those that share its column, and that column.

    The task or the column may be past the end. Such a thread reads nothing, but must still help to combine.
    """
    rest, across = split(my_thread(), team.width)
    rest, rank = split(rest, team.depth)
    task, strip = split(rest, split(columns + team.width - 1, team.width)[0])
    return task, rank, strip * team.width + across


def _team_reduction(combine: Callable[[Any, Any], Any]) -> Any:
    combine = device_function(combine)

    @device_function
    def reduction(team: Team, value: Any, exchange: Array) -> Any:
        size = team.depth * team.width
        distance = team.width
        while distance < min(size, WARP):
            value = combine(value, cuda.shfl_xor_sync(ALL_LANES, value, distance))
            distance *= 2
        if size > WARP:
            thread = cuda.threadIdx.x
            exchange[thread] = value
            cuda.syncthreads()
            first = (thread & -size) + (thread & (WARP - 1))  # this lane of the team's first warp
            value = exchange[first]
            for other in range(first + WARP, first + size, WARP):
                value = combine(value, exchange[other])
            cuda.syncthreads()
        return value

    return reduction


# Each gives every thread the result for its column. The whole block must call it, with a shared array of
# `THREADS` elements as `exchange`.
team_sum = _team_reduction(lambda a, b: a + b)
team_min = _team_reduction(lambda a, b: a if a < b else b)
team_max = _team_reduction(larger)
