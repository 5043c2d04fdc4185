"""`x.at[index].set` and `.add`: NumPy's results, and a cost that follows what is written."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import nnjit as nj
from nnjit import ops
from nnjit.programs.functions import _flattened
from tests.checks import gradcheck
from tests.nets import floats, mlp

SHAPES = arrays.array_shapes(min_dims=1, max_dims=4, max_side=4)


@st.composite
def keys(draw, shape):
    """A basic index, some of whose integers have become arrays."""
    key = draw(arrays.basic_indices(shape, allow_newaxis=True))
    items = key if isinstance(key, tuple) else (key,)
    forms = st.sampled_from([int, np.array, lambda n: np.array([n, 0, n]), lambda n: np.array([[-1], [n]])])
    return tuple(draw(forms)(item) if isinstance(item, int) else item for item in items)


@settings(max_examples=150)
@given(data=st.data(), shape=SHAPES, adds=st.booleans(), is_traced=st.booleans())
def test_it_writes_what_numpy_does(data, shape, adds, is_traced):
    x, key = floats(*shape).astype(float), data.draw(keys(shape))
    whole = x[key].shape
    values = floats(
        *[data.draw(st.sampled_from([n, 1])) for n in whole[data.draw(st.integers(0, len(whole))) :]], seed=1
    )
    expected = x.copy()
    if adds:
        np.add.at(expected, key, values) if x[key].size else None
    else:
        expected[key] = values

    def written(x, values, indices):
        place = x.at[tuple(indices.get(n, item) for n, item in enumerate(key))]
        return place.add(values) if adds else place.set(values)

    indices = {n: item for n, item in enumerate(key) if is_traced and isinstance(item, np.ndarray)}
    np.testing.assert_allclose(nj.function(written, "reference")(x, values, indices), expected, rtol=1e-15)


@pytest.mark.parametrize("method", ["set", "add"])
def test_gradients_with_a_repeated_index(method):
    gradcheck(lambda x, y: getattr(x.at[1:, [2, 0, 2]], method)(y) ** 2, floats(3, 4), floats(2, 3, seed=1))


def test_a_traced_index_out_of_range_writes_nothing(device):
    write = nj.function(lambda x, i, j: x.at[i, j].set(7), device)
    np.testing.assert_array_equal(
        write(np.zeros((2, 3), np.float32), np.array([0, 1, -3]), np.array([3, -1, 0])), [[0, 0, 0], [0, 0, 7]]
    )


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda x: x.at[3].set(0), nj.DataError, "holds 3, but for a length of 3"),
        (
            lambda x: x.at[0].set(np.ones(3)),
            nj.ShapeError,
            r"names \(4,\) places, but the values have the shape \(3,\)",
        ),
        (lambda x: x.astype(int).at[0].set(0.5), nj.DataError, "cannot take values of float64"),
        (lambda x: x.at[0].set(1e300), nj.DataError, "too large for float32"),
        (lambda x: (x > 0).at[0].add(True), nj.ShapeError, "numbers to add"),
        (lambda x: x.at[x[0, 0]].set(0), nj.ShapeError, "integer indices"),
        (lambda x: x.at[x > 0].set(0), nj.TraceError, "use `nnjit.ops.where`"),
        (lambda x: x.at[0][1].set(0), nj.TraceError, r"one index: write `x.at\[i, j\]`"),
    ],
)
def test_mistakes(write, error, message):
    with pytest.raises(error, match=message):
        nj.function(write, "reference")(floats(3, 4))


def work_on(shape, function, *arguments):
    """The ops of a plan that write an array of this shape, other than by indices."""
    traced = function._variant(function._signature(*_flattened(arguments, {})[::-1])).traced
    graph, steps = function._executor.placing_engine(traced).schedule(traced.graph)
    working = (node for node in graph.nodes if steps[node].choice.kernel and node.outputs[0].shape == shape)
    return [node.op.name for node in working if node.op.name != "scatter in place"]


def test_a_variable_is_written_in_place(device):
    cache = nj.Variable(np.zeros((2, 5, 3), np.float32))

    @nj.function(device=device)
    def write(position, row):
        new = cache.at[0, position].set(row).at[1, position].add(row)
        total = new.sum()
        cache.assign(new)
        return total

    row = np.ones(3, np.float32)
    assert [write(np.array(position), row) for position in (1, 1, 4)] == [6, 9, 15]
    np.testing.assert_array_equal(cache.numpy()[..., 0], [[0, 1, 0, 0, 1], [0, 2, 0, 0, 1]])
    assert work_on(cache.shape, write, np.array(0), row) == []


def test_what_is_needed_again_is_kept(device):
    table = nj.Variable(np.zeros(3, np.float32))

    @nj.function(device=device)
    def peek(x):
        doubled = 2 * x
        return table.at[0].set(1), doubled.at[1].set(5), doubled, x.at[2].set(9), x

    for _ in range(2):
        results = peek(np.ones(3, np.float32))
        np.testing.assert_array_equal(results, [[1, 0, 0], [2, 5, 2], [2, 2, 2], [1, 1, 9], [1, 1, 1]])
    assert not table.numpy().any()


def test_a_loop_writes_its_state_and_a_variable_in_place():
    log = nj.Variable(np.zeros(7, np.float32))

    @nj.function(device="cpu")
    def squares(start):
        def body(table, i):
            log.assign(log.at[i].set(i + 1))
            return table.at[i].set(i * i), None

        return nj.scan(body, start, ops.arange(4))[0]

    start = np.full(6, -1, np.float32)
    np.testing.assert_array_equal(squares(start), [0, 1, 4, 9, -1, -1])
    np.testing.assert_array_equal(log.numpy(), [1, 2, 3, 4, 0, 0, 0])
    assert work_on((6,), squares, start) == ["assign"]  # into the loop's state
    assert work_on((7,), squares, start) == ["assign"] * 2  # and back


@pytest.mark.parametrize("where", ["reference", "cpu"])
def test_nothing_is_written_after_a_step_diverges(where):
    model, before, after = mlp(1, device=where, loss=None), *(nj.Variable(np.zeros(2, np.float32)) for _ in range(2))

    @nj.function(device=where)
    def step(x, scale, i):
        before.assign(before.at[i].set(1))
        model.minimize(model(x).mean() / scale)
        after.assign(after.at[i].set(1))

    step(floats(2, 4), np.float32(1), np.array(0))
    with pytest.raises(nj.DivergenceError):
        step(floats(2, 4), np.float32(0), np.array(1))
    np.testing.assert_array_equal([before.numpy(), after.numpy()], [[1, 1], [1, 0]])


def test_an_exception_before_the_assignment_leaves_the_variable():
    def fail(x):
        raise ValueError("refused")

    table = nj.Variable(np.zeros(3, np.float32))

    @nj.function(device="cpu")
    def write(i):
        new = table.at[i].add(5)
        checked = nj.lift(fail)(new)
        table.assign(new)
        return checked

    with pytest.raises(ValueError, match="refused"):
        write(np.array(1))
    assert not table.numpy().any()


def test_values_may_be_a_list_of_traced_ones_or_a_one_for_true():
    swapped, flags = nj.function(lambda x: (x.at[:2].set([x[1], x[0]]), (x > 5).at[0].set(1)), "reference")(
        np.arange(3)
    )
    assert (swapped.tolist(), flags.tolist()) == ([1, 0, 2], [True, False, False])


def test_in_a_net_with_free_sizes(tmp_path):
    net = nj.Sequential(lambda x: x.at[:, 1:, 0].add(x[:, :-1, 1]).at[:, -1].set(0))
    nj.Model(net, (None, 2), device="reference").save(tmp_path / "net")
    model = nj.load(tmp_path / "net", device="reference")
    for x in floats(3, 4, 2), floats(1, 1, 2):
        expected = x.copy()
        expected[:, 1:, 0] += x[:, :-1, 1]
        expected[:, -1] = 0
        np.testing.assert_allclose(model.predict(x), expected, rtol=1e-6)
