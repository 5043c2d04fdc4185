"""A sequence of launches that runs as one CUDA graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnjit.backends.cuda.arguments import leaves, pack
from nnjit.backends.cuda.array import DeviceArray
from nnjit.backends.cuda.context import Dimensions, Kernel, Launch
from nnjit.backends.cuda.one_block import followed_by
from nnjit.backends.cuda.threads import THREADS
from nnjit.backends.device import Program, Settings
from nnjit.errors import DeviceError

if TYPE_CHECKING:
    from nnjit.backends.cuda.device import CudaDevice

# The same on every card since compute capability 3.0.
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024

MOST_FOLLOWERS = 6  # each run of them is a kernel to compile
MOST_JOINT_ARGUMENT_BYTES = 4000  # a launch takes 4,096, and the count of blocks needs some


class CudaProgram(Program):
    device: CudaDevice

    def __init__(self, device: CudaDevice, settings: Settings) -> None:
        super().__init__(device, settings)
        self.launches: list[Launch] = []  # these keep the arrays alive
        self._prepared: list[Any] = []
        self._open: list[Launch] = []  # the last launch and its followers, while it may get more
        self._replay: Callable[[int], None] | None = None

    def launch(
        self,
        kernel: Kernel,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *args: Any,
        shared: int = 0,
    ) -> None:
        """Record `kernel[grid, block](*args)`, with `shared` bytes of dynamic shared memory.

        An argument is a `DeviceArray`, an `int` (as int64), a `bool`, a NumPy scalar, or a tuple or named
        tuple of arguments. Scalars are fixed from now on. An empty grid records nothing.
        """
        launch = Launch(kernel, _dimensions(grid), _dimensions(block), args, operator.index(shared))
        if self._accepts(launch):
            self._close()
            self._add(launch)

    def launch_blocks(self, kernel: Kernel, blocks: int, *args: Any, may_follow: bool = False) -> None:
        """As `launch`, for a built-in kernel with blocks of `THREADS`, none of which leaves before a barrier.

        In a program that runs unattended, a lone block that `may_follow` gets no launch of its own. It is a
        *follower* of the kernel before it, whose last block runs it; see `one_block`.
        """
        launch = Launch(kernel, _dimensions(blocks), _dimensions(THREADS), args, 0)
        if not self._accepts(launch):
            return
        if not (may_follow and blocks == 1 and self._has_room_for(launch)):
            self._close()
        self._open.append(launch)
        if self.device.simulated or not self.runs_unattended:
            self._close()

    def _has_room_for(self, follower: Launch) -> bool:
        arguments = tuple(launch.args for launch in (*self._open, follower))
        return len(self._open) <= MOST_FOLLOWERS and pack(arguments).nbytes <= MOST_JOINT_ARGUMENT_BYTES

    def _close(self) -> None:
        if not self._open:
            return
        (leader, *followers), self._open = self._open, []
        if followers:
            kernel = followed_by(leader.kernel, tuple(follower.kernel for follower in followers))
            args = self.constant(np.zeros(1, np.uint32)), leader.args, *(follower.args for follower in followers)
            leader = leader._replace(kernel=kernel, args=args)
        self._add(leader)

    def _add(self, launch: Launch) -> None:
        self._prepared.append(self.device.context.prepare(launch))
        self.launches.append(launch)

    def finish(self) -> None:
        self._close()
        self._replay = self.device.context.record(self._prepared)

    def run(self, repeats: int = 1) -> None:
        if self._replay is None:
            raise RuntimeError("Call `finish` on a program before running it.")
        self._replay(repeats)

    def _accepts(self, launch: Launch) -> bool:
        """Whether the launch has anything to do. It raises if the launch cannot be made."""
        if self._replay is not None:
            raise RuntimeError("This program is finished, so it takes no more launches.")
        if 0 in launch.grid:
            return False
        refusal = f"Cannot launch {launch.kernel.__name__} on {self.device}"
        for name, lengths, limits in ("grid", launch.grid, MAX_GRID), ("block", launch.block, MAX_BLOCK):
            if not all(0 < length <= limit for length, limit in zip(lengths, limits, strict=True)):
                raise DeviceError(f"{refusal}: its {name} is {lengths}, and must be positive and within {limits}.")
        if (threads := math.prod(launch.block)) > MAX_THREADS:
            raise DeviceError(f"{refusal}: its block has {threads} threads, and the limit is {MAX_THREADS}.")
        if not 0 <= launch.shared <= (limit := self.device.shared_bytes):
            raise DeviceError(f"{refusal}: it needs {launch.shared} bytes of shared memory, of at most {limit}.")
        for argument in leaves(launch.args):
            if isinstance(argument, DeviceArray):
                self.device.check_resident(argument)
                # A misaligned access would end all use of the GPU by this process.
                if argument.size and math.gcd(argument.address, *argument.strides) % argument.dtype.alignment:
                    raise DeviceError(f"{refusal}: the elements of {argument} are not aligned.")
        return True


def _dimensions(lengths: Any) -> Dimensions:
    given = tuple(lengths) if isinstance(lengths, Sequence) else (lengths,)
    if not 1 <= len(given) <= 3:
        raise DeviceError(f"A grid or a block has one to three dimensions, but got {given}.")
    x, y, z = map(operator.index, (*given, 1, 1)[:3])
    return x, y, z
