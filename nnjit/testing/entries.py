"""Testing one kernel of the registry, whatever stands ahead of it in its chain."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device
from nnjit.backends.registry import CHAINS, Kernel
from nnjit.compiler.settings import PRECISIONS
from nnjit.graph import Op, Spec
from nnjit.testing.maker import Case


class Entry(NamedTuple):
    op_type: type[Op]
    kernel: Kernel
    device: str = "cuda"

    def precisions_for(self, case: Case) -> list[str]:
        """The precisions to test the case at: "full" if the kernel accepts that, else the others that it does."""
        specs, device = [Spec(array.shape, array.dtype) for array in case.arrays], open_device(self.device)
        declines = self.kernel.declines or (lambda *_: None)
        taken = [name for name in PRECISIONS if not declines(case.op, specs, device, Settings(precision=name))]
        return ["full"] if "full" in taken else taken

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within the block, this is the op's only kernel on this kind of device, for every thread."""
        key = self.op_type, open_device(self.device).kind
        chain, CHAINS[key] = CHAINS[key], [self.kernel]
        try:
            yield
        finally:
            CHAINS[key] = chain
