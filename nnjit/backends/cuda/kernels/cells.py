"""One unit's step of each kind of recurrent layer, and its gradient: the twins of `ops/cells.py`.

A step is `(gates, from_hidden, h, c) -> (h, c, kept)`. `gates` holds the unit's products with the input, and is left
holding its activated gates. A gradient is `(dh, dc, h, gates, kept, dinput, dhidden) -> (dh, dc)`, and fills the last
two with the cotangents of the products. A cell with no `c`, or that keeps nothing, passes on what it is given.
"""

from typing import Any

from nnjit.backends.cuda.kernels.scalar import exp, tanh
from nnjit.backends.cuda.threads import device_function
from nnjit.backends.device import Array


@device_function
def _sigmoid(x: Any, one: Any) -> Any:
    return one / (one + exp(-x))


@device_function
def _lstm(gates: Array, from_hidden: Array, h: Any, c: Any) -> tuple[Any, Any, Any]:
    one = gates.dtype.type(1)
    i, f = _sigmoid(gates[0] + from_hidden[0], one), _sigmoid(gates[1] + from_hidden[1], one)
    g, o = tanh(gates[2] + from_hidden[2]), _sigmoid(gates[3] + from_hidden[3], one)
    gates[0], gates[1], gates[2], gates[3] = i, f, g, o
    new_c = f * c + i * g
    return o * tanh(new_c), new_c, c


@device_function
def _lstm_gradient(dh: Any, dc: Any, h: Any, gates: Array, c: Any, dinput: Array, dhidden: Array) -> tuple[Any, Any]:
    one, i, f, g, o = gates.dtype.type(1), gates[0], gates[1], gates[2], gates[3]
    squashed = tanh(f * c + i * g)
    dc += dh * o * (one - squashed * squashed)
    dhidden[0], dhidden[1] = dc * g * i * (one - i), dc * c * f * (one - f)
    dhidden[2], dhidden[3] = dc * i * (one - g * g), dh * squashed * o * (one - o)
    return gates.dtype.type(0), dc * f


@device_function
def _gru(gates: Array, from_hidden: Array, h: Any, c: Any) -> tuple[Any, Any, Any]:
    one = gates.dtype.type(1)
    r, z = _sigmoid(gates[0] + from_hidden[0], one), _sigmoid(gates[1] + from_hidden[1], one)
    n = tanh(gates[2] + r * from_hidden[2])
    gates[0], gates[1], gates[2] = r, z, n
    return n + z * (h - n), c, from_hidden[2]


@device_function
def _gru_gradient(
    dh: Any, dc: Any, h: Any, gates: Array, hidden_n: Any, dinput: Array, dhidden: Array
) -> tuple[Any, Any]:
    one, r, z, n = gates.dtype.type(1), gates[0], gates[1], gates[2]
    dn = dh * (one - z) * (one - n * n)
    dr, dz = dn * hidden_n * r * (one - r), dh * (h - n) * z * (one - z)
    dinput[0], dinput[1], dinput[2] = dr, dz, dn
    dhidden[0], dhidden[1], dhidden[2] = dr, dz, dn * r
    return dh * z, dc


@device_function
def _tanh(gates: Array, from_hidden: Array, h: Any, c: Any) -> tuple[Any, Any, Any]:
    y = gates[0] = tanh(gates[0] + from_hidden[0])
    return y, c, c


@device_function
def _tanh_gradient(dh: Any, dc: Any, h: Any, gates: Array, kept: Any, dinput: Array, dhidden: Array) -> tuple[Any, Any]:
    dhidden[0] = dh * (gates.dtype.type(1) - gates[0] * gates[0])
    return gates.dtype.type(0), dc


@device_function
def _relu(gates: Array, from_hidden: Array, h: Any, c: Any) -> tuple[Any, Any, Any]:
    zero, total = gates.dtype.type(0), gates[0] + from_hidden[0]
    y = gates[0] = zero if total < zero else total
    return y, c, c


@device_function
def _relu_gradient(dh: Any, dc: Any, h: Any, gates: Array, kept: Any, dinput: Array, dhidden: Array) -> tuple[Any, Any]:
    zero = gates.dtype.type(0)
    dhidden[0] = dh if gates[0] > zero else zero
    return zero, dc


STEPS = {"lstm": _lstm, "gru": _gru, "tanh": _tanh, "relu": _relu}
GRADIENTS = {"lstm": _lstm_gradient, "gru": _gru_gradient, "tanh": _tanh_gradient, "relu": _relu_gradient}
