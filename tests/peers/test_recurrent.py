"""A recurrent net that is written with `scan`, against PyTorch's own."""

import numpy as np
import pytest

import nnjit as nj
from tests.checks import assert_close
from tests.control.nets import Recurrent

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_loss_and_gradients(device, dtype):
    random = np.random.default_rng(0)
    x, y = random.standard_normal((9, 12, 5)).astype(dtype), random.integers(4, size=9)
    torch.manual_seed(0)
    rnn, head = (m.to(getattr(torch, dtype)) for m in (torch.nn.RNN(5, 20, batch_first=True), torch.nn.Linear(20, 4)))
    theirs = {
        "from_input.weight": rnn.weight_ih_l0,
        "from_input.bias": rnn.bias_ih_l0,
        "from_state.weight": rnn.weight_hh_l0,
        "from_state.bias": rnn.bias_hh_l0,
        "head.weight": head.weight,
        "head.bias": head.bias,
    }
    expected = torch.nn.functional.cross_entropy(head(rnn(torch.tensor(x))[1][0]), torch.tensor(y))
    expected.backward()

    model = nj.Model(Recurrent(20, 4), (12, 5), loss="cross_entropy", device=device, dtype=dtype)
    model.load_state_dict({name: weight.detach() for name, weight in theirs.items()})
    loss, gradients = model.loss_and_gradients(x, y)
    assert_close(np.array(loss, dtype), expected.item())
    for name, weight in theirs.items():
        assert_close(gradients[name], weight.grad.numpy())
