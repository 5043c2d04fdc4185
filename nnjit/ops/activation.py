"""Element-wise activations. Each is one scalar function; its gradient and its kernels follow from that.

At a kink the gradient is PyTorch's, which decides the side that each comparison below includes.
"""

import math

import numpy as np

from nnjit import scalar
from nnjit.graph import Value
from nnjit.ops.dispatch import array_function
from nnjit.ops.elementwise import elementwise
from nnjit.scalar import Formula, Scalar, where
from nnjit.support.options import positive, real_number

RELU, SIGMOID = (Formula.trace(function, 1) for function in (scalar.relu, scalar.sigmoid))  # to recognise them by


@array_function("x")
def identity(x: Value) -> Value:
    """x"""
    return x


@array_function("x")
def relu(x: Value) -> Value:
    """max(x, 0). NaN stays NaN."""
    return elementwise(scalar.relu, x)


@array_function("x")
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    """x where it is positive, and negative_slope * x elsewhere."""
    return elementwise(_leaky_relu, x, real_number("negative_slope", negative_slope))


def prelu(x: Value, slopes: Value) -> Value:
    """`leaky_relu` with slopes that are traced, and broadcast against `x`."""
    return elementwise(_leaky_relu, x, slopes, name="prelu")


def _leaky_relu(x: Scalar, slope: float) -> Scalar:
    return where(x > 0, x, slope * x)


@array_function("x")
def clipped_relu(x: Value, ceiling: float) -> Value:
    """min(max(x, 0), ceiling), which PyTorch calls `hardtanh(x, 0, ceiling)`."""
    return elementwise(_clipped_relu, x, positive("ceiling", ceiling))


def _clipped_relu(x: Scalar, ceiling: float) -> Scalar:
    return where(x >= ceiling, ceiling, scalar.relu(x))


@array_function("x")
def elu(x: Value, alpha: float = 1.0) -> Value:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    return elementwise(_elu, x, real_number("alpha", alpha))


def _elu(x: Scalar, alpha: float) -> Scalar:
    return where(x > 0, x, alpha * scalar.apply("expm1", x))


@array_function("x")
def gelu(x: Value) -> Value:
    """x * Φ(x), where Φ is the standard normal distribution function."""
    return elementwise(_gelu, x)


def _gelu(x: Scalar) -> Scalar:
    return x * (0.5 * (1 + scalar.erf(x * math.sqrt(0.5))))


@array_function("x")
def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x))"""
    return elementwise(scalar.sigmoid, x)


@array_function("x")
def softplus(x: Value) -> Value:
    """log(1 + exp(x)), and as in PyTorch simply x above 20."""
    return elementwise(_softplus, x)


def _softplus(x: Scalar) -> Scalar:
    return where(x > 20, x, scalar.softplus(x))


@array_function("x")
def swish(x: Value) -> Value:
    """x * sigmoid(x), which PyTorch calls SiLU."""
    return elementwise(_swish, x)


def _swish(x: Scalar) -> Scalar:
    return x * scalar.sigmoid(x)


@array_function("x")
def tanh(x: Value) -> Value:
    """The hyperbolic tangent."""
    return elementwise(np.tanh, x)
