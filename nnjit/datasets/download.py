"""Files fetched from mirrors and kept in a cache. Only a file that has passed its checks is ever stored."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import platformdirs
from numpy.typing import NDArray

from nnjit.datasets import idx
from nnjit.errors import DataError, FormatError
from nnjit.support.files import write_atomically
from nnjit.support.first_use import undisturbed

if TYPE_CHECKING:
    from typing_extensions import Buffer

TIMEOUT_SECONDS = 30
GZIP_OVERHEAD_BYTES = 1 << 16


def cache_folder() -> Path:
    return Path(os.environ.get("NNJIT_DATA_DIR") or platformdirs.user_cache_path("nnjit") / "datasets")


def fetch(file: idx.IdxFile, mirrors: Sequence[str], folder: Path) -> NDArray[np.uint8]:
    """The values of `file`: from `folder` if an intact copy is there, else from the first mirror with one."""
    path = folder / f"{file.name}.gz"
    with contextlib.suppress(OSError, FormatError):
        return idx.read(path, file)

    failures = []
    for mirror in mirrors:
        url = f"{mirror}/{path.name}"
        try:
            body = _download(url, limit=file.total_bytes + GZIP_OVERHEAD_BYTES)
            values = idx.parse(io.BytesIO(body), file, origin="its answer")
        except (OSError, FormatError) as error:  # All network errors are OSErrors.
            failures.append(f"  {url}: {error}")
        else:
            _store(path, body)
            return values
    heading = f"Could not download {path.name}. Try again, or pass root= a folder that holds the files."
    raise DataError("\n".join([heading, *failures]))


class _BoundedBuffer(io.BytesIO):
    """Stops a server that never ends its answer."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def write(self, chunk: Buffer, /) -> int:
        written = super().write(chunk)
        if self.tell() > self.limit:
            raise FormatError(f"It sent more than {self.limit:,} bytes, which is too much for this file.")
        return written


def _download(url: str, limit: int) -> bytes:
    try:
        with undisturbed():
            import pooch
    except ImportError:
        raise DataError(
            "Downloading needs pooch: run `pip install pooch`, or pass root= a folder of IDX files."
        ) from None
    # Not `pooch.retrieve`, which can only check the sum of the compressed file.
    body = _BoundedBuffer(limit)
    pooch.HTTPDownloader(chunk_size=1 << 16, timeout=TIMEOUT_SECONDS)(url, body, None)
    return body.getvalue()


def _store(path: Path, body: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, body)
    except OSError as error:
        raise DataError(f"Cannot store {path} ({error}). Set NNJIT_DATA_DIR to a writable folder.") from error
