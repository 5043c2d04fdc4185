"""Each array function does to a traced value what NumPy does to an array, whether or not the batch size is known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import nnjit as nj
from nnjit.backends.device import Settings
from nnjit.compiler import new_engine
from nnjit.graph import BATCH, Graph, Spec, placeholder
from tests.checks import assert_close

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((5, 3, 4)).astype(np.float32)
MATRIX = RANDOM.standard_normal((4, 6)).astype(np.float32)


def integers(x):
    return (3 * x).astype(np.int64)


# Each runs as it stands on an array and on a traced value.
PROGRAMS = {
    "matmul by a matrix": lambda x: x @ MATRIX,
    "matmul by a vector": lambda x: x @ MATRIX[:, 0],
    "matmul of a vector": lambda x: MATRIX[0, :3] @ x,
    "matmul of stacks": lambda x: x @ x.mT,
    "matmul broadcasting": lambda x: MATRIX[:2, None, :2, None][:, :, :, [0, 0, 0]] @ x,
    "matmul over the batch": lambda x: x[:, 0].T @ x[:, 1],
    "matmul of all pairs": lambda x: x[:, 0] @ x[:, 1].T,
    "matmul of integers": lambda x: integers(x) @ integers(x).mT,
    "matmul of booleans": lambda x: (x > 0) @ (x > 0.5).mT,
    "slices": lambda x: x[:, 1:, ::-2],
    "an empty slice": lambda x: x[:, 2:1],
    "integers and new axes": lambda x: x[None, ..., -1, None],
    "one sample": lambda x: x[-2],
    "the batch reversed": lambda x: x[::-1],
    "halves of a doubled batch": lambda x: (y := np.concatenate([x, 2 * x]))[: x.shape[0]] * y[x.shape[0] :],
    "a list of indices": lambda x: x[:, [2, -1, 0, 0]],
    "a mask": lambda x: x[..., [True, False, True, True]],
    "an index for each sample": lambda x: x[nj.ops.arange(x.shape[0]), :, x[:, 0].argmax(1)],
    "unpacking": lambda x: sum(a * b for a, b, _ in [x.swapaxes(0, 1)]),
    "take": lambda x: np.take(x, [[1, -1], [0, 1]], axis=2),
    "take flat": lambda x: x.take(x.argmin()),
    "take along an axis": lambda x: np.take_along_axis(x, x.argmin(1, keepdims=True), 1),
    "concatenate": lambda x: np.concatenate([x, x[:, :0], x[:, :1] ** 2], axis=-2),
    "concatenate with booleans": lambda x: np.concatenate([x > 0, x], 2),
    "stack": lambda x: np.stack([x, -x], 1),
    "max": lambda x: x.max((0, 2), keepdims=True),
    "min": lambda x: np.min(x, -1),
    "argmax": lambda x: x.argmax(keepdims=True),
    "argmin": lambda x: np.argmin(x, 0),
    "any": lambda x: (x > 1).any(1),
    "all": lambda x: np.all(integers(x), axis=2, keepdims=True),
    "any of nothing": lambda x: x[:, :0].any(1) | ~x[:, :0].all(1),
    "var": lambda x: x.var(1),
    "var over the batch": lambda x: np.var(x, (0, 1), ddof=1, keepdims=True),
    "std": lambda x: x.std(),
    "integer reductions": lambda x: np.stack([f(integers(x), 1) for f in (np.sum, np.max, np.min, np.argmin)]),
    "integer mean": lambda x: integers(x).mean(0),
    "boolean sum": lambda x: (x > 0).sum(),
    "boolean max": lambda x: (x > 1).max(0),
    "expand and squeeze": lambda x: np.squeeze(np.expand_dims(x, (0, -1)), 0).squeeze(),
    "reshape": lambda x: x.reshape(-1, 2).reshape((x.shape[0], -1)).ravel(),
    "transposes": lambda x: np.moveaxis(x.transpose(1, 0, 2).T.transpose((0, 2, 1)), (0, 1), (2, 0)),
    "broadcast": lambda x: np.broadcast_to(x[:, :1], (2, *x.shape)),
    "broadcast to the batch": lambda x: np.broadcast_to(x.sum(0), x.shape),
    "zeros and ones": lambda x: np.zeros_like(x) + np.ones_like(x > 0, dtype="float32") + np.ones_like(x > 0),
    "casts": lambda x: x.astype("float64") * integers(x).astype(bool).astype(float),
    "shape and ndim": lambda x: x * (np.shape(x)[1] + np.ndim(x) + np.size(x[0]) + x[0].size + len(x[0])),
    "clip and round": lambda x: x.clip(-1, 0.5) + integers(x).astype(np.float32).round(),
}
every_program = pytest.mark.parametrize("name", PROGRAMS)

# Between them these use every kernel of an array function, on arrays that lie in other ways than row-major.
ON_EVERY_RUN = {"matmul of stacks", "slices", "an index for each sample", "stack", "max", "integer reductions"}


def traced_for_any_batch(function):
    x = placeholder(Spec((BATCH, *X.shape[1:]), X.dtype))
    return Graph([x], [function(x)])


@every_program
def test_traced_with_an_unknown_batch_size(name):
    graph, expected = traced_for_any_batch(PROGRAMS[name]), np.asarray(PROGRAMS[name](X))
    assert graph.outputs[0].spec.with_batch(len(X)) == Spec(expected.shape, expected.dtype)
    x = placeholder(Spec(X.shape, X.dtype))
    for bound in graph.with_batch(len(X)), Graph([x], graph(x)):
        [actual] = new_engine("reference", Settings()).plan(bound)(X)
        assert_close(actual.astype(expected.dtype), expected)


@every_program
def test_gradient_matches_finite_differences(name):
    function, x, step = PROGRAMS[name], X.astype(np.float64), 1e-6
    output, pullback = nj.vjp(function, x, device="reference")
    cotangent, direction = map(np.random.default_rng(1).standard_normal, (output.shape, x.shape))
    slope = np.sum(cotangent * (1.0 * function(x + step * direction) - function(x - step * direction))) / (2 * step)
    terms = pullback(cotangent)[0] * direction
    assert_close(terms.sum(), slope, 1e-6, floor=min(1, np.linalg.norm(terms)))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in ON_EVERY_RUN else pytest.mark.full) for n in PROGRAMS]
)
def test_devices_match_the_reference(name, device):
    def function(stored):
        return PROGRAMS[name](stored.transpose(1, 2, 0))

    stored = X.transpose(2, 0, 1)
    (actual, pullback), (expected, reference) = (nj.vjp(function, stored, device=d) for d in (device, "reference"))
    assert_close(actual, expected)
    cotangent = np.random.default_rng(1).standard_normal(expected.shape).astype(expected.dtype)
    assert_close(pullback(cotangent)[0], reference(cotangent)[0])


def test_a_model_that_uses_them_all_saves_and_loads(tmp_path):
    class Everything(nj.Module):
        def forward(self, x):
            x = nj.ops.layer_norm(x)
            return x + sum(program(x).astype(x.dtype).sum() for program in PROGRAMS.values())

    model = nj.Model(Everything(), X.shape[1:], device="reference")
    model.save(tmp_path / "model")
    expected, _ = nj.vjp(Everything().forward, X, device="reference")
    assert_close(nj.load(tmp_path / "model", device="reference").predict(X), expected, tolerance=1e-6)


@st.composite
def keys(draw, shape):
    """Any mix of slices, integers, index arrays, new axes and an ellipsis."""

    def items(length):
        index = st.integers(-length, length - 1)
        return st.slices(length) | index | arrays.arrays(np.int64, st.sampled_from([(2,), (3, 1)]), elements=index)

    key = [draw(items(length)) for length in shape]
    start = draw(st.integers(0, len(key)))
    key[start : draw(st.integers(start, len(key)))] = [...]
    for _ in range(draw(st.integers(0, 2))):
        key.insert(draw(st.integers(0, len(key))), None)
    return tuple(key)


@settings(max_examples=300)
@given(keys((2, 3, 4, 5)))
def test_subscripts_follow_numpy(key):
    x = np.arange(120.0).reshape(2, 3, 4, 5)
    np.testing.assert_array_equal(nj.vjp(lambda x: x[key], x, device="reference")[0], x[key], strict=True)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("arange", [4]),
        ("broadcast_to", [X[0, 0], (2, 4)]),
        ("concatenate", [[X, X[:2]]]),
        ("stack", [[X[0], X[1].tolist()], -1]),
        ("take", [X, [[3, -1]]]),
        ("take", [X, [], 1]),
        ("take_along_axis", [X, X.argsort(), -1]),
        ("matmul", [X, MATRIX]),
        ("ones_like", [X]),
        ("squeeze", [X[:1]]),
    ],
)
def test_plain_arrays_run_at_once(name, arguments):
    actual, expected = getattr(nj.ops, name)(*arguments), getattr(np, name)(*arguments)
    assert actual.dtype == expected.dtype
    assert_close(actual, expected)
