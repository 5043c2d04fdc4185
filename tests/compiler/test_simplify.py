"""The rewrites around a max-pool change no result, whatever ties and NaNs there are."""

import numpy as np
import pytest

from nnjit import ops
from nnjit.backends.reference import interpret
from nnjit.compiler.passes.simplify import pool_before_relu, sum_before_unpooling
from nnjit.graph import Graph, Spec, placeholder
from nnjit.transforms.autodiff import gradients


def with_gradients(graph):
    cotangent = placeholder(graph.outputs[0].spec)
    return Graph([*graph.inputs, cotangent], [*graph.outputs, *gradients(graph.outputs, [cotangent], graph.inputs)])


def size_read_by(name, graph):
    return [node.inputs[0].spec.size for node in graph.nodes if node.op.name == name]


@pytest.mark.parametrize("window", [{"kernel_size": 2}, {"kernel_size": 3, "stride": 2, "padding": 1}])
def test_outputs_and_gradients_stay_the_same(window):
    x, bias = placeholder(Spec((3, 2, 7, 6), float)), placeholder(Spec((1, 2, 1, 1), float))
    graph = Graph([x, bias], [ops.max_pool2d(ops.relu(x + bias), **window)])
    plain, simplified = with_gradients(graph), sum_before_unpooling(with_gradients(pool_before_relu(graph)))
    assert size_read_by("relu", simplified) == size_read_by("sum", simplified) == [graph.outputs[0].spec.size]

    arrays = [np.random.default_rng(0).integers(-3, 2, value.shape).astype(float) for value in plain.inputs]
    arrays[0][0, 0, 1:3, 1], arrays[1][:] = np.nan, 0
    for found, expected in zip(interpret(simplified, arrays, {}), interpret(plain, arrays, {}), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_relu_that_is_needed_anyway_stays():
    x = placeholder(Spec((1, 1, 4, 4), float))
    rectified = ops.relu(x)
    graph = Graph([x], [ops.max_pool2d(rectified, 2), rectified + 1])
    assert size_read_by("relu", pool_before_relu(graph)) == [16]
