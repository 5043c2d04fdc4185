"""The table itself, and what its recipes share."""

import math
from collections.abc import Callable

import numpy as np

from nnjit.graph import Op
from nnjit.testing.maker import Recipe

ROWS: dict[type[Op], Recipe] = {}


def row(op_type: type[Op]) -> Callable[[Recipe], Recipe]:
    def register(recipe: Recipe) -> Recipe:
        ROWS[op_type] = recipe
        return recipe

    return register


def for_sums_of(terms: int, factor: np.ndarray) -> np.ndarray:
    """`factor`, scaled so that sums of so many terms are about 1.

    Errors count against the largest result, or against its terms up to a size of 1. Unscaled, a lone sum that cancels
    would be held to more digits than its terms have.
    """
    return np.asarray(factor / math.sqrt(max(terms, 1)))
