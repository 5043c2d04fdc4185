"""Writing the file of a model or a function that every rank of a group holds."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from nnjit.distributed.files import Written
from nnjit.errors import DataError
from nnjit.training.trainer import Trainable


@contextmanager
def writing_once(model: Trainable, path: str | os.PathLike[str]) -> Iterator[bool]:
    """Gives whether this process is to write the file. Any rank but 0 first waits to see whether rank 0 does."""
    if (group := model._group) is None:
        yield True
        return
    with model._changing:  # within an epoch, ranks on different devices are a rounding apart
        own = Written(os.path.abspath(path), None if model._is_fitting else model._fingerprint())
    is_written = group._rank_zero_writes(own)
    if not is_written and group._files.is_taken(own):
        raise DataError(
            f"Rank 0 has saved its model to {os.fspath(path)}, and that of rank {group.rank} differs from it by now. "
            "To keep both, give each rank its own path."
        )
    yield not is_written
    group._announce(own)
