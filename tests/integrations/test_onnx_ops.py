"""Each op and each scalar primitive computes in ONNX Runtime what its reference does."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnjit as nj
from nnjit.backends.reference import interpret
from nnjit.graph import Commit, Op
from nnjit.io.onnx.primitives import FORMS
from nnjit.io.onnx.rules import REFUSALS, RULES, SOURCES
from nnjit.nn.modes import ModeDependent
from nnjit.ops import conv, elementwise, index, norm, pool, random, recurrent, reduce, scatter
from nnjit.scalar import Formula
from nnjit.scalar.expression import COMPOSITES, apply, call
from nnjit.scalar.primitives import PRIMITIVES
from nnjit.testing import cases
from nnjit.testing.maker import Maker
from nnjit.testing.table import ROWS
from nnjit.transforms.decompose import has_decomposition
from tests.checks import assert_close, assert_matches_reference
from tests.compiler.graphs import programs
from tests.control.programs import PYTHON, Program, matrices
from tests.control.test_random_programs import TOLERANCE
from tests.integrations.onnx_files import Exported, assert_all_close, traced
from tests.ops import test_numpy_functions as functions
from tests.ops.test_array_functions import PROGRAMS, X, traced_for_any_batch

both_floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])

# The compiler and the training loop add the ops of these modules, so no net holds one.
MACHINERY = {f"nnjit.ops.{name}" for name in ("collective", "feed", "jumps", "plumbing", "sparse_update")}


def leaves(cls):
    own = [subclass for subclass in cls.__subclasses__() if subclass.__module__.startswith("nnjit.")]
    return set().union(*map(leaves, own)) if own else {cls}


def is_exported(op_type):
    return op_type in RULES or (has_decomposition(op_type) and op_type not in REFUSALS)


def test_every_op_has_a_rule_or_a_reason():
    only_in_training = {Commit, elementwise.Update, norm.Pooled, reduce.SquaredNorm, scatter.ScatterInPlace}
    never_in_a_net = only_in_training | {op for op in leaves(Op) if op.__module__ in MACHINERY}
    decomposed = set(filter(has_decomposition, leaves(Op))) - RULES.keys() - REFUSALS.keys()
    groups = [RULES.keys(), decomposed, REFUSALS.keys(), SOURCES, leaves(ModeDependent), never_in_a_net]
    assert set().union(*groups) == leaves(Op)
    assert sum(map(len, groups)) == len(leaves(Op))


def test_every_primitive_has_a_form():
    assert FORMS.keys() == PRIMITIVES.keys()


@both_floats
@pytest.mark.parametrize(
    "op_type",
    [op for op in ROWS if is_exported(op) and op is not norm.Moments],  # whose test is the next
    ids=lambda op_type: op_type.__name__,
)
@given(data=st.data())
def test_a_rule_matches_the_reference(op_type, dtype, data):
    is_slow = dtype == np.float64 and op_type in (
        conv.Conv2d,
        conv.Conv2dInputGradient,
        pool.AvgPool2d,
    )  # in ONNX's own evaluator
    op, arrays = data.draw(cases(ROWS[op_type], dtype, few=is_slow))
    if getattr(op, "kind", None) in ("sum", "mean"):  # ONNX Runtime adds floats one by one, and integers as float64
        arrays = [(arrays[0] % 64).round()]  # so these are terms whose sum is exact in any order
    if isinstance(op, random.Draw):
        op = op.for_part(None)  # only a rank's training step draws for part of an array
    # Only an index that the graph computes has a result when it is out of range.
    graph = traced((lambda table, indices: op(table, indices + 1)) if op_type is index.Take else op, *arrays)
    assert_all_close(Exported.of_graph(graph).in_any_runtime(*arrays), interpret(graph, arrays, {}))


@both_floats
@given(data=st.data())
def test_moments_match_the_reference(dtype, data):
    def mean_and_variance(x):
        """The offset alone is only what rounding left out of the center, and so differs between any two runtimes."""
        center, offset, variance = norm.Moments()(x)
        return center + offset, variance

    x = (data.draw(cases(ROWS[norm.Moments], dtype)).arrays[0] % 64).round()
    graph = traced(mean_and_variance, x)
    assert_all_close(Exported.of_graph(graph).in_any_runtime(x), interpret(graph, [x], {}))


@pytest.mark.parametrize("op_type", [recurrent.Recurrent, recurrent.RecurrentGradient])
def test_a_lone_cell_whose_result_cancels_keeps_the_digits_of_its_terms(op_type):
    for seed in range(100):  # about one in a hundred cancels to a hundredth of its terms
        case = ROWS[op_type](Maker(lambda least, most, seed=seed: seed if most > 1000 else least, np.float32))
        assert_matches_reference(Exported.of_graph(traced(case.op, *case.arrays))(*case.arrays), case)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_array_function_at_any_batch_size(name):
    exported = Exported.of_graph(traced_for_any_batch(PROGRAMS[name]))
    for x in X, X[:2], np.concatenate([X, -X, X + 1]):
        [actual], expected = exported(x), np.asarray(PROGRAMS[name](x))
        assert actual.dtype == expected.dtype
        assert_close(actual, expected)


@pytest.mark.parametrize("name", functions.PROGRAMS)
def test_an_array_function_at_any_length(name):
    exported = Exported.of_graph(functions.traced_for_any_size(functions.PROGRAMS[name]))
    for x in functions.SIZES:
        assert_close(exported(x)[0], functions.PROGRAMS[name](x))


@both_floats
def test_sorting_puts_nan_above_infinity_and_keeps_ties_in_order(dtype):
    x = np.random.default_rng(0).choice(functions.ODD_FLOATS, (3, 40)).astype(dtype)
    graph = traced(lambda x: [np.sort(x), x.argsort(), *nj.ops.topk(x, 15), *nj.ops.topk(x, 0)], x)
    assert_all_close(Exported.of_graph(graph)(x), interpret(graph, [x], {}))


@settings(max_examples=100)
@given(programs(effects=False))
def test_a_random_graph(program):
    weights = {variable.path: contents for variable, (_, contents) in program.variables.items()}
    expected = program.expected()[: len(program.graph.outputs)]
    assert_all_close(Exported.of_graph(program.graph, weights)(*program.arrays), expected)


class PureProgram(Program):
    """Without host functions. Each toss is of the signs of the inputs, so no branch hangs on a rounding error."""

    def __call__(self, a, b):
        self.wave, self.note, self.toss = np.sin, lambda tag, x: None, lambda: a[0, 0] * b[0, 0] > 0
        return super().__call__(a, b)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_of_branches_and_loops(seed):
    (a, b), python = matrices(seed), PureProgram(seed, PYTHON)
    exported = Exported.of_graph(traced(PureProgram(seed), a, b))
    for first in a, -a:
        assert_all_close(exported(first, b), python(first.astype(float), b.astype(float)), TOLERANCE)


SIZES = [0, 1e-20, 1e-7, 1e-3, 0.3, 0.5, 1, 1.24, 1.26, 1.49, 2, 2.5, 3, 7, 17, 30, 89, 1e4, 1e30, math.inf]
NUMBERS = [math.nan, *SIZES, *(-size for size in SIZES[1:])]
INTEGERS = [0, 1, -1, 2, -2, 7, -7, 2**31 + 5, 2**55 + 1, 2**63 - 1, -(2**63)]


def computed_and_defined(function, arity, numbers, dtype):
    """`function` of every combination of the numbers: by the export, and by NumPy at its most precise."""
    arrays = list(np.array(list(itertools.product(numbers, repeat=arity)), dtype).T.copy())
    op = elementwise.Map(Formula.trace(function, arity, "tested"), np.dtype(dtype))
    graph = traced(op, *arrays)
    [actual], [expected] = Exported.of_graph(graph)(*arrays), interpret(graph, arrays, {})
    with np.errstate(over="ignore"):
        return actual, expected.astype(actual.dtype)


def assert_digits_agree(actual, expected, roundings):
    """Each number by its own size, down to where the subnormals start."""
    if actual.dtype.kind == "f":
        limits = np.finfo(actual.dtype)
        np.testing.assert_allclose(actual, expected, rtol=roundings * limits.eps, atol=limits.tiny)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@both_floats
@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_primitive_keeps_its_digits_near_zero_and_in_the_tails(name, dtype):
    def function(*xs):
        return -apply(name, *xs) if name == "sigmoid" else apply(name, *xs)  # alone, it would be the layer

    assert_digits_agree(*computed_and_defined(function, len(PRIMITIVES[name].takes), NUMBERS, dtype), roundings=32)


@pytest.mark.parametrize("name", [name for name, primitive in PRIMITIVES.items() if primitive.integral])
def test_a_primitive_of_integers_is_exact(name):
    actual, expected = computed_and_defined(lambda *xs: apply(name, *xs), len(PRIMITIVES[name].takes), INTEGERS, int)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", sorted(COMPOSITES.keys() - {"divmod"}))
def test_a_composite_function(name):
    arity = 3 if name == "clip" else getattr(getattr(np, name), "nin", 1)
    numbers = [x for x in NUMBERS if not 100 < abs(x) < math.inf and not 0 < abs(x) < 1e-7 and abs(x) != 89]
    assert_digits_agree(*computed_and_defined(lambda *xs: call(name, *xs), arity, numbers, np.float32), roundings=32)


def test_seeded_random_numbers_are_the_same_numbers():
    def noisy(x):
        seed = nj.ops.argmax(x[0, 0])
        noise = nj.ops.random_uniform(x.shape, seed=seed) + nj.ops.random_normal(x.shape, seed=7)
        return nj.ops.dropout(x + noise, 0.5, seed=seed + 1)

    graph = traced_for_any_batch(noisy)
    exported = Exported.of_graph(graph)
    for x in X, X[3:]:
        assert_all_close(exported(x), interpret(graph.with_batch(len(x)), [x], {}))
