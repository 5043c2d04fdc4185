"""Each processor's tile shapes, on this processor. `NNJIT_SIMD` is read once, so each needs a process."""

import functools
import itertools

import numpy as np
import pytest

from nnjit.backends.cpu import host
from nnjit.ops.dense import Linear, LinearInputGradient
from nnjit.testing import Case
from nnjit.testing.maker import samples
from tests.checks import check_op
from tests.cpu.test_convolutions import PASSES, batch
from tests.gpu_rig import run_python


def assert_every_edge_of_every_tile(dtype):
    random, lanes = np.random.default_rng(0), host.lanes(np.dtype(dtype))
    vectors = range(len(host.VECTOR_UNIT.tile_rows) + 2)
    widths = {count * lanes + more for count in vectors for more in (-1, 0, 1)} - {-1, 0}
    for rows, width in itertools.product(range(1, max(host.VECTOR_UNIT.tile_rows) + 2), widths):
        depth = (1, lanes + 1, 257)[(rows + width) % 3]
        x, weight, bias = (random.standard_normal(shape, dtype) for shape in ((rows, depth), (width, depth), width))
        check_op(Case(Linear(), [x, weight, bias]), "cpu", gradient=False)
        check_op(Case(LinearInputGradient(), [x, weight.T]), "cpu", gradient=False)
    for op_type in PASSES:
        for case in samples(functools.partial(batch, op_type=op_type), dtype, 6):
            check_op(case, "cpu", gradient=False)


def test_tiles_of_this_processor(dtype):
    assert_every_edge_of_every_tile(dtype)


@pytest.mark.parametrize(
    ("unit", "dtype"),
    [
        pytest.param(*case, marks=() if case == ("neon", "float32") else pytest.mark.full)
        for case in itertools.product(host.VECTOR_UNITS, ("float32", "float64"))
    ],
)
def test_tiles_of_another_processor(unit, dtype):
    code = f"import {__name__} as t; t.assert_every_edge_of_every_tile({dtype!r}); print(t.host.VECTOR_UNIT.name)"
    assert run_python(code, rig=False, NNJIT_SIMD=unit).strip() == host.VECTOR_UNITS[unit].name


def test_an_unknown_unit_is_an_error(monkeypatch):
    monkeypatch.setenv("NNJIT_SIMD", "mmx")
    with pytest.raises(RuntimeError, match=r"avx512, avx2, neon, generic.*'mmx'"):
        host._vector_unit()
