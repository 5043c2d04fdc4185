"""Cases for writing by indices."""

from collections.abc import Callable

import numpy as np

from nnjit.ops.scatter import Scatter, Scattering, ScatterInPlace
from nnjit.testing.maker import Case, Maker
from nnjit.testing.table.rows import row


def _scattering(make: Maker, op_type: Callable[..., Scattering]) -> Case:
    """Indices repeat, and some are out of range."""
    shape = make.choice(make.shape(6), (make.size(60), make.size(20), make.size(40)))
    axes = tuple(axis for axis in range(len(shape)) if make.choice(True, False))
    op = op_type(axes, adds=make.choice(False, True), wraps=make.choice(False, True))
    indices = make.random.integers(
        -op.length(shape) - 1, op.length(shape) + 1, make.choice(make.shape(3), make.size(30, least=0))
    )
    x, slices = make.floats(*shape), make.floats(*indices.shape, *op.slice_shape(shape))
    kind = make.choice(make.dtype, make.dtype, np.int64, np.int64 if op.adds else bool)
    if kind is not make.dtype:
        x, slices = (np.asarray(2 * each).astype(np.int64).astype(kind) for each in (x, slices))
    return Case(op, [x, np.asarray(indices), slices])


@row(Scatter)
def _(make: Maker) -> Case:
    return _scattering(make, Scatter)


@row(ScatterInPlace)
def _(make: Maker) -> Case:
    return _scattering(make, ScatterInPlace)
