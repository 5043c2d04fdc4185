"""From a device's name to the device, with its kernels registered."""

import functools
import importlib
import re

from nnjit.backends import cuda
from nnjit.backends.cuda.array import DeviceArray
from nnjit.backends.device import Array, Device
from nnjit.errors import DeviceError
from nnjit.support import launcher
from nnjit.support.first_use import undisturbed
from nnjit.support.interruptions import delays_fork
from nnjit.support.streams import warn


def canonical(name: object, also: tuple[str, ...] = ()) -> str:
    """The one spelling of a device's name, or of one of the words in `also`. Nothing is opened."""
    if isinstance(name, str) and (name in ("cpu", "cuda", *also) or re.fullmatch(r"cuda:(0|[1-9][0-9]*)", name)):
        return name.removesuffix(":0")
    choices = ", ".join(map(repr, ("cpu", "cuda", "cuda:N", *also)))
    raise DeviceError(f"There is no device called {name!r}; choose one of {choices}.")


def open_device(name: str) -> Device:
    """The device of this name. Raises `DeviceError`, saying what to install, if it is not there."""
    kind, _, index = (name if name == "cpu" else canonical(name)).partition(":")
    return cuda.open_device(int(index or 0)) if kind == "cuda" else _open_cpu()


@functools.cache
def _open_cpu() -> Device:
    with undisturbed():
        importlib.import_module("nnjit.backends.cpu.kernels")  # only now, since it loads Numba
        return importlib.import_module("nnjit.backends.cpu").open_device()


def holder_of(array: Array) -> Device:
    """The device in whose memory an array lies."""
    return open_device(f"cuda:{array.owner.device_index}" if isinstance(array, DeviceArray) else "cpu")


@delays_fork
def own_gpu() -> Device:
    """This process's GPU: the first, unless `mpiexec` started several ranks on this host, which get them round-robin.

    Raises `DeviceError` if there is none to use, and warns if that is so although the machine has one.
    """
    count = cuda.device_count()
    try:
        return open_device(f"cuda:{launcher.place_on_this_host() % max(1, count)}")
    except DeviceError as error:
        if count:
            warn_of_unused_gpu(str(error))
        raise


@functools.cache  # once a process, whatever the filters of warnings are
def warn_of_unused_gpu(reason: str) -> None:
    warn(f"This machine has a GPU, but device='auto' uses the CPU. {reason}", stacklevel=2)
