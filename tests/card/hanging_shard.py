"""What a rehearsal's shards can run in place of the real tests. Four pass, and then each shard hangs."""

import time

import pytest
from hypothesis import settings


@pytest.mark.parametrize("number", range(4))
def test_few_examples_are_drawn(number):
    assert settings().max_examples < settings.get_profile("seeded").max_examples


@pytest.mark.parametrize("number", range(2))
def test_hangs(number):
    time.sleep(1000)
