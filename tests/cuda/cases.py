"""Cases of chosen sizes for the CUDA kernels."""

from unittest import mock

import numpy as np

from nnjit.ops.conv import Conv2d, Conv2dInputGradient, Conv2dWeightGradient
from nnjit.ops.dense import Linear, LinearInputGradient, LinearWeightGradient
from nnjit.ops.elementwise import Update
from nnjit.ops.weight_and_bias import WeightAndBiasGradients
from nnjit.ops.window import Window
from nnjit.scalar import Formula
from nnjit.testing import Case

PACKED = "packed"  # in place of a side
MOMENTUM = Update(
    Formula.trace(lambda rate, g, w, m: (w - rate * (0.9 * m + g), 0.9 * m + g), 4), np.dtype(np.float32), shared=1
)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def momentum_case(*shapes):
    return Case(
        MOMENTUM, [np.asarray(floats()), *(np.asarray(floats(*shape) + n) for shape in shapes for n in range(3))]
    )


def linear_passes(rows, inputs, outputs, make=floats):
    x, weight, y = make(rows, inputs), make(outputs, inputs), make(rows, outputs)
    forward = Case(Linear(), [x, weight, make(outputs)])
    return [forward, Case(LinearInputGradient(), [y, weight]), Case(LinearWeightGradient(), [y, x])]


def conv_passes(batch, channels, filters, image, size, *, stride=1, padding=0, dilation=1, groups=1, make=floats):
    window = Window.over(image, size, stride, padding, dilation)
    x, y = make(batch, channels, *image), make(batch, filters, *window.output)
    weight = make(filters, channels // groups, *window.size)
    return [
        Case(Conv2d(window, groups), [x, weight, make(filters)]),
        Case(Conv2dInputGradient(window, groups), [y, weight]),
        Case(Conv2dWeightGradient(window, groups), [y, x]),
    ]


def with_bias(weight_gradient):
    return weight_gradient._replace(op=WeightAndBiasGradients(weight_gradient.op))


def tiled(side, splits=1, crews=1):
    """Within the block, every tuned product is cut up so."""
    from nnjit.backends.cuda.kernels.gemm import kernel, launch, tiling

    choice = None if side == PACKED else tiling.Tiling(side, splits, min(crews, kernel.most_crews(side)))
    return mock.patch.object(launch, "choose_tiling", return_value=choice)
