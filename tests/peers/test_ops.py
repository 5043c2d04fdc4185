"""Every op's reference and its gradients against PyTorch, in float64. The kernels answer to these references."""

from functools import partial

import numpy as np
import pytest

import nnjit as nj
from nnjit import ops
from nnjit.ops.norm import batch_norm_training

torch = pytest.importorskip("torch")
F = torch.nn.functional

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape)


def fractions(*shape):
    return RANDOM.uniform(0.05, 0.95, shape)


def assert_agrees(ours, theirs, *arrays):
    tensors = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
    expected = theirs(*tensors)
    output, pullback = nj.vjp(ours, *arrays, device="reference")
    np.testing.assert_allclose(output, expected.detach().numpy(), rtol=1e-11, atol=1e-12, strict=True)
    if expected.requires_grad:
        cotangent = floats(*expected.shape)
        expected.backward(torch.tensor(cotangent))
        for gradient, tensor in zip(pullback(cotangent), tensors, strict=True):
            if tensor.requires_grad:
                np.testing.assert_allclose(gradient, tensor.grad.numpy(), rtol=1e-11, atol=1e-12, strict=True)


def assert_namesakes_agree(name, *arrays, **settings):
    assert_agrees(partial(getattr(ops, name), **settings), partial(getattr(F, name), **settings), *arrays)


@pytest.mark.parametrize("rows", [(), (5,), (2, 3)])
@pytest.mark.parametrize("count", [2, 3], ids=["no bias", "bias"])
def test_linear(rows, count):
    assert_namesakes_agree("linear", *[floats(*rows, 4), floats(6, 4), floats(6)][:count])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"stride": 2, "padding": 1},
        {"padding": "same", "dilation": 3},
        {"padding": "valid", "groups": 2},
        {"stride": 3, "padding": 4, "dilation": 2, "groups": 4},
    ],
    ids=str,
)
@pytest.mark.parametrize(("name", "image", "taps"), [("conv1d", (11,), (4,)), ("conv2d", (9, 11), (3, 2))])
def test_convolution(name, image, taps, settings):
    weight = floats(8, 4 // settings.get("groups", 1), *taps)
    assert_namesakes_agree(name, floats(2, 4, *image), weight, floats(8), **settings)


def test_convolution_with_pairs():
    settings = {"stride": (2, 1), "padding": (0, 2), "dilation": (1, 3)}
    assert_namesakes_agree("conv2d", floats(2, 3, 9, 8), floats(5, 3, 2, 3), **settings)


@pytest.mark.parametrize(
    "settings",
    [{"kernel_size": 2}, {"kernel_size": 3, "stride": 2, "padding": 1}, {"kernel_size": 2, "stride": 3, "padding": 1}],
    ids=str,
)
@pytest.mark.parametrize("name", ["max_pool1d", "avg_pool1d", "max_pool2d", "avg_pool2d"])
def test_pooling(name, settings):
    with_ties = floats(2, 3, 11, *[8] * name.endswith("2d")).round()
    assert_namesakes_agree(name, with_ties, **settings)


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_pooling_with_pairs(name):
    assert_namesakes_agree(name, floats(2, 3, 9, 8), kernel_size=(2, 4), stride=(1, 3), padding=(0, 2))


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(name, axis):
    assert_agrees(partial(getattr(ops, name), axis=axis), partial(getattr(F, name), dim=axis), 5 * floats(3, 4, 5))


@pytest.mark.parametrize(
    ("name", "prediction", "target"),
    [
        ("mse_loss", floats(6, 3), floats(6, 3)),
        ("binary_cross_entropy", fractions(6, 3), fractions(6, 3)),
        ("binary_cross_entropy_with_logits", 9 * floats(6, 3), fractions(6, 3)),
        ("cross_entropy", 5 * floats(6, 3), RANDOM.integers(3, size=6)),
        ("cross_entropy", 5 * floats(6, 3), RANDOM.dirichlet(np.ones(3), 6)),
    ],
)
def test_loss(name, prediction, target):
    assert_namesakes_agree(name, prediction, target)


every_rank = pytest.mark.parametrize("shape", [(6, 3), (4, 3, 5), (4, 3, 5, 2), (2, 3, 2, 3, 2)])


@every_rank
@pytest.mark.parametrize("count", [0, 1, 2], ids=["plain", "weight", "weight and bias"])
def test_batch_norm(shape, count):
    mean, variance = floats(3), fractions(3)
    assert_agrees(
        lambda x, *affine: ops.batch_norm(x, mean, variance, *affine, eps=0.01),
        lambda x, *affine: F.batch_norm(x, torch.tensor(mean), torch.tensor(variance), *affine, eps=0.01),
        floats(*shape),
        *floats(count, 3),
    )


@every_rank
def test_batch_norm_in_training(shape):
    arrays = 3 + floats(*shape), floats(3), floats(3)
    assert_agrees(
        lambda *values: batch_norm_training(*values, 0.01)[0],
        lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True, eps=0.01),
        *arrays,
    )
    (_, mean, variance), _ = nj.vjp(lambda *values: batch_norm_training(*values, 0.01), *arrays, device="reference")
    expected = torch.var_mean(torch.tensor(arrays[0]), [0, *range(2, len(shape))], correction=0)
    np.testing.assert_allclose([variance, mean], torch.stack(expected), rtol=1e-12)


@pytest.mark.parametrize("shape", [(7,), (3, 7), (2, 3, 7)])
@pytest.mark.parametrize("count", [0, 1, 2], ids=["plain", "weight", "weight and bias"])
def test_layer_norm(shape, count):
    assert_agrees(ops.layer_norm, lambda x, *affine: F.layer_norm(x, (7,), *affine), floats(*shape), *floats(count, 7))


def test_embedding():
    assert_namesakes_agree("embedding", RANDOM.integers(5, size=(4, 6)), floats(7, 3))


def test_dropout_scales_as_pytorch_does():
    def levels(y):
        return np.unique(y).tolist()

    ours, _ = nj.vjp(partial(ops.dropout, p=0.3, seed=0), np.ones(100), device="reference")
    assert levels(ours) == pytest.approx(levels(F.dropout(torch.ones(100, dtype=torch.float64), 0.3)))


@pytest.mark.parametrize(
    ("left", "right"),
    [((4,), (4,)), ((3, 4), (4,)), ((4,), (2, 4, 5)), ((2, 3, 4), (4, 5)), ((2, 1, 3, 4), (6, 4, 5)), ((3, 0), (0, 5))],
)
def test_matmul(left, right):
    assert_agrees(ops.matmul, torch.matmul, floats(*left), floats(*right))


INDICES = RANDOM.integers(4, size=(3, 6, 5))
FUNCTIONS = {
    "sum": (partial(ops.sum, axis=(0, 2)), partial(torch.sum, dim=(0, 2))),
    "mean": (partial(ops.mean, axis=1, keepdims=True), partial(torch.mean, dim=1, keepdim=True)),
    "max": (partial(ops.max, axis=(0, 1)), partial(torch.amax, dim=(0, 1))),
    "min": (ops.min, torch.amin),
    "argmax": (partial(ops.argmax, axis=1), partial(torch.argmax, dim=1)),
    "argmin": (ops.argmin, torch.argmin),
    "any": (partial(ops.any, axis=0), partial(torch.any, dim=0)),
    "all": (partial(ops.all, axis=0), partial(torch.all, dim=0)),
    "var": (partial(ops.var, axis=(0, 2), ddof=1), partial(torch.var, dim=(0, 2))),
    "std, at times zero": (partial(ops.std, axis=0), partial(torch.std, dim=0, correction=0)),
    "take": (partial(ops.take, indices=INDICES - 2), partial(torch.take, index=torch.tensor(INDICES - 2))),
    "take_along_axis": (lambda x: ops.take_along_axis(x, INDICES, 1), lambda x: x.gather(1, torch.tensor(INDICES))),
    "subscript": (lambda x: x[1:, ::2, -1],) * 2,
    "concatenate": (lambda x: ops.concatenate([x, x[:, 1:] ** 2], 1), lambda x: torch.cat([x, x[:, 1:] ** 2], 1)),
    "stack": (lambda x: ops.stack([x, x**2], -1), lambda x: torch.stack([x, x**2], -1)),
    "broadcast_to": (lambda x: ops.broadcast_to(x[:, :1], (2, 3, 6, 5)), lambda x: x[:, :1].expand(2, 3, 6, 5)),
    "transpose": (lambda x: x.transpose(2, 0, 1), lambda x: x.permute(2, 0, 1)),
    "flatten": (ops.flatten, torch.nn.Flatten()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_array_function(name):
    with_ties = np.random.default_rng(1).standard_normal((3, 4, 5)).round()
    assert_agrees(*FUNCTIONS[name], with_ties)
