"""Checking the settings that users give, and filling in their defaults."""

import math
import os
from pathlib import Path

from nnjit.backends.device import Settings
from nnjit.errors import DataError
from nnjit.support import launcher
from nnjit.support.options import whole_number

PRECISIONS = ("full", "tf32", "bf16")
QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # cgroup v2, and v1


def checked_settings(threads: int | None = None, precision: str = "full") -> Settings:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise DataError(f"`precision` must be one of {', '.join(map(repr, PRECISIONS))}, but got {precision!r}.")
    return Settings(usable_cores() if threads is None else whole_number("threads", threads), precision)


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, or fewer if its container has a quota. Ranks on a host share them."""
    own, ranks = _cores_of(0), launcher.ranks_on_this_host()
    # A rank that `mpiexec` has bound to some of its cores has its share already.
    for_all_ranks = own | _cores_of(os.getppid()) if ranks > 1 else own
    return max(1, min(len(own), _within_quota(len(for_all_ranks), cgroup) // ranks))


def _cores_of(process: int) -> set[int]:
    return os.sched_getaffinity(process) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _within_quota(cores: int, cgroup: Path) -> int:
    for files in QUOTA_FILES:
        try:
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
        except (OSError, ValueError):  # no such cgroup, or a quota of "max"
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores
