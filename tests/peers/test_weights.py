"""Weights go to PyTorch and come from it through `state_dict`."""

import copy
import inspect

import numpy as np
import pytest
import safetensors.numpy

import nnjit as nj
from nnjit.nn import layers
from nnjit.nn.layers.base import Layer
from tests.checks import assert_close
from tests.nets import assert_same, blobs, floats, mlp, stateful

torch, ml_dtypes = pytest.importorskip("torch"), pytest.importorskip("ml_dtypes")
nn = torch.nn


class Bias(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(features))

    def forward(self, x):
        return x + self.bias


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


def outputs_alone(recurrent):
    class Outputs(recurrent):
        def forward(self, x):
            return super().forward(x)[0]

    return Outputs


class Tower(nj.Module):
    def __init__(self):
        self.blocks = [nj.Sequential(nj.Linear(4), nj.BatchNorm()) for _ in range(2)]
        self.heads = {"value": nj.Linear(1)}

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.heads["value"](x) * self.parameter("gain", (), 1.0) + self.buffer("shift", (1,), 0.0)


class PeerTower(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2))
        self.heads = nn.ModuleDict({"value": nn.Linear(4, 1)})
        self.gain, self.shift = nn.Parameter(torch.tensor(1.0)), nn.Buffer(torch.zeros(1))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.heads["value"](x) * self.gain + self.shift


def used_twice(layer, between):
    return layer, between, layer


# A net, its like in PyTorch, and the shape of a sample.
PAIRS = {
    "linear": (nj.Linear(3), nn.Linear(4, 3), (2, 4)),
    "square linear": (nj.Linear(4, bias=False), nn.Linear(4, 4, bias=False), (4,)),
    "diff linear": (nj.DiffLinear(3), nn.Linear(4, 3), (4,)),
    "bias": (nj.Bias(), Bias(4), (4,)),
    "embedding": (nj.Embedding(9, 4), nn.Embedding(9, 4), (3,)),
    "conv1d": (nj.Conv1d(6, 3, groups=2), nn.Conv1d(4, 6, 3, groups=2), (4, 7)),
    "conv2d": (nj.Conv2d(6, (2, 3), groups=2, padding=1), nn.Conv2d(4, 6, (2, 3), groups=2, padding=1), (4, 5, 6)),
    "transposed conv1d": (nj.ConvTranspose1d(6, 3, groups=2), nn.ConvTranspose1d(4, 6, 3, groups=2), (4, 7)),
    "transposed conv2d": (nj.ConvTranspose2d(4, 2, stride=2), nn.ConvTranspose2d(4, 4, 2, stride=2), (4, 2, 3)),
    "group norm": (nj.GroupNorm(2), nn.GroupNorm(2, 4), (4, 3, 2)),
    "rms norm": (nj.RMSNorm(), nn.RMSNorm(4), (3, 4)),
    "prelu": (nj.PReLU(), nn.PReLU(), (4,)),
    "batch norm 1d": (nj.BatchNorm(), nn.BatchNorm1d(4), (4, 3)),
    "batch norm 2d": (nj.BatchNorm(), nn.BatchNorm2d(4), (4, 3, 2)),
    "batch norm 3d": (nj.BatchNorm(), nn.BatchNorm3d(4), (4, 3, 2, 2)),
    "layer norm": (nj.LayerNorm(), nn.LayerNorm(4), (3, 4)),
    **{
        name: (
            getattr(nj, name)(3, num_layers=2, output="sequence"),
            outputs_alone(getattr(nn, name))(4, 3, 2, batch_first=True),
            (5, 4),
        )
        for name in ("LSTM", "GRU", "RNN")
    },
    "attention": (nj.MultiheadAttention(2), SelfAttention(4, 2, batch_first=True), (3, 4)),
    "conv, flatten, linear": (
        nj.Sequential(nj.Conv2d(5, 3), nj.ReLU(), nj.MaxPool2d(2), nj.Flatten(), nj.Linear(3)),
        nn.Sequential(nn.Conv2d(2, 5, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(30, 3)),
        (2, 8, 6),
    ),
    "shared": (
        nj.Sequential(*used_twice(nj.Linear(4), nj.Tanh())),
        nn.Sequential(*used_twice(nn.Linear(4, 4), nn.Tanh())),
        (4,),
    ),
    "module": (Tower(), PeerTower(), (4,)),
}
every_pair = pytest.mark.parametrize("name", PAIRS)


def pair(name, device):
    """The model, PyTorch's module with weights unlike any first ones, and a batch."""
    net, peer, shape = copy.deepcopy(PAIRS[name])
    x = np.arange(15).reshape(5, 3) % 9 if name == "embedding" else floats(5, *shape)
    torch.manual_seed(0)
    for key, tensor in peer.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if key.endswith("running_var") else tensor.normal_(0, 0.5)
    return nj.Model(net, shape, input_dtype=x.dtype, device=device, seed=0), peer.eval(), x


def tensors(model):
    return {name: torch.from_numpy(array) for name, array in model.state_dict().items()}


def assert_agree(model, peer, x):
    assert_close(model.predict(x), peer(torch.from_numpy(x)).detach().numpy())


def test_every_layer_that_has_weights_is_paired():
    def takes_weights(cls):
        return any("self.parameter(" in inspect.getsource(base) for base in cls.__mro__ if issubclass(base, Layer))

    with_weights = {name for name in layers.__all__ if takes_weights(getattr(layers, name))}
    assert with_weights == {type(net).__name__ for net, *_ in PAIRS.values() if isinstance(net, Layer)}


@every_pair
def test_from_pytorch(name, device):
    model, peer, x = pair(name, device)
    model.load_state_dict(peer.state_dict())
    assert_agree(model, peer, x)


@every_pair
def test_to_pytorch(name, device):
    model, peer, x = pair(name, device)
    model.load_state_dict({key: 0.5 * tensor + 0.1 for key, tensor in peer.state_dict().items()})
    peer.load_state_dict(tensors(model), strict=True)
    assert_agree(model, peer, x)


def test_a_trained_model_goes_there_and_back_unchanged():
    model, other, (x, y) = stateful(), stateful(seed=1), blobs()
    peer = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.25), nn.Linear(8, 3))
    peer(torch.from_numpy(x))
    model.fit(x, y, verbose=False)
    peer.load_state_dict(tensors(model), strict=True)
    assert peer[1].num_batches_tracked == 1
    assert_agree(model, peer.eval(), x)
    other.load_state_dict(peer.state_dict())
    assert_same(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["shared", "module"])
def test_tensors_that_require_grad(name):
    """`named_parameters` lists a shared weight once."""
    model, peer, x = pair(name, "cpu")
    model.load_state_dict(dict(peer.named_parameters()) | dict(peer.named_buffers()))
    assert_agree(model, peer, x)


def test_neither_side_keeps_the_others_memory():
    model, peer, _ = pair("linear", "cpu")
    model.load_state_dict(peer.state_dict())
    before = copy.deepcopy(model.state_dict())
    nn.init.zeros_(peer.weight)
    peer.load_state_dict(tensors(model), assign=True)
    nn.init.zeros_(peer.weight)
    assert_same(model.state_dict(), before)


def test_channels_last_weights():
    model, peer, x = pair("conv2d", "cpu")
    model.load_state_dict(peer.to(memory_format=torch.channels_last).state_dict())
    assert_agree(model, peer, x)


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float64"])
def test_a_checkpoint_of_another_dtype(kind, tmp_path):
    model, peer, _ = pair("module", "cpu")
    torch.save({key: tensor.to(getattr(torch, kind)) for key, tensor in peer.state_dict().items()}, tmp_path / "pt")
    checkpoint = torch.load(tmp_path / "pt")
    expected = {key: checkpoint[key].float().numpy() for key in model.state_dict()}
    model.load_state_dict(checkpoint)
    assert_same(model.state_dict(), expected)

    model, dtype = pair("module", "cpu")[0], getattr(ml_dtypes, kind, kind)
    model.load_state_dict({key: array.astype(dtype) for key, array in expected.items()})
    assert_same(model.state_dict(), expected)


def test_a_saved_model_holds_its_weights_for_pytorch(tmp_path):
    model, (x, y), peer = mlp(), blobs(), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    model.fit(x, y, verbose=False)
    model.save(tmp_path / "model")
    stored = safetensors.numpy.load_file(tmp_path / "model")
    peer.load_state_dict({key: torch.from_numpy(x) for key, x in stored.items() if not key.startswith("nnjit/")})
    assert_agree(model, peer, x)


@pytest.mark.parametrize("spoil", [lambda tensor: tensor.to("meta"), lambda tensor: tensor.to_sparse()])
def test_a_tensor_that_cannot_be_read_is_named_and_changes_nothing(spoil):
    model, peer, _ = pair("linear", "cpu")
    before = model.state_dict()
    with pytest.raises(nj.DataError, match="`bias` cannot be read as an array"):
        model.load_state_dict(peer.state_dict() | {"bias": spoil(peer.bias.detach())})
    assert_same(model.state_dict(), before)
