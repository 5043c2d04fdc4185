"""The modules that have moved since a release. A pickle names its classes by the module that they were in."""

import importlib
import sys
from types import ModuleType

from nnjit.support.first_use import undisturbed

MOVED = {
    "nnjit.inference": "nnjit.native",
    "nnjit.inference.faults": "nnjit.native.faults",
    "nnjit.ops.probability": "nnjit.ops.softmax",
    "nnjit.ops.product": "nnjit.ops.matrix_product",
    "nnjit.training.display": "nnjit.training.inspection",
    "nnjit.training.display.live_plot": "nnjit.training.live_plot",
    "nnjit.training.display.profile": "nnjit.training.inspection.profile",
    "nnjit.training.display.tables": "nnjit.display.tables",
}


class Alias(ModuleType):
    """A module under its old name. It imports the new one only when it is used, since some of them load Numba."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        with undisturbed():
            return getattr(importlib.import_module(MOVED[self.__name__]), name)


def keep_old_names() -> None:
    sys.modules.update({name: Alias(name) for name in MOVED})
