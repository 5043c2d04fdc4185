"""Cases that take every scalar primitive through its hardest inputs, many primitives to a compile."""

import numpy as np

from nnjit import scalar
from nnjit.ops.elementwise import Update
from nnjit.scalar import Formula
from nnjit.scalar.primitives import PRIMITIVES
from nnjit.testing import Case
from nnjit.testing.comparison import run

MAGNITUDES = [0, 1e-33, 1e-6, 0.3, 1, 2, 2.5, 17, 89, 1e4, 3e7, np.inf]
FLOATS = [np.nan, *MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)]
INTEGERS = [0, 1, -1, 7, 63, 64, -89, 2**31 + 1, -(2**53) - 1]
ROUNDINGS = 8  # CUDA documents errors of at most 4 units in the last place for these functions


def assert_primitives_match_numpy(dtype, values, device="cuda"):
    """Each primitive, of every pair of values, is one result of a single update."""
    dtype = np.dtype(dtype)
    names = [name for name, primitive in PRIMITIVES.items() if dtype.kind == "f" or primitive.integral]

    def every_primitive(a, b, *overwritten):
        return [scalar.apply(name, *(a, b, -a)[: len(PRIMITIVES[name].takes)]) for name in names]

    formula = Formula.trace(every_primitive, 2 + len(names))
    a, b = np.meshgrid(np.array(values, dtype), np.array(values, dtype))
    arrays = [a, b, *(np.zeros_like(a) for _ in names)]
    results = run(Case(Update(formula, dtype, shared=0), arrays), device)
    for name, actual, expected in zip(names, results, formula.evaluate(arrays, dtype), strict=True):
        if dtype.kind == "f":
            eps, tiny = np.finfo(dtype).eps, np.finfo(dtype).tiny
            np.testing.assert_allclose(actual, expected.astype(dtype), ROUNDINGS * eps, tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=name)
