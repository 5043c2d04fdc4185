"""Compiled code on disk, under the fingerprint of all that went into it.

Numba's own cache misses edits to helpers, needs a source file, and raises on damage or on a read-only folder.
Here an entry never goes stale, since a change makes a new key, and every failure is only a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from nnjit.backends import notice
from nnjit.support.files import write_atomically

CHECKSUM_BYTES = hashlib.sha256().digest_size

statistics: Counter[str] = Counter()
"""How many kernels this process has "compiled", and how many it has "loaded" from disk."""


def folder() -> Path:
    return Path(os.environ.get("NNJIT_CACHE_DIR") or platformdirs.user_cache_path("nnjit") / "kernels")


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, built and stored first if need be."""
    content = load(key)
    if content is None:
        with compiling():
            content = build()
        store(key, content)
    return content


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """The context in which either back end compiles a kernel."""
    with notice.while_compiling():
        yield
    statistics["compiled"] += 1


def can_store() -> bool:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
    return os.access(folder(), os.W_OK)


def is_stored(key: str) -> bool:
    return os.path.exists(folder() / key)


def load(key: str) -> bytes | None:
    try:
        stored = (folder() / key).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        return None
    statistics["loaded"] += 1
    return content


def store(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        write_atomically(folder() / key, hashlib.sha256(content).digest() + content)
