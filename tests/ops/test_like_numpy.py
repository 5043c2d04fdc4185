"""Whatever a traced value accepts, it does as NumPy would, or it is refused."""

import copy
import itertools
import math
import operator
import random

import numpy as np
import pytest

import nnjit as nj
from nnjit.graph.operators import ARRAY_FUNCTIONS
from nnjit.scalar.integers import INTEGER_FORMS
from tests.checks import assert_close
from tests.seeds import seeds

MOST, LEAST = np.iinfo(np.int64).max, np.iinfo(np.int64).min
ODD = 6364136223846793005
VALUES = {
    "bool": [False, True],
    "int64": [0, 1, -1, 2, 3, -7, 25, 63, 64, 2**24 + 1, 2**53 + 1, ODD, MOST, LEAST],
    "float64": [0.0, 0.5, -1.0, 2.0, -2.5, 1000.0, np.inf],
}
NUMBERS = [True, 0, 2, 5, -3, ODD, MOST, 0.5, -2.0, np.int64(3), np.True_]
UFUNCS = sorted(name for name in ARRAY_FUNCTIONS if isinstance(getattr(np, name, None), np.ufunc) and name != "matmul")
BEFORE_NUMPY_2_1 = np.floor(np.int64(1)).dtype.kind == "f"


def traced(function, *arrays, device="reference"):
    return nj.function(function, device)(*arrays)


def grids(*dtypes):
    return np.meshgrid(*(np.array(VALUES[dtype], dtype) for dtype in dtypes))


def assert_same(actual, expected, name):
    """Integers and booleans exactly. NumPy's narrow types are ours of the same kind."""
    if isinstance(expected, tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, name)
        return
    assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind.replace("u", "i")), name
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e3 * np.finfo(expected.dtype).eps, err_msg=name)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=name)


def assert_like_numpy(function, arrays, name, device="reference"):
    try:
        with np.errstate(all="ignore"):
            expected = function(*arrays)
    except (TypeError, ValueError):  # NumPy has no answer
        return
    assert_same(traced(function, *arrays, device=device), expected, name)


def comparable(name, operands):
    """Whether NumPy's answer is one to hold ours to."""
    kinds = {np.asarray(x).dtype.kind for x in operands}
    if name in ("ceil", "floor", "trunc"):
        return kinds == {"f"} or not BEFORE_NUMPY_2_1
    return name != "reciprocal" or kinds == {"f"}


def within_domain(name, arrays):
    """Without the few corners that the manual sets apart."""
    if name == "arctan2":
        return [np.where(np.isinf(x), 9, x).astype(x.dtype) for x in arrays]
    if name == "power" and all(x.dtype.kind != "f" for x in arrays):
        return [arrays[0], (arrays[1] % 64).astype(arrays[1].dtype)]
    return arrays


@pytest.mark.parametrize("name", UFUNCS)
def test_a_ufunc_of_every_dtype(name):
    ufunc = getattr(np, name)
    for dtypes in itertools.product(VALUES, repeat=ufunc.nin):
        if comparable(name, arrays := within_domain(name, grids(*dtypes))):
            assert_like_numpy(ufunc, arrays, f"{name} of {dtypes}")


@pytest.mark.parametrize("name", [name for name in UFUNCS if getattr(np, name).nin == 2])
def test_a_ufunc_with_a_number(name):
    ufunc = getattr(np, name)
    for dtype, number in itertools.product(VALUES, NUMBERS):
        first, second = within_domain(name, [*grids(dtype)] * 2)
        assert_like_numpy(lambda x, number=number: ufunc(x, number), [first], f"{name}({dtype}, {number!r})")
        assert_like_numpy(lambda x, number=number: ufunc(number, x), [second], f"{name}({number!r}, {dtype})")


@pytest.mark.full
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", sorted(INTEGER_FORMS.keys() & UFUNCS))
def test_a_ufunc_of_integers_on_a_device(name, device, request):
    device, ufunc = request.getfixturevalue("cuda") if device == "cuda" else device, getattr(np, name)
    if comparable(name, arrays := within_domain(name, grids(*["int64"] * ufunc.nin))):
        assert_like_numpy(ufunc, arrays, name, device)


OPERATORS = [
    getattr(operator, name)
    for name in [
        "add",
        "sub",
        "mul",
        "floordiv",
        "mod",
        "and_",
        "or_",
        "xor",
        "lshift",
        "rshift",
        "lt",
        "eq",
        "ne",
        "ge",
    ]
] + [np.maximum, np.fmod, lambda a, b: np.where(a, b, a), lambda a, b: ~a * b, lambda a, b: np.clip(a, b, ODD)]


@pytest.mark.parametrize("seed", seeds(2, 8))
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_random_integer_expressions_on_a_device(device, seed, request):
    device = request.getfixturevalue("cuda") if device == "cuda" else device
    choose = random.Random(seed).choice
    steps = [
        (choose(OPERATORS), choose(range(n)), choose([*range(n), None]), choose(NUMBERS[1:7])) for n in range(2, 7)
    ]

    def expressions(*values):
        values = list(values)
        for function, first, second, number in steps:
            values.append(function(values[first] * 1, number if second is None else values[second]))
        return tuple(values[2:])

    arrays = grids("int64", "int64")
    with np.errstate(all="ignore"):
        assert_same(traced(expressions, *arrays, device=device), expressions(*arrays), str(steps))


OTHERS = {
    "where of masks": lambda b, i, f: np.where(b, b, False),
    "where on floats": lambda b, i, f: np.where(f, i, 0),
    "where with a fraction": lambda b, i, f: np.where(b, 1, 0.5),
    "clip of masks": lambda b, i, f: np.clip(b, False, True),
    "clip by keywords": lambda b, i, f: np.clip(i, a_min=-5, a_max=MOST - 1),
    "round of integers": lambda b, i, f: (i.round(), np.round(i % 1000, -1)),
    "products of masks": lambda b, i, f: b[0] @ b[0].T,
    "reductions of masks": lambda b, i, f: (b.sum(0), b.max(0), b.mean(0), b.argmin(0)),
    "powers of two": lambda b, i, f: np.floor(np.log2(1 << i % 63)),
    "powers of ten": lambda b, i, f: np.floor(np.log10(10 ** (i % 19))),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_functions(name):
    arrays = grids(*VALUES)
    assert_same(traced(OTHERS[name], *arrays), OTHERS[name](*arrays), name)


def test_integers_compare_exactly_with_float32():
    integers = np.array([2**24, 2**24 + 1])
    assert traced(operator.eq, integers, integers.astype(np.float32), device="cpu").tolist() == [True, False]


def test_where_numpy_has_no_answer_it_is_pythons():
    mask, counts = np.array([True, False]), np.array([1, 3])
    results = traced(lambda m, i: (m - ~m, -m, 2**-i, i**-1, 2 ** (i - 2), 2 ** (-2 * i)[:], i < 2**63), mask, counts)
    assert [x.tolist() for x in results] == [
        [1, -1],
        [-1, 0],
        [0.5, 0.125],
        [1, 1 / 3],
        [0.5, 2],
        [1 / 4, 1 / 64],
        [1, 1],
    ]
    assert nj.ops.power(2, -counts).tolist() == [0.5, 0.125]
    assert nj.ops.reciprocal(4) == 0.25


def test_an_integer_power_without_an_answer_is_the_least_integer():
    bases, exponents = np.array([2, 3, 2, -1, -1]), np.array([-1, 64, 64, -3, 100])
    assert traced(operator.pow, bases, exponents).tolist() == [LEAST, LEAST, 0, -1, 1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda i, f: f & 1, "integers or booleans"),
        (lambda i, f: ~f, "integers or booleans"),
        (lambda i, f: i & 0xFF00000000000000, f"64 bits is {-(2**56)}"),
        (lambda i, f: np.reciprocal(i), "1 / x"),
        (lambda i, f: np.add(f, 1, where=f > 0), "cannot be traced"),
        (lambda i, f: np.add(f, 1, dtype="float32"), "cannot be traced"),
        (lambda i, f: np.add(f, 1, out=f * 1), "cannot be traced"),
        (lambda i, f: np.add(1, f, out=f), "cannot be traced"),
        (lambda i, f: np.add.reduce(f), "cannot be traced"),
        (lambda i, f: np.sum(f, initial=1), "initial"),
        (lambda i, f: f.sum(dim=0), "write `axis`"),
        (lambda i, f: nj.ops.softmax(f, dim=0), "write `axis`"),
        (lambda i, f: f.reshape(2, 1, order="F"), "order"),
        (lambda i, f: np.take(f, i, mode="clip"), "mode"),
        (lambda i, f: np.where(f), "missing"),
        (lambda i, f: f.size(0), r"x\.shape\[0\]"),
        (lambda i, f: f.unsqueeze(0), "expand_dims"),
    ],
)
def test_what_would_differ_is_refused_at_its_line(function, message):
    with pytest.raises(nj.NnjitError, match=rf"(?s){message}.*test_like_numpy\.py:\d+"):
        traced(function, np.arange(2), np.ones(2))


# In place

VIEWS = [
    *("{}", "{}[:]", "{}[0]", "{}[-1]", "{}[::2]", "{}[1::2]", "{}[..., :2]", "{}[..., 2:]", "{}[None]", "{}.T"),
    *("{}.reshape(-1)", "{}.T.ravel()", "{}.copy()", "{}.astype(float)", "{}[[0]]", "({} * 1)", "np.stack([{}])"),
]
WRITES = ["{} += 1", "{} *= 2", "np.maximum({0}, 0, out={0})", "{0} = np.negative({0}, out={0})"]


@pytest.mark.parametrize("seed", seeds(4, 20))
def test_random_programs_that_work_in_place(seed):
    choose, outcomes = random.Random(seed).choice, set()
    for _ in range(60):
        lines = ["v0 = x * 1"]
        for n in range(1, 4):
            lines.append(f"v{n} = " + choose(VIEWS).format(f"v{choose(range(n))}"))
            lines += [choose(WRITES).format(f"v{choose(range(n + 1))}")] * choose([0, 1])
        source = "def program(x):\n    " + "\n    ".join([*lines, f"return v{choose(range(4))} + 0"])
        exec(source, namespace := {"np": np})
        x = np.arange(-12.0, 12).reshape(2, 3, 4)
        try:
            expected = namespace["program"](x)
        except (IndexError, TypeError):  # it has come down to a scalar
            continue
        try:
            np.testing.assert_array_equal(traced(namespace["program"], x), expected, err_msg=source)
            outcomes.add("same")
        except nj.TraceError as error:
            outcomes.add("refused" if "in place" in str(error) else str(error))
    assert outcomes == {"same", "refused"}


def attention_parts(x):
    x = x * 1
    q, k = x[:, :2], x[:, 2:4]
    q *= 3
    kept = k.copy()
    k += x[:, 4:]
    total = first = q.sum()
    total += 1
    return q * k * kept * total * first


def test_a_write_that_nothing_else_would_see_is_not_refused():
    x = np.arange(12.0).reshape(2, 6)
    assert_close(nj.Model(attention_parts, (6,), dtype="float64", device="reference").predict(x), attention_parts(x))


def in_a_loop(y):
    nj.scan(lambda carry, _: (carry, np.add(y, 1, out=y)), 0.0, length=3)
    return y


def in_a_branch(y):
    nj.cond(y.sum() > 0, lambda: np.add(y, 1, out=y), lambda: y)
    return y


def by_a_traced_index(y):
    row = y[y[:, 0].argmin()]
    row *= 2
    return y[1]


def into_a_plain_array(y):
    for row in (totals := np.zeros((2, 2))):
        row += y[0]
    return totals


@pytest.mark.parametrize("function", [in_a_loop, in_a_branch, by_a_traced_index, into_a_plain_array])
def test_a_write_that_would_be_seen_later_is_refused(function):
    with pytest.raises(nj.TraceError, match="would have changed"):
        traced(function, np.ones((2, 2)))


def test_a_broadcast_a_copy_and_a_shape_outlive_a_write():
    def function(x, token):
        h, kept, shaped = np.broadcast_to(token, x.shape), copy.copy(x), x
        h += x
        x *= 5
        return h * token + kept + np.zeros_like(shaped)

    assert traced(function, np.ones(2), np.full(1, 2.0)).tolist() == [7, 7]


def test_a_gradient_sees_the_values_from_before_a_write():
    def loss(x):
        y = np.exp(x)
        y *= x
        y += 1
        return y.sum()

    x = np.array([0.5, -1])
    assert_close(nj.grad(nj.function(loss, "reference"))(x), np.exp(x) * (1 + x))


def test_a_write_keeps_the_dtype():
    def add(x, y):
        x += y
        return x

    assert nj.vjp(add, np.ones(2, np.float32), np.ones(2), device="cpu")[0].dtype == np.float32


def test_state_is_not_changed_in_place():
    variable = nj.Variable(np.zeros(2))

    class Counter(nj.Module):
        def forward(self, x):
            count = self.buffer("count", (), "zeros")
            count += 1
            return x

    for attempt in lambda: traced(lambda: operator.iadd(variable[:1], 1)), lambda: nj.Model(Counter(), (2,)):
        with pytest.raises(nj.TraceError, match="assign"):
            attempt()


# In a net

FRACTIONS = {
    "a NumPy number": lambda x: x / np.sqrt(x.shape[1]),
    "two numbers": lambda x: x + np.where(x > 0, 0.0, -np.inf).clip(-9),
    "a mask": lambda x: (x > 0) * -1e9,
    "a count": lambda x: (x > 0).sum(1, keepdims=True) / 4,
    "a share": lambda x: (x > 0).mean(1, keepdims=True),
    "a function of integers": lambda x: np.sqrt(x.argmax(1, keepdims=True)),
    "an array": lambda x: x + np.sin(np.arange(3)),
    "a matrix": lambda x: x @ np.eye(3),
    "a joined array": lambda x: x * np.concatenate([x[0, :1] * 0, np.ones(2)]),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FRACTIONS)
def test_fractions_in_a_net_have_its_dtype(name, dtype):
    x = np.array([[1, -2, 3], [-1, 2, 0.5]])
    model = nj.Model(nj.Sequential(FRACTIONS[name], nj.Linear(1)), (3,), dtype=dtype, device="reference")
    assert_close(model.activations(x)["0"].astype(np.float32), FRACTIONS[name](x).astype(np.float32))


def test_numbers_from_a_branch_and_a_broadcast_have_the_nets_dtype():
    def net(x):
        return nj.ops.broadcast_to(0.0, x.shape) + nj.cond(x.sum() > 0, lambda: 1.0, lambda: 2.0)

    model = nj.Model(nj.Sequential(net, nj.Linear(1)), (3,), device="reference")
    assert model.activations(np.ones((1, 3)))["0"].tolist() == [[1, 1, 1]]


def test_large_integers_become_fractions_with_one_rounding():
    model = nj.Model(lambda t: t - np.float64(1.7e9), (1,), input_dtype="int64", device="cpu")
    result = model.predict([[1_700_000_003]])
    assert (result.dtype, result.item()) == (np.float32, 3)


@pytest.mark.parametrize("number", [np.finfo(np.float64).min, float(np.finfo(np.float64).min)])
def test_a_number_past_the_range_of_float32_is_not_narrowed(number):
    model = nj.Model(lambda x: nj.ops.softmax((x + (x < 0) * number).astype("float32")), (2,), device="cpu")
    assert model.predict([[1, -1]]).tolist() == [[1, 0]]


def test_two_indices_along_the_batch():
    def diagonal(x):
        i = nj.ops.arange(x.shape[0])
        return (x @ x.T)[i, i]

    x = np.arange(6.0).reshape(3, 2)
    assert nj.Model(diagonal, (2,), device="reference").predict(x).tolist() == [1, 13, 41]


class EarlyParameter(nj.Module):
    def __init__(self):
        self.scale = self.parameter("scale", (3,), "ones")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nj.Model(lambda x: x + np.zeros((x.shape[0], 3)), (3,)), "broadcast_to"),
        (lambda: nj.Model(lambda x: x + np.full(x.shape, 1.0), (3,)), "broadcast_to"),
        (lambda: nj.Model(lambda x: x.reshape(x.size(0), -1), (3,)), r"x\.shape\[0\]"),
        (lambda: nj.Model(lambda x: x[np.arange(x.shape[0])], (3,)), r"nj\.ops\.arange"),
        (EarlyParameter, "into `forward`"),
        (lambda: nj.Model(type("Linear", (), {"__module__": "torch.nn"})(), (3,)), "load_state_dict"),
    ],
)
def test_another_librarys_idiom_gets_the_fix_and_the_line(build, message):
    with pytest.raises(nj.TraceError, match=rf"(?s){message}.*test_like_numpy\.py:\d+"):
        build()


@pytest.mark.parametrize("way", ["arrays", "batches", "train_step"])
def test_a_fully_masked_softmax_is_named(way):
    def attend(x):
        return nj.ops.softmax(nj.ops.where(x > 0, x, -math.inf))

    x, y = np.ones((6, 3)), np.ones(6)
    x[4] = -1
    model = nj.Model(nj.Sequential(attend, nj.Linear(1)), (3,), loss="mse", device="reference")
    attempt = {
        "arrays": lambda: model.fit(x, y, batch_size=2, verbose=False),
        "batches": lambda: model.fit([(x, y)], verbose=False),
        "train_step": lambda: model.train_step(x, y),
    }[way]
    with pytest.raises(nj.DivergenceError, match=r"(?s)softmax in layer '0', where a whole row.*-1e9.*return nj\.ops"):
        attempt()
