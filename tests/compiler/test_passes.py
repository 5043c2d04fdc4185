"""After each of the compiler's passes, a random graph still computes what the reference does."""

import inspect
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings

from nnjit.backends.reference import interpret, widened
from nnjit.compiler import engine
from nnjit.compiler.passes.place import Placer
from nnjit.testing.comparison import traced
from tests.checks import assert_close
from tests.compiler.graphs import Program, programs
from tests.compiler.in_place import interpret_in_place
from tests.control.programs import SmoothProgram, matrices, with_gradients
from tests.seeds import seeds

PASSES = {
    name
    for name, function in inspect.getmembers(engine, inspect.isfunction)
    if function.__module__.startswith("nnjit.compiler.passes.")
} - {"flatten", "preferred_location"} | {"place"}  # placing flattens
BEFORE_COPIES = {"eliminate_common_subexpressions", "join_slice_gradients", "gate_scatters"}


class Watch:
    """Schedules programs, and checks the graph that each pass gives. `changes` counts those that a pass altered."""

    def __init__(self, monkeypatch):
        self.steps, self.changes = [], Counter()
        for name in PASSES - {"place"}:
            monkeypatch.setattr(engine, name, self._recording(name, getattr(engine, name)))
        monkeypatch.setattr(Placer, "__call__", self._recording("place", Placer.__call__))

    def _recording(self, name, function):
        def recorded(*args, **options):
            result = function(*args, **options)
            self.steps.append((name, result[0] if isinstance(result, tuple) else result))
            return result

        return recorded

    def check(self, program):
        expected, before, tolerance, self.steps = results(interpret, program), program, 1e-13, []
        program.engine("cpu", merges=True).schedule(program.graph)
        assert {name for name, _ in self.steps} == PASSES
        for name, graph in self.steps:
            after = program._replace(graph=graph)
            tolerance = 1e-6 if name == "fold_constants" else tolerance  # a folded constant is rounded to float32
            run = interpret if name in BEFORE_COPIES else interpret_in_place
            for ours, theirs in zip(results(run, after), expected, strict=True):
                try:
                    assert_close(ours, theirs, tolerance)
                except AssertionError as error:
                    raise AssertionError(f"Wrong after {name}") from error
            self.changes[name] += repr(after) != repr(before)
            before = after


def results(run, program):
    variables = {ref: widened(contents) for ref, (_, contents) in program.variables.items()}
    outputs = [output for _ in range(2) for output in run(program.graph, program.arrays, variables)]
    return [*outputs, *variables.values()]


def nested(seed, devices):
    arrays = list(matrices(seed, np.float64))
    return Program(traced(with_gradients(SmoothProgram(seed, devices), matrices(seed + 1)), arrays), arrays, {})


def test_graphs_with_state(cuda, monkeypatch):
    watch = Watch(monkeypatch)
    settings(max_examples=200)(given(programs(("cpu", cuda)))(lambda program: watch.check(program)))()
    idle = {"sum_before_unpooling", "join_moments", "join_bias_gradients", "hoist_invariants"}  # no layers or loops
    assert all(watch.changes[name] >= 5 for name in PASSES - idle), watch.changes


@pytest.mark.parametrize("seed", seeds(everyday=24, full=120))
def test_graphs_with_loops_branches_and_nested_gradients(seed, cuda, monkeypatch):
    Watch(monkeypatch).check(nested(seed, (None, "cpu", cuda) if seed % 2 else (None,)))


def test_a_missing_copy_is_noticed(monkeypatch):
    monkeypatch.setattr(engine, "with_copies", lambda graph: graph)
    watch = Watch(monkeypatch)
    with pytest.raises(AssertionError, match="Wrong after with_copies"):
        settings(phases=["generate"], max_examples=200)(given(programs())(lambda program: watch.check(program)))()
