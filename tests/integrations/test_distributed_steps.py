"""`nj.fit` and `accumulate=` on a group compute what one process does."""

import numpy as np
import pytest

import nnjit as nj
from tests.functions.steps import descent, learner, regressor, squared_error
from tests.integrations.ranks import run_on
from tests.integrations.test_distributed import (
    ROUNDING,
    assert_matches_one_process,
    assert_same_on_every_rank,
    classifier,
    data,
)
from tests.nets import assert_same, floats
from tests.nn.sparse_nets import Bag, batch, built

X, Y = floats(47, 4), floats(47, 3, seed=1)
OPTIONS = {"batch_size": 11, "epochs": 2, "verbose": False}


def noisy_step(seed):
    """With a batch norm, dropout, noise, a variable and an optimizer of its own, none of which magnifies rounding."""
    net = nj.Sequential(nj.Linear(8, bias=False), nj.BatchNorm(), nj.Dropout(0.25), nj.Linear(3))
    model = nj.Model(net, (4,), optimizer=nj.optim.SGD(0.1, momentum=0.9), device="cpu", threads=1, seed=seed)
    scale, optimizer = nj.Variable(np.float32(1 + seed)), nj.optim.SGD(0.1)

    def step(x, y):
        loss = squared_error(scale * model(x + nj.ops.random_normal(x.shape), training=True), y)
        model.minimize(loss)
        optimizer.minimize(loss, scale)
        return {"loss": loss, "target": y.mean()}

    validation = {"validation_data": (X[:13], Y[:13]), "validation_step": lambda x, y: squared_error(model(x), y)}
    return nj.function(step, seed=seed), validation, lambda: model.state_dict() | {"scale": scale.numpy()}


def a_step_of_ones_own(group):
    (ours, validation, state), (alone, own_validation, expected_state) = noisy_step(group.rank), noisy_step(0)
    history = nj.fit(ours, X, Y, group=group, **validation, **OPTIONS)
    expected = nj.fit(alone, X, Y, **own_validation, **OPTIONS)
    np.testing.assert_allclose(history.steps, expected.steps, **ROUNDING)
    for actual, wanted in (dict(history), dict(expected)), (state(), expected_state()):
        for name in wanted:
            np.testing.assert_allclose(actual[name], wanted[name], **ROUNDING, err_msg=name)
    assert_same_on_every_rank((dict(history), [array.tobytes() for array in state().values()]))


def resuming_from_a_checkpoint(group):
    whole, resumed = learner(), learner(seed=1)
    nj.fit(whole.step, X, Y, group=group, callbacks=nj.callbacks.Checkpoint("{epoch}"), **OPTIONS)
    group.barrier()
    resumed.step.load_state("1")
    nj.fit(resumed.step, X, Y, group=group, **OPTIONS | {"epochs": 1})
    assert_same(resumed.state(), whole.state())


def divergence_on_one_rank(group):
    y = Y.copy()
    y[12] = 1e30
    with pytest.raises(nj.DivergenceError, match="epoch 1, batch 2"):
        nj.fit(descent(regressor()), X, y, shuffle=False, group=group, **OPTIONS)


def an_update_in_a_branch(group):
    step = descent(regressor())
    with pytest.raises(nj.TraceError, match="cannot make an update in"):
        nj.fit(lambda x, y: nj.cond(x.sum() > 0, step, step, x, y), X, Y, group=group, **OPTIONS)


def accumulating(group):
    x, y = data()
    assert_matches_one_process(group, classifier(), x, y, batch_size=7, accumulate=3, sample_weight=y + 1.0, epochs=2)


def a_sparse_table(group):
    model, (x, y) = built(Bag), batch(20)
    with pytest.raises(nj.TraceError, match=r"A group cannot train 'table\.weight', which has `sparse=True`"):
        model.fit(x, y, group=group, **OPTIONS)
    with pytest.raises(nj.TraceError, match=r"A group cannot train 'table\.weight'"):
        nj.fit(lambda x, y: model.minimize(loss := model(x).mean()) or loss, x, y, group=group, **OPTIONS)
    alone = built(Bag)
    for each, own_group in (model, group), (alone, None):
        each.freeze("table")
        each.fit(x, y, group=own_group, **OPTIONS)
    np.testing.assert_allclose(model.predict(x), alone.predict(x), **ROUNDING)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_match_one_process(ranks, tmp_path):
    scenarios = a_step_of_ones_own, resuming_from_a_checkpoint, divergence_on_one_rank, an_update_in_a_branch
    run_on(ranks, [*scenarios, accumulating, a_sparse_table], tmp_path)
