"""Attention's own promises. `tests/peers` holds its maths to PyTorch's."""

import pickle

import numpy as np
import pytest

import nnjit as nj
from nnjit import ops
from nnjit.backends.device import Settings
from nnjit.compiler import new_engine
from nnjit.compiler.workspace import Workspace
from nnjit.ops.attention import Attention, dropout_bits
from nnjit.testing.comparison import traced
from nnjit.transforms.autodiff import gradients
from tests.checks import assert_close
from tests.nets import floats

attention = ops.scaled_dot_product_attention


def block(**options):
    return nj.TransformerEncoderLayer(2, dim_feedforward=6, **options)


@pytest.mark.parametrize("queries", [1, 5])
def test_a_query_that_sees_no_key_gives_zeros(queries, device):
    query, key, mask = floats(2, 1, queries, 4), floats(2, 1, 3, 4), np.array([True, False]).reshape(2, 1, 1, 1)
    output, pullback = nj.vjp(lambda q, k, v: attention(q, k, v, mask), query, key, key, device=device)
    for array in output, *pullback(np.ones_like(output)):
        assert np.isfinite(array).all()
        assert array[0].any()
        assert not array[1].any()


def test_a_row_under_a_huge_finite_mask_attends_evenly():
    query, key, mask = floats(1, 1, 5, 4), floats(1, 1, 3, 4), np.full((5, 3), -1e30, np.float32)
    output, pullback = nj.vjp(lambda v: attention(query, key, v, mask), key, device="cpu")
    assert_close(output, np.broadcast_to(key.mean(2, keepdims=True), output.shape))
    assert_close(pullback(np.ones_like(output))[0], np.full_like(key, 5 / 3))


@pytest.mark.parametrize("where", ["reference", "cpu"])
@pytest.mark.parametrize("queries", [1, 2, 6])
def test_keys_past_the_key_length_are_not_read(queries, where):
    query, key, value, lengths = floats(2, 2, 9, 4), floats(2, 2, 12, 4, seed=1), floats(2, 2, 12, 3), np.array([9, 7])
    whole = nj.function(lambda *xs: attention(*xs, is_causal=True), "reference")(query, key, value)
    for row, length in enumerate(lengths):
        key[row, :, length:] = value[row, :, length:] = np.nan

    def latest(x):
        return np.stack([x[row, :, length - queries : length] for row, length in enumerate(lengths)])

    cached = nj.function(lambda q, k, v, n: attention(q, k, v, is_causal=True, key_length=n), where)
    assert_close(cached(latest(query), key, value, lengths), latest(whole))
    assert np.isnan(cached(latest(query), key, value, np.array([13, -1]))).all()


def test_memory_is_linear_in_the_length():
    def gradient(x, padding, seeds):
        y = Attention(0.5, causal=True, has_mask=True, dropout=0.1)(x, x, x, padding, seeds)
        return gradients([y], [y], [x])

    def nbytes(length):
        arrays = floats(1, 1, length, 4), floats(1, 1, 1, length), np.zeros((1, 1, length), int)
        workspace = Workspace()
        plan = new_engine("cpu", Settings()).plan(traced(gradient, arrays), workspace)
        return plan.nbytes + plan.memory.arena_sizes["cpu"] + sum(x.nbytes for x in workspace.scratch["cpu"]._idle)

    assert nbytes(4096) <= 4.1 * nbytes(1024) < 4096**2


def test_dropout_keeps_each_weight_by_itself():
    kept = dropout_bits(np.random.default_rng(0).integers(2**32, size=(512, 1)), np.arange(512)) >= 2**30
    assert kept.mean() == pytest.approx(0.75, abs=0.003)
    assert (kept[:, 1:] & kept[:, :-1]).mean() == pytest.approx(0.75**2, abs=0.004)
    assert kept.mean(0).std() == pytest.approx(np.sqrt(0.75 * 0.25 / 512), rel=0.1)


def test_dropout_acts_in_training_alone_and_is_new_at_each_step():
    x, ones = floats(3, 5, 4), np.ones((3, 5, 4), np.float32)
    plain, model = (nj.Model(nj.MultiheadAttention(2, dropout=p), (5, 4), device="reference", seed=0) for p in (0, 0.5))
    np.testing.assert_array_equal(model.predict(x), plain.predict(x))
    train = nj.function(lambda x: model(x, training=True), "reference")
    first, second = train(x), train(x)
    assert not np.allclose(first, second)
    assert not np.allclose(first, plain.predict(x))
    assert np.isfinite(model.backward(x, ones)[0]).all()


def test_any_length_trains_saves_and_pickles(tmp_path):
    model = nj.Model(block(causal=True), (None, 4), loss="mse", device="reference", seed=0)
    batches = [(floats(3, length, 4), floats(3, length, 4, seed=1)) for length in (1, 6, 3)]
    model.fit(batches, verbose=False)
    model.save(tmp_path / "model")
    copies = nj.load(tmp_path / "model", device="reference"), pickle.loads(pickle.dumps(model))
    losses = [each.train_step(*batches[1]) for each in (model, *copies)]
    assert losses[0] == losses[1] == losses[2]
    x = floats(2, 7, 4)
    assert_close(model.predict(x[:, :4]), model.predict(x)[:, :4])


@pytest.mark.full
def test_a_predictor():
    model, x = nj.Model(block(), (5, 4), device="cpu", seed=0), floats(30, 5, 4)
    out = np.empty_like(x)
    model.predictor().predict_batch(x, out)
    assert_close(out, model.predict(x))


class Masked(nj.Module):
    def __init__(self, use=lambda attend, x, mask: attend(x, key_padding_mask=mask)):
        self.attention, self.use = nj.MultiheadAttention(2), use

    def forward(self, x, mask):
        return self.use(self.attention, x, mask)


def build(net, *shapes, **options):
    return nj.Model(net, list(shapes), device="reference", **options)


@pytest.mark.parametrize(
    "use",
    [
        lambda attend, x, mask: attend(x, key_padding_mask=ops.pad(mask[:, 1:], {1: (1, 0)})),
        lambda attend, x, mask: attend(x, attn_mask=ops.tril(mask[:, None] + mask[..., None])),
        lambda attend, x, mask: nj.scan(lambda h, _: (attend(h, key_padding_mask=mask), None), x, length=2)[0],
    ],
)
def test_booleans_do_not_become_floats_on_any_way_to_the_scores(use):
    with pytest.raises(nj.DataError, match=r"`x\[1\]` is bool"):
        build(Masked(use), (5, 4), (5,)).predict(WITH_MASK)


def test_a_mask_that_the_net_converts_itself_may_arrive_as_floats():
    scaled = build(Masked(lambda attend, x, mask: attend(x, key_padding_mask=-1e9 * mask)), (5, 4), (5,), seed=0)
    boolean = build(Masked(), (5, 4), (5,), input_dtype=[None, bool], seed=0)
    assert_close(scaled.predict(WITH_MASK), boolean.predict(WITH_MASK))


def test_a_bias_for_each_head_serves_the_whole_batch():
    bias = floats(1, 2, 5, 5)
    shared = build(Masked(lambda attend, x, _: attend(x, attn_mask=bias)), (5, 4), (5,), seed=0)
    tiled = Masked(
        lambda attend, x, _: attend(x, attn_mask=ops.broadcast_to(bias, (x.shape[0], 2, 5, 5)).reshape(-1, 5, 5))
    )
    assert_close(shared.predict(WITH_MASK), build(tiled, (5, 4), (5,), seed=0).predict(WITH_MASK))


def test_one_head_of_keys_is_not_copied_for_each_of_the_querys():
    report = nj.function(attention, "cpu").explain(floats(2, 4, 1, 8), floats(2, 1, 9, 8), floats(2, 1, 9, 8))
    assert "attention" in report
    assert "broadcast" not in report


ONES = np.ones((2, 4, 5, 3), np.float32)
WITH_MASK = [floats(2, 5, 4), np.eye(2, 5, dtype=bool)]
MISTAKES = [
    (lambda: nj.MultiheadAttention(16, 4), nj.TraceError, "write `MultiheadAttention(4)`"),
    (lambda: nj.TransformerEncoderLayer(16, 4, 32), nj.TraceError, "`TransformerEncoderLayer(4, dim_feedforward=32)`"),
    (lambda: nj.TransformerEncoderLayer(4, 2, batch_first=True), nj.TraceError, "has no `batch_first`"),
    (lambda: build(Masked(lambda f, x, _: x + f(x)[0]), (5, 4), (5,)), nj.TraceError, "with no `[0]`"),
    (lambda: build(Masked(lambda f, x, _: [*f(x)]), (5, 4), (5,)), nj.TraceError, "and no unpacking"),
    (
        lambda: build(Masked(lambda f, x, _: f(x, need_weights=False)), (5, 4), (5,)),
        nj.TraceError,
        "are 'key_padding_mask'",
    ),
    (lambda: block(activation="silu"), nj.DataError, "There is no activation 'silu'"),
    (lambda: block(dropout=2), nj.DataError, "`dropout` must be"),
    (lambda: build(nj.MultiheadAttention(3), (5, 4)), nj.ShapeError, "3 heads cannot share 4 features"),
    (lambda: build(block(), (4,)), nj.ShapeError, "(batch, length, features), but got (batch, 4)"),
    (lambda: build(nj.MultiheadAttention(2), (5, 4), (3, 4), (2, 4)), nj.ShapeError, "a value for each key"),
    (
        lambda: build(Masked(), (5, 4), (4,)),
        nj.ShapeError,
        "`key_padding_mask` of shape (batch, 5), but got (batch, 4)",
    ),
    (lambda: build(Masked(), (5, 4), (5,), input_dtype=[None, int]), nj.DataError, "Compare it: `mask != 0`"),
    (lambda: build(Masked(), (5, 4), (5,)).predict(WITH_MASK), nj.DataError, "`x[1]` is bool, but the model would"),
    (lambda: nj.function(build(Masked(), (5, 4), (5,)).__call__)(*WITH_MASK), nj.DataError, 'give that input "bool"'),
    (lambda: attention(ONES, ONES[:, :2], ONES[:, :2]), nj.ShapeError, "pass `enable_gqa=True`"),
    (lambda: attention(ONES, ONES[:, :3], ONES[:, :3], enable_gqa=True), nj.ShapeError, "(2, 4, 5, 3), (2, 3, 5, 3)"),
    (lambda: attention(ONES, ONES[..., :2], ONES), nj.ShapeError, "a key (..., S, E)"),
    (lambda: attention(ONES, ONES, ONES, ONES), nj.ShapeError, "must broadcast to the scores, (2, 4, 5, 5)"),
    (lambda: attention(ONES, ONES, ONES, key_length=6), nj.DataError, "from 0 to the number of keys, 5, but got 6"),
    (lambda: attention(ONES, ONES, ONES, key_length=2.0), nj.ShapeError, "`key_length` must be an integer"),
    (lambda: attention(ONES, ONES, ONES, key_length=[1, 2, 3]), nj.ShapeError, "one for each row of the batch"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_mistakes(mistake, error, message):
    with pytest.raises(error) as raised:
        mistake()
    assert message in str(raised.value)
