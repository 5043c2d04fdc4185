"""Cases for normalisation."""

from typing import Any

from nnjit.ops import norm
from nnjit.ops.group_norm import GroupNorm, GroupNormGradients
from nnjit.ops.layer_norm import LayerNorm, LayerNormInputGradient
from nnjit.testing.maker import Case, Maker
from nnjit.testing.table.rows import row


def _channels(make: Maker) -> tuple[Any, ...]:
    """Two arrays of one shape; then for each channel a center, an offset, a variance and three more numbers."""
    shape = make.choice((make.size(300), make.size(40)), (make.size(5), make.size(40), *make.shape(5)))
    center, offset, variance, *rest = make.floats(6, shape[1])
    return make.floats(*shape), make.floats(*shape), [center / 4, offset / 4, 0.5 + variance**2, *rest]


@row(norm.Spread)
def _(make: Maker) -> Case:
    _, x, (center, *_) = _channels(make)
    return Case(norm.Spread(), [x, center])


@row(norm.Moments)
def _(make: Maker) -> Case:
    _, x, _ = _channels(make)
    return Case(norm.Moments(), [x])


@row(norm.BatchNorm)
def _(make: Maker) -> Case:
    _, x, vectors = _channels(make)
    return Case(norm.BatchNorm(make.choice(1e-5, 0.0, 0.3)), [x, *vectors[:5]])


@row(norm.BatchNormWeightGradients)
def _(make: Maker) -> Case:
    noise, x, vectors = _channels(make)
    cotangent = 1 + x + noise  # errors count against the largest result, and a lone channel's sums could cancel
    return Case(norm.BatchNormWeightGradients(make.choice(1e-5, 0.3)), [cotangent, x, *vectors[:3]])


@row(norm.BatchNormInputGradient)
def _(make: Maker) -> Case:
    cotangent, x, vectors = _channels(make)
    return Case(norm.BatchNormInputGradient(make.choice(1e-5, 0.3)), [cotangent, x, *vectors])


def _features(make: Maker) -> tuple[Any, ...]:
    """Two arrays of one shape, and two vectors as long as their rows."""
    shape = make.choice((make.size(40), make.size(600)), (*make.shape(5), make.size(70)))
    return make.floats(*shape), make.floats(*shape), *make.floats(2, shape[-1])


@row(LayerNorm)
def _(make: Maker) -> Case:
    return Case(LayerNorm(make.choice(1e-5, 0.3)), list(_features(make)[1:]))


def _gradient_eps(make: Maker, count: int) -> float:
    """With a small eps, the gradient of two or three numbers that share a mean is a small difference of large terms."""
    return make.choice(0.01, 0.3) if count > 3 else 0.3


@row(LayerNormInputGradient)
def _(make: Maker) -> Case:
    cotangent, x, weight, _ = _features(make)
    return Case(LayerNormInputGradient(_gradient_eps(make, len(weight))), [cotangent, x, weight])


def _groups(make: Maker) -> tuple[Any, ...]:
    """A number of groups; two arrays of one shape, and two vectors with an element for each channel."""
    groups = make.size(4)
    shape = make.size(5), groups * make.size(12), *make.choice((make.size(9), make.size(9)), (), (make.size(70),))
    return groups, make.floats(*shape), make.floats(*shape), *make.floats(2, shape[1])


@row(GroupNorm)
def _(make: Maker) -> Case:
    groups, _, *arrays = _groups(make)
    return Case(GroupNorm(groups, make.choice(1e-5, 0.3)), arrays)


@row(GroupNormGradients)
def _(make: Maker) -> Case:
    groups, noise, x, weight, _ = _groups(make)
    cotangent = 1 + x + noise  # as for batch norm, so that a lone channel's sums do not cancel
    return Case(GroupNormGradients(groups, _gradient_eps(make, x[0].size // groups)), [cotangent, x, weight])
