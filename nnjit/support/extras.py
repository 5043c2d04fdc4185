"""Optional dependencies, which are imported only by the feature that uses them."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needed_for(feature: str, *, install: str) -> Iterator[None]:
    """Turn a missing import in this block into one line that says what to install.

    `install` names the packages themselves: an extra of nnjit's can be asked for only from a checkout.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{feature} needs {error.name}, which is not installed: run `pip install {install}`."
        raise ModuleNotFoundError(message, name=error.name) from None
