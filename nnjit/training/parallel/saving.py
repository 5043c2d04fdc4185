"""`save` and `export_onnx`, for a model that every rank of a group holds."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nnjit.distributed.files import Written
from nnjit.errors import DataError
from nnjit.saving.file import checksum
from nnjit.training.parallel import likeness

if TYPE_CHECKING:
    from nnjit.training.model import Model


@contextmanager
def writing_once(model: Model, path: str | os.PathLike[str]) -> Iterator[bool]:
    """Gives whether this process is to write the file. Any rank but 0 first waits to see whether rank 0 does."""
    if (group := model._group) is None:
        yield True
        return
    own = Written(os.path.abspath(path), _fingerprint(model))
    is_written = group._rank_zero_writes(own)
    if not is_written and group._files.is_taken(own):
        raise DataError(
            f"Rank 0 has saved its model to {os.fspath(path)}, and that of rank {group.rank} differs from it by now. "
            "To keep both, give each rank its own path."
        )
    yield not is_written
    group._announce(own)


def _fingerprint(model: Model) -> object:
    """It leaves out the devices and threads, which are each rank's own."""
    with model._changing:
        if model._is_fitting:  # within an epoch, ranks on different devices are a rounding apart
            return None
        state = model._runtime.state
        return checksum("", state.read()), likeness.of_settings(model._runtime), state.steps, model._epochs
