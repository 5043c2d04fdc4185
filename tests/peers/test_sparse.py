"""Sparse tables and `padding_idx` against PyTorch's, in float64."""

import numpy as np
import pytest

import nnjit as nj
from tests.checks import assert_close
from tests.nn.sparse_nets import WIDTH, Bag, Scanned, TwoViews, batch, built

torch = pytest.importorskip("torch")

ROWS = 23
ADAM = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-2}  # an eps that shows where it is added
ADAGRAD = {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.1, "maximize": True}
OPTIMIZERS = {  # ours, then PyTorch's for the table and for the rest, and their settings
    "adam": (nj.optim.Adam, torch.optim.SparseAdam, torch.optim.Adam, ADAM),
    "sgd": (nj.optim.SGD, torch.optim.SGD, torch.optim.SGD, {"lr": 0.1}),
    "adagrad": (nj.optim.Adagrad, torch.optim.Adagrad, torch.optim.Adagrad, ADAGRAD),
}


def bag(table, x, **options):
    return torch.nn.functional.embedding(x, table, **options).mean(1)


def scanned(table, x, **options):
    h = torch.nn.functional.embedding(x[:, 0], table, **options)
    for index in x.T:
        h = torch.tanh(h + torch.nn.functional.embedding(index, table, **options))
    return h


def two_views(table, x, **options):
    """The table is transposed, and its first row is for padding."""
    lists = (x[:, ::2], None), (x[:, 1::2], 0.1 * ((x[:, 1::2] - 1) % 7).double())
    options |= {"mode": "sum", "padding_idx": 0}
    return torch.cat(
        [torch.nn.functional.embedding_bag(x, table, per_sample_weights=v, **options) for x, v in lists], 1
    )


def compare(kind, features, optimizer, device, layer, size, length, shape=lambda table: table):
    ours, for_table, for_rest, settings = OPTIMIZERS[optimizer]
    model = built(kind, ROWS, length=length, layer=layer, optimizer=ours(**settings), device=device, dtype="float64")

    def weights():
        found = model.state_dict()
        return shape(found["table.weight"]), found["head.weight"], found["head.bias"]

    table, *head = theirs = [torch.tensor(array, requires_grad=True) for array in weights()]
    steps = (for_table if layer["sparse"] else for_rest)([table], **settings), for_rest(head, **settings)
    options = {name: value for name, value in layer.items() if name != "bias"}
    for seed in range(6):
        x, y = batch(size, ROWS, length=length, seed=seed)
        output = torch.nn.functional.linear(torch.tanh(features(table, torch.tensor(x), **options)), *head)
        (loss := ((output - torch.tensor(y)) ** 2).mean()).backward()
        assert_close(shape(model.loss_and_gradients(x, y)[1]["table.weight"]), table.grad.to_dense().numpy(), 1e-12)
        assert model.train_step(x, y) == pytest.approx(loss.item(), rel=1e-11)
        for step in steps:
            step.step(), step.zero_grad()
    for actual, expected in zip(weights(), theirs, strict=True):
        assert_close(actual, expected.detach().numpy(), 1e-12)


@pytest.mark.parametrize(("size", "length"), [(1, 1), (3, 5)])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("kind", "features"), [(Bag, bag), (Scanned, scanned)])
@pytest.mark.parametrize(
    "layer", [{"sparse": True}, {"sparse": True, "padding_idx": -4}, {"sparse": False, "padding_idx": 0}]
)
def test_embedding(kind, features, optimizer, layer, size, length):
    compare(kind, features, optimizer, "reference", layer, size, length)


def test_embedding_on_a_device(device):
    compare(Bag, bag, "adam", device, {"sparse": True, "padding_idx": -4}, 3, 5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_two_lists_of_a_diff_linear(optimizer, device):
    def as_embedding(weight):
        return np.concatenate([np.zeros((1, WIDTH)), weight.T])

    compare(TwoViews, two_views, optimizer, device, {"sparse": True, "bias": False}, 3, 5, as_embedding)
