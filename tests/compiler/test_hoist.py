"""What leaves a loop because no iteration changes it, and what must stay."""

from dataclasses import dataclass

import numpy as np
import pytest

import nnjit as nj
from nnjit.compiler.passes.flatten import flatten
from nnjit.compiler.passes.hoist import hoist_invariants
from nnjit.graph import Op
from nnjit.ops.jumps import Enter
from nnjit.testing.comparison import traced
from tests.checks import assert_close
from tests.compiler.in_place import interpret_in_place

W = np.random.default_rng(0).uniform(-1, 1, (3, 3))


@dataclass(frozen=True)
class Guarded(Op):
    def infer(self, x):
        return x

    def reference(self, x):
        return x


def inner_sum(h, w):
    return nj.scan(lambda total, _: (total + np.sin(h), None), np.cos(w), length=2)[0]


@pytest.mark.parametrize(
    ("step", "ahead", "inside"),
    [
        (lambda h, w: np.sin(h) + np.cos(w @ w), {"cos", "linear"}, {"sin"}),
        (lambda h, w: nj.cond(h.sum() > 0, lambda: np.cos(w), lambda: w @ w), {"cos"}, {"linear"}),
        (lambda h, w: h + Guarded()(np.cos(w)), {"cos"}, {"guarded"}),
        (inner_sum, {"cos"}, {"sin"}),
    ],
    ids=["a body", "a branch", "a user's op", "an inner loop"],
)
def test_what_is_hoisted(step, ahead, inside):
    def program(w):
        return nj.scan(lambda h, _: (step(h, w), None), w, length=3)[0]

    graph = hoist_invariants(flatten(traced(program, [W]), lambda node: "cpu", {}))
    names, start = [node.op.name for node in graph.nodes], [isinstance(n.op, Enter) for n in graph.nodes].index(True)
    assert ahead <= set(names[:start]) - set(names[start:])
    assert inside <= set(names[start:]) - set(names[:start])
    assert_close(interpret_in_place(graph, [W], {})[0], nj.function(program, "reference")(W))
