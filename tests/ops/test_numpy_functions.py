"""Sorting, running sums, einsum and the functions that rearrange give what NumPy's do, for any arguments."""

import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import nnjit as nj
from nnjit import DataError, ShapeError, TraceError, ops
from nnjit.backends.reference import interpret
from nnjit.graph import BATCH, Graph, Spec, placeholder
from nnjit.graph.size import symbol
from nnjit.ops.cumulative import Cumsum
from nnjit.ops.sorting import TopK
from nnjit.testing import Case
from nnjit.testing.comparison import run, traced
from tests.checks import assert_close, check_op, gradcheck
from tests.ops.test_table import derivative

ODD_FLOATS = [0.0, -0.0, 1.0, -1.0, 2.5, math.inf, -math.inf, math.nan, -math.nan]
LEAST, MOST = -(2**63), 2**63 - 1
often = settings(max_examples=100)


@st.composite
def samples(draw, least_axes=0, shape=None, dtype=None, floats=ODD_FLOATS):
    """Small arrays of every dtype, with ties, and often with an empty axis."""
    shape = (
        draw(arrays.array_shapes(min_dims=least_axes, max_dims=3, min_side=0, max_side=4)) if shape is None else shape
    )
    dtype = np.dtype(dtype or draw(st.sampled_from(["float32", "float64", "int64", "bool"])))
    pool = floats if dtype.kind == "f" else [0, 0, 1, -3, 7]
    return np.asarray(np.random.default_rng(draw(st.integers(0, 999))).choice(pool, shape)).astype(dtype)


def axes_of(x):
    return st.integers(-x.ndim, x.ndim - 1) if x.ndim else st.nothing()


def assert_as_in_numpy(function, *given):
    """`function` of traced values, on the reference, is exactly `function` of the arrays."""
    graph = traced(function, given)
    with np.errstate(all="ignore"):
        expected, results = function(*given), interpret(graph, given, {})
    expected = expected if isinstance(expected, list) else [expected]
    for value, actual, wanted in zip(graph.outputs, results, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(actual, value.dtype), np.asarray(wanted), strict=True)


@often
@given(samples(least_axes=1), st.data())
def test_split(x, data):
    axis = data.draw(axes_of(x))
    equal = st.sampled_from([count for count in range(1, 5) if x.shape[axis] % count == 0])
    cuts = data.draw(equal | st.lists(st.integers(-5, 5), max_size=3))
    assert_as_in_numpy(lambda x: np.split(x, cuts, axis), x)


@often
@given(samples(), st.data())
def test_flip_and_roll(x, data):
    axis = data.draw(st.none() | axes_of(x) | arrays.valid_tuple_axes(x.ndim))
    assert_as_in_numpy(lambda x: np.flip(x, axis), x)
    shifts = st.integers(-9, 9)
    shift = data.draw(shifts | st.tuples(*[shifts] * (len(axis) if isinstance(axis, tuple) else 2)))
    if axis != ():
        assert_as_in_numpy(lambda x: np.roll(x, shift, axis), x)


@often
@given(samples(), st.data())
def test_repeat_and_tile(x, data):
    axis, counts = data.draw(st.none() | axes_of(x)), st.integers(0, 3)
    length = x.size if axis is None else x.shape[axis]
    repeats = data.draw(counts | arrays.arrays(np.int64, st.sampled_from([1, length]), elements=counts))
    assert_as_in_numpy(lambda x: x.repeat(repeats, axis), x)
    reps = data.draw(counts | st.lists(counts, max_size=4))
    assert_as_in_numpy(lambda x: np.tile(x, reps), x)


@often
@given(samples(least_axes=1), st.data())
def test_pad(x, data):
    def forms(item):
        pair = st.tuples(item, item)
        return item | st.tuples(item) | pair | st.tuples(pair) | st.tuples(*[pair] * x.ndim).map(np.array)

    widths = data.draw(forms(st.integers(0, 11)))
    mode = data.draw(st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"][: 5 if x.size else 1]))
    options = {"constant_values": data.draw(forms(st.sampled_from([0, 2, -1.5])))} if mode == "constant" else {}
    assert_as_in_numpy(lambda x: np.pad(x, widths, mode, **options), x)


@often
@given(samples(least_axes=1), st.integers(-5, 5))
def test_triangles(x, k):
    assert_as_in_numpy(lambda x: [np.tril(x, k), np.triu(x, k=k)], x)


@often
@given(samples(), st.data())
def test_cumsum(x, data):
    axis = data.draw(st.none() | axes_of(x))
    dtype = data.draw(st.sampled_from([None, "float64", "bool"]))
    assert_as_in_numpy(lambda x: [np.cumsum(x, axis), x.cumsum(axis, dtype)], x)


@often
@given(samples(), st.data())
def test_sort(x, data):
    axis = data.draw(st.none() | axes_of(x))
    assert_as_in_numpy(lambda x: [np.sort(x, axis), np.argsort(x, axis, "stable"), x.argsort(axis, stable=True)], x)


@st.composite
def einsums(draw):
    """Subscripts and operands, with diagonals, ellipses, and axes that are empty or that broadcast."""
    lengths = {letter: draw(st.sampled_from([2, 3, 2, 3, 1, 0])) for letter in "abcZ"}
    texts, operands, dtype = [], [], draw(st.sampled_from(["float32", "float64", "int64", "bool"]))
    for _ in range(draw(st.integers(1, 4))):
        own = {letter: draw(st.sampled_from([length] * 4 + [1])) for letter, length in lengths.items()}
        parts = [(letter, [own[letter]]) for letter in draw(st.text("abcZ", max_size=3))]
        if draw(st.booleans()):
            parts.insert(draw(st.integers(0, len(parts))), ("...", draw(st.sampled_from([[], [2], [3, 1], [3, 2]]))))
        texts.append("".join(text for text, _ in parts))
        shape = [length for _, each in parts for length in each]
        operands.append(
            draw(samples(shape=shape, dtype=draw(st.sampled_from([dtype, "bool"])), floats=[0, 1, -2, 0.5]))
        )
    left = ",".join(texts)
    names = draw(st.permutations(sorted(set(left) - set(",."))))
    kept = draw(st.permutations([*names[: draw(st.integers(0, len(names)))], *["..."] * ("..." in left)]))
    return draw(st.sampled_from([f"{left} -> {''.join(kept)}", left])), operands


@settings(max_examples=300)
@given(einsums())
def test_einsum(case):
    subscripts, operands = case
    assert_as_in_numpy(lambda *xs: np.einsum(subscripts, *xs), *operands)


def test_einsum_takes_lists_of_integers():
    a, b = np.arange(24.0).reshape(2, 3, 4), np.arange(8.0).reshape(4, 2)
    assert_as_in_numpy(
        lambda a, b: [np.einsum(a, [..., 30], b, [30, 1]), np.einsum(a, [0, 1, 2], b, [2, 0], [1])], a, b
    )


def test_einsum_multiplies_matrices_in_a_cheap_order():
    a, x = np.zeros((50, 50), np.float32), np.zeros((50, 2), np.float32)
    graph = traced(lambda *xs: ops.einsum("ij,jk,kl,lm", *xs), [a, a, a, x])
    products = [node.output.spec.size for node in graph.nodes if node.inputs and not node.op.is_view]
    assert products == [100] * 3


@often
@given(samples(least_axes=1), st.booleans(), st.data())
def test_topk(x, largest, data):
    axis = data.draw(axes_of(x))
    k = data.draw(st.integers(0, x.shape[axis]))

    def first(line):
        keys = [(math.isnan(each), 0 if math.isnan(each) else each) for each in line.tolist()]
        return sorted(range(len(line)), key=keys.__getitem__, reverse=largest)[:k]  # stable in both directions

    lines = np.moveaxis(x, axis, -1)
    indices = np.array([first(lines[at]) for at in np.ndindex(lines.shape[:-1])], np.int64)
    indices = np.moveaxis(indices.reshape(*lines.shape[:-1], k), -1, axis)
    actual, _ = nj.vjp(lambda x: ops.topk(x, k, axis, largest), x, device="reference")
    np.testing.assert_array_equal(actual[1], indices, strict=True)
    np.testing.assert_array_equal(actual[0], np.take_along_axis(x, indices, axis))


@often
@given(samples(floats=[0, -1.5, 2, 800, -800, -math.inf, -math.inf, math.inf, math.nan]), st.booleans(), st.data())
def test_logsumexp(x, keepdims, data):
    axis = data.draw(st.none() | axes_of(x) | arrays.valid_tuple_axes(x.ndim))
    with np.errstate(all="ignore"):
        expected = np.logaddexp.reduce(x.astype(float), axis, keepdims=keepdims, initial=-np.inf)
    assert_close(nj.vjp(lambda x: ops.logsumexp(x, axis, keepdims=keepdims), x, device="reference")[0], expected)


def test_what_logsumexp_masks_gets_no_gradient_at_any_order(device):
    x = np.array([[0, -np.inf, math.log(3)], [-np.inf] * 3], np.float32)
    y, pullback = nj.vjp(lambda x: ops.logsumexp(x, 1), x, device=device)
    assert_close(y, [math.log(4), -np.inf])
    assert_close(pullback(np.ones(2))[0], [[0.25, 0, 0.75], [0, 0, 0]])
    _, pullback = nj.vjp(nj.grad(lambda x: ops.logsumexp(x, 1).sum()), x, device="reference")
    assert_close(pullback(np.eye(2, 3))[0], [[3 / 16, 0, -3 / 16], [0, 0, 0]], 1e-6)


def test_logsumexp_with_weights():
    x, b = np.array([[1.0, np.inf, 3], [1000, 2, 1]]), np.array([[2, 0, 0.5], [0, 1, -1]])
    y, _ = nj.vjp(lambda x, b: ops.logsumexp(x, 1, b=b), x, b, device="reference")
    assert_close(y, np.log([2 * math.e + math.e**3 / 2, math.e**2 - math.e]))


@pytest.mark.parametrize(("length", "k"), [(1, 1), (20, 20), (20, 3), (300, 300), (3000, 30), (3000, 200)])
def test_kernels_order_special_numbers_and_ties(length, k, device, dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    floats = np.array([*ODD_FLOATS, limits.max, limits.min, limits.smallest_subnormal, *random.normal(size=50)], dtype)
    for pool in floats, np.array([LEAST, LEAST + 1, -1, 0, 1, MOST - 1, MOST]):
        x = random.choice(pool, (4, length))
        x[1], x[2], x[3] = np.sort(x[1]), np.sort(x[2])[::-1], pool[-1]
        for largest in False, True:
            case = Case(TopK(1, k, largest), [x])
            for actual, expected in zip(run(case, device), run(case, "reference"), strict=True):
                np.testing.assert_array_equal(actual, expected)


def test_a_vocabulary_sorts_and_sums(device):
    x = np.random.default_rng(0).random((1, 50_000), np.float32)
    for op in TopK(1, 50_000, largest=False), TopK(1, 50, largest=True), Cumsum(1, False), Cumsum(1, True):
        check_op(Case(op, [x]), device, gradient=False)


X = np.random.default_rng(0).standard_normal((3, 4, 6))
W = np.random.default_rng(1).standard_normal((6, 5))


def logsumexp(x, axis):
    return np.logaddexp.reduce(x, axis) if isinstance(x, np.ndarray) else ops.logsumexp(x, axis)


def top(x, k):
    return -np.sort(-x, 1)[:, :k] if isinstance(x, np.ndarray) else ops.topk(x, k, 1).values


def one_hot(indices, count):
    return np.eye(count, dtype=int)[indices] if isinstance(indices, np.ndarray) else ops.one_hot(indices, count)


# For a batch of sequences of any even length. Each runs as it stands on an array and on a traced value.
PROGRAMS = {
    "split": lambda x: math.prod(np.split(x, 3, -1)),
    "split a free axis": lambda x: np.subtract(*np.split(x, 2, 1)),
    "split at places": lambda x: np.concatenate(np.split(x, [1, x.shape[1] - 1], 1)[::-1], 1),
    "split a doubled batch": lambda x: np.subtract(*np.split(np.concatenate([x, x * x]), 2)),
    "flip": lambda x: np.flip(x) * x,
    "roll": lambda x: np.roll(x, (1, -5, 2), (0, 1, 2)) * x,
    "roll flat": lambda x: np.roll(x, x.shape[1] // 2) * x,
    "roll by data": lambda x: np.roll(x, x[0, 0].argmax(), 2),
    "repeat": lambda x: x.repeat(2, 0).repeat(3, 1).repeat([1, 0, 2, 1, 1, 3], 2),
    "repeat by a size": lambda x: x[:, :1].repeat(x.shape[1], 1),
    "tile": lambda x: np.tile(x, (2, 2, 3, 1)),
    "tile a table": lambda x: x[:, 0] @ (np if isinstance(x, np.ndarray) else ops).tile(W, (1, x.shape[1])),
    "pad": lambda x: np.pad(x, ((1, 0), (2, x.shape[1]), (0, 1)), constant_values=(1, x[0, 0, 0])),
    **{f"pad by {m}": lambda x, m=m: np.pad(x, (5, 1), m) for m in ("edge", "reflect", "symmetric", "wrap")},
    "triangles": lambda x: np.tril(x @ x.mT, -1) + np.triu(x @ x.mT, x.shape[1] // 2),
    "triangle of the batch": lambda x: np.triu(x[:, 0], x[0, 0].argmax() - 2),
    "cumsum": lambda x: x.cumsum(1) * x.cumsum(0) * (x > 0).cumsum(2),
    "cumsum flat": lambda x: np.cumsum(x),
    "sort": lambda x: np.sort(x, 1) * np.sort(x, 0) + np.sort(x) + x.argsort(1),
    "topk": lambda x: top(x, 2).sum(1) * top(x, x.shape[1] // 2).sum(1),
    "one hot": lambda x: x * one_hot(x.argmax(2), 6) * one_hot(x.argmax(1), x.shape[1]).mT,
    "logsumexp": lambda x: logsumexp(x, 1) + logsumexp(x, (0, 1)),
    "einsum as attention": lambda x: np.einsum("bqd,bkd,bke->bqe", x, x, x),
    "einsum as a layer": lambda x: np.einsum("...d,de", x, W),
    "einsum over the batch": lambda x: np.einsum("btd,bte->ed", x, x * x),
    "einsum of a diagonal": lambda x: np.einsum("btt,bt->b", x @ x.mT, x[..., 0]),
}
every_program = pytest.mark.parametrize("name", PROGRAMS)
SIZES = X, X[:1, :2], np.tile(X, (2, 2, 1)) + np.random.default_rng(2).standard_normal((6, 8, 6))


def traced_for_any_size(function):
    x = placeholder(Spec((BATCH, symbol("length"), 6), X.dtype))
    return Graph([x], [function(x)])


class Applying(nj.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        y = self.function(x)
        return x + (y.ravel() * np.sin(ops.arange(y.size))).sum()


@every_program
def test_a_model_with_free_sizes_saves_and_loads(name, tmp_path):
    layer = Applying(PROGRAMS[name])
    nj.Model(layer, (None, 6), dtype="float64", device="reference").save(tmp_path / "model")
    model = nj.load(tmp_path / "model", device="reference")
    for x in SIZES:
        assert_close(model.predict(x), layer.forward(x), 1e-12)


@every_program
def test_first_and_second_derivatives(name):
    gradcheck(PROGRAMS[name], X)
    gradcheck(derivative(PROGRAMS[name]), X)


@every_program
@pytest.mark.full
def test_devices_match_the_reference(name, device):
    x = X.astype(np.float32)
    (actual, pullback), (expected, reference) = (nj.vjp(PROGRAMS[name], x, device=d) for d in (device, "reference"))
    assert_close(actual, expected, 1e-5)
    cotangent = np.random.default_rng(1).standard_normal(expected.shape)
    assert_close(pullback(cotangent)[0], reference(cotangent)[0], 1e-5)


def test_plain_arrays_run_at_once():
    x = X[0].astype(np.float32)
    calls = {"split": [2], "flip": [], "roll": [1, 1], "repeat": [2], "tile": [2], "pad": [1], "tril": [], "triu": [1]}
    for name, arguments in (calls | {"cumsum": [0], "sort": [], "argsort": []}).items():
        actual, expected = (getattr(library, name)(x, *arguments) for library in (ops, np))
        assert (type(actual), actual[0].dtype) == (type(expected), expected[0].dtype)
        assert_close(np.array(actual), expected)
    assert_close(ops.pad(x, {-1: (1, 2)}), np.pad(x, ((0, 0), (1, 2))))
    assert_close(ops.einsum("ij->j", x), x.sum(0))
    assert ops.topk([3, 9, 1, 9], 3).indices.tolist() == [1, 3, 0]
    assert_close(ops.one_hot([[2, 0]]), np.array([[[0, 0, 1], [1, 0, 0]]]))


@pytest.mark.parametrize("function", [np.split, np.roll, np.repeat, np.tile, np.pad])
def test_a_count_may_be_an_array_without_axes(function):
    assert_as_in_numpy(lambda x: function(x, np.array(3)), X)


def test_one_hot_of_an_index_out_of_range():
    y, _ = nj.vjp(lambda i: ops.one_hot(i, 2), [-1, 1, 2], device="reference")
    assert y.tolist() == [[0, 0], [0, 1], [0, 0]]
    layer = Applying(lambda x: ops.one_hot(x, 2))
    with pytest.raises(DataError, match="the index 2 in row 0"):
        nj.Model(layer, (3,), input_dtype="int64", device="reference").predict([[0, 1, 2]])


@pytest.mark.parametrize("view", [np.flip, lambda x: np.split(x, 3)[0], lambda x: np.einsum("ijk->kji", x)])
def test_a_view_is_refused_after_a_write_that_numpy_would_show_in_it(view):
    def function(x):
        y = view(x)
        x += 1
        return 2 * y

    with pytest.raises(TraceError, match="would have changed"):
        nj.vjp(function, X, device="reference")


def test_a_copy_outlives_a_write_even_if_nothing_moved():
    def function(x):
        copies = [np.roll(x, 0), np.roll(x, 3, 0), np.tile(x, 1), x.repeat(1, 0), np.pad(x, 0)]
        x += 1
        return sum(copies)

    assert_close(nj.vjp(function, X, device="reference")[0], 5 * X)


ROWS, COUNT = placeholder(Spec((BATCH, 4), np.float32)), placeholder(Spec((), np.int64))
MISTAKES = [
    (lambda: ops.split(ROWS, 3, 1), ShapeError, "a length of 4 into 3 equal parts"),
    (lambda: ops.split(ROWS, 2), ShapeError, "a length of batch into 2 equal parts"),
    (lambda: ops.split(ROWS, 0, 1), ShapeError, "at least 1, but got 0"),
    (lambda: ops.split(ROWS, COUNT, 1), TraceError, "a shape would depend on the data"),
    (lambda: ops.flip(ROWS, (1, -1)), ShapeError, "names an axis twice"),
    (lambda: ops.roll(ROWS, (1, 2, 3), (0, 1)), ShapeError, "a shift for each of the axes (0, 1)"),
    (lambda: ops.roll(ROWS, 0.5), ShapeError, "`shift` must be one integer, but got 0.5"),
    (lambda: ROWS.repeat([1, 2], 1), ShapeError, "one count, or 4 integers, but got [1, 2]"),
    (lambda: ROWS.repeat(-1), ShapeError, "`repeats` must be an integer of at least 0"),
    (lambda: ops.tile(ROWS, COUNT), TraceError, "`reps` cannot be traced"),
    (lambda: ops.pad(ROWS, (1, 1, 2, 2)), ShapeError, "for each of the 2 axes from first to last"),
    (lambda: ops.pad(ROWS, -1), ShapeError, "`pad_width` must be an integer of at least 0"),
    (lambda: ops.pad(ROWS, 1, "replicate"), DataError, "no mode of padding 'replicate'"),
    (lambda: ops.pad(ROWS, 1, "edge", constant_values=1), DataError, "the mode is 'edge'"),
    (lambda: ops.pad(ROWS[:, :0], 1, "wrap"), ShapeError, "which is empty"),
    (lambda: ops.pad([1], 1, constant_values=math.nan), DataError, "that int64 can hold, but got nan"),
    (lambda: ops.tril(COUNT), ShapeError, "expected matrices, but got a scalar"),
    (lambda: ops.triu(ROWS, diagonal=1), TraceError, "For `diagonal` write `k`"),
    (lambda: ROWS.cumsum(dim=1), TraceError, "For `dim` write `axis`"),
    (lambda: ops.topk(ROWS, 5), ShapeError, "cannot pick 5 elements along axis 1 of shape (batch, 4)"),
    (lambda: ops.topk(ROWS, 1.0), ShapeError, "`k` must be an integer"),
    (lambda: ops.topk(ROWS, 1, dim=1), TraceError, "For `dim` write `axis`"),
    (lambda: ops.sort(ROWS, descending=True), TraceError, "For `descending` write `nj.ops.topk"),
    (lambda: ops.sort(ROWS, -1, True), DataError, "no kind of sort True"),
    (lambda: ROWS.sort(), TraceError, "Write `nj.ops.sort(x, axis)`"),
    (lambda: ops.one_hot(COUNT), TraceError, "needs `num_classes`"),
    (lambda: ops.one_hot([]), DataError, "needs `num_classes`"),
    (lambda: ops.one_hot([0, 3], 3), DataError, "holds 3 at [1]"),
    (lambda: ops.one_hot([-1]), DataError, "holds -1 at [0]"),
    (lambda: ops.one_hot([0.5]), DataError, "must hold integers"),
    (lambda: ops.one_hot(ROWS, 3), ShapeError, "expected integer indices"),
    (lambda: ops.einsum("i.j", ROWS), ShapeError, "letters and at most one '...'"),
    (lambda: ops.einsum("ij,jk", ROWS), ShapeError, "got 1 operands, but 'ij,jk' describes 2"),
    (lambda: ops.einsum("i", ROWS), ShapeError, "an operand of 2 axes for 'i'"),
    (lambda: ops.einsum("ij->k", ROWS), ShapeError, "each must be an operand's"),
    (lambda: ops.einsum("ij->ii", ROWS), ShapeError, "must differ"),
    (lambda: ops.einsum("...j->j", ROWS), ShapeError, "needs a '...' too"),
    (lambda: ops.einsum("ii", ROWS), ShapeError, "the lengths [batch, 4]"),
    (lambda: ops.einsum("ij,j", ROWS, np.ones(3)), ShapeError, "The lengths for 'j' in 'ij,j' differ"),
    (lambda: ops.einsum(ROWS, "ij"), ShapeError, "subscripts and then operands"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_a_mistake_is_named(mistake, error, message):
    with pytest.raises(error, match=re.escape(message)):
        mistake()
