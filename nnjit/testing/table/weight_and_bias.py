"""Cases for the gradients of a weight and its bias together."""

from typing import Any

from nnjit.ops.conv import Conv2dWeightGradient
from nnjit.ops.dense import LinearWeightGradient
from nnjit.ops.weight_and_bias import WeightAndBiasGradients
from nnjit.testing.maker import Case, Maker
from nnjit.testing.table.rows import ROWS, row


@row(WeightAndBiasGradients)
def _(make: Maker) -> Case:
    """The cotangent is in eighths. Only the product rounds at a low precision, so one reference serves both results."""
    case: Any = ROWS[make.choice(LinearWeightGradient, Conv2dWeightGradient)](make)
    cotangent, x = case.arrays
    return Case(WeightAndBiasGradients(case.op), [(cotangent * 8).round() / 8, x])
