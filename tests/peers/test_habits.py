"""PyTorch's own losses, tensors, loaders and files, as its users bring them."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader, IterableDataset

import nnjit as nj
from tests.checks import assert_close

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.standard_normal((6, 2, 5)), RANDOM.integers(0, 3, (6, 5))
TARGETS = {
    "labels": LABELS,
    "padded": np.where(RANDOM.random(LABELS.shape) < 0.3, -100, LABELS),
    "soft": np.moveaxis(RANDOM.dirichlet([1, 1, 1], LABELS.shape), -1, 1),
}


@pytest.mark.parametrize("weights", [None, [1.0, 19.0, 0.0]])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("kind", TARGETS)
def test_cross_entropy_with_every_option(kind, smoothing, weights):
    loss = nj.losses.CrossEntropy(axis=1, label_smoothing=smoothing, ignore_index=-100 if kind == "padded" else None)
    model = nj.Model(nj.Conv1d(3, 1), (2, 5), loss=loss, optimizer=nj.optim.SGD(1), dtype="float64", device="reference")
    net = torch.nn.Conv1d(2, 3, 1).double()
    model.load_state_dict(net.state_dict())
    by_class = weights and torch.tensor(weights, dtype=torch.float64)
    theirs = torch.nn.CrossEntropyLoss(by_class, label_smoothing=smoothing)(
        net(torch.tensor(X)), torch.tensor(TARGETS[kind])
    )
    theirs.backward()
    assert model.fit(X, TARGETS[kind], class_weight=by_class, verbose=False)["loss"] == pytest.approx([theirs.item()])
    assert_close(model.state_dict()["weight"], (net.weight - net.weight.grad).detach().numpy())


def test_a_loader_over_a_stream():
    class Rows(IterableDataset):
        def __iter__(self):
            return zip(X, X, strict=True)

    model, loader = nj.Model(nj.Linear(5), (2, 5), loss="mse", device="cpu"), DataLoader(Rows(), batch_size=4)
    assert model.fit(loader, epochs=2, validation_data=loader)["val_loss"][-1] == model.evaluate(loader)["loss"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_that_require_gradients(dtype):
    tensor = torch.tensor([[1.5, -2]], dtype=dtype, requires_grad=True)
    assert nj.function(lambda x: 2 * x, "cpu")(tensor).tolist() == [[3, -4]]
    assert nj.Model(nj.ReLU(), (2,), device="cpu").predict(list(tensor)).tolist() == [[1.5, 0]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_weights_from_a_file(dtype, tmp_path):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    save_file({"weight": (weight := every[every.float().isfinite()][None])}, tmp_path / "weights")
    model = nj.Model(nj.Linear(1, bias=False), weight.shape[1:], device="reference")
    model.load_state_dict(tmp_path / "weights")
    np.testing.assert_array_equal(model.state_dict()["weight"], weight.double())
    torch.save({"weight": weight}, tmp_path / "weights")
    with pytest.raises(nj.FormatError, match=r"torch\.load"):
        model.load_state_dict(tmp_path / "weights")


@pytest.mark.parametrize(
    "net", [torch.nn.Linear(2, 2), lambda x: torch.nn.Linear(2, 2)(x), lambda x: torch.cat([x, x], 1)]
)
def test_its_layers_and_functions_are_refused_by_name(net):
    with pytest.raises(nj.TraceError, match=r"(?s)nnjit's layers.*test_habits\.py"):
        nj.Model(net, (2,))
