"""Inputs on which the obvious way to compute an op goes wrong, on every device."""

from functools import partial

import numpy as np
import pytest

import nnjit as nj
from nnjit import ops
from nnjit.ops.norm import batch_norm_training
from tests.checks import assert_close

INF, NAN = np.inf, np.nan
LEAST_INTEGER = np.iinfo(np.int64).min


def single(values):
    return np.array(values, np.float32)


def floats(*shape):
    return single(np.random.default_rng(shape).standard_normal(shape))


def value_and_gradient(function, *arrays, device):
    """The output, and the gradient of its sum for the first argument."""
    output, pullback = nj.vjp(function, *arrays, device=device)
    return output, pullback(np.ones_like(output))[0]


def assert_both_passes_match_reference(function, *arrays, device):
    (actual, pullback), (expected, reference) = (nj.vjp(function, *arrays, device=d) for d in (device, "reference"))
    assert_close(actual, expected)
    cotangent = floats(*actual.shape)
    for gradient, wanted in zip(pullback(cotangent), reference(cotangent), strict=True):
        if wanted is not None:
            assert_close(gradient, wanted)


@pytest.mark.parametrize(
    ("function", "prediction", "target", "loss", "gradient"),
    [
        (ops.cross_entropy, [[1000, 0, -1000]], np.array([2]), 2000, [[1, 0, -1]]),
        (ops.cross_entropy, [[-INF, 0]], single([[0, 1]]), 0, [[0, 0]]),
        (ops.cross_entropy, [[-INF, 0]], np.array([1]), 0, [[0, 0]]),
        (ops.binary_cross_entropy_with_logits, [100], single([0]), 100, [1]),
        (ops.binary_cross_entropy, [0.8], single([0]), np.log(5), [5]),
    ],
)
def test_extreme_losses(device, function, prediction, target, loss, gradient):
    actual = value_and_gradient(function, single(prediction), target, device=device)
    assert_close(actual[0], loss)
    assert_close(actual[1], single(gradient))


@pytest.mark.parametrize(
    "function",
    [
        *(ops.sigmoid, ops.tanh, ops.softplus, ops.swish, ops.gelu, ops.elu, ops.relu, ops.leaky_relu),
        *(ops.softmax, ops.log_softmax, partial(ops.clipped_relu, ceiling=6)),
    ],
)
def test_activations_far_from_zero(device, function):
    x = single([[-1e4, -89], [89, 1e4]])
    expected = value_and_gradient(function, x, device="reference")
    for actual, wanted in zip(value_and_gradient(function, x, device=device), expected, strict=True):
        assert np.isfinite(actual).all()
        np.testing.assert_allclose(actual, wanted, rtol=1e-6, atol=1e-30)


def test_nan_survives_relu_and_every_cell_of_a_pool(device):
    assert np.isnan(nj.vjp(ops.relu, single([NAN]), device=device)[0]).all()
    x = np.where(np.eye(4), NAN, 1).astype(np.float32).reshape(1, 4, 2, 2)
    assert np.isnan(nj.vjp(partial(ops.max_pool2d, kernel_size=2), x, device=device)[0]).all()


@pytest.mark.parametrize("function", [ops.max, ops.min])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_survives_at_every_place_in_a_maximum(device, function, axis):
    x = np.where(np.eye(150), NAN, floats(150, 150))
    assert np.isnan(nj.vjp(partial(function, axis=axis), x, device=device)[0]).all()


def test_the_first_of_equal_cells_gets_a_pools_gradient(device):
    _, gradient = value_and_gradient(
        partial(ops.max_pool2d, kernel_size=2), single([[[[3, 3], [3, 3]]]]), device=device
    )
    assert gradient.tolist() == [[[[1, 0], [0, 0]]]]


def test_padding_never_wins_a_pool(device):
    pool = partial(ops.max_pool1d, kernel_size=2, padding=1)
    y, gradient = value_and_gradient(pool, single([[[-5, -2, -3, -INF]]]), device=device)
    assert (y.tolist(), gradient.tolist()) == ([[[-5, -2, -INF]]], [[[1, 1, 0, 1]]])


@pytest.mark.parametrize(("size", "stride", "expected"), [(3, 2, [6, 7]), (2, 1, [3, 5, 7, 4])])
def test_same_padding_puts_the_odd_cell_last(device, size, stride, expected):
    convolve = partial(ops.conv1d, stride=stride, padding="same")
    assert nj.vjp(convolve, single([[[1, 2, 3, 4]]]), single([[[1] * size]]), device=device)[0].tolist() == [[expected]]


def normalized_batch(x):
    return batch_norm_training(x, None, None, 1e-5)


@pytest.mark.parametrize("repeats", [1, 5000])
def test_batch_norm_far_from_zero(device, repeats):
    x = np.tile(single(10000 + np.array([0, 0.1, 0.2, 0.3])), repeats).reshape(-1, 1)
    (_, mean, variance), _ = nj.vjp(normalized_batch, x, device=device)
    assert variance == pytest.approx(0.0125, rel=1e-4)
    assert mean == pytest.approx(10000.15, rel=1e-6)
    assert_both_passes_match_reference(lambda x: normalized_batch(x)[0], x, device=device)


def test_layer_norm_far_from_zero(device):
    x = single(10000 + np.array([[0, 0.1, 0.2, 0.3]]))
    assert_both_passes_match_reference(ops.layer_norm, x, device=device)


def test_batch_norm_of_one_value_a_channel(device):
    x = single([[3, -1e6]])
    (y, mean, variance), _ = nj.vjp(normalized_batch, x, device=device)
    assert (y.tolist(), mean.tolist(), variance.tolist()) == ([[0, 0]], [3, -1e6], [0, 0])
    assert not value_and_gradient(lambda x: normalized_batch(x)[0], x, device=device)[1].any()


def test_a_residual_block_matches_the_reference(device):
    def block(x, weight, scale, shift):
        y = ops.relu(batch_norm_training(ops.conv2d(x, weight, padding=1), scale, shift, 1e-5)[0])
        return ops.avg_pool2d(x + ops.dropout(y, 0.25, seed=1), 2).mean((2, 3))

    assert_both_passes_match_reference(
        block, floats(9, 19, 30, 22), floats(19, 19, 3, 3), *floats(2, 19), device=device
    )


@pytest.mark.parametrize("batch", [1, 65, 1025])
def test_a_batch_equals_its_samples_stacked(device, batch):
    def net(x):
        features = ops.max_pool2d(ops.conv2d(x, floats(7, 3, 2, 3), floats(7)), (2, 1))
        features = ops.batch_norm(features, floats(7), 1 + floats(7) ** 2)
        return ops.layer_norm(ops.linear(ops.flatten(features), floats(13, 28), floats(13)))

    x = floats(batch, 3, 5, 4)
    y, _ = nj.vjp(net, x, device=device)
    assert_close(y, nj.vjp(net, x, device="reference")[0])
    for row in {0, batch // 2, batch - 1}:
        assert_close(nj.vjp(net, x[row : row + 1], device=device)[0], y[row : row + 1])


OUT_OF_RANGE = np.array([1, 3, -4, 2**62, LEAST_INTEGER])


def test_a_traced_index_out_of_range_gives_nan_and_no_gradient(device):
    indices = np.append(OUT_OF_RANGE, -1)
    y, gradient = value_and_gradient(lambda w, i: ops.embedding(i, w), single([[5], [6], [7]]), indices, device=device)
    np.testing.assert_array_equal(y[:, 0], [6, NAN, NAN, NAN, NAN, NAN])
    assert gradient.tolist() == [[0], [1], [0]]


def test_a_traced_index_out_of_range_gives_the_least_integer(device):
    y, _ = nj.vjp(ops.take, np.array([5, 6, 7]), OUT_OF_RANGE, device=device)
    assert y.tolist() == [6, *[LEAST_INTEGER] * 4]


def test_an_index_past_one_axis_does_not_reach_the_next_row(device):
    rows, columns = np.array([0, 0, 1, 2, -1]), np.array([3, 1, -4, -3, -1])
    y, _ = nj.vjp(lambda x, i, j: x[i, j], single([[1, 2, 3], [4, 5, 6]]), rows, columns, device=device)
    np.testing.assert_array_equal(y, [NAN, 2, NAN, NAN, 6])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.batch_norm(x, floats(3), 1 + floats(3) ** 2),
        ops.layer_norm,
        partial(ops.avg_pool1d, kernel_size=2),
        partial(ops.dropout, p=0.5, seed=0),
        lambda x: x[:, [0, 2], 1:] @ x.mT[:, 1:],
        lambda x: ops.concatenate([x, x]).sum(0),
    ],
)
def test_an_empty_batch(device, function):
    assert_both_passes_match_reference(function, floats(0, 3, 4), device=device)


def test_an_embedding_of_no_indices_has_no_gradient(device):
    _, gradient = value_and_gradient(lambda w, i: ops.embedding(i, w), floats(3, 2), np.zeros(0, int), device=device)
    assert gradient.tolist() == [[0, 0]] * 3
