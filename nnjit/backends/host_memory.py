"""How much of the host's memory is left.

Linux grants memory that it does not have, and kills the process once that is written to. So a size is checked first.
"""

import math
import re
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nnjit.backends.device import ALIGNMENT
from nnjit.errors import DeviceError
from nnjit.support import cgroups

UNCHECKED_BYTES = 2**24  # below this, asking costs more than allocating
CGROUP_FILES = (  # for cgroup v2 and v1: the limit, its use, and the part of that which is only cache
    ("memory.max", "memory.current", "(?:in)?active_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
)

_granted: dict[object, int] = {}  # the sizes of the large live blocks, which may not have been written to yet


def allocate(nbytes: int) -> np.ndarray:
    """Uninitialised, aligned bytes."""
    require(nbytes, "An array")
    try:
        memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise DeviceError(f"The CPU is out of memory: {nbytes:,} bytes were needed in one piece.") from None
    if nbytes >= UNCHECKED_BYTES:
        _granted[key := object()] = nbytes
        weakref.finalize(memory, _granted.pop, key)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + nbytes]


def require(nbytes: int, what: str) -> None:
    if nbytes >= UNCHECKED_BYTES and nbytes > (free := free_bytes()):
        raise DeviceError(
            f"The CPU is out of memory. {what} needs {nbytes:,} bytes ({nbytes / 2**30:,.1f} GiB), and "
            f"{free / 2**30:,.1f} GiB are free. Use a smaller net or batch, or free other models."
        )


def free_bytes(root: Path = Path("/")) -> float:
    """The bytes still free: the least that the machine, the container and the process's limits leave, or infinity."""
    machine, status, limits = (cgroups.text(root / "proc" / name) for name in ("meminfo", "self/status", "self/limits"))
    physical = 1024 * _total("MemAvailable|SwapFree", machine) if "MemAvailable" in machine else math.inf
    unwritten = max(0, sum(_granted.copy().values()) - 1024 * _total("RssAnon|VmSwap", status))
    rooms = [room - unwritten for room in (physical, *_cgroup_rooms(root))]
    for limit, used in ("Max address space", "VmSize"), ("Max data size", "VmData"):
        rooms.append((_total(limit, limits) or math.inf) - 1024 * _total(used, status))
    return max(0, min(rooms))


def _cgroup_rooms(root: Path) -> Iterator[int]:
    """What is left in the process's group, and in each group around it."""
    for folder in cgroups.folders("memory", root / "sys/fs/cgroup", root / "proc/self/cgroup"):
        for limit_file, use_file, cache in CGROUP_FILES:
            if (limit := cgroups.text(folder / limit_file)).isdigit() and (
                use := cgroups.text(folder / use_file)
            ).isdigit():
                yield int(limit) - int(use) + _total(cache, cgroups.text(folder / "memory.stat"))


def _total(names: str, table: str) -> int:
    return sum(map(int, re.findall(rf"^(?:{names}):?\s+(\d+)", table, re.MULTILINE)))
