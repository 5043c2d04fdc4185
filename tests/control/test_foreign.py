"""Chains of implementations."""

import functools

import numpy as np
import pytest

import nnjit as nj
from nnjit.testing import check_foreign
from tests.checks import assert_close

X = np.array([0.5, -1, 2], np.float32)


@functools.cache
def doubling_kernel():
    from numba import cuda

    @cuda.jit
    def double(x, y):
        i = cuda.grid(1)
        if i < y.size:
            y[i] = x[i] + x[i]

    return double


def twice(x):
    return x + x


def test_each_device_takes_its_own_link_and_explain_says_which(cuda):
    chain = nj.foreign(cuda=doubling_kernel(), fallback=nj.foreign(cpu=np.negative), name="odd")
    for device, expected, note in (cuda, 4 * X, "uses its `cuda=` link"), ("cpu", X, "uses its fallback"):
        run = nj.function(lambda x: nj.scan(lambda x, _: (chain(x), None), x, length=2)[0], device)
        np.testing.assert_array_equal(run(X), expected)
        assert note in str(run.explain(X))
    np.testing.assert_array_equal(chain(X), 2 * X)


@pytest.mark.parametrize("fallback", [twice, nj.lift(twice), nj.foreign(fallback=twice)])
@pytest.mark.parametrize("where", ["reference", "cuda"])
def test_every_kind_of_fallback(fallback, where, cuda):
    np.testing.assert_array_equal(nj.function(nj.foreign(cpu=np.negative, fallback=fallback), where)(X), 2 * X)


def test_python_on_arrays_of_the_gpu(cuda):
    second_row = nj.foreign(cuda=lambda x: x[1], out=lambda x: nj.Spec(x.shape[1:], x.dtype))
    np.testing.assert_array_equal(nj.function(lambda x: twice(second_row(twice(x))), cuda)(np.stack([X, -X])), -4 * X)
    with pytest.raises(nj.ShapeError, match="must be an array on the GPU"):
        nj.function(nj.foreign(cuda=lambda x: X), cuda)(X)


def test_a_chain_that_runs_out_is_an_error_unless_the_device_is_free_to_choose(cuda):
    chain = nj.foreign(cpu=twice)
    with pytest.raises(nj.DeviceError, match="`twice` cannot run on cuda: `foreign` was given neither `cuda=` nor"):
        nj.Model(chain, (3,), device=cuda)
    run = nj.function(chain, "auto")
    np.testing.assert_array_equal(run(X), 2 * X)
    assert "`twice` is on the CPU" in str(run.explain(X))


def test_a_failure_does_not_move_on_to_the_next_link():
    with pytest.raises(ZeroDivisionError):
        nj.function(nj.foreign(cpu=lambda x: 1 // 0, fallback=twice), "cpu")(X)


def test_the_fallback_gives_the_shapes_and_the_gradient():
    calls = []

    def loss(x, weight):
        dot = nj.foreign(cpu=lambda x: calls.append(x) or x @ X, fallback=lambda x: (x * weight).sum())
        return dot(x) ** 2

    for gradient in nj.grad(nj.function(loss, "cpu"), argnums=(0, 1))(X, X):
        assert_close(gradient, 2 * (X @ X) * X)
    assert len(calls) == 1
    with pytest.raises(nj.ShapeError, match="but the fallback gives"):
        nj.foreign(cpu=np.sum, fallback=twice, out=nj.Spec((), "float32"))(X)


def test_links_that_agree_pass_the_check(cuda):
    check_foreign(nj.foreign(cuda=doubling_kernel(), cpu=twice, fallback=twice, grad=lambda x, g: 2 * g), X)


@pytest.mark.parametrize(
    ("links", "culprit"),
    [
        ({"cpu": np.negative}, "`cpu` differs from `fallback` on cpu"),
        ({"cuda": lambda x: x}, "`cuda` differs"),
        ({"cpu": twice, "fallback": nj.foreign(cpu=np.negative, fallback=twice)}, "`fallback.cpu` differs"),
        ({"cpu": twice, "grad": lambda x, g: g}, "`grad=` of `twice`"),
    ],
)
def test_the_check_names_the_link_that_is_wrong(links, culprit, cuda):
    with pytest.raises(AssertionError, match=culprit):
        check_foreign(nj.foreign(**{"fallback": twice} | links), X)


def test_a_single_link_cannot_be_checked():
    with pytest.raises(nj.DataError, match="nothing to compare"):
        check_foreign(nj.foreign(cpu=twice), X)
