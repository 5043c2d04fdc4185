"""Writing a file whole or not at all."""

import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes | bytearray) -> None:
    """Write a file so that, whatever happens, it holds its old content or all of the new. A link to it stays a link."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {os.fspath(path)}: its folder does not exist.")
    draft = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        if error.errno:
            error.filename = os.fspath(path)  # in place of the draft's name, or of none
        raise
    finally:
        draft.unlink(missing_ok=True)
