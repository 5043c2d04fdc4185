"""Writing a file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnjit.errors import DataError


def write_atomically(path: str | os.PathLike[str], *parts: bytes | bytearray | memoryview) -> None:
    """Write a file so that, whatever happens, it holds its old content or all of the new. A link to it stays a link."""
    with _drafting(path) as (draft, target):
        with draft.open("xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)


def require_writable(path: str | os.PathLike[str]) -> None:
    """Raise now what `write_atomically` would, short of a full disk."""
    with _drafting(path) as (draft, _):
        draft.touch(exist_ok=False)


@contextmanager
def _drafting(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """A hidden name to write under, which is gone afterwards, and the file that it is to replace."""
    target, name = Path(path).resolve(), os.fspath(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {name}: its folder does not exist.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot save to {name}: it is a folder.")
    if Path(path).exists() and not Path(path).is_file():
        raise DataError(f"Cannot save to {name}: it is a pipe, a socket or a device. Save to a file, and copy that.")
    draft = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield draft, target
    except OSError as error:
        if error.errno:
            error.filename = name  # in place of the draft's name, or of none
        raise
    finally:
        draft.unlink(missing_ok=True)
