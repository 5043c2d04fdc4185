"""What makes a traced value pass for an array: its methods, and NumPy's own functions when they are given one."""

from collections.abc import Callable
from typing import Any

from nnjit.graph import Value
from nnjit.graph.operators import ARRAY_FUNCTIONS, ARRAY_METHODS
from nnjit.ops.creation import astype, broadcast_to, ones_like, zeros_like
from nnjit.ops.cumulative import cumsum
from nnjit.ops.einsum import einsum
from nnjit.ops.index import take
from nnjit.ops.matrix_product import matmul
from nnjit.ops.rearranging import flip, pad, repeat, roll, split, tile
from nnjit.ops.reduce import argmax, argmin, max, mean, min, sum
from nnjit.ops.shape import expand_dims, moveaxis, reshape, squeeze, swapaxes, transpose
from nnjit.ops.slices import concatenate, stack
from nnjit.ops.sorting import argsort, sort
from nnjit.ops.statistics import all, any, std, var
from nnjit.ops.subscript import getitem, take_along_axis
from nnjit.ops.triangles import tril, triu


def ravel(x: Value) -> Value:
    return reshape(x, -1)


def _spread(function: Callable[..., Value]) -> Callable[..., Value]:
    """A method that takes a sequence either whole or as separate arguments."""

    def method(x: Value, *items: Any) -> Value:
        is_whole = not items or (len(items) == 1 and (items[0] is None or isinstance(items[0], tuple | list)))
        return function(x, *items) if is_whole else function(x, items)

    return method


METHODS_TOO = (
    *(all, any, argmax, argmin, argsort, astype, cumsum, max, mean, min, ravel, repeat, squeeze, std, sum, swapaxes),
    *(take, var),
)
FUNCTIONS_ONLY = (  # NumPy's method `sort` works in place, which a traced value cannot
    *(broadcast_to, concatenate, einsum, expand_dims, flip, getitem, matmul, moveaxis, ones_like, pad, reshape, roll),
    *(sort, split, stack, take_along_axis, tile, transpose, tril, triu, zeros_like),
)

ARRAY_FUNCTIONS.update({function.__name__: function for function in (*METHODS_TOO, *FUNCTIONS_ONLY)})
ARRAY_FUNCTIONS.update(amax=max, amin=min, shape=lambda x: x.shape, ndim=lambda x: x.ndim, size=lambda x: x.size)

ARRAY_METHODS.update(
    {function.__name__: function for function in METHODS_TOO},
    clip=lambda x, *bounds, **named: ARRAY_FUNCTIONS["clip"](x, *bounds, **named),
    copy=lambda x: astype(x, x.dtype),
    round=lambda x, decimals=0: ARRAY_FUNCTIONS["round"](x, decimals),
    reshape=_spread(reshape),
    transpose=_spread(transpose),
    size=property(lambda x: x.spec.size),
    T=property(transpose),
    mT=property(lambda x: swapaxes(x, -1, -2)),
)
