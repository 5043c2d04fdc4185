"""Checks that the shape rules of several ops share."""

import numbers
from collections.abc import Sequence

import numpy as np

from nnjit.errors import ShapeError
from nnjit.graph import Spec
from nnjit.graph.conditions import same_shape

Axes = int | Sequence[int] | None


def require_floats(*specs: Spec) -> None:
    dtypes = [spec.dtype for spec in specs]
    if dtypes[0].kind != "f" or len(set(dtypes)) > 1:
        raise ShapeError(f"expected all float32 or all float64, but got {', '.join(map(str, dtypes))}")


def require_numbers(spec: Spec) -> None:
    if spec.dtype not in (np.int64, np.float32, np.float64):
        raise ShapeError(f"expected int64, float32 or float64, but got {spec.dtype}")


def require_shape(name: str, spec: Spec, expected: tuple[int, ...]) -> None:
    if not same_shape(spec.shape, expected):
        raise ShapeError(f"expected {name} of shape {expected}, but got {spec.shape}")


def require_gradient(cotangent: Spec, output: Spec) -> None:
    if cotangent != output:
        raise ShapeError(f"expected the gradient of {output}, but got {cotangent}")


def require_axes(spec: Spec, *axes: int) -> None:
    """Check that `axes` are axes of `spec`, counted from the front and in ascending order."""
    if list(axes) != sorted(set(axes) & set(range(spec.ndim))):
        raise ShapeError(f"expected ascending axes of shape {spec.shape}, but got {axes}")


def normal_axis(axis: int, ndim: int) -> int:
    if not isinstance(axis, numbers.Integral) or not -ndim <= axis < ndim:
        raise ShapeError(f"axis {axis!r} is out of range for an array of {ndim} dimensions")
    return int(axis) % ndim


def listed_axes(function: str, axis: Axes, ndim: int) -> list[int]:
    """`axis` as a list of non-negative axes, in the order given. None means all."""
    given = range(ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = [normal_axis(each, ndim) for each in given]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{function}: {axis!r} names an axis twice.")
    return axes
