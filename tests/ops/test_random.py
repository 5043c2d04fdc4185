"""Random numbers: the same on every device and in every layout, and distributed as promised."""

import itertools
from functools import partial

import numpy as np
import pytest

import nnjit as nj
from nnjit import ops
from nnjit.backends.cpu import compile as cpu_compile
from nnjit.backends.device import Settings
from nnjit.compiler import new_engine
from nnjit.graph import BATCH, Graph, Spec, placeholder
from nnjit.ops.random import dropout, random_bits
from tests.checks import assert_close

COUNT = 200_000
FIVE_SIGMA = 5 / COUNT**0.5  # for the mean of that many numbers of unit variance


def dropped(x, p=0.5, seed=0, counter=0, stream=0, device="reference"):
    return nj.vjp(lambda x, seed, counter: dropout(x, p, seed, counter, stream), x, seed, counter, device=device)


def drawn(function, *arguments, seed=0, device="reference", **settings):
    return nj.vjp(lambda seed: function(*arguments, seed=seed, **settings), seed, device=device)[0]


def test_the_generator_is_splitmix64():
    first_outputs = random_bits(np.zeros(1, np.uint64), np.arange(3, dtype=np.uint64))
    assert first_outputs.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::4])
def test_a_mask_depends_on_neither_device_nor_layout(device, order):
    x = np.ones((6, 17, 40, 9), np.float32)
    actual, pullback = nj.vjp(lambda x: ops.dropout(x.transpose(order), 0.5, seed=3), x, device=device)
    expected, _ = nj.vjp(partial(ops.dropout, p=0.5, seed=3), x.transpose(order), device="reference")
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(pullback(np.ones_like(actual))[0].transpose(order), expected)


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 0.999, 1])
def test_dropout_drops_its_share_and_scales_the_rest(p):
    y, _ = dropped(np.ones(COUNT), p)
    assert np.mean(y == 0) == pytest.approx(p, abs=FIVE_SIGMA * (p * (1 - p)) ** 0.5)
    np.testing.assert_allclose(y[y != 0] * (1 - p), 1)


def test_neighbouring_seeds_counters_streams_and_elements_are_unrelated():
    masks = [dropped(np.ones(COUNT), 0.5, *key)[0] for key in itertools.product((0, 1), repeat=3)]
    masks += [np.roll(masks[0], shift) for shift in (1, 2, 64)]
    assert np.abs(np.corrcoef(masks) - np.eye(len(masks))).max() < FIVE_SIGMA


def test_dropout_hides_no_nan(device):
    assert np.isnan(dropped(np.full(64, np.nan, np.float32), device=device)[0]).all()


def test_a_new_probability_stream_or_shape_compiles_nothing(rig):
    def run(*arguments):
        with rig.recording() as records:
            for device in "cpu", "cuda":
                dropped(*arguments, device=device)
        return set(cpu_compile._entries), {(record.kernel, record.signature) for record in records}

    first = run(np.ones((3, 5), np.float32))
    assert run(np.ones(1, np.float32), 0, 1, 2, 3) == run(np.ones((90, 2, 500), np.float32), 1, 4, 5, 6) == first


def test_uniform_numbers_fill_their_range_evenly():
    x = drawn(ops.random_uniform, COUNT, -2, 3)
    counts, _ = np.histogram(x, 20, (-2, 3))
    assert counts.sum() == COUNT
    np.testing.assert_allclose(counts / COUNT, 1 / 20, atol=FIVE_SIGMA / 20**0.5)


def test_uniform_numbers_never_round_up_to_the_end(device):
    assert set(drawn(ops.random_uniform, 1000, 2**23, 2**23 + 2, device=device).tolist()) == {2**23, 2**23 + 1}


def test_normal_numbers_have_a_bells_moments():
    x = (drawn(ops.random_normal, COUNT, 3, 2) - 3) / 2
    for power, expected, variance in (1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96):
        assert np.mean(x**power) == pytest.approx(expected, abs=FIVE_SIGMA * variance**0.5)


@pytest.mark.parametrize("function", [ops.random_uniform, ops.random_normal])
def test_devices_draw_the_same_numbers(device, dtype, function):
    actual = drawn(function, (70, 31), seed=-5, dtype=dtype, device=device)
    assert actual.dtype == dtype
    assert_close(actual, drawn(function, (70, 31), seed=-5, dtype=dtype))
    assert_close(actual, function((70, 31), seed=-5, dtype=dtype))


def test_a_shape_may_hold_the_batch():
    x = placeholder(Spec((BATCH, 3), np.float32))
    graph = Graph([x], [x + ops.random_normal(x.shape, seed=7)]).with_batch(4)
    [noisy] = new_engine("cpu", Settings()).plan(graph)(np.zeros((4, 3), np.float32))
    assert_close(noisy, drawn(ops.random_normal, (4, 3), seed=7))
