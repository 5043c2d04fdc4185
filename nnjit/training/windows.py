"""Windows on a column that is streamed: room on the device for the rows of one chunk."""

from typing import Any

import numpy as np

from nnjit.backends.devices import open_device
from nnjit.compiler.store import STORE
from nnjit.graph import Ref, Spec, Value
from nnjit.runtime.variables import Variable


class HostWindow:
    def __init__(self, variable: Variable) -> None:
        self._variable = variable

    def value(self) -> Value:
        return self._variable

    def fill(self, rows: np.ndarray) -> None:
        STORE.write(self._variable._ref, rows, 0)


class GpuWindow:
    """Two buffers behind one pointer: the next chunk is copied to the spare one while the steps read the other."""

    def __init__(self, spec: Spec, device: str) -> None:
        gpu: Any = open_device(device)
        self._gpu = gpu
        self._ref, self._indirect = Ref("data", spec), self._gpu.indirect(spec.nbytes)
        self._shown, self._spare = (self._gpu.empty(spec.shape, spec.dtype) for _ in range(2))
        STORE.borrow(self._ref, device, self._indirect)
        self._gpu.redirect(self._indirect, self._shown)

    def value(self) -> Value:
        return self._ref()

    def fill(self, rows: np.ndarray) -> None:
        self._gpu.write(self._shown[: len(rows)], rows)

    def fill_ahead(self, rows: np.ndarray) -> None:
        self._gpu.write(self._spare[: len(rows)], rows, ahead=True)

    def advance(self) -> None:
        """Show what `fill_ahead` was given."""
        self._gpu.synchronize()  # the next copy ahead will not wait for the steps that read what is now shown
        self._shown, self._spare = self._spare, self._shown
        self._gpu.redirect(self._indirect, self._shown)
