"""Activations as layers. `nnjit.ops` has the formulas."""

from dataclasses import KW_ONLY

from nnjit import ops
from nnjit.errors import ShapeError
from nnjit.graph import Value
from nnjit.nn.layers.base import Layer, layer, require_float_input
from nnjit.ops import activation
from nnjit.ops.checks import normal_axis
from nnjit.support.options import positive, real_number, whole_length


class Identity(Layer):
    """x"""

    def forward(self, x: Value) -> Value:
        return x


class Sigmoid(Layer):
    """1 / (1 + exp(-x))"""

    def forward(self, x: Value) -> Value:
        return activation.sigmoid(x)


class Tanh(Layer):
    """tanh(x)"""

    def forward(self, x: Value) -> Value:
        return activation.tanh(x)


class ReLU(Layer):
    """max(x, 0)"""

    def forward(self, x: Value) -> Value:
        return activation.relu(x)


@layer
class LeakyReLU(Layer):
    """x where it is positive, and negative_slope * x elsewhere."""

    negative_slope: float = 0.01

    def _check_options(self) -> None:
        real_number("negative_slope", self.negative_slope)

    def forward(self, x: Value) -> Value:
        return activation.leaky_relu(x, self.negative_slope)


@layer
class PReLU(Layer):
    """x where it is positive, and weight * x elsewhere. It learns one slope, or one for each channel on axis 1."""

    num_parameters: int = 1
    _: KW_ONLY
    init: float = 0.25

    def _check_options(self) -> None:
        whole_length("num_parameters", self.num_parameters), real_number("init", self.init)

    def forward(self, x: Value) -> Value:
        require_float_input(x)
        count = int(self.num_parameters)
        if count > 1 and x.shape[1:2] != (count,):
            raise ShapeError(f"expected an input of shape (batch, {count}, ...) for {count} slopes, but got {x.shape}.")
        slopes = self.parameter("weight", (count,), float(self.init))
        return activation.prelu(x, slopes.reshape((count, *[1] * (x.ndim - 2))))


@layer
class ClippedReLU(Layer):
    """min(max(x, 0), ceiling)"""

    ceiling: float

    def _check_options(self) -> None:
        positive("ceiling", self.ceiling)

    def forward(self, x: Value) -> Value:
        return activation.clipped_relu(x, self.ceiling)


@layer
class ELU(Layer):
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""

    alpha: float = 1.0

    def _check_options(self) -> None:
        real_number("alpha", self.alpha)

    def forward(self, x: Value) -> Value:
        return activation.elu(x, self.alpha)


class GELU(Layer):
    """x * Φ(x), where Φ is the standard normal distribution function."""

    def forward(self, x: Value) -> Value:
        return activation.gelu(x)


class Softplus(Layer):
    """log(1 + exp(x))"""

    def forward(self, x: Value) -> Value:
        return activation.softplus(x)


class Swish(Layer):
    """x * sigmoid(x)"""

    def forward(self, x: Value) -> Value:
        return activation.swish(x)


@layer
class AlongAxis(Layer):
    _: KW_ONLY
    axis: int = -1

    def _axis_of(self, x: Value) -> int:
        if normal_axis(self.axis, x.ndim) == 0:
            raise ShapeError(f"axis {self.axis} of the input {x.shape} is the batch, so samples would mix.")
        return self.axis


class Softmax(AlongAxis):
    """exp(x) / sum(exp(x)) along `axis`."""

    def forward(self, x: Value) -> Value:
        return ops.softmax(x, self._axis_of(x))


class LogSoftmax(AlongAxis):
    """x - log(sum(exp(x))) along `axis`."""

    def forward(self, x: Value) -> Value:
        return ops.log_softmax(x, self._axis_of(x))
