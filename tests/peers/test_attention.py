"""Attention against PyTorch's, in float64: outputs and gradients, under its names for the weights."""

import numpy as np
import pytest

import nnjit as nj
from nnjit import ops
from tests.checks import assert_close

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

LENGTHS = pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 7), (5, 3), (37, 70)])


def doubles(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def pulled_back(function, arrays, cotangent):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    output = function(*tensors)
    return output.detach().numpy(), [x.numpy() for x in torch.autograd.grad(output, tensors, torch.tensor(cotangent))]


# The leading axes of the query, those of the key and the value, those of a mask, and further options.
CALLS = {
    "plain": ((2, 3), (2, 3), None, {}),
    "causal": ((2, 3), (2, 3), None, {"is_causal": True, "scale": 0.7}),
    "no batch": ((), (), (), {}),
    "one axis": ((3,), (3,), (3,), {}),
    "three axes": ((2, 3, 2), (2, 1, 2), (3, 1), {}),
    "shared keys": ((2, 3), (1,), (2, 1), {}),
    "grouped": ((2, 6), (2, 2), (6,), {"enable_gqa": True}),
}


@LENGTHS
@pytest.mark.parametrize("name", CALLS)
def test_the_function(name, queries, keys):
    ours, theirs, masks, options = CALLS[name]
    arrays = [doubles(*ours, queries, 5), doubles(*theirs, keys, 5, seed=1), doubles(*theirs, keys, 4)]
    arrays += [] if masks is None else [doubles(*masks, queries, keys, seed=2)]
    output, pullback = nj.vjp(lambda *xs: ops.scaled_dot_product_attention(*xs, **options), *arrays, device="cpu")
    cotangent = doubles(*output.shape, seed=3)
    expected, gradients = pulled_back(
        lambda *xs: functional.scaled_dot_product_attention(*xs, **options), arrays, cotangent
    )
    for actual, wanted in zip((output, *pullback(cotangent)), (expected, *gradients), strict=True):
        assert_close(actual, wanted, floor=1)


@pytest.mark.parametrize("shape", [(4, 6), (2, 1, 1, 6), (4, 1)])
def test_a_boolean_mask_attends_where_true(shape):
    arrays, mask = [doubles(2, 3, 4, 5), doubles(2, 3, 6, 5), doubles(2, 3, 6, 2)], doubles(*shape) > -0.3
    mask[0] = False
    expected = functional.scaled_dot_product_attention(*map(torch.tensor, (*arrays, mask)))
    assert_close(ops.scaled_dot_product_attention(*arrays, mask), expected.numpy())


class Calling(nj.Module):
    def __init__(self, layer, *names, **constants):
        self.layer, self.names, self.constants = layer, names, constants

    def forward(self, *inputs):
        count = len(inputs) - len(self.names)
        return self.layer(*inputs[:count], **dict(zip(self.names, inputs[count:], strict=True)), **self.constants)


def assert_matches(net, peer, call_peer, inputs, masks=()):
    torch.manual_seed(0)
    peer.double()
    for weight in peer.parameters():
        nn.init.normal_(weight, 0, 0.4)
    given = [*inputs, *masks]
    shapes, dtypes = [x.shape[1:] for x in given], [x.dtype for x in given]
    model = nj.Model(net, shapes, input_dtype=dtypes, dtype="float64", device="cpu")
    model.load_state_dict({f"layer.{name}": weight for name, weight in peer.state_dict().items()})
    assert {name.removeprefix("layer.") for name in model.state_dict()} == set(peer.state_dict())

    tensors, cotangent = [torch.tensor(x, requires_grad=True) for x in inputs], doubles(*inputs[0].shape, seed=9)
    expected = call_peer(*tensors, *map(torch.tensor, masks))
    expected.backward(torch.tensor(cotangent))
    assert_close(model.predict(given), expected.detach().numpy())
    of_inputs, of_weights = model.backward(given, cotangent)
    for actual, tensor in zip(of_inputs, tensors, strict=False):
        assert_close(actual, tensor.grad.numpy(), floor=1)
    for name, weight in peer.named_parameters():
        assert_close(of_weights[f"layer.{name}"], weight.grad.numpy(), floor=1)


def padding(length):
    return np.arange(length) >= np.array([length, 1, (length + 1) // 2])[:, None]


def future(queries, keys):
    return torch.ones(queries, keys, dtype=bool).triu(1)


@LENGTHS
@pytest.mark.parametrize(("widths", "bias", "causal"), [((12, 12), True, False), ((5, 7), False, True)])
def test_multihead_attention_with_padding(queries, keys, widths, bias, causal):
    peer = nn.MultiheadAttention(12, 3, bias=bias, kdim=widths[0], vdim=widths[1], batch_first=True)
    inputs = [doubles(3, queries, 12), *(doubles(3, keys, width, seed=1 + n) for n, width in enumerate(widths))]
    net = Calling(nj.MultiheadAttention(3, bias=bias, causal=causal), "key_padding_mask")

    def call(query, key, value, mask):
        return peer(query, key, value, mask, attn_mask=future(queries, keys) if causal else None)[0]

    assert_matches(net, peer, call, inputs, [padding(keys)])


@pytest.mark.parametrize(
    "mask", [doubles(5, 5), (doubles(5, 5) > 0) & ~np.eye(5, dtype=bool)], ids=["floats", "booleans"]
)
def test_self_attention_with_a_mask(mask):
    peer = nn.MultiheadAttention(8, 2, batch_first=True)
    net = Calling(nj.MultiheadAttention(2), attn_mask=mask)
    assert_matches(net, peer, lambda x: peer(x, x, x, attn_mask=torch.tensor(mask))[0], [doubles(3, 5, 8)])


def test_a_mask_for_each_head():
    class Folding(Calling):
        def forward(self, x, mask):
            return self.layer(x, attn_mask=mask.reshape(-1, 5, 5))

    peer = nn.MultiheadAttention(8, 2, batch_first=True)
    call = lambda x, mask: peer(x, x, x, attn_mask=mask.flatten(0, 1))[0]  # noqa: E731
    assert_matches(Folding(nj.MultiheadAttention(2)), peer, call, [doubles(3, 5, 8)], [doubles(3, 2, 5, 5)])


@pytest.mark.parametrize("length", [1, 35])
@pytest.mark.parametrize(("activation", "norm_first", "causal"), [("relu", False, False), ("gelu", True, True)])
def test_the_encoder_layer(length, activation, norm_first, causal):
    options = {"dim_feedforward": 10, "dropout": 0, "activation": activation, "norm_first": norm_first}
    peer = nn.TransformerEncoderLayer(12, 3, batch_first=True, **options)
    net = Calling(nj.TransformerEncoderLayer(3, causal=causal, **options), "key_padding_mask")
    hidden = future(length, length) if causal else None
    assert_matches(net, peer, lambda x, mask: peer(x, hidden, mask), [doubles(3, length, 12)], [padding(length)])
