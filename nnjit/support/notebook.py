"""Output that changes in place in a Jupyter notebook. It needs no widget, so a saved notebook keeps it."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None


def in_worker() -> bool:
    """Whether this process is one of a pool, which shares its parent's terminal or notebook."""
    return multiprocessing.parent_process() is not None


def in_notebook() -> bool:
    """Whether this runs in Jupyter. Spyder's console has a kernel too, but cannot change what it has shown."""
    return hasattr(_shell(), "kernel") and "spyder_kernels" not in sys.modules and not in_worker()


def at_end_of_cell(action: Callable[[], None]) -> None:
    events = _shell().events

    def once() -> None:
        events.unregister("post_execute", once)
        action()

    events.register("post_execute", once)


class Output:
    """A notebook output that can be updated. It takes its place below the cell when it is first shown."""

    _handle: Any = None

    def show(self, forms: Mapping[str, Any]) -> None:
        """Show or replace the content. `forms` has it under several MIME types, of which each front end picks one."""
        from IPython.display import display

        with suppress(AttributeError, OSError, ValueError):  # the kernel first flushes whatever stdout and stderr are
            if self._handle is None:
                self._handle = display(forms, raw=True, display_id=True)
            else:
                self._handle.update(forms, raw=True)
