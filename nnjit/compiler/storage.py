"""A stretch of a device's memory, and the arrays that lie in it."""

from typing import NamedTuple

from nnjit.backends.device import Array, Device
from nnjit.graph import Layout, Spec


class Storage(NamedTuple):
    device: Device
    memory: Array
    offset: int = 0

    def array(self, spec: Spec, layout: Layout) -> Array:
        """An array of the public shape, whose strides follow `layout`."""
        stored_shape = tuple(spec.shape[axis] for axis in layout)
        stored = self.device.view(self.memory, self.offset, stored_shape, spec.dtype)
        return stored.transpose(tuple(map(layout.index, range(len(layout)))))
