"""Working memory for plans that never run at the same time."""

from __future__ import annotations

from collections import defaultdict

from nnjit.backends import host_memory
from nnjit.backends.device import Array, Scratch
from nnjit.backends.devices import open_device
from nnjit.errors import DeviceError


class Workspace:
    """An arena and the kernels' scratch on each device, which all its plans share.

    A plan holds addresses, so an arena that is outgrown stays for the plans that were made on it. The next is at least
    twice as large, so all of them together take under four times what the largest plan needs.
    """

    def __init__(self) -> None:
        self.scratch: defaultdict[str, Scratch] = defaultdict(Scratch)
        self._arenas: dict[str, Array] = {}

    @property
    def nbytes(self) -> int:
        return sum(arena.nbytes for arena in self._arenas.values())

    def arena(self, name: str, nbytes: int) -> Array:
        if name not in self._arenas or self._arenas[name].nbytes < nbytes:
            host_memory.require(nbytes if name == "cpu" else 0, "One batch")
            doubled = 2 * self._arenas.pop(name).nbytes if name in self._arenas else 0
            try:
                self._arenas[name] = open_device(name).allocate(max(nbytes, doubled))
            except DeviceError:
                self._arenas[name] = open_device(name).allocate(nbytes)
        return self._arenas[name][:nbytes]
