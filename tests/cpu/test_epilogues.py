"""An element-wise op that is fused into the kernel before it, however that kernel's work is shared out."""

from functools import partial

import numpy as np
import pytest

from nnjit import ops
from nnjit.backends.device import Settings
from nnjit.compiler import new_engine
from nnjit.graph import Graph, Spec, placeholder
from nnjit.ops.dense import LinearInputGradient
from nnjit.ops.elementwise import elementwise
from nnjit.ops.plumbing import Fused, Relayout
from nnjit.testing.comparison import traced
from tests.checks import assert_close
from tests.nets import floats

HEADS = {
    "one element": (ops.linear, (1, 1), (1, 1)),
    "shared by rows": (ops.linear, (301, 40), (37, 40), (37,)),
    "several blocks of rows": (ops.linear, (1700, 3), (130, 3)),
    "shared by columns": (ops.linear, (5, 300), (410, 300), (410,)),
    "shared by depth": (ops.linear, (9, 9000), (7, 9000), (7,)),
    "three axes": (ops.linear, (3, 50, 30), (21, 30)),
    "input gradient": (LinearInputGradient(), (130, 40), (40, 37)),
    "convolution": (partial(ops.conv2d, padding=1), (5, 6, 11, 9), (19, 6, 3, 3), (19,)),
    "convolution of one image": (partial(ops.conv2d, stride=2), (1, 16, 41, 29), (35, 16, 3, 2)),
    "batch last": (partial(ops.conv2d, padding=1), (40, 3, 21, 9), (5, 3, 3, 3), (5,)),
    "many images": (partial(ops.conv2d, padding=1), (60, 3, 11, 9), (37, 3, 3, 2), (37,)),
    "shared by planes": (partial(ops.conv2d, padding=1), (1, 100, 15, 16), (128, 100, 3, 3), (128,)),
    "groups": (partial(ops.conv2d, groups=3), (4, 12, 13, 9), (15, 4, 2, 3), (15,)),
}


def gated(other, y):
    """Its operands cannot be exchanged, and applying it twice would show."""
    return 2 * y - np.tanh(other)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("name", HEADS)
def test_fused_kernel_matches_reference(name, threads, dtype):
    head, *shapes = HEADS[name]
    inputs = [placeholder(Spec(shape, dtype)) for shape in shapes]
    y = head(*inputs)
    inputs.append(placeholder(y.spec))
    graph = Graph(inputs, [elementwise(gated, inputs[-1], y)])
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(value.shape, dtype) for value in inputs]

    plan = new_engine("cpu", Settings(threads)).plan(graph)
    [node] = (node for node in plan.graph.nodes if node.inputs and not isinstance(node.op, Relayout))
    assert isinstance(node.op, Fused)
    [first], [second] = plan(*arrays), plan(*arrays)
    assert_close(first, *new_engine("reference", Settings()).plan(graph)(*arrays))
    np.testing.assert_array_equal(second, first)


def test_a_chain_of_element_wise_ops_is_one_epilogue():
    arrays = floats(9, 7), floats(5, 7), floats(9, 5, seed=1), floats(9, 5, seed=2)
    graph = traced(lambda x, weight, a, b: b / (2 + np.tanh(a - ops.linear(x, weight))), arrays)
    plan = new_engine("cpu", Settings()).plan(graph)
    assert [node.op.name for node in plan.working] == ["relayout", "linear + subtract + tanh + add + divide"]
    assert_close(*plan(*arrays), *new_engine("reference", Settings()).plan(graph)(*arrays))
