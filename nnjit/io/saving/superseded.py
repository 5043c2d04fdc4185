"""What earlier files hold in place of today's classes. Loading makes one of these, and then its `successor`."""

from dataclasses import dataclass

from nnjit.errors import FormatError
from nnjit.graph import BATCH, Size
from nnjit.graph.sources import Arange


@dataclass(frozen=True)
class BatchMultiple:
    multiple: int = 1

    def successor(self) -> object:
        if self.multiple < 0:
            raise FormatError("it has a length that is a negative multiple of the batch size")
        return self.multiple * BATCH


class BatchRange(BatchMultiple):
    def successor(self) -> object:
        if not isinstance(size := super().successor(), Size):
            raise FormatError("it has a range over no batches")
        return Arange(size)
