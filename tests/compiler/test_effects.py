"""A value never changes once it is computed, though an update takes over its memory."""

import numpy as np
import pytest

from nnjit import ops
from nnjit.backends.device import Settings
from nnjit.compiler import new_engine
from nnjit.compiler.passes.place import Location
from nnjit.compiler.store import Store
from nnjit.graph import Commit, Graph, Ref, Spec, placeholder, scope
from nnjit.ops.elementwise import update
from tests.checks import assert_close

W, X = np.random.default_rng(0).standard_normal((2, 4, 4), np.float32)


def descend(weight, change):
    with scope(device="cpu"):
        return update(lambda change, weight: weight - 0.25 * change, [], [change, weight])


def read_before_and_after(w, x):
    before = ops.linear(x, w)
    effect = descend(w, x)
    return [before, ops.linear(x, effect.output)], effect


def fusable_across_the_update(w, x):
    y = ops.linear(x, w)
    effect = descend(w, x)
    return [ops.tanh(y)], effect


def view_read_afterwards(w, x):
    view = ops.transpose(ops.transpose(w, (1, 0)), (0, 1))
    effect = descend(w, x)
    return [view - x], effect


def view_as_an_output(w, x):
    return [ops.reshape(w, (16,))], descend(w, x)


def view_of_the_update(w, x):
    first = descend(w, x)
    return [ops.transpose(first.output, (1, 0))], descend(first.output, x)


@pytest.mark.parametrize("layout", [(0, 1), (1, 0)])
@pytest.mark.parametrize(
    "function",
    [read_before_and_after, fusable_across_the_update, view_read_afterwards, view_as_an_output, view_of_the_update],
)
def test_a_plan_orders_effects_as_the_reference_does(function, layout, device):
    variable, x = Ref("w", Spec(W.shape, W.dtype)), placeholder(Spec(X.shape, X.dtype))
    outputs, effect = function(variable(), x)
    graph, results = Graph([x], outputs, [Commit(variable)(effect.output).node]), []
    for name in (device, "reference"):
        engine = new_engine(name, Settings(), Store())
        engine.store.create(variable, Location("cpu", layout), W)
        results.append([*engine.plan(graph)(X), engine.store.read(variable)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)
