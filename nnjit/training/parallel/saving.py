"""`save`, for a model that every rank of a group holds."""

from __future__ import annotations

import os

from nnjit import saving
from nnjit.distributed.group import Group, Saved
from nnjit.errors import DataError
from nnjit.saving import Snapshot
from nnjit.saving.file import checksum


def save_once(group: Group, path: str | os.PathLike[str], snapshot: Snapshot, is_fitting: bool) -> None:
    """Rank 0 writes, and the others wait for it. One that asks for a file that rank 0 does not, writes it itself."""
    name = os.path.abspath(path)
    # Within an epoch, ranks on different devices are a rounding apart.
    own = Saved(name, None if is_fitting else checksum("", snapshot.weights))
    is_taken = False
    for written in group._saves_of_rank_zero():
        if written == own:
            return
        is_taken |= written.path == name
    if is_taken:
        raise DataError(
            f"Rank 0 has saved its model to {os.fspath(path)}, but that of rank {group.rank} has other weights by "
            "now. To keep both, give each rank its own path."
        )
    saving.write(path, snapshot)
    group._announce_saved(own)
