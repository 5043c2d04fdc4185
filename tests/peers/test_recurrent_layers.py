"""`LSTM`, `GRU` and `RNN` against PyTorch's, in float64: outputs, states and gradients, under the same names."""

import numpy as np
import pytest

import nnjit as nj
from tests.checks import assert_close

torch = pytest.importorskip("torch")

KINDS = {"lstm": ("LSTM", {}), "gru": ("GRU", {}), "tanh": ("RNN", {}), "relu": ("RNN", {"nonlinearity": "relu"})}
FEATURES, HIDDEN = 3, 11


class Stateful(nj.Module):
    """A layer with its state among the net's inputs and outputs, which have the batch first."""

    def __init__(self, rnn):
        self.rnn = rnn

    def forward(self, x, lengths, *state):
        state = [part.swapaxes(0, 1) for part in state]
        y, last = self.rnn(x, state if len(state) > 1 else state[0], lengths=lengths)
        return y, *(part.swapaxes(0, 1) for part in (last if isinstance(last, tuple) else [last]))


def pair(kind, **options):
    name, own = KINDS[kind]
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(FEATURES, HIDDEN, batch_first=True, **own, **options).double()
    return lambda **more: getattr(nj, name)(HIDDEN, **own, **options, **more), theirs


def on_packed(rnn, x, lengths, *state):
    state = tuple(part.swapaxes(0, 1) for part in state)
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    y, last = rnn(packed, state if len(state) > 1 else state[0] if state else None)
    y = torch.nn.utils.rnn.pad_packed_sequence(y, batch_first=True, total_length=x.shape[1])[0]
    return y, *(part.swapaxes(0, 1) for part in (last if isinstance(last, tuple) else [last]))


def assert_same_gradients(gradients, rnn, prefix):
    assert list(gradients) == [prefix + name for name in rnn.state_dict()]
    for name, weight in rnn.named_parameters():
        assert_close(gradients[prefix + name], weight.grad.numpy())


def check_ragged(kind, device, all_lengths):
    ours, theirs = pair(kind, num_layers=2, bidirectional=True)
    states, random = [(4, HIDDEN)] * (1 + (kind == "lstm")), np.random.default_rng(0)
    dtypes = ["float64", "int64", *["float64"] * len(states)]
    model = nj.Model(
        Stateful(ours()), [(None, FEATURES), (), *states], input_dtype=dtypes, dtype="float64", device=device
    )
    model.load_state_dict({f"rnn.{name}": weight for name, weight in theirs.state_dict().items()})
    for steps, lengths in all_lengths:
        x, *state = (random.standard_normal((len(lengths), *shape)) for shape in [(steps, FEATURES), *states])
        tensors = [torch.tensor(array, requires_grad=True) for array in (x, *state)]
        expected = on_packed(theirs, tensors[0], lengths, *tensors[1:])
        cotangents = [random.standard_normal(each.shape) for each in expected]
        theirs.zero_grad()
        torch.autograd.backward(expected, list(map(torch.tensor, cotangents)))

        inputs = [x, np.array(lengths), *state]
        for actual, wanted in zip(model.predict(inputs), expected, strict=True):
            assert_close(actual, wanted.detach().numpy())
        (dx, _, *dstate), gradients = model.backward(inputs, cotangents)
        for actual, tensor in zip([dx, *dstate], tensors, strict=True):
            assert_close(actual, tensor.grad.numpy())
        assert_same_gradients(gradients, theirs, "rnn.")


@pytest.mark.parametrize("where", ["reference", "cpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_ragged_batch_from_a_given_state(kind, where):
    check_ragged(kind, where, [(1, [1]), (1, [1, 1]), (7, [3, 1, 7, 7, 2, 5, 1, 6, 4]), (6, [2, 4])])


def test_a_ragged_batch_on_a_gpu(cuda):
    check_ragged("gru", cuda, [(3, [2, 1, 3])])


@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 3, "bidirectional": True, "bias": False}], ids=["plain", "deep"]
)
@pytest.mark.parametrize("output", ["sequence", "last"])
@pytest.mark.parametrize("kind", KINDS)
def test_in_a_sequential_with_weights_that_go_to_pytorch(kind, output, options):
    (ours, theirs), random = pair(kind, **options), np.random.default_rng(0)
    model = nj.Model(nj.Sequential(ours(output=output)), (6, FEATURES), dtype="float64", device="cpu", seed=0)
    theirs.load_state_dict({name[2:]: torch.tensor(weight) for name, weight in model.state_dict().items()})
    x = random.standard_normal((5, 6, FEATURES))
    y, h, *_ = on_packed(theirs, torch.tensor(x), [6] * 5)
    expected = y if output == "sequence" else h[:, -1 - theirs.bidirectional :].flatten(1)
    cotangent = random.standard_normal(expected.shape)
    expected.backward(torch.tensor(cotangent))
    assert_close(model.predict(x), expected.detach().numpy())
    assert_same_gradients(model.backward(x, cotangent)[1], theirs, "0.")


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_gradient_of_a_gradient_penalty(kind):
    ours, theirs = pair(kind, bidirectional=True)
    x, lengths = np.random.default_rng(0).standard_normal((3, 4, FEATURES)), np.array([2, 4, 1])

    class Last(nj.Module):
        def __init__(self):
            self.rnn = ours(output="last")

        def forward(self, x, lengths):
            return self.rnn(x, lengths=lengths)

    model = nj.Model(Last(), [(4, FEATURES), ()], input_dtype=["float64", "int64"], dtype="float64", device="reference")
    model.load_state_dict({f"rnn.{name}": weight for name, weight in theirs.state_dict().items()})

    def penalty_gradients(x, lengths):
        slope = nj.grad(lambda x: (model(x, lengths) ** 2).sum())(x)
        return nj.gradients((slope**2).sum(), model.weights)

    tensor = torch.tensor(x, requires_grad=True)
    [slope] = torch.autograd.grad((on_packed(theirs, tensor, lengths)[1] ** 2).sum(), tensor, create_graph=True)
    (slope**2).sum().backward()
    assert_same_gradients(nj.function(penalty_gradients, "reference")(x, lengths), theirs, "rnn.")
