"""The element-wise part of a recurrent step, and of its gradient, for one sequence. `ops/cells.py` has the maths.

Every array is a vector, with gates side by side. A forward function takes
    (gates, from_hidden, h, c, kept)
where `gates` holds the input's product and is left with the activated gates, and the state is updated in place.
A backward function takes
    (dh, dc, dy, h, gates, kept, dinput, dhidden)
and turns the cotangents of the new state into those of the old one, but for what reaches it through `dhidden`.
A cell leaves alone those arrays that it has no use for. Where both products have the same cotangent,
`dinput` and `dhidden` are one array.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import select
from nnjit.backends.cpu.maths import library
from nnjit.backends.cpu.simd import filled, lanes_of, load, store
from nnjit.ops.cells import CellName
from nnjit.scalar.primitives import negligible

Vector: TypeAlias = np.ndarray
Passes: TypeAlias = tuple[Callable[..., None], Callable[..., None]]


class _Maths:
    """The helpers that depend on the dtype."""

    def __init__(self, dtype: np.dtype) -> None:
        exp, tanh, one, least = library(dtype)["exp"], library(dtype)["tanh"], dtype.type(1), negligible(dtype)

        @njit
        def apply_sigmoid(x: Vector) -> None:
            for j in range(len(x)):
                x[j] = one / (one + exp(-x[j]))

        @njit
        def apply_tanh(x: Vector) -> None:
            for j in range(len(x)):
                x[j] = tanh(x[j])

        @njit
        def store_flushed(array: Vector, index: int, count: int, x: Any) -> None:
            """A gradient that fades over many steps would reach the subnormals, where arithmetic is very slow."""
            is_negligible = (filled(array, least) > x) & (x > filled(array, -least))
            store(array, index, count, select(is_negligible, filled(array, 0), x))

        self.apply_sigmoid, self.apply_tanh, self.store_flushed = apply_sigmoid, apply_tanh, store_flushed


@njit
def copy(source: Vector, target: Vector, count: int) -> None:
    for j in range(0, count, lanes_of(source)):
        store(target, j, count - j, load(source, j, count - j))


@njit
def add(source: Vector, target: Vector, count: int) -> None:
    """target[:count] += source[:count]"""
    for j in range(0, count, lanes_of(source)):
        store(target, j, count - j, load(target, j, count - j) + load(source, j, count - j))


def _lstm(maths: _Maths) -> Passes:
    apply_sigmoid, apply_tanh, store_flushed = maths.apply_sigmoid, maths.apply_tanh, maths.store_flushed

    @njit
    def forward(gates: Vector, from_hidden: Vector, h: Vector, c: Vector, old_c: Vector) -> None:
        size = len(h)
        add(from_hidden, gates, 4 * size)
        apply_sigmoid(gates[: 2 * size])
        apply_tanh(gates[2 * size : 3 * size])
        apply_sigmoid(gates[3 * size :])
        for j in range(0, size, lanes_of(h)):
            n = size - j
            i, f, g = load(gates, j, n), load(gates, size + j, n), load(gates, 2 * size + j, n)
            old = load(c, j, n)
            new = f * old + i * g
            store(old_c, j, n, old), store(c, j, n, new), store(h, j, n, new)
        apply_tanh(h)
        for j in range(0, size, lanes_of(h)):
            store(h, j, size - j, load(gates, 3 * size + j, size - j) * load(h, j, size - j))

    @njit
    def backward(
        dh: Vector, dc: Vector, dy: Vector, h: Vector, gates: Vector, c: Vector, dgates: Vector, dhidden: Vector
    ) -> None:
        size, one = len(h), filled(h, 1)
        for j in range(0, size, lanes_of(h)):  # tanh of the new cell state waits where the first gate's cotangent goes
            n = size - j
            i, f, g = load(gates, j, n), load(gates, size + j, n), load(gates, 2 * size + j, n)
            store(dgates, j, n, f * load(c, j, n) + i * g)
        apply_tanh(dgates[:size])
        for j in range(0, size, lanes_of(h)):
            n = size - j
            i, f = load(gates, j, n), load(gates, size + j, n)
            g, o = load(gates, 2 * size + j, n), load(gates, 3 * size + j, n)
            squashed, dnew_h = load(dgates, j, n), load(dh, j, n) + load(dy, j, n)
            dnew_c = load(dc, j, n) + dnew_h * o * (one - squashed * squashed)
            store_flushed(dgates, j, n, dnew_c * g * i * (one - i))
            store_flushed(dgates, size + j, n, dnew_c * load(c, j, n) * f * (one - f))
            store_flushed(dgates, 2 * size + j, n, dnew_c * i * (one - g * g))
            store_flushed(dgates, 3 * size + j, n, dnew_h * squashed * o * (one - o))
            store_flushed(dc, j, n, dnew_c * f)
            store(dh, j, n, filled(h, 0))

    return forward, backward


def _gru(maths: _Maths) -> Passes:
    apply_sigmoid, apply_tanh, store_flushed = maths.apply_sigmoid, maths.apply_tanh, maths.store_flushed

    @njit
    def forward(gates: Vector, from_hidden: Vector, h: Vector, c: Vector, hidden_n: Vector) -> None:
        size = len(h)
        add(from_hidden, gates, 2 * size)
        apply_sigmoid(gates[: 2 * size])
        for j in range(0, size, lanes_of(h)):
            n = size - j
            term = load(from_hidden, 2 * size + j, n)
            store(hidden_n, j, n, term)
            store(gates, 2 * size + j, n, load(gates, 2 * size + j, n) + load(gates, j, n) * term)
        apply_tanh(gates[2 * size :])
        for j in range(0, size, lanes_of(h)):
            n = size - j
            z, candidate = load(gates, size + j, n), load(gates, 2 * size + j, n)
            store(h, j, n, candidate + z * (load(h, j, n) - candidate))

    @njit
    def backward(
        dh: Vector, dc: Vector, dy: Vector, h: Vector, gates: Vector, hidden_n: Vector, dinput: Vector, dhidden: Vector
    ) -> None:
        size, one = len(h), filled(h, 1)
        for j in range(0, size, lanes_of(h)):
            n = size - j
            r, z, candidate = load(gates, j, n), load(gates, size + j, n), load(gates, 2 * size + j, n)
            dnew = load(dh, j, n) + load(dy, j, n)
            dcandidate = dnew * (one - z) * (one - candidate * candidate)
            dr = dcandidate * load(hidden_n, j, n) * r * (one - r)
            dz = dnew * (load(h, j, n) - candidate) * z * (one - z)
            store_flushed(dinput, j, n, dr), store_flushed(dhidden, j, n, dr)
            store_flushed(dinput, size + j, n, dz), store_flushed(dhidden, size + j, n, dz)
            store_flushed(dinput, 2 * size + j, n, dcandidate), store_flushed(dhidden, 2 * size + j, n, dcandidate * r)
            store_flushed(dh, j, n, dnew * z)

    return forward, backward


def _elman(maths: _Maths, is_relu: bool) -> Passes:
    activate, store_flushed = _apply_relu if is_relu else maths.apply_tanh, maths.store_flushed

    @njit
    def forward(y: Vector, from_hidden: Vector, h: Vector, c: Vector, kept: Vector) -> None:
        add(from_hidden, y, len(h))
        activate(y)
        copy(y, h, len(h))

    @njit
    def backward(
        dh: Vector, dc: Vector, dy: Vector, h: Vector, y: Vector, kept: Vector, dx: Vector, dhidden: Vector
    ) -> None:
        zero, one = filled(h, 0), filled(h, 1)
        for j in range(0, len(h), lanes_of(h)):
            n = len(h) - j
            new, dnew = load(y, j, n), load(dh, j, n) + load(dy, j, n)
            store_flushed(dx, j, n, select(new > zero, dnew, zero) if is_relu else dnew * (one - new * new))
            store(dh, j, n, zero)

    return forward, backward


@njit
def _apply_relu(x: Vector) -> None:
    for j in range(len(x)):
        x[j] = select(x[j] < 0, x.dtype.type(0), x[j])


@functools.cache
def cell_passes(name: CellName, dtype: np.dtype) -> Passes:
    """The forward and the backward function of a cell."""
    maths = _Maths(dtype)
    return _lstm(maths) if name == "lstm" else _gru(maths) if name == "gru" else _elman(maths, name == "relu")
