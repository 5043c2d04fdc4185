"""Hypothesis strategies. Hypothesis is imported only when one is asked for."""

from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from nnjit.support.extras import needed_for
from nnjit.testing.maker import Maker, Recipe


def cases(recipe: Recipe, dtype: DTypeLike = "float32", *, few: bool = False) -> Any:
    """A strategy of the cases that `recipe(make)` returns. With `few`, no size exceeds 3 unless it must."""
    return _strategy(recipe, dtype, few)


def arrays(dtype: DTypeLike = "float32", *, most: int = 9, least_axes: int = 0) -> Any:
    """A strategy of normally distributed arrays, with up to four axes of at most `most` elements."""
    return _strategy(lambda make: make.floats(*make.shape(most, least_axes)), dtype, few=False)


def _strategy(recipe: Callable[[Maker], Any], dtype: DTypeLike, few: bool) -> Any:
    with needed_for("A strategy", install="hypothesis"):
        from hypothesis import strategies

    def drawn(draw: Any) -> Any:
        return recipe(Maker(lambda least, most: draw(strategies.integers(least, most)), dtype, few))

    return strategies.composite(drawn)()
