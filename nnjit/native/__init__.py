"""Nets inside your own `@njit` code. `Model.predictor` and `Model.accumulator` make these.

network --fold, settle weights--> graph --plan--> programs --pack--> block <--call-- Python or `@njit`
"""

from nnjit.native.accumulator import Accumulator
from nnjit.native.predictor import Predictor

__all__ = ["Accumulator", "Predictor"]
