"""What cannot work with a free size is refused, with the cause and the fix."""

import json
import math
import re

import numpy as np
import pytest

import nnjit as nj
from nnjit.io import saving
from tests.nets import floats
from tests.sizes.nets import CASES, batch

BRANCH, NUMBER = "so Python cannot branch on it. Use `nj.cond`", "so it cannot become a Python number"
WEIGHT = "would depend on"


def built(net, shape=(None, 3), **options):
    return nj.Model(net, shape, device="reference", **options)


@pytest.mark.parametrize(
    ("net", "error", "message"),
    [
        (
            nj.Sequential(nj.Flatten(), nj.Linear(2)),
            nj.ShapeError,
            "In layer '1', Linear(2): the shape of 'weight' " + WEIGHT,
        ),
        (nj.BatchNorm(), nj.ShapeError, WEIGHT),
        (nj.Conv1d(2, 1), nj.ShapeError, WEIGHT),
        (lambda x: x if x.shape[1] > 3 else -x, nj.TraceError, "The size n1 may differ from call to call, " + BRANCH),
        (lambda x: x if x.shape[1] == 3 else -x, nj.TraceError, BRANCH),
        (lambda x: x if x.shape[1:] != (3, 3) else -x, nj.TraceError, BRANCH),
        (lambda x: x if x.shape[1] % 2 else -x, nj.TraceError, BRANCH),
        (lambda x: x[:, : min(x.shape[1], 4)], nj.TraceError, BRANCH),
        (lambda x: x * int(x.shape[1] / 2), nj.TraceError, NUMBER),
        (lambda x: x / math.sqrt(x.shape[1]), nj.TraceError, NUMBER),
        (lambda x: sum(x[:, t] for t in range(x.shape[1])), nj.TraceError, NUMBER),
        (lambda x: x + np.zeros((x.shape[1], 3)), nj.TraceError, NUMBER),
        (lambda x: x + x[:, 1:], nj.ShapeError, "(batch, n1, 3) and (batch, n1 - 1, 3) do not broadcast"),
        (lambda x: x + np.ones((5, 3)), nj.ShapeError, "do not broadcast"),
        (lambda x: x[1:], nj.ShapeError, "skip the batch axis, as in x[:, 1:]"),
        (lambda x: x[:, :4] + x[:, -1:] * x[:, 4, None] + x, nj.ShapeError, "No sizes were found that suit this net"),
    ],
)
def test_in_forward(net, error, message):
    with pytest.raises(error, match=re.escape(message)):
        built(net)


def test_a_comparison_that_holds_for_every_length_is_a_bool():
    built(lambda x: x if x.shape[1] > 0 and x.shape[1] != 0 and x.shape == (-x).shape else None)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("two inputs", [(5, 3), (4, 3)], "needs n1 = n2, where n1 is axis 1 of input 0 and n2 is axis 1 of input 1"),
        ("two inputs", [(5, 3), (1, 3)], "cannot take (batch, 5, 3) and (batch, 1, 3)"),
        ("residual", (2, 4, 1), "needs n2 = 2*((n2 + 1) // 2), where n2 is axis 3 of the input, but 1 = 2 is false"),
        ("sound", (2, 4), "a window of 5 does not fit in sequences of length 4"),
        ("table", (10, 3), "needs n1 = min(n1, 9)"),
        ("last two", (1, 3), "linear in layer '2'"),
        ("mean", (0, 3), "A free axis cannot be empty"),
        ("mean", (2, 4), "must have the shape (rows, n1, 3), but it has (3, 2, 4)"),
    ],
)
def test_lengths_that_the_net_cannot_take(name, shape, message):
    model = built(*CASES[name][:2])
    with pytest.raises(nj.ShapeError, match=re.escape(message)):
        model.predict(batch(shape))
    with pytest.raises(nj.ShapeError, match=re.escape(message.partition("(batch")[0])):
        nj.function(lambda x: model(x), "reference")(batch(shape))


@pytest.mark.parametrize("net", [lambda x: x[:, 4], lambda x: x[:, -5], lambda x: x[:, [0, 4]]])
def test_an_index_past_a_free_axis(net):
    model = built(net)
    model.predict(floats(2, 5, 3))
    with pytest.raises(nj.ShapeError, match=r"cannot take \(batch, 4, 3\)"):
        model.predict(floats(2, 4, 3))


def test_more_positions_than_an_embedding_has():
    table = floats(6, 3)
    model = built(lambda x: x + nj.ops.embedding(nj.ops.broadcast_to(nj.ops.arange(x.shape[1]), x.shape[:2]), table))
    model.predict(floats(2, 6, 3))
    with pytest.raises(nj.ShapeError, match="needs 6 >= n1"):
        model.predict(floats(2, 7, 3))


def test_indices_into_a_free_axis_are_checked_at_each_length():
    model = built(lambda x, at: nj.ops.take(x.sum(0), at, 0), [(None, 3), ()], input_dtype=[None, "int64"])
    for _ in range(2):  # by the full check, and then by the quick one
        with pytest.raises(nj.DataError, match="an index must be from -4 to 3"):
            model.predict([floats(2, 4, 3), np.array([0, 4])])
        model.predict([floats(2, 4, 3), np.array([0, 3])])


@pytest.mark.parametrize(("loss", "length"), [("mse", 4), ("mse", 1), (lambda p, t: (p - t) ** 2, 4)])
def test_a_target_of_another_length(loss, length):
    model = built(nj.Linear(2), loss=loss)
    with pytest.raises(nj.ShapeError, match=r"rows of (shape )?\(5, 2\)"):
        model.fit([(floats(2, 3, 3), floats(2, 3, 2)), (floats(2, 5, 3), floats(2, length, 2))])
    assert model._state.steps == 0


@pytest.mark.parametrize("method", ["predictor", "accumulator"])
def test_native_handles_need_fixed_sizes(method):
    make = getattr(built(nj.Linear(2)), method)
    for shape in None, (None, 3):
        with pytest.raises(nj.ShapeError, match=re.escape("a length for each free axis of (n1, 3)")):
            make(input_shape=shape)
    with pytest.raises(nj.ShapeError, match="must fit the model's"):
        make(input_shape=(5, 4))


def size(*terms):
    return {"type": "size", "terms": list(terms)}


def doubling(levels):
    return size([1, "n1"], [1]) if not levels else size([1, *[["//", doubling(levels - 1), 7]] * 2])


@pytest.mark.parametrize(
    ("forged", "message"),
    [
        (size([1, "n7"]), "a size that no input gives"),
        (size([1, "<b>"]), "where a part of a size belongs"),
        (size([1.5, "n1"]), "where int belongs"),
        (size([1, *["n1"] * 300]), "symbols in a size"),
        (size([1, *[["max0", size([1, "n1"], [1, "n2"], [1, "batch"], [1])]] * 50]), "too large an expression"),
        (doubling(9), "too large an expression"),
        (size([2**62, ["max0", 2**62], ["max0", 2**62], "n1"]), "too large an expression"),
    ],
)
def test_a_file_holds_only_modest_sizes(forged, message):
    description, arrays, _ = saving.pack(built(lambda x: x / (x.shape[1] + 9))._snapshot())
    honest = json.dumps(size([1, "n1"], [9]), separators=(",", ":"))
    assert honest in description
    with pytest.raises(nj.FormatError, match=message):
        saving.unpack(description.replace(honest, json.dumps(forged)), arrays, {}, "The file")
