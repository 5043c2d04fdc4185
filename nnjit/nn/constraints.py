"""What the values in a data set must be like."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnjit.graph import Spec


class Constraint(NamedTuple):
    holds: Callable[[Any], Any]  # element by element; it takes traced scalars too, and so can run on a GPU
    wording: str  # follows "but"
    limit: int | None = None  # if all that it asks of integers is to be from 0 and below this


class Wanted(NamedTuple):
    """The spec that each row of an array is converted to, and what its elements must satisfy."""

    row: Spec
    constraint: Constraint | None


FINITE = Constraint(np.isfinite, "every value must be finite")
WHOLE = Constraint(lambda x: (x == np.floor(x)) & (abs(x) < 2.0**63), "every value must be an integer")
BOOLEAN = Constraint(lambda x: (x == 0) | (x == 1), "every value must be 0 or 1")
PROBABILITY = Constraint(lambda x: (x >= 0) & (x <= 1), "the loss needs probabilities, from 0 to 1")
WEIGHT = Constraint(lambda x: np.isfinite(x) & (x >= 0), "a weight must be finite and not negative")


@functools.lru_cache  # equal constraints share the plan that checks them on a GPU
def label_below(classes: int, ignored: int | None = None) -> Constraint:
    if ignored is not None:
        holds, wording, _ = label_below(classes)
        return Constraint(lambda x: holds(x) | (x == ignored), f"{wording}, or the `ignore_index`, {ignored}")
    return Constraint(
        lambda x: (x >= 0) & (x < classes) & (x == np.floor(x)),
        f"with {classes} outputs a label must be an integer from 0 to {classes - 1}",
        classes,
    )


def convertible(row: Spec, given: np.dtype) -> Wanted:
    """Any values that are finite, and that become `row`'s dtype with no more loss than rounding."""
    if given.kind == "b" or (given.kind == "i" and row.dtype.kind != "b"):
        return Wanted(row, None)
    return Wanted(row, {"f": FINITE if given.kind == "f" else None, "i": WHOLE, "b": BOOLEAN}[row.dtype.kind])
