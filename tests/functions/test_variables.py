"""Variables: effects happen in the order written, and a value never changes once it is computed."""

import concurrent.futures
import copy
import gc
import pickle
import random
import weakref

import numpy as np
import pytest

import nnjit as nj
from tests.checks import assert_close
from tests.control.programs import PYTHON
from tests.functions.steps import scalar
from tests.nets import floats
from tests.seeds import seeds


def test_outside_a_function_it_is_read_and_assigned_by_copy():
    array = floats(2, 3)
    variable = nj.Variable(array)
    array[:] = variable.numpy()[:] = 0
    np.testing.assert_array_equal(variable.numpy(), floats(2, 3), strict=True)
    variable.assign(2)
    for each in variable, copy.deepcopy(variable), pickle.loads(pickle.dumps(variable)):
        np.testing.assert_array_equal(np.asarray(each), np.full((2, 3), 2, np.float32), strict=True)


def test_a_value_from_before_an_assignment_stays_as_it_was(device):
    a, b = nj.Variable(floats(2, 3)), nj.Variable(floats(2, 3, seed=1))

    def swap():
        before, view = a + 0, a.T
        a.assign(b)
        b.assign(view.T)
        return before, view, a

    before, view, after = nj.function(swap, device)()
    np.testing.assert_array_equal([before, view.T, b.numpy()], [floats(2, 3)] * 3)
    np.testing.assert_array_equal([after, a.numpy()], [floats(2, 3, seed=1)] * 2)


@pytest.mark.parametrize(
    "keep", [lambda a: a.copy(), lambda a: nj.ops.broadcast_to(a, ()), lambda a: a.astype(a.dtype)]
)
def test_what_needs_no_computing_is_a_value_all_the_same(keep):
    a = scalar(1)
    assert nj.function(lambda: (keep(a), a.assign(2))[0], "cpu")() == 1


def test_functions_share_it_across_devices(device):
    total = scalar(0)
    add, double = nj.function(lambda x: total.assign(total + x), device), nj.function(lambda: 2 * total, "cpu")
    add(np.float32(3))
    assert double() == 6
    total.assign(10)
    add(np.float32(1))
    assert double() == 22


class Plain:
    """A variable for plain Python."""

    def __init__(self, array):
        self.array = array.astype(float)

    def assign(self, array):
        self.array = array.copy()


def random_effects(seed, dialect, variables, read):
    """A function of a matrix that reads and assigns the variables, within branches and loops. They are its results."""

    def block(seed, values, depth):
        draw, values = random.Random(seed), list(values)
        for _ in range(draw.randint(2, 4)):
            kind, variable, own = draw.randrange(4 + 3 * (depth > 0)), draw.choice(variables), draw.getrandbits(32)
            a, b = draw.choices(values, k=2)
            if kind < 2:
                variable.assign(draw.choice([a, a.T, np.tanh(read(variable) + b)]))
            elif kind < 4:
                values.append(read(variable).T if kind == 2 else np.tanh(a @ read(variable)))
            else:
                values.append(control(kind, own, values, a, depth - 1))
        return values[-1]

    def control(kind, seed, values, x, depth):
        first, second = (lambda x, own=own: block(own, [*values, x], depth) for own in (seed, seed + 1))
        if kind == 4:
            return dialect.cond(x[0, 1] > 0.01, first, second, x)
        if kind == 5:
            return dialect.while_loop(lambda s: s[0] < seed % 3, lambda s: (s[0] + 1, first(s[1])), (0, x))[1]
        return dialect.scan(lambda carry, row: (first(carry), row), x, np.stack([x, x]))[0]

    return lambda x: block(seed, [x], 2)


@pytest.mark.parametrize("seed", seeds(everyday=20, full=200))
def test_random_effects_in_branches_and_loops_equal_python(seed, device):
    x, *arrays = floats(4, 3, 3, seed=seed) / 2
    variables, plain = list(map(nj.Variable, arrays)), list(map(Plain, arrays))
    ours = nj.function(random_effects(seed, nj, variables, lambda variable: variable), device)
    python = random_effects(seed, PYTHON, plain, lambda variable: variable.array)
    for _ in range(2):
        assert_close(ours(x), python(x.astype(float)), 1e-4)
        for actual, expected in zip(variables, plain, strict=True):
            assert_close(actual.numpy(), expected.array, 1e-4)


def test_threads_take_turns():
    count = nj.Variable(0)

    @nj.function
    def advance():
        count.assign(count + 1)
        return count

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(lambda _: int(advance()), range(400))) == list(range(1, 401))


def test_its_memory_goes_with_it_and_its_functions():
    variable = nj.Variable(floats(100))
    function = nj.function(lambda x, variable=variable: variable.assign(x), "cpu")
    function(floats(100))
    memory = weakref.ref(variable._ref)
    del variable, function
    gc.collect()
    assert memory() is None


def add_in_place(variable):
    variable += 1


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda v: v.assign(floats(4)), r"\(4,\)|\[4\]"),
        (add_in_place, "assign"),
        (lambda v: nj.Variable(floats(3)), "make it outside"),
        (lambda v: nj.while_loop(lambda s: (v.assign(0), s < 1)[1], lambda s: s + 1, 0), "No state can be changed"),
        (lambda v: v.assign("text"), "must hold real numbers"),
    ],
)
def test_misuse_is_explained_and_changes_nothing(use, message):
    variable = nj.Variable(floats(3))
    with pytest.raises(nj.NnjitError, match=message):
        nj.function(lambda: (variable.assign(1), use(variable))[1], "cpu")()
    np.testing.assert_array_equal(variable.numpy(), floats(3))


def test_an_integer_variable_refuses_fractions():
    count = nj.Variable(3)
    for assign in count.assign, nj.function(count.assign, "cpu"):
        with pytest.raises(nj.NnjitError, match="int64"):
            assign(0.5)
    assert count.numpy() == 3


def test_a_net_cannot_read_one():
    scale = scalar(2)
    with pytest.raises(nj.TraceError, match=r"self\.parameter"):
        nj.Model(lambda x: x * scale, (2,), device="cpu")
