"""The convolution kernels that only some shapes reach, which the table's random cases would seldom draw."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnjit as nj
from nnjit.backends.cpu.kernels import images
from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device
from nnjit.backends.registry import choose
from nnjit.graph import Node, Spec, placeholder
from nnjit.ops.conv import Conv2d, Conv2dInputGradient, Conv2dWeightGradient
from nnjit.ops.resize import Resize, ResizeGradient
from nnjit.ops.window import Window
from nnjit.testing import Case, cases
from nnjit.testing.table import ROWS
from nnjit.testing.table.images import drawn_window
from tests.checks import assert_close, check_op
from tests.nets import floats

PASSES = [Conv2d, Conv2dInputGradient, Conv2dWeightGradient]


def case_of(make, op_type, window, groups, batch, channels, filters):
    x, y = make.floats(batch, channels, *window.image), make.floats(batch, filters, *window.output)
    weight, bias = make.floats(filters, channels // groups, *window.size), make.floats(filters)
    arrays = {Conv2d: [x, weight, bias][: make.choice(2, 3)], Conv2dInputGradient: [y, weight]}.get(op_type, [y, x])
    if op_type is Conv2dInputGradient and make.choice(False, True):
        arrays.append(make.floats(channels))
    return Case(op_type(window, groups), arrays)


def winograd(make, op_type):
    padding = make.choice("same", "valid", (make.size(4, least=0), make.size(4, least=0)))
    window = Window.over((make.size(25, least=10), make.size(25, least=10)), 3, 1, padding, 1)
    return case_of(make, op_type, window, 1, make.size(9, least=3), make.size(70, least=12), make.size(90, least=12))


def narrow(make, op_type):
    """Winograd's products are at most one vector wide with AVX-512, whichever of the two counts is their width."""
    window = Window.over((make.size(25, least=10), make.size(25, least=10)), 3, 1, 1, 1)
    counts = make.choice(16, 12, 13, 14), make.choice(16, 14, 15, 34)
    return case_of(make, op_type, window, 1, make.size(9, least=3), *make.choice(counts, counts[::-1]))


def batch(make, op_type):
    size, dilation = (make.size(5, least=3), make.size(5, least=3)), (make.size(2), make.size(3))
    padding = make.choice("valid", "same", (make.size(7, least=0), make.size(3, least=0)))
    image = [(taps - 1) * gap + make.size(9) for taps, gap in zip(size, dilation, strict=True)]
    counts = make.choice((make.size(11), make.size(11)), (make.size(11, least=5), make.size(32)))
    return case_of(
        make, op_type, Window.over(tuple(image), size, 1, padding, dilation), 1, make.size(90, least=16), *counts
    )


def many_images(make, op_type):
    """Each thread pads its own, a few at a time. With few channels they are read as planes."""
    groups, window = make.choice(1, 1, 2), drawn_window(make)
    channels, filters = groups * make.choice(make.size(4), make.size(11)), groups * make.size(40, least=33)
    return case_of(make, op_type, window, groups, make.size(150, least=48), channels, filters)


def few_squares(make, op_type):
    """Threads share out Winograd's planes. Whole panels of filters are transformed straight into place."""
    window = Window.over((make.size(16, least=14), make.size(16, least=14)), 3, 1, 1, 1)
    return case_of(make, op_type, window, 1, 1, *(make.choice(128, 70, 96) for _ in range(2)))


def depthwise(make, op_type):
    channels = make.size(70, least=2)
    return case_of(make, op_type, drawn_window(make), channels, make.size(40), channels, channels)


@pytest.mark.parametrize("op_type", PASSES)
@pytest.mark.parametrize("recipe", [winograd, depthwise, batch])
@given(data=st.data())
def test_matches_reference(recipe, op_type, dtype, data):
    case = data.draw(cases(lambda make: recipe(make, op_type), dtype))
    node = Node(case.op, [placeholder(Spec(array.shape, array.dtype)) for array in case.arrays])
    assert choose(node, open_device("cpu"), Settings()).kernel.name.startswith(recipe.__name__)
    check_op(case, "cpu", gradient=False, threads=data.draw(st.integers(1, 3)))


@given(data=st.data())
def test_depthwise_3x3_windows_in_bands(data):
    """They have a path of their own, in runs along a line."""

    def recipe(make):
        stride, dilation, padding = ((make.size(3, least=least), make.size(3, least=least)) for least in (1, 1, 0))
        image, channels = [2 * gap + make.size(24) for gap in dilation], make.size(40, least=2)
        window = Window.over(tuple(image), 3, stride, padding, dilation)
        return case_of(make, Conv2d, window, channels, make.size(2), channels, channels)

    with mock.patch.object(images, "LARGEST_BAND_BYTES", data.draw(st.sampled_from([1, 4000, 10**6]))):
        check_op(data.draw(cases(recipe, "float32")), "cpu", gradient=False, threads=data.draw(st.integers(1, 3)))


@pytest.mark.parametrize("op_type", PASSES)
@pytest.mark.parametrize("recipe", [narrow, many_images, few_squares])
@given(data=st.data())
def test_other_ways_through_a_kernel_match_reference(recipe, op_type, dtype, data):
    case = data.draw(cases(lambda make: recipe(make, op_type), dtype))
    check_op(case, "cpu", gradient=False, threads=data.draw(st.integers(1, 3)))


@given(data=st.data())
def test_pooling_between_batch_last_layers(data):
    """With an epilogue on each, and the max-pool's gradient written over its input where the windows allow."""
    pool, size = data.draw(st.sampled_from([nj.ops.max_pool2d, nj.ops.avg_pool2d])), data.draw(st.integers(2, 3))
    stride, side = data.draw(st.sampled_from([size, size, 1])), data.draw(st.integers(14, 21))
    arrays = floats(33, 2, side, 14), floats(7, 2, 3, 3) / 4, floats(13, 7, 3, 3) / 8

    def net(x, first, second):
        return nj.ops.conv2d(np.tanh(pool(np.tanh(nj.ops.conv2d(x, first)), size, stride=stride)), second)

    ours, pull_ours = nj.vjp(net, *arrays, device="cpu", threads=data.draw(st.integers(1, 3)))
    theirs, pull_theirs = nj.vjp(net, *arrays, device="reference")
    for found, expected in zip((ours, *pull_ours(ours)), (theirs, *pull_theirs(ours)), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("size", [2, 3])
def test_threads_share_the_pooling_of_one_image(size):
    x = floats(1, 40, 60, 66)
    pooled, pull = nj.vjp(lambda x: nj.ops.max_pool2d(2 * x, size, stride=2) + 1, x, device="cpu", threads=3)
    expected, pull_expected = nj.vjp(lambda x: nj.ops.max_pool2d(2 * x, size, stride=2) + 1, x, device="reference")
    assert_close(pooled, expected)
    assert_close(*pull(pooled), *pull_expected(pooled))


@pytest.mark.parametrize("op_type", [Conv2dInputGradient, Resize, ResizeGradient])
@given(data=st.data())
def test_large_images_are_cut_into_bands(op_type, data):
    """With an epilogue, which must find each band."""
    op, arrays = data.draw(cases(ROWS[op_type], "float32"))
    limit = data.draw(st.sampled_from([1, 1000, 4000]))
    with mock.patch.object(images, "LARGEST_BAND_BYTES", limit):
        ours, theirs = (nj.function(lambda *xs: op(*xs) + 1, name)(*arrays) for name in ("cpu", "reference"))
    assert_close(ours, theirs)


def test_winograd_keeps_a_nan_or_a_huge_value_to_the_windows_that_cover_it():
    x, weight = np.ones((1, 16, 16, 16), np.float32), np.ones((16, 16, 3, 3), np.float32)
    x[0, 3, 4, 5], x[0, 1, 11, 10] = np.nan, 1e30
    found, expected = (nj.vjp(nj.ops.conv2d, x, weight, device=device)[0] for device in ("cpu", "reference"))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("batch", [15, 16])
def test_an_infinite_weight_gives_nan_on_the_padding_at_any_batch(batch):
    x, weight = np.ones((batch, 4, 4, 4), np.float32), np.ones((4, 4, 3, 3), np.float32)
    weight[0, 0, 0, 0] = np.inf
    check_op(Case(Conv2d(Window.over((4, 4), 3, 1, 1, 1), 1), [x, weight]), "cpu", gradient=False)
