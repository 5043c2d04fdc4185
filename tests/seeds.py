"""The seeds of the property tests that draw without Hypothesis. `make test-random` asks for new ones."""

import os
import random

import pytest

RANDOM_SEED = int(os.environ["NNJIT_TEST_SEED"]) if os.environ.get("NNJIT_TEST_SEED") else None


def seeds(everyday, full):
    """`everyday` seeds for `make test`, and `full` in all for `make test-all`; or else `full` new ones."""
    if RANDOM_SEED is not None:
        return random.Random(RANDOM_SEED).sample(range(2**31), full)
    return [*range(everyday), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(everyday, full))]
