"""A result depends neither on how the inputs lie in memory nor on how threads share the work."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnjit.backends.cpu import program
from nnjit.backends.device import Settings
from nnjit.compiler import new_engine
from nnjit.graph import Graph, Node, Op, Spec, placeholder
from nnjit.testing import cases
from nnjit.testing.table import ROWS
from tests.checks import assert_matches_reference, check_op


def every_op(op_types):
    return pytest.mark.parametrize("op_type", op_types, ids=lambda op_type: op_type.__name__)


@every_op(ROWS)
@settings(max_examples=15)
@given(data=st.data())
def test_even_the_least_work_can_be_shared(op_type, data):
    """Most of the table's cases are too small to be worth a second thread."""
    with mock.patch.object(program, "SMALLEST_SHARD", 1e-3):
        check_op(
            data.draw(cases(ROWS[op_type], "float32")), "cpu", threads=data.draw(st.integers(2, 3)), gradient=False
        )


@every_op([op_type for op_type in ROWS if op_type.overwrites is Op.overwrites])
@settings(max_examples=15)
@given(data=st.data())
def test_inputs_may_lie_in_any_order(op_type, device, data):
    case = data.draw(cases(ROWS[op_type], "float32", few=True))
    orders = [data.draw(st.permutations(range(array.ndim))) for array in case.arrays]
    stored = [array.transpose(order) for array, order in zip(case.arrays, orders, strict=True)]
    inputs = [placeholder(Spec(array.shape, array.dtype)) for array in stored]
    values = [value.transpose(np.argsort(order).tolist()) for value, order in zip(inputs, orders, strict=True)]
    outputs = new_engine(device, Settings()).plan(Graph(inputs, Node(case.op, values).outputs))(*stored)
    assert_matches_reference(outputs, case)
