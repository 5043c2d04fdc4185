"""Bad input is refused while tracing, with a message that says what was expected and what came."""

import contextlib
import dataclasses
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnjit import DataError, ShapeError, TraceError, ops
from nnjit.graph import BATCH, Spec, placeholder
from nnjit.ops import conv, dense, index, matrix_product, norm, pool, random, reduce, slices
from nnjit.testing import cases
from nnjit.testing.table import ROWS


def ones(*shape):
    return np.ones(shape, np.float32)


def traced(*shape, dtype=np.float32):
    return placeholder(Spec(shape, dtype))


ROWS_OF_3, SEQUENCES = traced(BATCH, 3), traced(BATCH, 2, 5)

MISTAKES = [
    (lambda: ops.batch_norm(ROWS_OF_3, ones(4), ones(3)), ShapeError, "a mean of shape (3,), but got (4,)"),
    (lambda: ops.batch_norm(traced(BATCH), ones(1), ones(1)), ShapeError, "(batch, channels, ...), but got (batch,)"),
    (lambda: ops.batch_norm(ROWS_OF_3, ones(3), np.ones(3)), ShapeError, "all float32 or all float64"),
    (lambda: ops.batch_norm(ROWS_OF_3, ones(3), ones(3), eps=-1), DataError, "`eps` must be a finite number of at"),
    (lambda: ops.layer_norm(SEQUENCES, ones(2)), ShapeError, "a weight of shape (5,), but got (2,)"),
    (lambda: ops.layer_norm(traced(BATCH)), ShapeError, "(..., features), but got (batch,)"),
    (lambda: ops.dropout(ROWS_OF_3, 1.5, seed=0), DataError, "`p` must be a finite number from 0 to 1, but got 1.5"),
    (lambda: ops.dropout(ROWS_OF_3, np.nan, seed=0), DataError, "from 0 to 1, but got nan"),
    (lambda: ops.dropout(ROWS_OF_3, 0.5, seed="1"), DataError, "`seed` must be one integer"),
    (lambda: ops.random_normal(3, seed=0.5), DataError, "`seed` must be one integer that fits in int64, but got 0.5"),
    (lambda: ops.random_normal(3, seed=traced(2, dtype=int)), DataError, "`seed` must be one integer"),
    (lambda: ops.random_normal(3, std=-1, seed=0), DataError, "`std` must be a finite number of at least 0"),
    (lambda: ops.random_uniform(3, 1, 1, seed=0), DataError, "`low` must be below `high`"),
    (lambda: ops.random_uniform((2, -1), seed=0), ShapeError, "`shape` must be an integer of at least 0, but got -1"),
    (lambda: ops.random_uniform(3, seed=0, dtype=int), DataError, "`dtype` must be one of float32, float64"),
    (lambda: ops.conv1d(ROWS_OF_3, ones(1, 3, 2)), ShapeError, "(batch, channels, length), but got (batch, 3)"),
    (lambda: ops.conv1d(SEQUENCES, ones(4, 2)), ShapeError, "(out, in / groups, size), but got (4, 2)"),
    (
        lambda: ops.conv1d(SEQUENCES, ones(4, 3, 2)),
        ShapeError,
        "(batch, 2, 5) a weight of shape (4, 2, 2), but got (4, 3",
    ),
    (lambda: ops.conv1d(SEQUENCES, ones(4, 2, 2), stride=(1, 2)), ShapeError, "`stride` must be an integer"),
    (lambda: ops.conv1d(SEQUENCES, ones(4, 2, 6)), ShapeError, "window of 6 does not fit in sequences of length 5"),
    (lambda: ops.max_pool1d(SEQUENCES, 6), ShapeError, "window of 6 does not fit in sequences of length 5"),
    (lambda: ops.avg_pool2d(SEQUENCES, 2), ShapeError, "(batch, channels, height, width), but got (batch, 2, 5)"),
    (lambda: ops.avg_pool2d(ones(1, 1, 4, 4), 2, padding=2), ShapeError, "more than half of the window (2, 2)"),
    (lambda: ops.embedding([[0, 1], [4, 9]], ones(4, 2)), DataError, "holds 4 at [1, 0], but for a length of 4"),
    (
        lambda: ops.embedding(-1, traced(4, 2)),
        DataError,
        "holds -1, but for a length of 4 an index must be from 0 to 3",
    ),
    (lambda: ops.embedding([0.5], ones(4, 2)), DataError, "must hold integers, but its dtype is float64"),
    (lambda: ops.embedding(ROWS_OF_3, ones(4, 2)), ShapeError, "expected integer indices, but got float32[batch, 3]"),
    (lambda: ops.embedding([0], ones(4)), ShapeError, "(count, dim), but got (4,)"),
    (lambda: ops.take(ROWS_OF_3, [-4], 1), DataError, "an index must be from -3 to 2"),
    (lambda: ops.take(ROWS_OF_3, [0], 2), ShapeError, "axis 2 is out of range for an array of 2 dimensions"),
    (lambda: ops.take_along_axis(ROWS_OF_3, [0], 1), ShapeError, "the axes of (batch, 3), but got (1,)"),
    (lambda: ROWS_OF_3[:, 3], DataError, "holds 3, but for a length of 3"),
    (lambda: ROWS_OF_3[:, 0, 0], ShapeError, "takes at most 2 indices, but got 3"),
    (lambda: ROWS_OF_3[..., 0, ...], ShapeError, "only one ellipsis"),
    (lambda: ROWS_OF_3[:, ::0], ShapeError, "a step that is not zero"),
    (lambda: ROWS_OF_3[:, :1.5], ShapeError, "integer bounds"),
    (lambda: ROWS_OF_3[:, traced(dtype=int) :], TraceError, "index with `start + nnjit.ops.arange(count)`"),
    (lambda: ROWS_OF_3[ROWS_OF_3 > 0], TraceError, "use `nnjit.ops.where`"),
    (lambda: ROWS_OF_3[:, [True, False]], ShapeError, "as long as its axis, 3, but its shape is (2,)"),
    (lambda: SEQUENCES[:, [0, 1], [0, 1, 2]], ShapeError, "(2,) and (3,) do not broadcast"),
    (lambda: list(ROWS_OF_3), TraceError, "no first axis of a known length"),
    (lambda: ROWS_OF_3 @ ones(4, 2), ShapeError, "(..., k, n), but got (batch, 3) and (4, 2)"),
    (lambda: ROWS_OF_3 @ 2, ShapeError, "but got (batch, 3) and ()"),
    (lambda: SEQUENCES @ ones(3, 5, 2), ShapeError, "(batch,) and (3,) do not broadcast"),
    (lambda: ops.concatenate([]), ShapeError, "at least one array"),
    (lambda: ops.concatenate([ROWS_OF_3, SEQUENCES], 1), ShapeError, "differ only along axis 1"),
    (lambda: ops.stack([ones(2), ones(3)]), ShapeError, "one shape, but got [(2,), (3,)]"),
    (lambda: ops.broadcast_to(ROWS_OF_3, (4, 3)), ShapeError, "Cannot broadcast (batch, 3) to (4, 3)"),
    (lambda: ROWS_OF_3.squeeze(0), ShapeError, "only axes of length 1"),
    (lambda: ops.moveaxis(SEQUENCES, (0, 1), 2), ShapeError, "a destination for each"),
    (lambda: SEQUENCES.var((1, -2)), ShapeError, "names an axis twice"),
    (lambda: ops.max(ones(2, 0), 1), ShapeError, "nothing to reduce in shape (2, 0)"),
    (lambda: ROWS_OF_3.astype("int32"), DataError, "one of bool, int64, float32, float64, but got 'int32'"),
    (lambda: np.median(ROWS_OF_3), TraceError, "numpy.median cannot be traced"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_message(mistake, error, message):
    with pytest.raises(error, match=re.escape(message)):
        mistake()


MODULES = {module.__name__ for module in (conv, dense, index, norm, pool, matrix_product, random, reduce, slices)}
MODULES |= {"nnjit.ops.ragged", "nnjit.ops.recurrent"}
MODULES |= {"nnjit.ops.layer_norm", "nnjit.ops.softmax"}  # their functions hide them in `nnjit.ops`
MODULES |= {"nnjit.ops.cumulative", "nnjit.ops.softmax_cross_entropy", "nnjit.ops.sorting"}


@pytest.mark.parametrize("op_type", [op for op in ROWS if op.__module__ in MODULES], ids=lambda op: op.__name__)
@given(data=st.data())
def test_what_infer_accepts_the_reference_computes(op_type, data):
    """A file may hold any op on any inputs. So spoil one thing in a good case: if it is accepted, it must work."""
    op, arrays = data.draw(cases(ROWS[op_type], np.float64, few=True))
    position = data.draw(st.integers(0, len(arrays) - 1))
    x = arrays[position]
    longer = [np.repeat(x, 2, axis) for axis in range(x.ndim)]
    variants = [(op, each) for each in (x[None], np.asarray(x.ravel()[:1].sum()), *longer)]
    for name, setting in vars(op).items():
        if type(setting) is int:
            variants += [(dataclasses.replace(op, **{name: number}), x) for number in (-2, 0, 7)]
    for spoilt_op, spoilt_array in variants:
        inputs = [*arrays[:position], spoilt_array, *arrays[position + 1 :]]
        with contextlib.suppress(ShapeError), np.errstate(all="ignore"):
            specs = spoilt_op.infer(*(Spec(array.shape, array.dtype) for array in inputs))
            results = spoilt_op.reference(*inputs)
            pairs = [(specs, results)] if isinstance(specs, Spec) else zip(specs, results, strict=True)
            assert all(spec.shape == np.shape(result) for spec, result in pairs)
