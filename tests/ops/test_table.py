"""The properties that hold for every op in the table."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnjit as nj
from nnjit.backends.devices import open_device
from nnjit.backends.registry import CHAINS
from nnjit.graph import BATCH, Commit, Constant, Input, Node, Op, Ref, Spec, constant, placeholder
from nnjit.graph.sources import FromSize
from nnjit.native.grouping import may_mix_rows
from nnjit.nn.modes import ModeDependent
from nnjit.ops import conv, elementwise, feed, index, jumps, norm, plumbing, pool, shape, sparse, sparse_update
from nnjit.ops.control import Control
from nnjit.ops.layer_norm import LayerNorm
from nnjit.ops.recurrent import Recurrent, RecurrentGradient
from nnjit.ops.scatter import ScatterInPlace
from nnjit.ops.softmax import Softmax
from nnjit.testing import Case, cases
from nnjit.testing.checks import is_differentiable, run_decomposed
from nnjit.testing.comparison import run
from nnjit.testing.maker import samples
from nnjit.testing.table import ROWS
from nnjit.transforms.autodiff import gradients
from nnjit.transforms.decompose import has_decomposition
from tests.checks import assert_function_matches_reference, assert_matches_reference, check_op, gradcheck

WITHOUT_GRADIENT = {
    "it has no inputs": (Input, Constant, Ref, FromSize, jumps.Slot),
    "it is part of a sparse update": (sparse_update.SortEntries, sparse_update.RowNorms, sparse_update.UpdateRows),
    "it changes state, or fetches the data": (Commit, elementwise.Update, feed.Record, feed.TakeBatch, ScatterInPlace),
    "it is added after differentiation": (jumps.Jump, plumbing.Fused),
    "it becomes other ops before differentiation": (ModeDependent,),
    "its graphs are differentiated, by transforms/control_gradients.py": (Control,),
}
# One op of each family of backward ops.
CROSS_SECTION = conv.Conv2d, pool.MaxPool2d, pool.AvgPool2d, norm.Spread, norm.BatchNorm, LayerNorm, Softmax
CROSS_SECTION += index.Take, sparse.SparseLinear


def each_of(op_types, only_in_full=()):
    marked = [pytest.param(op, marks=[pytest.mark.full] * (op in only_in_full)) for op in op_types]
    return pytest.mark.parametrize("op_type", marked, ids=lambda op_type: op_type.__name__)


def built_in_ops(cls=Op):
    own = [subclass for subclass in cls.__subclasses__() if subclass.__module__.startswith("nnjit.")]
    return set().union(*map(built_in_ops, own)) if own else {cls}


def test_every_op_with_a_kernel_or_a_decomposition_has_a_row_and_runs_on_both_devices(cuda):
    open_device("cpu"), open_device(cuda)
    with_kernels = {key for key, chain in CHAINS.items() if chain and key[0].__module__.startswith("nnjit.")}
    decomposed = set(itertools.product(filter(has_decomposition, built_in_ops()), ("cpu", "cuda")))
    assert with_kernels | decomposed == set(itertools.product(ROWS, ("cpu", "cuda")))


def test_every_op_has_a_gradient_or_a_reason_to_have_none():
    excused = {op for op in built_in_ops() if any(issubclass(op, kinds) for kinds in WITHOUT_GRADIENT.values())}
    assert {op for op in built_in_ops() if not is_differentiable(op)} == excused


@each_of(ROWS)
@given(data=st.data())
def test_kernel_matches_reference(op_type, device, dtype, data):
    threads = data.draw(st.integers(1, 3))
    check_op(data.draw(cases(ROWS[op_type], dtype)), device, threads=threads, gradient=False)


@each_of(filter(has_decomposition, ROWS))
@settings(max_examples=10)
@given(data=st.data())
def test_decomposition_matches_reference(op_type, device, dtype, data):
    case = data.draw(cases(ROWS[op_type], dtype))
    assert_matches_reference(run_decomposed(case, device), case)


def without_ties(case):
    """Finite differences fail at a kink, and some recipes draw ties on purpose."""
    random = np.random.default_rng(0)
    moved = (x + random.uniform(0, 0.1, x.shape) if x.dtype.kind == "f" else x for x in case.arrays)
    return Case(case.op, [np.asarray(new, old.dtype) for new, old in zip(moved, case.arrays, strict=True)])


def holds_floats(case):
    return any(array.dtype.kind == "f" for array in run(case, "reference"))


def derivative(function):
    """The gradient of a weighted sum of squares of the results. Squaring gives even a linear op a second derivative."""

    def gradient(*inputs):
        results, random = function(*inputs), np.random.default_rng(2)
        results = results if isinstance(results, tuple | list) else [results]
        cotangents = [y * constant(random.standard_normal(y.shape), y.dtype) for y in results]
        return gradients(results, cotangents, [x for x in inputs if x.dtype.kind == "f"])

    return gradient


@each_of(filter(is_differentiable, ROWS))
@given(data=st.data())
def test_gradient_matches_finite_differences(op_type, data):
    check_op(without_ties(data.draw(cases(ROWS[op_type], np.float64, few=True))), devices=[])


@each_of(filter(is_differentiable, ROWS), only_in_full=[Recurrent, RecurrentGradient])  # their loops are slow to trace
@settings(max_examples=10)
@given(data=st.data())
def test_second_derivative_matches_finite_differences(op_type, data):
    case = without_ties(data.draw(cases(ROWS[op_type], np.float64, few=True).filter(holds_floats)))
    gradcheck(derivative(case.op), *case.arrays)


@each_of(CROSS_SECTION)
def test_second_derivative_matches_reference(op_type, device, dtype):
    for case in filter(holds_floats, samples(ROWS[op_type], dtype, 4, few=True)):
        assert_function_matches_reference(derivative(derivative(case.op)), case.arrays, device)


def _transpose(make):
    x = make.floats(*make.shape(3, least_axes=1))
    return Case(shape.Transpose(make.permutation(x.ndim)), [x])


def _reshape(make):
    x = make.floats(*make.shape(3, least_axes=1), 2)
    return Case(shape.Reshape(make.choice((-1,), (-1, 2), (2, -1), (-1, x[0].size))), [x])


RECIPES = ROWS | {shape.Transpose: _transpose, shape.Reshape: _reshape}


def batches_said_to_be_independent(case):
    """Each choice of inputs whose first axis could be the batch, and for which the op claims independent rows."""
    for batched in itertools.product([False, True], repeat=len(case.arrays)):
        pairs = list(zip(case.arrays, batched, strict=True))
        lengths = {x.shape[:1] for x, is_batched in pairs if is_batched}
        if len(lengths) != 1 or lengths <= {(), (0,), (1,)}:
            continue
        specs = [Spec((BATCH, *x.shape[1:]) if is_batched else x.shape, x.dtype) for x, is_batched in pairs]
        try:
            node = Node(case.op, list(map(placeholder, specs)))
        except nj.ShapeError:
            continue
        if not may_mix_rows(node):
            yield pairs, lengths.pop()[0]


@each_of(sorted((op for op in built_in_ops() if op.keeps_rows_independent is not Op.keeps_rows_independent), key=str))
def test_rows_that_are_declared_independent_are(op_type):
    checked = 0
    for case in samples(RECIPES[op_type], np.float64, 60, few=True):
        for pairs, count in batches_said_to_be_independent(case):
            alone = ([x[[row]] if is_batched else x for x, is_batched in pairs] for row in range(count))
            rows = [run(Case(case.op, arrays), "reference") for arrays in alone]
            assert_matches_reference([np.concatenate(parts) for parts in zip(*rows, strict=True)], case)
            checked += 1
    assert checked


def test_a_false_claim_of_independent_rows_is_caught(monkeypatch):
    monkeypatch.setattr(Softmax, "keeps_rows_independent", lambda op, batched: True)
    with pytest.raises(AssertionError, match="Not equal"):
        test_rows_that_are_declared_independent_are(Softmax)
