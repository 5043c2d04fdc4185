"""Layers that change only the shape."""

from collections.abc import Sequence

from nnjit import ops
from nnjit.graph import Value
from nnjit.nn.layers.base import Layer, layer
from nnjit.support.options import whole_length


class Flatten(Layer):
    """Each sample as one row: (batch, ...) to (batch, features)."""

    def forward(self, x: Value) -> Value:
        return ops.flatten(x)


@layer
class Reshape(Layer):
    """Each sample in another shape. `shape` leaves out the batch, and may hold one -1."""

    shape: Sequence[int] | int

    @property
    def _lengths(self) -> list[int]:
        lengths = self.shape if isinstance(self.shape, Sequence) else [self.shape]
        return [whole_length("shape", length, least=-1) for length in lengths]

    def _check_options(self) -> None:
        self.shape = tuple(self._lengths)

    def forward(self, x: Value) -> Value:
        return ops.reshape(x, (x.shape[0], *self._lengths))
