"""`fit(..., accumulate=n)`."""

import numpy as np
import pytest

import nnjit as nj
from tests.checks import assert_close
from tests.nets import assert_near, assert_same, blobs, floats, mlp, stateful

X, Y = blobs(50)


@pytest.mark.parametrize("weights", [None, np.abs(floats(50))])
def test_it_equals_larger_batches(weights, device):
    ours, twin = (mlp(device=device, optimizer=nj.optim.SGD(0.1, momentum=0.9, clip_norm=1)) for _ in range(2))
    ours.fit(X, Y, batch_size=6, accumulate=3, epochs=2, sample_weight=weights, verbose=False)
    twin.fit(X, Y, batch_size=18, epochs=2, sample_weight=weights, verbose=False)
    assert_near(ours.state_dict(), twin.state_dict())


def test_every_batch_moves_the_statistics():
    model = stateful()
    before = model.state_dict()
    model.fit(X[:30], Y[:30], batch_size=10, accumulate=3, shuffle=False, verbose=False)
    means = (X[:30] @ before["0.weight"].T + before["0.bias"]).reshape(3, 10, -1).mean(1)
    assert_close(model.state_dict()["1.running_mean"], np.float32([0.081, 0.09, 0.1]) @ means)


def test_batches_from_an_iterable_and_the_steps_that_callbacks_see():
    ours, twin, steps = mlp(), mlp(), []

    class Listener(nj.callbacks.Callback):
        def on_step_end(self, step, logs):
            steps.append(step)

    batches = [(X[at : at + 10], Y[at : at + 10]) for at in range(0, 50, 10)]
    ours.fit(batches, accumulate=2, callbacks=Listener(), verbose=False)
    twin.fit(X, Y, batch_size=20, shuffle=False, verbose=False)
    assert steps == [0, 1, 2]
    assert_near(ours.state_dict(), twin.state_dict())


def test_a_diverged_batch_leaves_no_trace_in_the_next_fit():
    ours, twin, y = mlp(loss="mse"), mlp(loss="mse"), floats(50, 3)
    with pytest.raises(nj.DivergenceError, match="batch 2"):
        ours.fit(X, y * np.where(np.arange(50) == 15, 1e30, 1)[:, None], batch_size=10, accumulate=3, shuffle=False)
    for model in ours, twin:
        model.fit(X, y, batch_size=10, accumulate=3, shuffle=False, verbose=False)
    assert_same(ours.state_dict(), twin.state_dict())
