"""The checks of `nnjit.testing` as our own tests use them: relative to what is compared, however small that is.

Import them from here. Where a result cancels, pass the size of its terms as `floor`.
"""

from functools import partial

import numpy as np

import nnjit as nj
from nnjit import testing
from nnjit.testing import comparison
from nnjit.testing.cancellation import term_sizes

assert_close = partial(testing.assert_close, floor=0)
assert_matches_reference = partial(comparison.assert_matches_reference, floor=0)
check_layer = partial(testing.check_layer, floor=0)
check_op = partial(testing.check_op, floor=0)
gradcheck = partial(testing.gradcheck, floor=0)


def assert_within(actual, expected, tolerance, floor=0, name=""):
    """Each element may be off by `tolerance` times its own size plus a scale: the largest or `floor`, up to 1."""
    scale = min(1, max(comparison.largest(expected), floor))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, err_msg=name)


def assert_function_matches_reference(function, arrays, device):
    """For a function with several results. Each is held to 32 roundings of itself, or of its terms if it cancels."""
    actual, expected = (nj.function(function, name)(*arrays) for name in (device, "reference"))
    sizes = term_sizes(comparison.traced(function, arrays), arrays)
    for ours, theirs, size in zip(actual, expected, sizes, strict=True):
        assert_close(ours, theirs, floor=size)
