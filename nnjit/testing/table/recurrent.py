"""Cases for recurrent layers, and for products over ragged batches."""

import numpy as np

from nnjit.ops.cells import CELLS
from nnjit.ops.ragged import RaggedInputGradient, RaggedWeightGradient
from nnjit.ops.recurrent import Recurrent, RecurrentGradient
from nnjit.testing.maker import Case, Maker
from nnjit.testing.table.rows import for_sums_of, row


def _lengths(make: Maker, batch: int, steps: int) -> np.ndarray:
    """Lengths in no order, some of them 0 and some out of range."""
    return make.random.integers(-1, steps + 2, batch)


@row(Recurrent)
def _recurrent(make: Maker) -> Case:
    name = make.choice(*CELLS)
    batch, steps, features = make.size(19), make.size(5), make.size(20)
    hidden = make.choice(make.size(20), make.size(70), make.size(64, least=1 if make.few else 64))
    width = CELLS[name].gates * hidden
    weights = [for_sums_of(depth, make.floats(width, depth)) for depth in (features, hidden)]
    state = [make.floats(make.choice(batch, 1), hidden) for _ in range(CELLS[name].states)]
    arrays = [make.floats(batch, steps, features), *weights, make.floats(width), make.floats(width), *state]
    lengths = make.choice([], [_lengths(make, batch, steps)])
    return Case(Recurrent(name, reverse=make.choice(False, True)), arrays + lengths)


@row(RecurrentGradient)
def _(make: Maker) -> Case:
    op, arrays = _recurrent(make)
    assert isinstance(op, Recurrent)
    inputs, outputs = op.split(arrays), op.reference(*arrays)
    cotangents = [make.floats(*each.shape) for each in outputs[: -op.residual_count]]
    residuals = [each.astype(make.dtype) for each in outputs[-op.residual_count :]]
    lengths = [] if inputs.lengths is None else [inputs.lengths]
    return Case(RecurrentGradient(op.cell, op.reverse), [inputs.weight_hh, *cotangents, *residuals, *lengths])


@row(RaggedInputGradient)
def _(make: Maker) -> Case:
    batch, steps, inputs, outputs = make.size(9), make.size(12), make.size(70), make.size(90)
    weight = for_sums_of(outputs, make.floats(outputs, inputs))
    return Case(RaggedInputGradient(), [make.floats(batch, steps, outputs), weight, _lengths(make, batch, steps)])


@row(RaggedWeightGradient)
def _(make: Maker) -> Case:
    batch, steps, inputs, outputs = make.size(20), make.size(40), make.size(30), make.size(70)
    x = for_sums_of(batch * steps, make.floats(batch, steps, inputs))
    return Case(RaggedWeightGradient(), [make.floats(batch, steps, outputs), x, _lengths(make, batch, steps)])
