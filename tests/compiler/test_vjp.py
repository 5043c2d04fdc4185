"""`nj.vjp`, and the automatic differentiation behind it."""

import numpy as np
import pytest
from hypothesis import given, settings

import nnjit as nj
from nnjit.graph import Graph, constant
from nnjit.transforms.autodiff import gradients
from tests.checks import assert_close
from tests.compiler.graphs import programs

X, W, G = np.random.default_rng(0).standard_normal((3, 4, 4), np.float32)


@settings(max_examples=100)
@given(programs(effects=False))
def test_the_gradient_of_a_random_graph_matches_finite_differences(program):
    graph, engine, random = program.graph, program.engine("reference"), np.random.default_rng(0)
    cotangents = [random.standard_normal(value.shape, np.float32) for value in graph.outputs]
    directions = [random.standard_normal(value.shape) for value in graph.inputs]

    def objective(step):
        moved = [array + step * direction for array, direction in zip(program.arrays, directions, strict=True)]
        return sum(map(np.vdot, cotangents, engine.plan(graph)(*moved)))

    backward = Graph(graph.inputs, gradients(graph.outputs, list(map(constant, cotangents)), graph.inputs))
    terms = np.concatenate(list(map(np.multiply, directions, engine.plan(backward)(*program.arrays))), axis=None)
    rounding = np.spacing(abs(objective(0))) / 1e-7  # the least slope that the differences can show
    floor = min(1, max(np.linalg.norm(terms), 4 * rounding / 1e-6))
    assert_close(terms.sum(), (objective(1e-7) - objective(-1e-7)) / 2e-7, 1e-6, floor=floor)


def test_each_pass_of_an_op(device):
    y, pullback = nj.vjp(nj.ops.linear, X, W, device=device)
    for actual, expected in zip((y, *pullback(G)), (X @ W.T, G @ W, G.T @ X), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


def test_several_outputs_and_arguments_without_a_gradient():
    outputs, pullback = nj.vjp(lambda x, unused, labels: [x, x - nj.ops.tanh(x)], X, W, [1, 2], device="cpu")
    assert isinstance(outputs, tuple)
    of_x, of_unused, of_labels = pullback((G, W))
    np.testing.assert_allclose(of_x, G + W * np.tanh(X) ** 2, atol=1e-6)
    np.testing.assert_array_equal(of_unused, np.zeros_like(W), strict=True)
    assert of_labels is None


def test_later_changes_to_arguments_and_results_do_not_reach_the_pullback():
    x = X.copy()
    y, pullback = nj.vjp(nj.ops.tanh, x, device="cpu")
    x[:], y[:] = 0, 0
    [first], [second] = pullback(G), pullback(2 * G)
    np.testing.assert_allclose(first, G * (1 - np.tanh(X) ** 2), atol=1e-6)
    np.testing.assert_array_equal(second, 2 * first)


def test_a_gradient_has_the_dtype_of_its_argument():
    y, pullback = nj.vjp(nj.ops.subtract, X, np.ones(4), device="cpu")
    assert [array.dtype for array in (y, *pullback(G))] == [np.float64, np.float32, np.float64]


def test_empty_arrays(device):
    y, pullback = nj.vjp(nj.ops.linear, X[:0], W, device=device)
    of_x, of_weight = pullback(y)
    assert y.shape == of_x.shape == (0, 4)
    np.testing.assert_array_equal(of_weight, np.zeros_like(W))


def test_mistakes_are_explained():
    _, pullback = nj.vjp(nj.ops.tanh, X, device="reference")
    with pytest.raises(nj.ShapeError, match=r"shaped like the output, \[\(4, 4\)\], but got \[\(4,\)\]"):
        pullback(G[0])
    with pytest.raises(nj.TraceError, match="gave a float"):
        nj.vjp(lambda x: 1.0, X)
    with pytest.raises(nj.TraceError, match="holds no data"):
        nj.vjp(lambda x: x if x > 0 else -x, X)
    with pytest.raises(nj.DataError, match=r"argument 0.*complex"):
        nj.vjp(nj.ops.tanh, X + 1j)
    with pytest.raises(nj.DataError, match="'full', 'tf32', 'bf16'"):
        nj.vjp(nj.ops.tanh, X, precision="half")


def test_a_value_kept_from_another_trace_is_refused():
    kept = []
    nj.vjp(lambda x: kept.append(x) or x, X, device="reference")
    with pytest.raises(nj.TraceError, match="kept and used in another"):
        nj.vjp(lambda x: x - kept[0], X, device="reference")
