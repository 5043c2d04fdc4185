"""Random nested programs equal plain Python: in their results, their impure calls, and their gradients.

Those with nested gradients, which Python cannot run, equal the reference and finite differences.
"""

import numpy as np
import pytest

import nnjit as nj
from nnjit.testing.comparison import traced
from tests.checks import assert_close, gradcheck
from tests.control.programs import PYTHON, Program, SmoothProgram, matrices, with_gradients
from tests.seeds import seeds

SEEDS = seeds(everyday=12, full=80)
TOLERANCE = 1e-4  # a result is up to hundreds of float32 operations deep


@pytest.fixture(params=["reference", "cpu", "cuda", "mixed"])
def placement(request):
    """The function's device, and those of its parts."""
    if request.param in ("cuda", "mixed"):
        request.getfixturevalue("cuda")
    return ("cpu", (None, "cpu", "cuda")) if request.param == "mixed" else (request.param, (None,))


def assert_same_calls(actual, expected):
    assert [tag for tag, _ in actual] == [tag for tag, _ in expected]
    assert_close(np.array([x for _, x in actual], float), [x for _, x in expected], TOLERANCE)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_equals_python(seed, placement):
    device, parts = placement
    program, python = Program(seed, nj, parts), Program(seed, PYTHON)
    run = nj.function(program, device)
    for arrays in matrices(seed), matrices(seed + 1):  # the second run finds the first one's state in the plan
        program.log.clear()
        for actual, expected in zip(run(*arrays), python(*arrays.astype(float)), strict=True):
            assert_close(actual, expected, TOLERANCE)
        assert_same_calls(program.log, python.log)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_gradient_equals_finite_differences_of_python(seed, placement):
    device, parts = placement
    program, python = Program(seed, nj, parts), Program(seed, PYTHON)
    point, weights, direction = matrices(seed), matrices(seed + 1), matrices(seed + 2, float)

    def objective(run, a, b):
        first, second = run(a, b)
        return (first * weights[0] + second * weights[1]).sum()

    gradient = nj.grad(nj.function(lambda a, b: objective(program, a, b), device), argnums=(0, 1))(*point)
    above, below = (objective(python, *(point + step * direction)) for step in (1e-6, -1e-6))
    terms = gradient * direction
    assert_close(terms.sum(), (above - below) / 2e-6, TOLERANCE, floor=min(1, np.linalg.norm(terms)))
    python(*point.astype(float))  # its log was of a point beside this one
    assert_same_calls(program.log, python.log)


@pytest.mark.parametrize("seed", SEEDS)
def test_nested_gradients_equal_finite_differences(seed):
    """Each check is of a gradient against the function one order below it."""
    point, program = matrices(seed, float), SmoothProgram(seed)
    gradcheck(program, *point)
    gradcheck(with_gradients(program, matrices(seed + 1, float)), *point)


@pytest.mark.parametrize("placement", ["cpu", "cuda", "mixed"], indirect=True)
@pytest.mark.parametrize("seed", SEEDS)
def test_nested_gradients_equal_the_reference(seed, placement):
    device, parts = placement
    function = with_gradients(SmoothProgram(seed, parts), matrices(seed + 1))
    run, reference = nj.function(function, device), nj.function(function, "reference")
    for arrays in matrices(seed), matrices(seed + 2):
        for actual, expected in zip(run(*arrays), reference(*arrays), strict=True):
            assert_close(actual, expected, TOLERANCE)


def test_the_everyday_programs_nest_gradients_in_gradients_and_in_control_flow():
    programs = [SmoothProgram(seed) for seed in range(12)]
    graphs = [traced(program, matrices(0)) for program in programs]
    assert set().union(*(program.orders for program in programs)) == {1, 2}
    assert {"cond", "scan", "while_loop", "blend"} <= {node.op.name for graph in graphs for node in graph.all_nodes()}
