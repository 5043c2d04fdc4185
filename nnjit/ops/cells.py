"""One step of each kind of recurrent layer, and its gradient, for NumPy's arrays and for traced values alike.

A step gets `from_input = x @ weight_ih.T + bias_ih` and `from_hidden = h @ weight_hh.T + bias_hh`, which hold the
gates side by side in PyTorch's order. Its gradient reads the step's *residuals*: the hidden state before it, the
activated gates, and whatever else the cell keeps.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from nnjit.graph import Value
from nnjit.ops.activation import relu, sigmoid
from nnjit.ops.dispatch import Array

Arrays: TypeAlias = Sequence[Array]
CellName: TypeAlias = Literal["lstm", "gru", "tanh", "relu"]


class Cell(NamedTuple):
    """A kind of recurrent layer.

    Attributes:
        step: `(from_input, from_hidden, *state)` -> the new state, and the residuals.
        gradient: `(cotangents of the new state, *residuals)` -> the cotangents of `from_input` and, if they differ,
            of `from_hidden`; and those of the old state, but for what reaches it through `from_hidden`.
        gates: how many times the hidden size the two products are wide.
        states: how many arrays the state is. The first is the hidden state, which is also the output.
        keeps: how many residuals follow the gates.
        products: 1 if the cell uses only the sum of the two products, so that they have one cotangent, and else 2.
    """

    step: Callable[..., tuple[Arrays, Arrays]]
    gradient: Callable[..., tuple[Arrays, Arrays]]
    gates: int = 1
    states: int = 1
    keeps: int = 0
    products: int = 1


def _lstm(from_input: Array, from_hidden: Array, h: Array, c: Array) -> tuple[Arrays, Arrays]:
    i, f, g, o = _split(from_input + from_hidden, 4)
    i, f, g, o = _sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)
    new_c = f * c + i * g
    return [o * np.tanh(new_c), new_c], [h, _joined(i, f, g, o), c]


def _lstm_gradient(cotangents: Arrays, h: Array, gates: Array, c: Array) -> tuple[Arrays, Arrays]:
    (dh, dc), (i, f, g, o) = cotangents, _split(gates, 4)
    squashed = np.tanh(f * c + i * g)
    dc = dc + dh * o * (1 - squashed * squashed)
    dgates = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o)
    return [_joined(*dgates)], [0, dc * f]


def _gru(from_input: Array, from_hidden: Array, h: Array) -> tuple[Arrays, Arrays]:
    (input_r, input_z, input_n), (hidden_r, hidden_z, hidden_n) = _split(from_input, 3), _split(from_hidden, 3)
    r, z = _sigmoid(input_r + hidden_r), _sigmoid(input_z + hidden_z)
    n = np.tanh(input_n + r * hidden_n)
    return [n + z * (h - n)], [h, _joined(r, z, n), hidden_n]


def _gru_gradient(cotangents: Arrays, h: Array, gates: Array, hidden_n: Array) -> tuple[Arrays, Arrays]:
    [dh], (r, z, n) = cotangents, _split(gates, 3)
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * hidden_n * r * (1 - r), dh * (h - n) * z * (1 - z)
    return [_joined(dr, dz, dn), _joined(dr, dz, dn * r)], [dh * z]


def _elman(activation: Callable[[Array], Array], chain: Callable[[Array, Array], Array]) -> Cell:
    """`chain(dy, y)` is the cotangent of the activation's input, where `y` is its output."""

    def step(from_input: Array, from_hidden: Array, h: Array) -> tuple[Arrays, Arrays]:
        y = activation(from_input + from_hidden)
        return [y], [h, y]

    return Cell(step, lambda cotangents, h, y: ([chain(cotangents[0], y)], [0]))


def _split(gates: Array, count: int) -> list[Array]:
    width = gates.shape[1] // count
    return [gates[:, n * width : (n + 1) * width] for n in range(count)]


def _joined(*gates: Array) -> Array:
    return np.concatenate(gates, 1)


def _sigmoid(x: Array) -> Array:
    return sigmoid(x) if isinstance(x, Value) else 1 / (1 + np.exp(-x))


def _relu(x: Array) -> Array:
    return relu(x) if isinstance(x, Value) else np.maximum(x, 0)


CELLS: dict[CellName, Cell] = {
    "lstm": Cell(_lstm, _lstm_gradient, gates=4, states=2, keeps=1),
    "gru": Cell(_gru, _gru_gradient, gates=3, keeps=1, products=2),
    "tanh": _elman(np.tanh, lambda dy, y: dy * (1 - y * y)),
    "relu": _elman(_relu, lambda dy, y: np.where(y > 0, dy, 0)),
}
