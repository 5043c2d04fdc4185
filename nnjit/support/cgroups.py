"""Linux's control groups, through which a container or a service is given its limits."""

import re
from collections.abc import Iterator
from pathlib import Path

MOUNT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def folders(controller: str, mount: Path = MOUNT, membership: Path = MEMBERSHIP) -> Iterator[Path]:
    """Where the limits of this process's group, and of each group around it, may lie, for cgroup v2 and v1.

    Not all of them exist: a container often has its own group at the top, under whatever name the host gives it.
    """
    groups = {"": "", controller: ""}  # by hierarchy; that of v2 has no name
    for names, group in re.findall(r"^\d+:([^:\n]*):/(.*)$", text(membership), re.MULTILINE):
        if not names:
            groups[""] = group
        elif controller in names.split(","):  # as in "cpu,cpuacct", which most systems also link to as "cpu"
            groups[names] = groups[controller] = group
    for hierarchy, group in groups.items():
        yield from (mount / hierarchy / each for each in (Path(group), *Path(group).parents))


def text(path: Path) -> str:
    """What one of the kernel's files holds, or nothing if this system lacks it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
