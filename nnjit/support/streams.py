"""Output that nothing depends on, to a stream that may be None, closed, a broken pipe, or only partly a file."""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any


class Forgiving:
    """A text stream that drops what `stream` fails to take, whatever it raises: a window's raises its toolkit's."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        with suppress(Exception):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(Exception):
            self.stream.flush()

    def isatty(self) -> bool:
        with suppress(Exception):
            return bool(self.stream.isatty())
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def warn(message: str, stacklevel: int) -> None:
    """`warnings.warn`, which copes with a stderr that is None or broken, but not with a closed one."""
    with suppress(ValueError):
        warnings.warn(message, stacklevel=stacklevel + 1)
