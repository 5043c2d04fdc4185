"""Element-wise functions and their gradients against PyTorch, in float64."""

from functools import partial

import numpy as np
import pytest

import nnjit as nj
from nnjit.ops import activation

torch = pytest.importorskip("torch")
F = torch.nn.functional

KINKS = [0, 6, 20]
X = np.concatenate([KINKS, np.linspace(-25, 25, 202), [-1e4, -89, 89, 1e4]])

ACTIVATIONS = {
    "clipped_relu": (partial(activation.clipped_relu, ceiling=6), F.relu6),
    "elu": (activation.elu, F.elu),
    "elu with alpha": (partial(activation.elu, alpha=0.3), partial(F.elu, alpha=0.3)),
    "gelu": (activation.gelu, F.gelu),
    "identity": (activation.identity, torch.nn.Identity()),
    "leaky_relu": (activation.leaky_relu, F.leaky_relu),
    "leaky_relu reversed": (
        partial(activation.leaky_relu, negative_slope=-2),
        partial(F.leaky_relu, negative_slope=-2),
    ),
    "relu": (activation.relu, F.relu),
    "sigmoid": (activation.sigmoid, F.sigmoid),
    "softplus": (activation.softplus, F.softplus),
    "swish": (activation.swish, F.silu),
    "tanh": (activation.tanh, F.tanh),
}


def assert_agrees(ours, theirs, *arrays, device):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = theirs(*tensors)
    cotangent = np.random.default_rng(0).standard_normal(expected.shape)
    expected.backward(torch.tensor(cotangent))
    output, pullback = nj.vjp(ours, *arrays, device=device)
    np.testing.assert_allclose(output, expected.detach(), rtol=1e-13, atol=1e-14)
    for gradient, tensor in zip(pullback(cotangent), tensors, strict=True):
        np.testing.assert_allclose(gradient, tensor.grad, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name, device):
    assert_agrees(*ACTIVATIONS[name], X, device=device)


UNARY = "abs arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh erf erfc exp exp2 expm1 floor log log10 log1p "
UNARY += "log2 negative reciprocal round sign sin sinh sqrt square tan trunc"
BINARY = "add arctan2 copysign divide hypot logaddexp maximum minimum multiply remainder subtract"


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_function(name):
    x = np.array([-0.9, -0.5, 0, 0.2, 0.7]) + (2 if name.startswith(("log", "sqrt", "arccosh", "recip")) else 0)
    assert_agrees(getattr(nj.ops, name), getattr(torch, name), x, device="reference")


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_function_with_ties_and_broadcasting(name):
    x = np.array([-3, -0.5, 0.5, 2])
    assert_agrees(getattr(nj.ops, name), getattr(torch, name), x[:, None], x, device="reference")


def test_power_at_zero():
    assert_agrees(nj.ops.power, torch.pow, np.array([[0], [0.5], [3]]), np.array([0, 1, 2.5]), device="reference")


def test_clip_on_its_bounds():
    assert_agrees(lambda x: nj.ops.clip(x, 0, 6), lambda x: x.clamp(0, 6), X, device="reference")
