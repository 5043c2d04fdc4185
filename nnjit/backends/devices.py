"""From a device's name to the device, with its kernels registered."""

import importlib
import re

from nnjit import launcher
from nnjit.backends.device import Device
from nnjit.errors import DeviceError
from nnjit.interruptions import delays_fork


def canonical(name: object, also: tuple[str, ...] = ()) -> str:
    """The one spelling of a device's name, or of one of the words in `also`. Nothing is opened."""
    if isinstance(name, str) and (name in ("cpu", "cuda", *also) or re.fullmatch(r"cuda:(0|[1-9][0-9]*)", name)):
        return name.removesuffix(":0")
    choices = ", ".join(map(repr, ("cpu", "cuda", "cuda:N", *also)))
    raise DeviceError(f"There is no device called {name!r}; choose one of {choices}.")


@delays_fork
def open_device(name: str) -> Device:
    """Raises `DeviceError`, saying what to install, if the device is not there."""
    kind, _, index = canonical(name).partition(":")
    # By name, so that importing nnjit loads neither back end.
    device = importlib.import_module(f"nnjit.backends.{kind}").open_device(int(index or 0))
    importlib.import_module(f"nnjit.backends.{kind}.kernels")
    return device


@delays_fork
def own_gpu() -> str:
    """The first, unless `mpiexec` started several ranks on this host. Those take its GPUs in turn."""
    if not (place := launcher.place_on_this_host()):
        return "cuda"
    return f"cuda:{place % max(1, importlib.import_module('nnjit.backends.cuda').device_count())}"
