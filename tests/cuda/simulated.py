"""What a process under NUMBA_ENABLE_CUDASIM=1 runs: a few tiny cases of every op."""

import warnings

from hypothesis import HealthCheck, given, settings

from nnjit.backends.cuda import open_device
from nnjit.testing import cases
from nnjit.testing.table import ROWS
from tests.checks import check_op
from tests.cuda.scalars import assert_primitives_match_numpy


def main():
    assert open_device().simulated
    warnings.simplefilter("error", RuntimeWarning)
    for op_type in ROWS:

        @settings(derandomize=True, max_examples=4, deadline=None, suppress_health_check=list(HealthCheck))
        @given(cases(ROWS[op_type], "float32", few=True))
        def matches(case):
            check_op(case, "cuda", gradient=False)

        matches()
    assert_primitives_match_numpy("float32", [float("nan"), float("-inf"), -1e4, 0, 0.3, 1e4])
    print("passed")
