"""The array functions and the cross-entropies that follow PyTorch, in float64, with their gradients."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import nnjit as nj
from nnjit import ops
from tests.checks import assert_close

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.standard_normal((6, 3, 5)), RANDOM.integers(0, 3, (6, 5))
IS_REAL = np.arange(5) < np.array([5, 1, 0, 0, 2, 4])[:, None]
SOFT = np.moveaxis(RANDOM.dirichlet([1, 1, 1], LABELS.shape), -1, 1)
PADDED = np.where(IS_REAL, LABELS, -100)

PAIRS = {
    "topk": (lambda x: ops.topk(x, 2, 1), lambda x: torch.topk(x, 2, 1)),
    "smallest": (lambda x: ops.topk(x, 5, largest=False), lambda x: torch.topk(x, 5, largest=False)),
    "one_hot": (lambda x: [x, ops.one_hot(x.argmax(1), 3)], lambda x: [x, functional.one_hot(x.argmax(1), 3)]),
    "cumsum": (lambda x: [x.cumsum(1)], lambda x: [x.cumsum(1)]),
    "logsumexp": (lambda x: [ops.logsumexp(x, (0, 2))], lambda x: [x.logsumexp((0, 2))]),
    "einsum": (
        lambda x: [ops.einsum("bij,bik,cil->bjk", x, x, x)],
        lambda x: [torch.einsum("bij,bik,cil->bjk", x, x, x)],
    ),
    **{
        f"cross_entropy {name}": (
            lambda x, y=y, n=n: [ops.cross_entropy(x, y, axis=1, ignore_index=n)],
            lambda x, y=y, n=n: [functional.cross_entropy(x, torch.tensor(y), ignore_index=-100 if n is None else n)],
        )
        for name, y, n in [("labels", LABELS, None), ("soft", SOFT, None), ("padded", PADDED, -100), ("0", LABELS, 0)]
    },
}


@pytest.mark.parametrize("name", PAIRS)
def test_outputs_and_gradient(name):
    (ours, theirs), x = PAIRS[name], torch.tensor(X, requires_grad=True)
    (actual, pullback), expected = nj.vjp(ours, X, device="cpu"), theirs(x)
    for each, wanted in zip(actual, expected, strict=True):
        assert_close(each, wanted.detach().numpy())
    cotangents = [RANDOM.standard_normal(each.shape) for each in actual]
    expected[0].backward(torch.tensor(cotangents[0]))
    assert_close(pullback(cotangents)[0], x.grad.numpy())


@pytest.mark.parametrize("weights", [None, [1.0, 19.0, 0.5]])
@pytest.mark.parametrize("ignored", [-100, 0])
def test_accumulated_batches_with_padding_make_the_update_of_one(ignored, weights):
    """The second of the three batches is all padding."""
    y, options = np.where(IS_REAL, LABELS, ignored), {"label_smoothing": 0.2, "ignore_index": ignored}
    loss, net = nj.losses.CrossEntropy(axis=1, **options), torch.nn.Conv1d(3, 3, 1).double()
    settings = {"optimizer": nj.optim.SGD(1), "metrics": "accuracy", "dtype": "float64", "device": "reference"}
    model = nj.Model(nj.Conv1d(3, 1), (3, 5), loss=loss, **settings)
    model.load_state_dict(net.state_dict())
    logits, by_class = net(torch.tensor(X)), weights and torch.tensor(weights, dtype=torch.float64)
    unweighted, theirs = (functional.cross_entropy(logits, torch.tensor(y), w, **options) for w in (None, by_class))
    accuracy = (logits.argmax(1).numpy() == y)[y != ignored].mean()
    batches = list(zip(np.split(X, 3), np.split(y, 3), strict=True))
    assert model.evaluate(batches) == pytest.approx({"loss": unweighted.item(), "accuracy": accuracy})
    history = model.fit(X, y, batch_size=2, accumulate=3, shuffle=False, class_weight=weights, verbose=False)
    assert [*history["loss"], *history["accuracy"]] == pytest.approx([theirs.item(), accuracy])
    theirs.backward()
    assert_close(model.state_dict()["weight"], (net.weight - net.weight.grad).detach().numpy())
