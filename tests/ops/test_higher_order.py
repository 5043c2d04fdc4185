"""Second and third derivatives in the cases that the table's recipes do not draw."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnjit as nj
from nnjit import ops
from nnjit.graph import constant
from nnjit.ops.collective import Shard
from nnjit.ops.index import TakeGradient
from nnjit.ops.norm import batch_norm_training
from nnjit.ops.pool import MaxPool2dGradient
from nnjit.ops.sparse import SparseLinearValueGradient, SparseLinearWeightGradient
from nnjit.ops.window import Window
from nnjit.testing.comparison import traced
from tests.checks import assert_close, assert_function_matches_reference, gradcheck


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def fused_batch_norm(x, weight, bias, shard=None):
    return batch_norm_training(x, weight, bias, 1e-3, shard)[0]


def plain_batch_norm(x, weight, bias):
    distance = x - x.mean((0, 2, 3), keepdims=True)
    std = np.sqrt((distance**2).mean((0, 2, 3), keepdims=True) + 1e-3)
    return distance / std * weight[:, None, None] + bias[:, None, None]


def in_a_scan(normalize):
    return lambda x, *weights: nj.scan(lambda x, _: (np.tanh(normalize(x, *weights)), None), x, length=2)[0]


def penalty(normalize, order):
    """The gradients of WGAN-GP's penalty on a critic. An order of 3 penalises the penalty's gradient in turn."""

    def critic(x, filters, weight, bias):
        return (np.tanh(normalize(ops.conv2d(x, filters), weight, bias)) ** 3).sum()

    def penalized(function):
        return lambda *args: ((np.sqrt((nj.grad(function)(*args) ** 2).sum((1, 2, 3))) - 1) ** 2).sum()

    return nj.grad(penalized(critic if order == 2 else penalized(critic)), argnums=(0, 1, 2, 3))


CRITIC = normal(5, 2, 3, 4), normal(3, 2, 2, 2), 1 + normal(3) / 4, normal(1, 3)[0]


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("around", [lambda normalize: normalize, in_a_scan], ids=["alone", "in a scan"])
def test_batch_norm_in_training_has_the_derivatives_of_its_formula(order, around):
    fused, plain = (penalty(around(each), order) for each in (fused_batch_norm, plain_batch_norm))
    for actual, expected in zip(*(nj.function(each, "reference")(*CRITIC) for each in (fused, plain)), strict=True):
        assert_close(actual, expected, 1e-11)
    gradcheck(fused, *CRITIC)


def test_a_gradient_penalty_through_batch_norm_matches_the_reference(device):
    arrays = [array.astype(np.float32) for array in CRITIC]
    assert_function_matches_reference(penalty(fused_batch_norm, 2), arrays, device)


def test_the_statistics_of_a_batch_have_gradients_too():
    gradcheck(lambda x: batch_norm_training(x, None, None, 1e-3), normal(4, 3, 2))


def test_the_first_derivative_of_batch_norm_takes_one_kernel_for_x_and_one_for_the_weights():
    gradient = nj.grad(lambda *args: np.tanh(fused_batch_norm(*args)).sum(), argnums=(0, 1, 2))
    graph = traced(gradient, [normal(5, 3), normal(3), normal(3)])
    names = [node.op.name for node in graph.nodes if node.inputs and not node.op.is_view]
    assert names[:3] == ["mean", "spread", "batch norm"]
    assert names[-2:] == ["batch norm weight gradients", "batch norm input gradient"]


class ThreadRank:
    """One of several threads that stand in for the processes of a group."""

    def __init__(self, rank, vectors, barrier):
        self.rank, self.size, self._vectors, self._barrier = rank, len(vectors), vectors, barrier

    def _add_up(self, vector):
        self._vectors[self.rank] = vector.copy()
        self._barrier.wait()
        vector[:] = sum(self._vectors)
        self._barrier.wait()


@pytest.mark.parametrize(("where", "order"), [("reference", 2), ("reference", 3), ("cpu", 2)])
def test_a_group_gets_the_derivatives_of_the_whole_batch(where, order):
    dtype, tolerance = (np.float64, 1e-11) if where == "reference" else (np.float32, 1e-5)
    x, *weights = (array.astype(dtype) for array in CRITIC)
    vectors, barrier = [None, None], threading.Barrier(2, timeout=300)

    def on_rank(rank):
        shard = Shard(ThreadRank(rank, vectors, barrier), len(x))
        gradient = penalty(lambda *args: fused_batch_norm(*args, shard), order)
        return nj.function(gradient, where, threads=1)(x[shard.rows], *weights)

    with ThreadPoolExecutor(2) as pool:
        of_x, *of_weights = zip(*pool.map(on_rank, range(2)), strict=True)
    whole = nj.function(penalty(fused_batch_norm, order), "reference")(x, *weights)
    for actual, expected in zip([np.concatenate(of_x), *map(sum, of_weights)], whole, strict=True):
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("wraps", [False, True])
def test_an_index_out_of_range_passes_nothing_back_at_any_order(wraps):
    indices = np.array([[0, 3, -1], [-4, 2, 2]])
    gradcheck(TakeGradient(1, wraps, 3), normal(2, 2, 3, 4), indices)
    gradcheck(SparseLinearValueGradient(), normal(2, 4), normal(4, 3), indices)
    gradcheck(SparseLinearWeightGradient(3), normal(2, 4), normal(2, 3), indices)


def test_tied_cells_of_a_pooling_window_have_the_same_winner_at_every_order(device):
    x = np.float32([[[[1, 1, 0], [1, -np.inf, np.nan], [-np.inf, -np.inf, 2]]]])
    direction = np.arange(9, dtype=np.float32).reshape(x.shape)

    def unpooled(cotangent):
        return MaxPool2dGradient(Window.over((3, 3), 2, 1, 1, 1))(cotangent, constant(x))

    _, pullback = nj.vjp(unpooled, np.ones((1, 1, 4, 4), np.float32), device=device)
    assert pullback(direction)[0][0, 0].tolist() == [[0, 0, 1, 2], [0, 0, 5, 5], [3, 3, 5, 5], [6, 6, 8, 8]]


@pytest.mark.parametrize(
    "function",
    [ops.layer_norm, lambda x: ops.batch_norm(x, normal(3), 1 + normal(3) ** 2), lambda x: ops.max_pool1d(x, 2)],
)
def test_the_second_derivative_of_an_empty_batch(function):
    second = nj.grad(lambda x: nj.grad(lambda x: (function(x) ** 2).sum())(x).sum())
    assert nj.function(second, "reference")(normal(0, 3, 4)).shape == (0, 3, 4)


def test_a_lifted_gradient_is_refused_a_second_derivative():
    wave = nj.lift(np.sin, grad=lambda x, cotangent: cotangent * np.cos(x))
    with pytest.raises(nj.TraceError, match=r"no second derivative for `sin`.*`nj.ops`"):
        nj.grad(nj.grad(wave))(1.0)
