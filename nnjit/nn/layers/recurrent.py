"""Recurrent layers over batches of sequences."""

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal

import numpy as np

from nnjit import ops
from nnjit.errors import DataError, ShapeError, TraceError
from nnjit.graph import Value, constant
from nnjit.graph.conditions import same_shape
from nnjit.graph.trace import iterations
from nnjit.nn.init import by_fan_in
from nnjit.nn.layers.base import Layer, SequenceLayer, layer, require_float_input, require_rank
from nnjit.nn.modes import Dropping
from nnjit.nn.module import Module
from nnjit.ops.cells import CELLS, CellName
from nnjit.ops.dispatch import as_value
from nnjit.ops.elementwise import cast
from nnjit.ops.recurrent import Recurrent
from nnjit.support.options import flag, fraction, unknown, whole_length

OUTPUTS, NONLINEARITIES = ("both", "sequence", "last"), ("tanh", "relu")


@layer
class RecurrentLayer(SequenceLayer):
    """What `LSTM`, `GRU` and `RNN` share: their options, their weights, and the stacking of layers and directions."""

    hidden_size: int
    _: KW_ONLY
    num_layers: int = 1
    bias: bool = True
    dropout: float = 0
    bidirectional: bool = False
    output: Literal["both", "sequence", "last"] = "both"

    _width_in_pytorch: ClassVar[str] = "input_size"
    _order_in_pytorch = "input_size hidden_size num_layers"

    @property
    def _cell(self) -> CellName:
        raise NotImplementedError

    @property
    def _directions(self) -> tuple[bool, ...]:
        """For each direction of a layer, whether it is the reverse one."""
        return (False, True) if self.bidirectional else (False,)

    def _check_options(self) -> None:
        whole_length("hidden_size", self.hidden_size), whole_length("num_layers", self.num_layers)
        flag("bias", self.bias), flag("bidirectional", self.bidirectional)
        if self.output not in OUTPUTS:
            raise unknown("`output`", self.output, OUTPUTS)
        if fraction("dropout", self.dropout) and self.num_layers == 1:
            warnings.warn("`dropout` acts between layers, so with `num_layers=1` it does nothing.", stacklevel=4)

    def _check_follower(self, follower: Module) -> None:
        if self.output == "both" and isinstance(follower, Layer):
            raise TraceError(
                f"{self!r} gives (outputs, state), but {follower!r} follows it in a `Sequential` and needs one array. "
                'Pass `output="sequence"` for every step, or `output="last"` for the final state.'
            )

    def forward(self, x: Value, state: Any = None, *, lengths: Value | None = None) -> Any:  # type: ignore[override]
        require_rank(x, 3, 3, "(batch, steps, features)")
        require_float_input(x)
        firsts, lasts = self._first_states(x, state), list[Sequence[Value]]()
        ragged = [] if lengths is None else [_checked_lengths(lengths, x)]
        if lengths is not None:  # where no model has checked them, a wrong one must still show
            is_valid = ((lengths >= 0) & (lengths <= as_value(x.shape[1])))[:, None]
            firsts = [[ops.where(is_valid, part, np.nan) for part in first] for first in firsts]
        for depth in range(self.num_layers):
            if depth and self.dropout:
                x = Dropping(float(self.dropout), next(self._tracer().streams))(x, *iterations())
            ys = []
            for reverse in self._directions:
                weights, first = self._weights(f"l{depth}" + "_reverse" * reverse, x), firsts[len(lasts)]
                y, *others = Recurrent(self._cell, reverse)(x, *weights, *first, *ragged)
                ys.append(y)
                lasts.append(others[: len(first)])
            x = _side_by_side(ys)
        if self.output == "last":
            return _side_by_side([last[0] for last in lasts[-len(self._directions) :]])
        if self.output == "sequence":
            return x
        parts = tuple(ops.stack(part) for part in zip(*lasts, strict=True))
        return x, parts if len(parts) > 1 else parts[0]

    def _weights(self, suffix: str, x: Value) -> list[Value]:
        width, init = CELLS[self._cell].gates * self.hidden_size, by_fan_in(self.hidden_size)
        weight_ih = self.parameter(f"weight_ih_{suffix}", (width, x.shape[2]), init)
        weight_hh = self.parameter(f"weight_hh_{suffix}", (width, self.hidden_size), init)
        if not self.bias:
            return [weight_ih, weight_hh, *[constant(np.zeros(width), x.dtype)] * 2]
        return [weight_ih, weight_hh, *(self.parameter(f"bias_{of}_{suffix}", (width,), init) for of in ("ih", "hh"))]

    def _first_states(self, x: Value, state: Any) -> list[list[Value]]:
        """The parts of the first state, for each layer and direction."""
        count, part_count = self.num_layers * len(self._directions), CELLS[self._cell].states
        if state is None:
            return [[constant(np.zeros((1, self.hidden_size)), x.dtype)] * part_count] * count
        parts, shape = state if isinstance(state, tuple | list) else [state], (count, x.shape[0], self.hidden_size)
        is_traced = all(isinstance(part, Value) and part.dtype.kind == "f" for part in parts)
        if not (len(parts) == part_count and is_traced and all(same_shape(part.shape, shape) for part in parts)):
            form = "a pair (h, c) of traced floats, each" if part_count == 2 else "one traced array of floats"
            hint = " Lengths go by keyword: `lengths=`." * (isinstance(state, Value) and state.ndim == 1)
            is_shared = any(getattr(part, "shape", ())[1:2] == (1,) for part in parts)
            hint += " For one state in every row, use `nj.ops.broadcast_to`." * is_shared
            raise ShapeError(
                f"expected `state` to be {form} of shape (layers * directions, batch, hidden_size) = {shape}, but got "
                f"{' and '.join(map(_described, parts)) or 'nothing'}.{hint}"
            )
        return [[cast(part[n], x.dtype) for part in parts] for n in range(count)]


def _checked_lengths(lengths: Any, x: Value) -> Value:
    if not (isinstance(lengths, Value) and same_shape(lengths.shape, x.shape[:1])):
        raise ShapeError(
            f"expected `lengths` to be traced and of shape {x.shape[:1]}, but got {_described(lengths)}. "
            "Make it an input of the net, with `()` for its `input_shape`, or compute it from one."
        )
    if lengths.dtype.kind != "i":
        raise DataError(f'expected integers for `lengths`, but got {lengths.dtype}. Give it "int64" in `input_dtype`.')
    return lengths


def _described(given: Any) -> str:
    return str(given.spec) if isinstance(given, Value) else f"a plain {type(given).__name__}"


def _side_by_side(directions: Sequence[Value]) -> Value:
    return ops.concatenate(directions, -1) if len(directions) > 1 else directions[0]


@layer
class LSTM(RecurrentLayer):
    """Long short-term memory, over sequences (batch, steps, features).

    `lstm(x, state=None, lengths=None)` gives `(outputs, (h, c))`. `outputs` is (batch, steps, directions * hidden_size)
    with zeros past each length, and `h` and `c` are (layers * directions, batch, hidden_size). With `output="sequence"`
    it gives `outputs` alone, and with "last" the top layer's final `h` as (batch, directions * hidden_size).
    """

    @property
    def _cell(self) -> CellName:
        return "lstm"


@layer
class GRU(RecurrentLayer):
    """Gated recurrent units. It is called as `LSTM` is, but its state is the one array `h`."""

    @property
    def _cell(self) -> CellName:
        return "gru"


@layer
class RNN(RecurrentLayer):
    """h = nonlinearity(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh) at each step. It is called like `GRU`."""

    _: KW_ONLY
    nonlinearity: Literal["tanh", "relu"] = "tanh"

    @property
    def _cell(self) -> CellName:
        return self.nonlinearity

    def _check_options(self) -> None:
        if self.nonlinearity not in NONLINEARITIES:
            raise unknown("`nonlinearity`", self.nonlinearity, NONLINEARITIES)
        super()._check_options()
